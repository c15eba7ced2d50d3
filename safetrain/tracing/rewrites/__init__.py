"""Cheaper equivalents of some of Keras's functions, which replace them while a step is traced."""
