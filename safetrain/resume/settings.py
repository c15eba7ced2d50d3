"""The settings of a run's layers, losses, optimizers and schedules, by name, as they are before its first hook.

A setting is an attribute that is named after one of the constructor's arguments, so no `get_config` is needed.
"""

import functools
import inspect
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain import packages
from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum, rounded_digest
from safetrain.introspection.authorship import is_users
from safetrain.introspection.keras_settings import of_constructor
from safetrain.introspection.reach import Reach
from safetrain.resume import steering
from safetrain.resume.python_state import runs_users_code
from safetrain.resume.run import Run

Entries = Iterator[tuple[str, str]]

_MOST_DEPTH, _MOST_ITEMS = 12, 16
_CONFIGURED = (
    kinds.Loss,
    kinds.Metric,
    kinds.Optimizer,
    kinds.Initializer,
    kinds.Regularizer,
    kinds.Constraint,
    kinds.Schedule,
)


def describe(run: Run) -> dict[str, str]:
    tracked, seen = run.runners.tracked(), set[int]()
    entries: dict[str, str] = {}
    for number, top in enumerate(tracked.layers.values(), 1):
        entries.update(_of_layer("model" if number == 1 else f"model {number}", top, seen))
    for name in ("loss", "loss_weights") if run.runner.model is not None else ():
        entries.update(_of_value(name, models.compile_arguments(run.model).get(name), 0))
    for number, optimizer in enumerate(tracked.optimizers.values(), 1):
        entries.update(_of_value("optimizer" if number == 1 else f"optimizer {number}", optimizer, 0))
    for callback in run.callbacks.callbacks:
        if _is_a_schedule(callback):
            entries.update(_of_attributes(type(callback).__name__, callback, 0))
    return entries


def _is_a_schedule(callback: Any) -> bool:
    is_own = runs_users_code(callback) and not isinstance(callback, kinds.callback("LambdaCallback"))
    return is_own and steering.sets_the_rate(callback, Reach(callback, (), into_code=False))


def _of_layer(name: str, layer: keras.Layer, seen: set[int]) -> Entries:
    yield name, type(layer).__name__
    if id(layer) in seen:
        return
    seen.add(id(layer))
    yield f"{name}'s dtype", layer.dtype_policy.name
    yield from _of_attributes(name, layer, 0)
    if layer.built and hasattr(layer, "get_vocabulary") and hasattr(layer, "adapt"):
        yield from _of_value(f"{name}'s vocabulary", layer.get_vocabulary(), 0)
    # How Keras divides one of its own layers into others may change from release to release.
    if isinstance(layer, kinds.Model) or not packages.is_keras(type(layer).__module__):
        inner = models.direct_sublayers(layer)
    else:
        held = [*of_constructor(layer).values(), *(getattr(layer, each, None) for each in ("forward_layer", "cells"))]
        inner = [each for each in tf.nest.flatten(held) if isinstance(each, kinds.Layer)]
    for number, each in enumerate(inner, 1):
        yield from _of_layer(f"{name}'s layer {number}", each, seen)


def _of_attributes(name: str, value: Any, depth: int) -> Entries:
    settings = {**of_constructor(value), **(models.loss_settings(value) if isinstance(value, kinds.Loss) else {})}
    if is_users(type(value)) and not isinstance(value, kinds.Callback):  # which may hold a time
        settings |= {key: each for key, each in vars(value).items() if isinstance(each, float)}
    for key, each in settings.items():
        if not isinstance(each, (kinds.Layer, keras.KerasTensor)):
            yield from _of_value(f"{name}'s {key}", each, depth + 1)


def _of_value(name: str, value: Any, depth: int) -> Entries:
    if value is None or isinstance(value, (bool, np.bool_)):
        yield name, str(value)
    elif isinstance(value, numbers.Real):
        yield name, repr(float(f"{value:.7g}"))
    elif isinstance(value, str):
        yield name, "a path" if os.sep in value else value
    elif isinstance(value, np.ndarray) or (isinstance(value, tf.Tensor) and checksum(value) is not None):
        yield name, f"an array with checksum {rounded_digest(np.asarray(value))}"
    elif depth > _MOST_DEPTH or isinstance(value, (kinds.Layer, tf.Variable, keras.Variable)):
        yield name, "a layer" if isinstance(value, kinds.Layer) else "a variable"
    elif isinstance(value, (list, tuple)) and len(value) > _MOST_ITEMS:
        yield name, f"{len(value)} items with checksum {checksum([str(each) for each in value if np.isscalar(each)])}"
    elif isinstance(value, (list, tuple, Mapping)):
        yield name, f"{len(value)} items"
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _of_value(f"{name}[{key!r}]", item, depth + 1)
    elif isinstance(value, functools.partial):
        yield from _of_value(name, [value.func, *value.args, value.keywords], depth + 1)
    elif inspect.isroutine(value) or inspect.isclass(value):
        yield name, value.__name__
        if inspect.isfunction(value) and is_users(value):
            yield from _of_function(name, value)
    else:
        yield name, type(value).__name__
        if isinstance(value, _CONFIGURED) or (is_users(type(value)) and hasattr(value, "__dict__")):
            yield from _of_attributes(name, value, depth)


def _of_function(name: str, function: Any) -> Entries:
    """Yield the settings of a schedule or a loss that is a function: its literals, its defaults and what it names."""
    literals = sorted({each for each in function.__code__.co_consts if type(each) is float})
    yield f"{name}'s literals", str(literals)
    for path, slot in Reach(function, (), into_code=True).slots.items():
        if len(path) == 1 and (type(slot.value) in (int, float) or path == ("__defaults__",)):
            yield from _of_value(f"{name}'s {str(path[0]).strip('_')}", slot.value, _MOST_DEPTH - 1)
