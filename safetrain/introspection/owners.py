"""Finds what a step's code can be seen to use before it has run: the owners of variables, and Python values.

Checkpoints and snapshots store variables in the order of `owners`, and a run's identity has the names in `values`.
So this scan must keep finding the same things, in the same order.
"""

import functools
import inspect
import itertools
import types
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs, models
from safetrain._private.editions import kinds
from safetrain.introspection import lookups
from safetrain.introspection.authorship import is_users, packages_of
from safetrain.introspection.bytecode import Link, loads_in, names_in, with_inner_code
from safetrain.introspection.lookups import MISSING, PLAIN, same
from safetrain.introspection.walk import (
    GENERATORS,
    KERAS_OWNERS,
    NAMESPACES,
    SEQUENCES,
    VARIABLES,
    Children,
    Slot,
    Walk,
)

OWNERS = (*KERAS_OWNERS, *VARIABLES, tf.Module)
_SAMPLED_ELEMENTS = 4096

Named = Iterator[tuple[str, Any]]


class OwnerScan(Walk):
    """A walk from some named roots that goes only where the user's code leads, in the order in which that loads names.

    The last key of each path is the value's whole name, such as "self.encoder".
    """

    most_depth, most_items = 26, 256

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.owners: dict[str, Any] = {}
        self.traced: list[Any] = []
        """The user's `tf.function`s."""
        self.generators: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        """The values on the way, with the lengths of containers and the checksums of arrays."""
        self._own_packages = packages_of(roots.values())
        self._places: set[tuple[int, Any]] = set()
        self._methods: set[tuple[int, int]] = set()
        self._spelled_names: set[str] = set()
        self._passed_whole: list[tuple[str, Any]] = []
        super().__init__(roots)
        self.slots.clear()

    def first_difference(self, earlier: "OwnerScan") -> str | None:
        """Return the name of the first value that isn't what an earlier scan found."""
        names = {**earlier.values, **self.values}
        return next((n for n in names if not same(self.values.get(n, MISSING), earlier.values.get(n, MISSING))), None)

    def children(self, slot: Slot) -> Children | None:
        if not slot.path:
            return itertools.chain(slot.value.items(), self._spelled_attributes())
        name, value = str(slot.path[-1]), slot.value
        if isinstance(value, (*PLAIN, type, types.ModuleType, tf.Tensor)) or value is MISSING:
            return None
        if inspect.ismethod(value):
            return self._of_method(name, value.__func__, value.__self__)
        return self._of_object(name, value)

    def _of_object(self, name: str, value: Any) -> Named:
        if isinstance(value, GENERATORS):
            self.generators[name] = value
        elif isinstance(value, np.ndarray):
            self._note(f"{name}[...]", value, ..., _checksum(value))
        elif isinstance(value, (*SEQUENCES, dict, set)):
            self._note(f"len({name})", value, len, len(value))
            keys = value if isinstance(value, dict) else () if isinstance(value, set) else range(len(value))
            for key in list(itertools.islice(keys, self.most_items)):
                yield from self._follow(name, value, [Link("item", key)])
        elif isinstance(value, functools.partial):
            yield from ((name, part) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, OWNERS):
            yield from self._of_owner(name, value)
        elif self._is_users_function(value):
            yield from self._of_code(value, "", MISSING)
        elif inspect.isroutine(value) and hasattr(value, "__self__"):
            yield name, value.__self__
        elif (wrapped := self._unwrap(value)) is not None:
            yield name, wrapped
        elif isinstance(value, NAMESPACES) or self._is_users(type(value)):
            yield from self._of_users_object(name, value)

    def _of_owner(self, name: str, owner: Any) -> Named:
        _add(self.owners, name, owner)
        if isinstance(owner, kinds.Layer):
            for layer in models.all_layers(owner):
                if layer is owner or id(layer) not in self._entered:
                    self._entered[id(layer)] = layer
                    path = name if layer is owner else f"{name}.{layer.name}"
                    self._note(f"{path}.trainable", layer, Link("attribute", "trainable"), layer.trainable)
                    if self._is_users(type(layer)):
                        yield from self._of_users_object(path, layer)
        elif kinds.is_module(owner) and self._is_users(type(owner)):
            yield from self._of_users_object(name, owner)

    def _of_users_object(self, name: str, value: Any) -> Named:
        self._passed_whole.append((name, value))
        for method in ("call", "__call__"):
            if hasattr(type(value), method):
                yield from self._of_method(name, inspect.getattr_static(type(value), method), value)

    def _of_method(self, name: str, function: Any, owner: Any) -> Named:
        while not self._is_users_function(function):
            if (function := self._unwrap(function)) is None:
                yield name, owner
                return
        if (key := (id(function), id(owner))) not in self._methods:
            self._methods.add(key)
            yield from self._of_code(function, name, owner)

    def _of_code(self, function: Any, owner_name: str, owner: Any) -> Named:
        code, defaults = function.__code__, lookups.defaults(function)
        self._spelled_names.update(_possible_attributes(code))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for scope, root, links in loads_in(code):
            if scope == "global":
                namespace = function.__globals__
                value = self._note(root, namespace, Link("item", root), namespace.get(root, MISSING))
            elif root in cells:
                value = self._note(root, cells[root], root, lookups.content(cells[root], root))
            elif owner is not MISSING and code.co_varnames[:1] == (root,):
                root, value = owner_name, owner
                if isinstance(owner, OWNERS):
                    yield root, owner
            else:
                value = defaults.get(root, MISSING)
            yield from self._follow(root, value, links)

    def _follow(self, name: str, value: Any, links: Sequence[Link]) -> Named:
        """Yield the owners along a chain of links, and the value at which it ends."""
        for link in links:
            if isinstance(value, OWNERS):
                yield name, value
            if (found := _data_at(value, link)) is MISSING:
                method = inspect.getattr_static(type(value), link.key, None) if link.kind == "attribute" else None
                if inspect.isfunction(_wrapped(method) or method):
                    yield from self._of_method(name, method, value)
                    return
                break
            name += f".{link.key}" if link.kind == "attribute" else f"[{link.key!r}]"
            is_library = isinstance(value, (types.ModuleType, type)) and not self._is_users(value)
            is_new_each_time = link == Link("attribute", "__dict__")
            value = found if is_library or is_new_each_time else self._note(name, value, link, found)
        yield name, value

    def _spelled_attributes(self) -> Named:
        """Yield, of each object that is passed around whole, the attributes whose names the code spells anywhere."""
        done: set[tuple[int, str]] = set()
        while fresh := [
            (name, value, attribute)
            for name, value in self._passed_whole
            for attribute in lookups.attribute_names(value, self._own_packages)
            if attribute in self._spelled_names and (id(value), attribute) not in done
        ]:
            for name, value, attribute in fresh:
                done.add((id(value), attribute))
                yield from self._follow(name, value, [Link("attribute", attribute)])

    def _note(self, name: str, holder: Any, key: Any, value: Any) -> Any:
        """Add a value to `values`, once for each place, and return it."""
        # A symbolic tensor is the scratch of a trace, and the rest can't be baked in.
        is_unbaked = tf.is_symbolic_tensor(value) or isinstance(value, (types.ModuleType, type))
        if not is_unbaked and (id(holder), key) not in self._places:
            self._places.add((id(holder), key))
            _add(self.values, name, value)
        return value

    def _unwrap(self, value: Any) -> Any:
        wrapped = _wrapped(value)
        if graphs.is_traced(value) and self._is_users_function(getattr(wrapped, "__func__", wrapped)):
            self.traced.append(value)
        return wrapped

    def _is_users(self, code: Any) -> bool:
        return is_users(code, self._own_packages)

    def _is_users_function(self, value: Any) -> bool:
        return inspect.isfunction(value) and self._is_users(value)


