"""Counters of what TensorFlow keeps, and the rules that turn them into a cause. Nothing here loads TensorFlow."""

from safetrain.leaks.likely import Baseline, likely_cause

__all__ = ["Baseline", "likely_cause"]
