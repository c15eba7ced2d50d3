"""The weights that a fit starts from. Random ones differ from process to process, and loaded ones mustn't."""

import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from safetrain import packages
from safetrain._private import editions, models
from safetrain.state.tracked import Tracked
from safetrain.variables import own_name, raw, view

_SAMPLED = 1024


def checksums(tracked: Tracked) -> list[int]:
    return [_checksum(view(weight)) for weight in tracked.all_weights]


def set_by_the_program(tracked: Tracked, positions: Sequence[int]) -> Any:
    """Return the first of these weights that isn't what its layer's initializer draws; or None."""
    initializers = {
        id(raw(weight)): initializer
        for top in tracked.layers.values()
        for layer in models.all_layers(top)
        for weight in models.own_weights(layer)
        if (initializer := _initializer(layer, weight))
    }
    for weight in map(tracked.all_weights.__getitem__, positions):
        if initializer := initializers.get(id(raw(weight))):
            drawn = np.asarray(initializer(weight.shape, dtype=weight.dtype))
            if not np.allclose(drawn, view(weight), atol=1e-6):
                return weight
    return None


def _initializer(layer: keras.Layer, weight: keras.Variable) -> Any:
    """Return a weight's initializer if it draws the same again."""
    if own_name(weight) not in ("kernel", "embeddings") or not packages.is_keras(type(layer).__module__):
        return None
    if isinstance(layer, keras.layers.EinsumDense):  # which tells a copy of its initializer the axes
        return None
    initializer = getattr(layer, f"{own_name(weight)}_initializer", None)
    return editions.of(initializer).repeatable(initializer) if packages.is_keras(type(initializer).__module__) else None


def _checksum(array: np.ndarray) -> int:
    sample = array.reshape(-1)[:: max(1, array.size // _SAMPLED)]
    return zlib.crc32(repr(sample.tolist()).encode() if sample.dtype.hasobject else sample.tobytes())