def _add(found: dict[str, Any], name: str, value: Any) -> None:
    while name in found:  # two functions may each have their own `model`
        name += "'"
    found[name] = value


@functools.lru_cache(maxsize=256)
def _possible_attributes(code: types.CodeType) -> frozenset[str]:
    """Return the names that some code may read as attributes: those that it mentions, and its text for `getattr`."""
    by_text = [each for each in with_inner_code(code) if {"getattr", "hasattr"} & set(each.co_names)]
    return frozenset([*names_in(code), *(text for each in by_text for text in each.co_consts if isinstance(text, str))])


def _wrapped(value: Any) -> Any:
    """Return the function behind a property, a `tf.function` or a decorator."""
    if isinstance(value, property):
        return value.fget
    if graphs.is_traced(value):
        return graphs.body_of(value)
    return inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None


def _data_at(value: Any, link: Link) -> Any:
    """Return an item or a data attribute; or MISSING for what only running code would give, such as a method."""
    if link.kind == "item":
        if not isinstance(value, (dict, *SEQUENCES)):
            return MISSING
        return lookups.item(getattr(value, "__wrapped__", value), link.key)  # a tf.Module holds a dict in a proxy
    if isinstance(value, types.ModuleType):
        return getattr(value, link.key, MISSING)
    if link.key in (own := getattr(value, "__dict__", {})):
        return own[link.key]
    shared = getattr(type(value), link.key, MISSING)
    if isinstance(shared, lookups.FIELDS):
        return getattr(value, link.key, MISSING)
    return MISSING if hasattr(shared, "__get__") or callable(shared) else shared


def _checksum(array: np.ndarray) -> str:
    sample = array if array.size <= _SAMPLED_ELEMENTS else array.flat[:: array.size // _SAMPLED_ELEMENTS]
    return f"checksum {zlib.crc32(sample.tobytes()):08x}"
