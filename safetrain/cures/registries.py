"""Ties the entries in TensorFlow's global tables to the graphs that use them, so that they die together."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safetrain._private import caches
from safetrain._private.intercepts import intercepted


@contextlib.contextmanager
def entries_tied_to_graphs() -> Iterator[None]:
    """Keep the gradient registry and the kernels of named variables from growing, for the length of the block."""
    with (
        intercepted("a custom gradient is traced", _trace_custom_gradient),
        intercepted("a variable is made", _make_variable),
        intercepted("a data set becomes a tensor", _make_element),
    ):
        yield


def _trace_custom_gradient(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    # A TF1 graph may be exported and imported again, and then finds its gradients by name alone.
    if tf.compat.v1.executing_eagerly_outside_functions():
        caches.hand_over_the_latest_gradient()
    return result


def _make_variable(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make a variable without the numbers in its debug name. TensorFlow keeps a kernel for each such name."""
    if kwargs.get("debug_name") and tf.executing_eagerly():
        kwargs["debug_name"] = re.sub(r"_?\d+", "", kwargs["debug_name"])
    return original(*args, **kwargs)


def _make_element(original: Callable[..., Any], spec: Any, datasets: Any) -> Any:
    """Keep data sets that become another's elements alive with it. Their Python functions would die at a collection."""
    tensors = original(spec, datasets)
    for tensor in tensors if tf.executing_eagerly() else ():
        tensor.safetrain_keeps = tf.nest.flatten(datasets)
    return tensors
