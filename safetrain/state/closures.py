"""What a step's body can be seen to reach before it has run: the objects that own variables, and Python values.

Checkpoints and snapshots store variables in the order of `owners`, and a run's identity has the names in `values`.
So this walk must keep finding the same things, in the same order. What it misses, `reads` finds while the step is
traced.
"""

import argparse
import collections
import functools
import inspect
import itertools
import random
import types
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import graphs, models
from safetrain._private.editions import kinds
from safetrain.state.authorship import Authorship
from safetrain.state.bytecode import Hop, paths_in
from safetrain.state.reads.lookups import MISSING, PLAIN, same
from safetrain.state.reads.watches import Place

OWNERS = (
    kinds.Layer,
    kinds.Optimizer,
    kinds.Metric,
    keras.Variable,
    keras.random.SeedGenerator,
    tf.Variable,
    tf.random.Generator,
    tf.Module,
)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

_SEQUENCES = (list, tuple, collections.deque)
_MOST_ITEMS = 256
_MOST_DEPTH = 24
_SAMPLED_ELEMENTS = 4096


class ClosureScan:
    """A walk from some named roots, through the user's own code, along the names that it loads."""

    def __init__(self, roots: Mapping[str, Any], *, ignore: Any = None) -> None:
        self.owners: dict[str, Any] = {}
        self.traced: list[Any] = []
        """The `tf.function`s that it calls."""
        self.generators: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.places: set[Place] = set()
        """Where the `values` are held."""
        self._readers: list[tuple[Callable[[], Any], Any]] = []
        self._weak = ignore
        """An object that this must not keep alive."""
        self._is_users = Authorship(roots.values()).is_users
        self._seen: dict[Any, Any] = {}
        self._words: set[str] = set()
        self._passed_around: list[tuple[str, Any]] = []
        for name, root in roots.items():
            self._visit(name, root, 0)
        self._follow_words()
        del self._seen, self._passed_around, self._weak

    def changed(self) -> bool:
        """Tell whether any value now differs from what the walk found. It is cheap enough for every call."""
        return any((now := read()) is not then and not same(now, then) for read, then in self._readers)

    def difference(self, earlier: "ClosureScan") -> tuple[str, Any, Any] | None:
        """Return the name of the first value that differs, with its earlier and its present state."""
        for name in {**earlier.values, **self.values}:
            then, now = earlier.values.get(name, MISSING), self.values.get(name, MISSING)
            if not same(now, then):
                return name, then, now
        return None

    def describe_change(self, earlier: "ClosureScan") -> str:
        name, then, now = self.difference(earlier) or ("a value", None, None)
        return f"`{name}`, which it reads from outside, keeps changing: it was {then!r:.80}, and is now {now!r:.80}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClosureScan) and self.difference(other) is None

    def _watch(self, name: str, place: Place, read: Callable[[], Any]) -> Any:
        """Read a value and remember it, once for each `place`."""
        value = read()
        # A symbolic tensor is the scratch of a trace, and the rest can't be baked in.
        unbaked = tf.is_symbolic_tensor(value) or isinstance(value, (types.ModuleType, type)) or self._is_weak(value)
        if not unbaked and place not in self.places:
            self.places.add(place)
            self._readers.append((read, value))
            _add(self.values, name, value)
        return value

    def _is_weak(self, value: Any) -> bool:
        return value is self._weak and value is not None

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, (*PLAIN, type, types.ModuleType, tf.Tensor)) or value is MISSING or depth > _MOST_DEPTH:
            return
        if inspect.ismethod(value):
            self._visit_method(name, value.__func__, value.__self__, depth)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._visit_new(name, value, depth + 1)

    def _visit_new(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, GENERATORS):
            self.generators[name] = value
        elif isinstance(value, np.ndarray):
            self._watch(f"{name}[...]", (id(value), "content", False), functools.partial(_checksum, value))
        elif isinstance(value, (*_SEQUENCES, dict, set)):
            self._visit_items(name, value, depth)
        elif isinstance(value, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self._visit(name, part, depth)
        elif isinstance(value, OWNERS):
            self._visit_owner(name, value, depth)
        elif inspect.isfunction(value) and self._is_users(value):
            self._visit_code(value, "", MISSING, depth)
        elif inspect.isroutine(value) and hasattr(value, "__self__"):
            self._visit(name, value.__self__, depth)
        elif (wrapped := self._unwrap(value)) is not None:
            self._visit(name, wrapped, depth)
        elif isinstance(value, (types.SimpleNamespace, argparse.Namespace)) or self._is_users(type(value)):
            self._visit_object(name, value, depth)

    def _visit_items(self, name: str, items: Any, depth: int) -> None:
        self._watch(f"len({name})", (id(items), len, False), items.__len__)
        if not isinstance(items, set):
            for key in list(itertools.islice(items if isinstance(items, dict) else range(len(items)), _MOST_ITEMS)):
                self._follow(name, items, [Hop("item", key)], depth)

    def _visit_owner(self, name: str, owner: Any, depth: int) -> None:
        if not self._is_weak(owner):
            _add(self.owners, name, owner)
        if isinstance(owner, kinds.Layer):
            for layer in models.all_layers(owner):
                if layer is owner or id(layer) not in self._seen:
                    self._seen[id(layer)] = layer
                    path = name if layer is owner else f"{name}.{layer.name}"
                    self._watch(
                        f"{path}.trainable",
                        (id(layer), "trainable", False),
                        functools.partial(_is_trainable, weakref.ref(layer)),
                    )
                    if self._is_users(type(layer)):
                        self._visit_object(path, layer, depth)
        elif kinds.is_module(owner) and self._is_users(type(owner)):
            self._visit_object(name, owner, depth)

    def _visit_object(self, name: str, value: Any, depth: int) -> None:
        self._passed_around.append((name, value))
        for method in ("call", "__call__"):
            if hasattr(type(value), method):
                self._visit_method(name, inspect.getattr_static(type(value), method), value, depth)

    def _visit_method(self, name: str, function: Any, owner: Any, depth: int) -> None:
        while not (inspect.isfunction(function) and self._is_users(function)):
            if (function := self._unwrap(function)) is None:
                self._visit(name, owner, depth)
                return
        if (key := (id(function), id(owner))) not in self._seen:
            self._seen[key] = function, owner
            self._visit_code(function, name, owner, depth + 1)

    def _unwrap(self, value: Any) -> Any:
        wrapped = _wrapped(value)
        body = getattr(wrapped, "__func__", wrapped)
        if graphs.is_traced(value) and inspect.isfunction(body) and self._is_users(body):
            self.traced.append(value)
        return wrapped

    def _visit_code(self, function: Any, owner_name: str, owner: Any, depth: int) -> None:
        code = function.__code__
        paths, words = paths_in(code)
        self._words |= words
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = dict(
            zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
        )
        defaults.update(function.__kwdefaults__ or {})
        for scope, root, hops in paths:
            if scope == "global":
                namespace = function.__globals__
                value = self._watch(root, (id(namespace), root, True), functools.partial(namespace.get, root, MISSING))
            elif root in cells:
                value = self._watch(root, (id(cells[root]), root, False), functools.partial(_content, cells[root]))
            elif owner is not MISSING and code.co_varnames[:1] == (root,):
                root, value = owner_name, owner
                if isinstance(owner, OWNERS):
                    self._visit(root, owner, depth)
            else:
                value = defaults.get(root, MISSING)
            self._follow(root, value, hops, depth)

    def _follow(self, name: str, value: Any, hops: Sequence[Hop], depth: int) -> None:
        for hop in hops:
            if isinstance(value, OWNERS):
                self._visit(name, value, depth)
            holder = weakref.ref(value) if self._is_weak(value) else functools.partial(_itself, value)
            if _step(holder, hop) is MISSING:
                found = inspect.getattr_static(type(value), hop.key, None) if hop.kind == "attribute" else None
                if inspect.isfunction(_wrapped(found) or found):
                    self._visit_method(name, found, value, depth)
                    return
                break
            name += f".{hop.key}" if hop.kind == "attribute" else f"[{hop.key!r}]"
            read = functools.partial(_step, holder, hop)
            is_library = isinstance(value, (types.ModuleType, type)) and not self._is_users(value)
            is_new_each_time = hop == Hop("attribute", "__dict__")
            place = id(value), hop.key, hop.kind == "item"
            value = read() if is_library or is_new_each_time else self._watch(name, place, read)
        self._visit(name, value, depth)

    def _follow_words(self) -> None:
        """An object that is passed around whole may have any attribute read that the code spells somewhere."""
        done: set[tuple[int, str]] = set()
        while fresh := [
            (name, value, word)
            for name, value in self._passed_around
            for word in self._attributes(value)
            if word in self._words and (id(value), word) not in done
        ]:
            for name, value, word in fresh:
                done.add((id(value), word))
                self._follow(name, value, [Hop("attribute", word)], 1)

    def _attributes(self, value: Any) -> list[str]:
        classes = [kind for kind in type(value).__mro__ if self._is_users(kind)]
        words = [*getattr(value, "__dict__", ()), *(word for kind in classes for word in vars(kind))]
        return [word for word in words if not word.startswith("__")]


def _add(found: dict[str, Any], name: str, value: Any) -> None:
    while name in found:  # two functions may each have their own `model`
        name += "'"
    found[name] = value


def _wrapped(value: Any) -> Any:
    """Return the function behind a property, a `tf.function` or a decorator."""
    if isinstance(value, property):
        return value.fget
    if graphs.is_traced(value):
        return graphs.body_of(value)
    return inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None


def _step(holder: Callable[[], Any], hop: Hop) -> Any:
    """Take one hop without running any of the user's code."""
    value = holder()
    if hop.kind == "item":
        if isinstance(value, dict):
            return value.get(hop.key, MISSING)
        in_range = isinstance(value, _SEQUENCES) and isinstance(hop.key, int) and -len(value) <= hop.key < len(value)
        return value[hop.key] if in_range else MISSING
    if isinstance(value, types.ModuleType):
        return getattr(value, hop.key, MISSING)
    own = getattr(value, "__dict__", {})
    if hop.key in own:
        return own[hop.key]
    shared = getattr(type(value), hop.key, MISSING)
    if isinstance(shared, types.MemberDescriptorType) or (
        isinstance(value, tuple) and hop.key in getattr(value, "_fields", ())
    ):
        return getattr(value, hop.key, MISSING)
    return MISSING if hasattr(shared, "__get__") or callable(shared) else shared


def _itself(value: Any) -> Any:
    return value


def _is_trainable(layer: Callable[[], Any]) -> Any:
    return getattr(layer(), "trainable", MISSING)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _checksum(array: np.ndarray) -> str:
    sample = array if array.size <= _SAMPLED_ELEMENTS else array.flat[:: array.size // _SAMPLED_ELEMENTS]
    return f"checksum {zlib.crc32(sample.tobytes()):08x}"
