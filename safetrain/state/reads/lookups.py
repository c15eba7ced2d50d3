"""Reads an attribute or an item as Python would, but without running any of the user's code."""

import collections
import operator
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "unset"})()
CONTAINERS = (dict, list, tuple, collections.deque, set, frozenset, bytearray)

Reference = Callable[[], Any]
Lookup = Callable[[Any, Any], Any]

_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "first").first))  # type: ignore[attr-defined]


def reference(value: Any) -> Reference:
    """Return a function that gives `value`: a weak one, where its type allows that."""
    if type(value).__weakrefoffset__ and not isinstance(value, types.MethodType):
        return weakref.ref(value)
    return lambda: value


def same(now: Any, then: Any) -> bool:
    if isinstance(now, PLAIN):
        return type(now) is type(then) and bool(now == then or (now != now and then != then))
    return now is then


def builtin_base(value: Any) -> Any:
    """Return the built-in container that a value's class extends, if any."""
    return next((kind for kind in CONTAINERS if issubclass(type(value), kind)), None)


def own_attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    except (AttributeError, TypeError):
        return {}


def class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def attribute(value: Any, name: str) -> Any:
    """Return an attribute's value. A method or a property comes as the class holds it."""
    if isinstance(value, type):
        found = class_attribute(value, name)
        return class_attribute(type(value), name) if found is MISSING else found
    if name in (own := own_attributes(value)):
        return own[name]
    if name in ("__dict__", "__class__"):
        return own if name == "__dict__" else type(value)
    found = class_attribute(type(value), name)
    return by_library(getattr)(value, name) if isinstance(found, _FIELDS) else found


def item(container: Any, key: Any) -> Any:
    """Return an item of a built-in container, whatever a subclass has overridden."""
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    try:
        return builtin_base(container).__getitem__(container, key)
    except (AttributeError, IndexError, TypeError):
        return MISSING


def content(cell: types.CellType, _: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def length(container: Any, _: Any) -> int:
    return builtin_base(container).__len__(container)


def library_keys(container: Any) -> list[Any]:
    """Return what iterating over a library's container gives; nothing if that fails, as for a closed file."""
    try:
        return list(container)
    except Exception:
        return []


def library_values(container: Any) -> list[Any]:
    keys = library_keys(container)
    return [by_library(operator.getitem)(container, key) for key in keys] if isinstance(container, Mapping) else keys


def by_library(lookup: Lookup) -> Lookup:
    """Wrap a lookup that a library's class answers, and that may fail in any way."""

    def careful(value: Any, key: Any) -> Any:
        try:
            return lookup(value, key)
        except Exception:
            return MISSING

    return careful
