"""A fit's checkpoints: when to save, what to save, and whether a saved run is this one."""
