"""The variables of whatever owns some, and their values as arrays."""

import math
import random
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import editions, graphs, models
from safetrain._private.editions import kinds

_SMALL_OWNERS = (keras.Variable, tf.Variable, keras.random.SeedGenerator, tf.random.Generator)


def raw(variable: Any) -> tf.Variable:
    """Return the TensorFlow variable behind a Keras one. On another back end, that is the Keras one itself."""
    return editions.of(variable).backend_variable(variable)


def variables_of(owner: Any) -> list[Any]:
    if isinstance(owner, (keras.Variable, tf.Variable)):
        return [owner]
    if isinstance(owner, (keras.random.SeedGenerator, tf.random.Generator)):
        return [owner.state]
    if kinds.is_module(owner):
        return _of_module(owner)
    if isinstance(owner, kinds.Optimizer):
        return editions.optimizer(owner).variables()
    if not isinstance(owner, kinds.Layer):
        return list(owner.variables)
    # `variables` misses a stateful RNN's state and plain tf.Variable attributes.
    edition = editions.of(owner)
    attributes = [value for layer in models.all_layers(owner) for value in edition.own_attributes(layer).values()]
    items = [item for value in attributes for item in (value if isinstance(value, (list, tuple)) else [value])]
    missed = [variable for item in items if isinstance(item, _SMALL_OWNERS) for variable in variables_of(item)]
    return distinct([*edition.variables(owner), *missed], set())


def _of_module(module: tf.Module) -> list[Any]:
    """Return a module's variables. If it refuses to list them, as Sonnet's unbuilt ones do, its attributes tell."""
    try:
        return list(module.variables)
    except Exception:
        return list(tf.Module.variables.fget(module))


def distinct(variables: Iterable[Any], seen: set[int]) -> list[Any]:
    """Return the variables that aren't in `seen`, once each, and add them to it."""
    fresh = []
    for variable in variables:
        if id(raw(variable)) not in seen:
            seen.add(id(raw(variable)))
            fresh.append(variable)
    return fresh


def handles_of(variable: Any) -> list[int]:
    """Return the ids by which a graph's captures show that it uses a variable."""
    return [id(copy.handle) for copy in graphs.local_copies(raw(variable))]


def name_of(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def own_name(variable: Any) -> str:
    """Return "kernel" for "dense/kernel:0"."""
    return variable.name.rpartition("/")[2].removesuffix(":0")


def describe(variable: Any) -> str:
    """Return a variable's or an array's dtype and shape, such as "float32[3, 4]"."""
    dtype = tf.string if getattr(variable.dtype, "kind", "") in ("O", "S") else tf.as_dtype(variable.dtype)
    return f"{dtype.name}{list(variable.shape)}"


def view(variable: Any) -> np.ndarray:
    """Return a variable's present value, without a copy where it lives on the CPU."""
    if isinstance(own := raw(variable), keras.Variable):
        return keras.ops.convert_to_numpy(own)
    return np.asarray(tf.convert_to_tensor(own, own.dtype))


def assign(variable: Any, value: Any) -> None:
    raw(variable).assign(value)


def global_seed_state() -> tf.Variable:
    """Return the state behind `keras.random` calls that have no seed, which belongs to no model."""
    state = random.getstate()  # Keras seeds it from `random` on first use, and saving must change nothing
    try:
        return raw(models.global_seed_generator().state)
    finally:
        random.setstate(state)


def nbytes(variable: Any) -> int:
    return math.prod(raw(variable).shape) * tf.as_dtype(raw(variable).dtype).size


def remember(variables: Iterable[Any]) -> Callable[[], None]:
    """Return a function that puts the present values back. TensorFlow copies one only when it is next written."""
    values = [(copy, copy.read_value()) for variable in variables for copy in graphs.local_copies(raw(variable))]

    def undo() -> None:
        for variable, value in values:
            assign(variable, value)

    return undo
