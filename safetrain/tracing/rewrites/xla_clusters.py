"""XLA clusters: small compiled programs inside a step that runs on the graph.

On a CPU, XLA makes one pass over memory of many elementwise ops, but the graph has the faster products and
convolutions. A cluster takes only tensors, so layers of one shape share it, even across models.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

# XLA never frees a program.
_MOST_CLUSTERS = 64

_clusters: dict[Hashable, Any] = {}


def has_room() -> bool:
    """Tell whether this process may compile more clusters."""
    return len(_clusters) < _MOST_CLUSTERS


def call(function: Callable[..., Any], settings: Hashable, tensors: Sequence[Any]) -> Any:
    """Return `function(settings, *tensors)`, compiled. Each of `tensors` has a static shape, or is None."""
    given = [each for each in tensors if each is not None]
    specs = tuple(None if each is None else (each.dtype, tuple(each.shape)) for each in tensors)
    if (key := (function, settings, specs)) not in _clusters:
        body = functools.partial(_spread, function, settings, [spec is not None for spec in specs])
        with tf.init_scope():  # or it would keep the trace that first needed it
            compiled = tf.function(body, autograph=False, jit_compile=True)
            _clusters[key] = compiled.get_concrete_function(*[tf.TensorSpec(each.shape, each.dtype) for each in given])
    return _clusters[key](*given)


def _spread(function: Callable[..., Any], settings: Hashable, is_given: Sequence[bool], *given: tf.Tensor) -> Any:
    remaining = iter(given)
    return function(settings, *[next(remaining) if each else None for each in is_given])
