"""What the user's Python read while a step was traced, so that a later change is noticed. It needs no TensorFlow.

`calls` records which functions ran, `expressions` finds what their code reads, `walk` follows that through the live
objects by way of `lookups`, and leaves `watches` behind.
"""
