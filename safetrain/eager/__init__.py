"""Under a patch, runs a model or an optimizer that is called eagerly again and again as a trace.

Nothing but the clock and rounding may tell the difference. `switch` turns it on, and `proof` decides what qualifies.
"""
