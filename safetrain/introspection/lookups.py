"""Reads or sets an attribute, an item or a closure's variable as Python would, but runs none of the user's code."""

import collections
import contextlib
import operator
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from safetrain.introspection.authorship import is_users

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "unset"})()
CONTAINERS = (dict, list, tuple, collections.deque, set, frozenset, bytearray)

Reference = Callable[[], Any]
Lookup = Callable[[Any, Any], Any]

FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "first").first))  # type: ignore[attr-defined]


class Identity:
    """An object, such as a variable, that is compared and hashed by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} at {id(self.value):#x}>"


def reference(value: Any) -> Reference:
    """Return a function that gives `value`: a weak one, where its type allows that."""
    if type(value).__weakrefoffset__ and not isinstance(value, types.MethodType):
        return weakref.ref(value)
    return lambda: value


def same(now: Any, then: Any) -> bool:
    """Tell whether two plain values are equal and of one type, or two others are one object. NaN equals NaN."""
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


def all_attributes(value: Any) -> dict[Any, Any]:
    """Return an object's own attributes, with those in `__slots__`."""
    found = dict(own_attributes(value))
    for kind in type(value).__mro__[:-1] if hasattr(type(value), "__slots__") else ():
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not yet assigned
                    found[name] = member.__get__(value)
    return found


def users_classes(value: Any, own_packages: Collection[str]) -> list[type]:
    """Return the user's own among the classes that an object, or a class, descends from."""
    return [
        kind for kind in (value if isinstance(value, type) else type(value)).__mro__ if is_users(kind, own_packages)
    ]


def attribute_names(value: Any, own_packages: Collection[str]) -> list[str]:
    """Return the names that an object has itself or from the user's classes, without Python's special ones."""
    names = [*own_attributes(value), *(name for kind in users_classes(value, own_packages) for name in vars(kind))]
    return [name for name in names if isinstance(name, str) and not name.startswith("__")]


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
    return by_library(getattr)(value, name) if isinstance(found, FIELDS) else found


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


def closure(function: types.FunctionType) -> dict[str, Any]:
    """Return the variables of a function's closure that have been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells if (value := content(cell, name)) is not MISSING}


def defaults(function: types.FunctionType) -> dict[str, Any]:
    """Return the default of each argument that has one."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}


def put(holder: Any, key: Any, value: Any) -> bool:
    """Make `value` what `holder` has under `key`, and tell whether that could be done."""
    if isinstance(holder, types.FunctionType):
        if key in (names := holder.__code__.co_freevars):
            holder.__closure__[names.index(key)].cell_contents = value  # type: ignore[index]
        else:
            holder.__globals__[key] = value
    elif isinstance(holder, dict) or (isinstance(holder, (list, collections.deque)) and key < len(holder)):
        holder[key] = value
    elif isinstance(holder, type):
        setattr(holder, key, value)
    elif isinstance(holder, (list, tuple, collections.deque)) or not isinstance(key, str):
        return False
    else:
        object.__setattr__(holder, key, value)  # past a frozen dataclass's refusal, and Keras's tracking
    return True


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
