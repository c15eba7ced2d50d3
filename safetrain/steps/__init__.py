"""A step's body, traced with fixed signatures and run in fused blocks, on the graph or through XLA."""
