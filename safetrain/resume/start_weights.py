"""The weights that a fit starts from. Random ones differ from process to process, and any others mustn't."""

import zlib
from collections.abc import Container, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain import packages
from safetrain._private import editions, models
from safetrain.fingerprints.values import PIECE_BYTES, checksum, sketch
from safetrain.resume.entries import Difference, is_same, spelled
from safetrain.state.tracked import Tracked
from safetrain.variables import describe as kind_of
from safetrain.variables import name_of, own_name, raw, view

NAME = "start weights"
_DRAWN, _SET, _PLAIN = "drawn", "set", "plain"
_FIXED = ("Zeros", "Ones", "Constant")
_MARKED_WEIGHTS, _MARKED_SIZE = 16, 1 << 16


def describe(tracked: Tracked, trained: Container[int]) -> list[dict[str, Any]]:
    """Describe each weight, with its `origin`: drawn by its initializer, set by the program, plain, or unknown.

    Args:
        trained: The ids of the weights that this process has trained.
    """
    layers = [layer for top in tracked.layers.values() for layer in models.all_layers(top)]
    initializers = {id(raw(each)): _initializer(layer, each) for layer in layers for each in models.own_weights(layer)}
    adapted = {id(raw(each)) for layer in layers if hasattr(layer, "adapt") for each in layer.weights}
    described = []
    for weight in tracked.all_weights:
        array = view(weight)
        value: dict[str, Any]
        origin: str | None
        if id(raw(weight)) in adapted and array.dtype.kind == "f":
            value, origin = {"checksum": "", "near": [sketch(array)]}, _SET
        else:
            value = {"checksum": checksum(array), "near": []}
            origin = (
                _SET
                if id(raw(weight)) in trained and array.dtype.kind == "f"
                else _origin(array, initializers.get(id(raw(weight))))
            )
        described.append({"name": name_of(weight), "is": kind_of(weight), "origin": origin, **value})
    drawn = {each["checksum"] for each in described if each["origin"] == _DRAWN}
    # A target network begins as a copy.
    return [{**each, "origin": _DRAWN} if each["checksum"] in drawn else each for each in described]


def difference(
    saved: Sequence[dict[str, Any]], present: Sequence[dict[str, Any]], *, is_seeded: bool
) -> list[Difference]:
    """Name a weight that differs by more than chance. If the program `is_seeded` as it was, nothing is chance."""
    if not are_of_one_model(saved, present):
        unbuilt = not (saved and present) and [each for each in (*saved, *present) if each["origin"] == _SET]
        return [Difference(NAME, f"only one of the two began with values in `{unbuilt[0]['name']}`")] if unbuilt else []
    pairs = [(then, now) for then, now in zip(saved, present, strict=True) if not is_same(then, now)]
    origins = [{then["origin"], now["origin"]} for then, now in pairs]
    is_seeded = is_seeded and not any(_DRAWN in each for each in origins)
    for (_, now), each in zip(pairs, origins, strict=True):
        if is_seeded or not each.isdisjoint((_SET, _PLAIN)):
            advice = "" if is_seeded else " (if those are drawn at random, they need a seed)"
            return [Difference(NAME, f"it started from other weights than this run has put in `{now['name']}`{advice}")]
    return []


def are_of_one_model(saved: Sequence[dict[str, Any]], present: Sequence[dict[str, Any]]) -> bool:
    return [each["is"] for each in saved] == [each["is"] for each in present]


def mark(tracked: Tracked) -> str:
    """Return a short checksum of some weights, which saving and loading a model leaves alone, and then the rates."""
    rates = [spelled(editions.optimizer(each).learning_rate()) or "" for each in tracked.optimizers.values()]
    return " ".join([_checksum_of_some(tracked), *rates])


def _checksum_of_some(tracked: Tracked) -> str:
    floats = [
        each
        for each in map(raw, tracked.all_weights)
        if tf.as_dtype(each.dtype).is_floating
        and each.synchronization != tf.VariableSynchronization.ON_READ  # which is a collective
    ]
    layers = [layer for top in tracked.layers.values() for layer in models.all_layers(top)]
    own = {id(raw(each)) for layer in layers for each in models.own_weights(layer)}
    small = [
        each
        for each in floats
        if (id(each) in own or not own) and (tf.TensorShape(each.shape).num_elements() or 0) <= _MARKED_SIZE
    ]
    chosen = {id(each): each for each in [*small[:_MARKED_WEIGHTS], *small[-_MARKED_WEIGHTS:]]} or dict(
        enumerate(floats[-1:])
    )
    return f"{sum(zlib.crc32(view(each).tobytes()) for each in chosen.values()) % 2**32:08x}"


def _origin(array: np.ndarray, initializer: Any) -> str | None:
    if initializer is not None and array.dtype.kind == "f":
        is_fixed = type(initializer).__name__ in _FIXED
        shape = np.shape(getattr(initializer, "value", 0)) if is_fixed else array.shape
        if _are_close(np.broadcast_to(np.asarray(_made(initializer, shape, array.dtype.name)), array.shape), array):
            return _PLAIN if is_fixed else _DRAWN
        return _SET
    first = array.flat[0] if array.size else 0
    is_typed = array.dtype.kind != "f" or array.size > 1 or np.float32(f"{first:.4g}") == np.float32(first)
    return _PLAIN if is_typed and (array == first).all() else None


def _made(initializer: Any, shape: tuple[int, ...], dtype: str) -> Any:
    values = initializer(shape, dtype=dtype)
    return values if isinstance(values, tf.Tensor) else keras.ops.convert_to_numpy(values)  # which would copy


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare some rows at a time, as NumPy would take three times the weight's memory."""
    count = 1 + second.nbytes // PIECE_BYTES
    pieces = (np.array_split(np.atleast_1d(each), count) for each in (first, second))
    return all(np.allclose(this, that, atol=1e-6) for this, that in zip(*pieces, strict=True))


def _initializer(layer: keras.Layer, weight: keras.Variable) -> Any:
    """Return a weight's initializer if it gives the same again."""
    name = own_name(weight)
    initializer = getattr(layer, f"{name}_initializer", None)
    if not (packages.is_keras(type(layer).__module__) and packages.is_keras(type(initializer).__module__)):
        return None
    if type(initializer).__name__ in _FIXED and not getattr(layer, "unit_forget_bias", False):
        return initializer
    if name not in ("kernel", "embeddings") or type(layer).__name__ == "EinsumDense":  # which tells a copy the axes
        return None
    return editions.of(initializer).repeatable(initializer)
