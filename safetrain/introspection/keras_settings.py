"""Finds the attributes of Keras's objects that are settings: a trace bakes them in, and a program may change them."""

import functools
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private.editions import kinds

_LEARNED = (tf.Tensor, tf.saved_model.experimental.TrackableResource, np.ndarray, np.number, float)
# Keras's own bookkeeping is of these types too, under private names.
_LEARNED_IF_PUBLIC = (*_LEARNED, list, int)
_PARTS = (kinds.Optimizer, kinds.Regularizer, kinds.Schedule)


# Names and seeds are generated, flags may change in mid-run, and the rest is found by another way.
_NO_SETTINGS = {"self", "name", "seed", "trainable", "layers", "inputs", "outputs", "verbose", "dtype"}


def of_constructor(value: Any) -> dict[str, Any]:
    """Return the attributes that are named after the constructor's arguments."""
    own = getattr(value, "__dict__", {})
    names = [name for name in _parameters(value.__class__) if name not in _NO_SETTINGS]
    return {name: own[key] for name in names for key in (f"_{name}", name) if key in own}


@functools.lru_cache(maxsize=512)
def _parameters(kind: Any) -> tuple[str, ...]:
    constructors = [vars(each)["__init__"] for each in kind.__mro__ if inspect.isfunction(vars(each).get("__init__"))]
    return tuple({name: None for each in constructors for name in inspect.signature(each).parameters})


def adapted(layer: keras.Layer) -> dict[str, Any]:
    """Return what a layer's `adapt` may replace: its statistics, its vocabulary or its bins."""
    if not hasattr(layer, "adapt"):
        return {}
    return {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, _LEARNED if name[0] == "_" else _LEARNED_IF_PUBLIC) and not tf.is_symbolic_tensor(value)
    }


def rates(layer: keras.Layer) -> dict[str, float]:
    """Return settings such as a dropout's rate or a normalization's momentum."""
    return {name: value for name, value in vars(layer).items() if name[0] != "_" and isinstance(value, float)}


def of_part(part: Any) -> list[str]:
    """Name the settings of an optimizer, a regularizer or a schedule, such as `clipnorm`. Others have none."""
    settings = vars(part) if isinstance(part, _PARTS) else {}
    return [
        name
        for name, value in settings.items()
        if name[0] != "_" and name != "built" and (value is None or isinstance(value, (int, float)))
    ]
