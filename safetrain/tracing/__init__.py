"""From a step's Python to a graph, and from that to the fastest program that gives the same result."""
