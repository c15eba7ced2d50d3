"""Finds the attributes of Keras's objects that are settings: a trace bakes them in, and a program may change them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private.editions import kinds

_LEARNED = (tf.Tensor, tf.saved_model.experimental.TrackableResource, np.ndarray, np.number, float)
# Keras's own bookkeeping is of these types too, under private names.
_LEARNED_IF_PUBLIC = (*_LEARNED, list, int)
_PARTS = (kinds.Optimizer, kinds.Regularizer, kinds.Schedule)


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
