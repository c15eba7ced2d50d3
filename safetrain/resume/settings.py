"""Describes what a run uses of some objects: a library's constructor arguments, and the user's code."""

import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain import packages
from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection import lookups
from safetrain.introspection.libraries import holds_state, is_followed, package_of
from safetrain.introspection.uses import Uses
from safetrain.introspection.walk import KERAS_OWNERS, VARIABLES
from safetrain.resume import texts
from safetrain.resume.entries import A_FUNCTION, A_NAME, Entries, add, spelled
from safetrain.state import vocabularies

_MOST_DEPTH, _MOST_ITEMS = 8, 16
_OF_A_LAYER = ("call", "train_step", "test_step", "compute_loss")
_OF_A_PART = ("call", "__call__", "update_step", "update_state", "result")
# Names and seeds are generated, flags are described apart, and the rest has no say in a result.
_NO_SETTINGS = frozenset(
    """
    self name seed trainable layers inputs outputs verbose dtype workers use_multiprocessing max_queue_size append
    vocabulary idf_weights mean variance bin_boundaries
    """.split()  # noqa: SIM905
)


class Settings:
    """A collector of the settings of some objects. Whatever among them is the user's code goes to `uses`.

    Args:
        model: What a callback's `self.model` is.
        of_data: Whether the objects make batches, so that a library's augmentations and scalers count too.
        with_exits: As for `Uses`.
    """

    def __init__(self, model: Any = None, *, of_data: bool = False, with_exits: bool = False) -> None:
        self.entries: Entries = {}
        self.paths: set[str] = set()
        """The arguments that look like paths, to which a library's callback may write."""
        self.uses = Uses(model, with_exits=with_exits)
        self._of_data = of_data
        self._seen: dict[int, Any] = {}

    def add_layer(self, name: str, layer: Any) -> None:
        """Describe a layer, and those inside it."""
        self.entries[name] = type(layer).__name__
        if id(layer) in self._seen:
            return
        self.entries[f"{name}'s dtype"] = layer.dtype_policy.name
        self.entries[f"{name}'s `trainable`"] = str(layer.trainable)
        self.add_object(name, layer, _OF_A_LAYER)
        if vocabulary := vocabularies.of_layer(layer):
            self.entries[f"{name}'s vocabulary"] = vocabulary
        # How Keras divides one of its own layers into others may change from release to release.
        if isinstance(layer, kinds.Model) or not packages.is_keras(type(layer).__module__):
            inner = models.direct_sublayers(layer)
        else:
            held = [*_arguments(layer).values(), *(getattr(layer, each, None) for each in ("forward_layer", "cells"))]
            inner = [each for each in tf.nest.flatten(held) if isinstance(each, kinds.Layer)]
        if inner:
            self.entries[f"{name}'s number of layers"] = str(len(inner))
        for number, each in enumerate(inner, 1):
            self.add_layer(f"{name}'s layer {number}", each)

    def add_object(self, name: str, value: Any, methods: Iterable[str], depth: int = 0) -> None:
        """Describe what a library's constructor has kept of its arguments, and have the user's `methods` followed."""
        self._seen[id(value)] = value
        for key, each in _arguments(value).items():
            if not isinstance(each, (kinds.Layer, keras.KerasTensor)):
                self.add_value(f"{name}'s {key}", each, depth + 1)
        own = [key for key in methods if key in lookups.own_attributes(value) or is_followed(value)]
        self.uses.add(type(value).__name__, value, own)

    def add_value(self, name: str, value: Any, depth: int = 0) -> None:
        if (text := spelled(value)) is not None:
            add(self.entries, name, text)
            if text == A_NAME:
                self.entries |= texts.of_argument(name, value)
                self.paths.add(os.fsdecode(value))
        elif depth > _MOST_DEPTH or isinstance(value, (kinds.Layer, *VARIABLES)):
            add(self.entries, name, "a layer" if isinstance(value, kinds.Layer) else "a variable")
        elif isinstance(value, (list, tuple, Mapping)) and len(value) <= _MOST_ITEMS:
            add(self.entries, name, f"{len(value)} items")
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                self.add_value(f"{name}[{key!r}]", item, depth + 1)
        elif isinstance(value, (list, tuple, Mapping, np.ndarray, tf.Tensor)):
            if self._of_data:
                self.uses.add(name, value)
            else:
                add(self.entries, name, f"values with checksum {checksum(_as_built_in(value))}")
        elif inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, functools.partial):
            add(
                self.entries,
                name,
                A_FUNCTION if is_followed(getattr(value, "__func__", value)) else getattr(value, "__name__", "partial"),
            )
            self.uses.add(name.rpartition("'s ")[2], value)
        else:
            add(self.entries, name, type(value).__name__)
            if id(value) not in self._seen and (is_followed(value) or self._is_configured(value)):
                self.add_object(name, value, _OF_A_PART, depth)

    def follow(self) -> None:
        """Follow the user's code, and describe the library's objects that it uses, such as a schedule."""
        while True:
            self.uses.follow()
            met = [
                (name, value)
                for name, value in self.uses.reached.values()
                if id(value) not in self._seen and not isinstance(value, KERAS_OWNERS) and self._is_configured(value)
            ]
            if not met:
                return
            for name, value in met:
                self.add_object(f"`{name}`", value, ())

    def _is_configured(self, value: Any) -> bool:
        if (
            inspect.isroutine(value)
            or inspect.isclass(value)
            or inspect.ismodule(value)
            or isinstance(value, VARIABLES)
        ):
            return False
        of_keras = any(packages.is_keras(kind.__module__) for kind in type(value).__mro__)
        return of_keras or (self._of_data and holds_state(value) and not is_followed(value))


def _arguments(value: Any) -> dict[str, Any]:
    """Return the attributes that are named after the arguments of the constructors that are a library's."""
    own = lookups.own_attributes(value)
    found = {name: own[key] for name in _parameters(value.__class__) for key in (f"_{name}", name) if key in own}
    if isinstance(value, kinds.Loss):
        found |= models.loss_settings(value)
    if isinstance(value, kinds.Initializer) and package_of(value) in packages.KERAS:
        found["seed"] = value.get_config().get("seed")  # only one that was passed
    if "min_delta" in found:  # Keras turns its sign in the first epoch
        found["min_delta"] = abs(found["min_delta"])
    return found


@functools.lru_cache(maxsize=512)
def _parameters(kind: Any) -> tuple[str, ...]:
    constructors = [vars(each).get("__init__") for each in kind.__mro__ if not is_followed(each)]
    names = (name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters)
    return tuple({name: None for name in names if name not in _NO_SETTINGS})


def _as_built_in(value: Any) -> Any:
    """Return Keras's tracked lists and dicts as plain ones."""
    return dict(value) if isinstance(value, Mapping) else list(value) if isinstance(value, (list, tuple)) else value
