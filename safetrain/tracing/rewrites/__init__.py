"""Cheaper forms of Keras's own arithmetic, which stand in for it while a step is traced."""
