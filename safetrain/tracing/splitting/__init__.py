"""Runs a step on a batch in parts, by rearranging its traced graph.

The ops that work row by row go into a loop over the parts. Where they add up over rows, as a loss, a metric and a
weight's gradient do, the loop adds up over parts. All else runs once, as it was written: what counts the whole batch's
rows, masks and weights before the loop, and clipping, the optimizer and the metrics after it.

`rows` measures which tensors have rows, `division` gives each op its place, `assembly` builds the new graph, and
`evidence` checks it against the whole batch.
"""
