"""Runs a step on a batch in parts, by rearranging its traced graph.

The ops that work row by row go into a loop over the parts. Where they add up over rows, as a loss, a metric and a
weight's gradient do, the loop adds up over parts. All else runs once, as it was written: what counts the whole batch's
rows, masks and weights before the loop, and clipping, the optimizer and the metrics after it.

`shapes` and `rows` work out which tensors have rows, `division` gives each op its place, and `assembly` builds the new
graph. `proof` shows, from `known_ops`, that it gives the whole batch's result. None of them runs the step.
"""
