"""Counters of what TensorFlow keeps, and the rules that turn them into a cause. Nothing here loads TensorFlow."""

from safetrain.leaks.likely import Baseline, Named, likely_cause

__all__ = ["Baseline", "Named", "likely_cause"]
