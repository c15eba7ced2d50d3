"""The walk through all that a Python object holds. Each value gets a path that is the same in another process."""

import argparse
import collections
import functools
import random
import types
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection import lookups
from safetrain.introspection.authorship import is_users
from safetrain.introspection.bytecode import globals_in, names_in

Path = tuple[Hashable, ...]
Children = Iterable[tuple[Any, Any]]
"""What a value holds, each under its key."""

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
VARIABLES = (tf.Variable, keras.Variable)
KERAS_OWNERS = (kinds.Layer, kinds.Optimizer, kinds.Metric, keras.random.SeedGenerator, tf.random.Generator)
"""The library objects that own variables, but for `tf.Module`, whose attributes are all that it has."""
SEQUENCES = (list, tuple, collections.deque)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
CODE = (types.FunctionType, type, types.ModuleType)

# What Keras, or a fit, keeps on a callback and on a model.
_BOOKKEEPING = frozenset(
    ("_model", "params", "built", "compiled", "stop_training", "stop_evaluating", "stop_predicting")
)
_OF_ANY_CLASS = {"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__slotnames__", "_abc_impl"}
_MOST_LIBRARY_DEPTH = 4


@dataclass(slots=True)
class Slot:
    """One value that a walk has come to, and the way there."""

    path: Path
    value: Any
    parent: "Slot | None" = None
    is_entered: bool = False
    """Whether the walk went on to what the value holds."""
    checksum: int | None = None
    """The checksum of a plain value, in a walk that takes them."""

    def ancestors(self) -> Iterator["Slot"]:
        """Yield the slot of its holder, then that of the holder's holder, and so on to the root."""
        slot = self
        while slot.parent is not None:
            yield (slot := slot.parent)


class Walk:
    """A depth-first walk from one root, which enters each object once and runs none of the user's code.

    It enters containers, the user's objects and, with `into_code`, whatever the user's functions name. Of a library's
    object it finds only the random generators. A subclass overrides `children` to go elsewhere.
    """

    most_depth, most_items = 16, 4096

    def __init__(self, root: Any, *, into_code: bool = True) -> None:
        self._into_code = into_code
        self._entered: dict[int, Any] = {}
        self.slots: dict[Path, Slot] = {}
        self.visit(Slot((), root))

    def visit(self, slot: Slot) -> None:
        """Record a slot, and all that can be reached from it."""
        self.slots[slot.path] = slot
        if id(slot.value) in self._entered or len(slot.path) >= self.most_depth:
            return
        if (children := self.children(slot)) is None:
            return
        slot.is_entered = True
        # A module is entered for each function's names, and Python makes a bound method anew for each lookup.
        if not isinstance(slot.value, (types.ModuleType, types.MethodType)):
            self._entered[id(slot.value)] = slot.value
        for key, child in children:
            self.visit(Slot((*slot.path, key), child, slot))

    def children(self, slot: Slot) -> Children | None:
        """Return what a value holds, or None if it is to be taken as a whole."""
        value = slot.value
        if isinstance(value, (*lookups.PLAIN, *GENERATORS, *VARIABLES, *KERAS_OWNERS, tf.data.Dataset, tf.Tensor)):
            return None
        if isinstance(value, (dict, *SEQUENCES)):
            return self._items(value)
        if isinstance(value, functools.partial):
            return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
        if isinstance(value, types.MethodType):
            return [("__func__", value.__func__), ("__self__", value.__self__)]
        if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, GENERATORS):
            return [("__self__", value.__self__)]
        if graphs.is_traced(value):
            return [("python_function", graphs.body_of(value))]
        if isinstance(value, CODE):
            return _named_by(slot).items() if self._into_code and self.enters(slot) else None
        if slot.parent is None or isinstance(value, NAMESPACES) or self.enters(slot):
            return {**attributes(value), "__class__": type(value)}.items()
        return list(self._generators_in(value, _MOST_LIBRARY_DEPTH)) or None

    def enters(self, slot: Slot) -> bool:
        """Tell whether to look into a function, a class, a module or another object."""
        return is_users(slot.value if isinstance(slot.value, CODE) else type(slot.value))

    def _items(self, container: Any) -> Children | None:
        if len(container) > self.most_items:
            return None
        if not isinstance(container, dict):
            return list(enumerate(container))
        return list(container.items()) if checksum(list(container)) is not None else None  # a path needs plain keys

    def _generators_in(self, value: Any, depth: int) -> Iterator[tuple[Path, Any]]:
        """Yield the generators inside a library's object, such as a list of augmentations."""
        if type(value).__module__.startswith(("safetrain.", "logging")) or isinstance(value, CODE):
            return
        held = self._items(value) if isinstance(value, (dict, *SEQUENCES)) else attributes(value).items()
        for key, child in held or ():
            if has_random_state(child):
                yield (key,), child
            elif depth and not isinstance(child, (str, int, float, *KERAS_OWNERS, *VARIABLES)):
                yield from (((key, *path), found) for path, found in self._generators_in(child, depth - 1))


def has_random_state(value: Any) -> bool:
    """Tell whether a value is a random generator whose state can be read and set."""
    return issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)


def attributes(value: Any) -> dict[Any, Any]:
    """Return an object's attributes, without the records that Keras and TensorFlow keep on it."""
    found = lookups.all_attributes(value).items()
    return {name: each for name, each in found if name not in _BOOKKEEPING and not name.startswith("_self_")}


def spelled(root: str, path: Path) -> str:
    """Return a path much as the user's code would spell it."""
    words = [key for key in path if not (isinstance(key, str) and key.startswith("__"))]
    return root + "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in words)


def _named_by(slot: Slot) -> dict[Hashable, Any]:
    """Return what a function reaches without an argument, what a class defines, or what a function uses of a module."""
    code = slot.value
    if isinstance(code, types.ModuleType):
        users = (each.value for each in slot.ancestors() if isinstance(each.value, types.FunctionType))
        names = next((names_in(function.__code__) for function in users), ())
        return {name: vars(code)[name] for name in names if name in vars(code)}
    if isinstance(code, type):
        own = {name: getattr(each, "__func__", each) for name, each in vars(code).items() if name not in _OF_ANY_CLASS}
        return dict([*own.items(), ("__bases__", code.__bases__)])
    named = {name: code.__globals__[name] for name in globals_in(code.__code__) if name in code.__globals__}
    return dict([*named.items(), *lookups.closure(code).items(), ("__defaults__", code.__defaults__)])
