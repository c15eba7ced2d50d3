"""Small XLA programs inside a step that runs on the graph.

On a CPU, XLA makes one pass over memory of many elementwise ops, but the graph has the faster products and
convolutions. An island takes tensors only, so layers of one shape share it, in whichever model they are.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

# XLA never frees a program.
_MOST_ISLANDS = 64

_islands: dict[Hashable, Any] = {}


def has_room() -> bool:
    return len(_islands) < _MOST_ISLANDS


def call(function: Callable[..., Any], settings: Hashable, tensors: Sequence[Any]) -> Any:
    """Return `function(settings, *tensors)`, compiled. Each of `tensors` has a static shape, or is None."""
    given = [each for each in tensors if each is not None]
    forms = tuple(None if each is None else (each.dtype, tuple(each.shape)) for each in tensors)
    if (key := (function, settings, forms)) not in _islands:
        body = functools.partial(_spread, function, settings, [form is not None for form in forms])
        with tf.init_scope():  # or it would keep the trace that first needed it
            compiled = tf.function(body, autograph=False, jit_compile=True)
            _islands[key] = compiled.get_concrete_function(*[tf.TensorSpec(each.shape, each.dtype) for each in given])
    return _islands[key](*given)


def _spread(function: Callable[..., Any], settings: Hashable, is_given: Sequence[bool], *given: tf.Tensor) -> Any:
    remaining = iter(given)
    return function(settings, *[next(remaining) if each else None for each in is_given])
