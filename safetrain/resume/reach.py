"""The Python values that can be reached from an object, each by a path that is the same in another process.

The walk runs none of the user's code. It enters the user's objects, and of a library's it finds only the generators.
"""

import argparse
import collections
import contextlib
import dis
import functools
import random
import types
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from safetrain._private import graphs, models
from safetrain._private.editions import kinds
from safetrain.data.digests import checksum
from safetrain.state.authorship import Authorship
from safetrain.state.closures import GENERATORS
from safetrain.state.variables import raw, variables_of

Path = tuple[Hashable, ...]

VARIABLES = (tf.Variable, keras.Variable)
_OWNERS = (kinds.Layer, kinds.Optimizer, kinds.Metric, keras.random.SeedGenerator, tf.random.Generator)
_SEQUENCES = (list, tuple, collections.deque)
_CODE = (types.FunctionType, type, types.ModuleType)
# What Keras, or a fit, keeps on a callback and on a model.
_BOOKKEEPING = {
    "_model",
    "params",
    "built",
    "compiled",
    "history",
    "stop_training",
    "stop_evaluating",
    "stop_predicting",
}
_OF_ANY_CLASS = {"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__slotnames__", "_abc_impl"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_MOST_DEPTH, _MOST_LIBRARY_DEPTH, _MOST_ITEMS = 16, 4, 4096

_is_users = Authorship(()).is_users


class Slot(NamedTuple):
    """One value, and where it is held."""

    path: Path
    holder: Any
    value: Any
    checksum: int | None
    """That of a plain value; None for any other."""
    is_entered: bool
    """Whether the walk goes on to what the value holds."""
    is_outer: bool
    """Whether it was reached through code, as a global or a closure's variable is, and not through attributes alone."""


class Reach:
    """A walk from one root.

    Args:
        tracked: The ids of the variables, and of their owners, that a checkpoint holds already.
        into_code: Whether to follow the names in the user's functions.
        into_layers: Whether to look at the attributes of tracked layers.
    """

    def __init__(self, root: Any, tracked: Collection[int], *, into_code: bool, into_layers: bool = False) -> None:
        self._root, self._tracked, self._into_code, self._into_layers = root, tracked, into_code, into_layers
        self._seen: set[int] = set()
        self.slots: dict[Path, Slot] = {}
        self._visit((), None, root, is_outer=False, words=())

    def _visit(self, path: Path, holder: Any, value: Any, *, is_outer: bool, words: Collection[str]) -> None:
        if isinstance(value, VARIABLES) and id(raw(value)) in self._tracked:
            return  # reading one may be a collective
        if (plain := checksum(value) if path else None) is not None:
            self.slots[path] = Slot(path, holder, value, plain, False, is_outer)
            return
        is_new = id(value) not in self._seen and len(path) < _MOST_DEPTH
        children = self._children(value, words) if is_new else None
        self.slots[path] = Slot(path, holder, value, None, children is not None, is_outer)
        if children is None:
            return
        if not isinstance(value, (types.ModuleType, types.MethodType)):
            self._seen.add(id(value))
        words = names_in(value.__code__) if isinstance(value, types.FunctionType) else words
        for key, child in children.items():
            self._visit((*path, key), value, child, is_outer=is_outer or isinstance(value, _CODE), words=words)

    def _children(self, value: Any, words: Collection[str]) -> dict[Hashable, Any] | None:
        """Return what a value holds, or None if it is to be taken as a whole."""
        if isinstance(value, (*GENERATORS, *VARIABLES, tf.data.Dataset, tf.Tensor)):
            return None
        if isinstance(value, _OWNERS):
            return self._of_owner(value)
        if isinstance(value, (dict, *_SEQUENCES)):
            return _items(value)
        if isinstance(value, functools.partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, types.MethodType):
            return {"__func__": value.__func__, "__self__": value.__self__}
        if graphs.is_traced(value):
            return {"python_function": graphs.body_of(value)}
        if isinstance(value, _CODE):
            return _named_by(value, words) if self._into_code and _is_users(value) else None
        if value is self._root or isinstance(value, _NAMESPACES) or _is_users(type(value)):
            return {**_attributes(value), "__class__": type(value)}
        return dict(_generators_in(value, _MOST_LIBRARY_DEPTH)) or None

    def _of_owner(self, owner: Any) -> dict[Hashable, Any] | None:
        if id(owner) not in self._tracked:
            return dict(enumerate(variables_of(owner)))
        if not (self._into_layers and isinstance(owner, kinds.Layer)):
            return None
        is_users = _is_users(type(owner))
        own = {
            name: value
            for name, value in _attributes(owner).items()
            if name[0] != "_" and (isinstance(value, (int, float)) or (is_users and _is_setting(name, value)))
        }
        return {**own, **dict(enumerate(models.direct_sublayers(owner))), "__class__": type(owner)}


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
    elif isinstance(holder, _SEQUENCES) or not isinstance(key, str):
        return False
    else:
        object.__setattr__(holder, key, value)  # past a frozen dataclass's refusal, and Keras's tracking
    return True


def instructions_in(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions_in(constant)


@functools.lru_cache(maxsize=512)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in names_in(constant))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@functools.lru_cache(maxsize=512)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    return tuple({each.argval: None for each in instructions_in(code) if each.opname.endswith("_GLOBAL")})


def _items(container: Any) -> dict[Hashable, Any] | None:
    if len(container) > _MOST_ITEMS:
        return None
    if not isinstance(container, dict):
        return dict(enumerate(container))
    return dict(container) if checksum(list(container)) is not None else None


def _named_by(code: Any, words: Collection[str]) -> dict[Hashable, Any]:
    if isinstance(code, types.ModuleType):
        return {name: vars(code)[name] for name in words if name in vars(code)}
    if isinstance(code, type):
        own: dict[Hashable, Any] = {
            name: getattr(each, "__func__", each) for name, each in vars(code).items() if name not in _OF_ANY_CLASS
        }
        return {**own, "__bases__": code.__bases__}
    found: dict[Hashable, Any] = {
        name: code.__globals__[name] for name in _globals_in(code.__code__) if name in code.__globals__
    }
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return {**found, "__defaults__": code.__defaults__}


def _attributes(value: Any) -> dict[Any, Any]:
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__[:-1] if hasattr(type(value), "__slots__") else ():
        for name, member in vars(kind).items():
            with contextlib.suppress(AttributeError):
                found |= {name: member.__get__(value)} if isinstance(member, types.MemberDescriptorType) else {}
    return {name: each for name, each in found.items() if name not in _BOOKKEEPING and not name.startswith("_self_")}


def _is_setting(name: str, value: Any) -> bool:
    """Of a layer's attributes, leave out those that `compile` and tracing set."""
    is_set_by_keras = name in ("loss", "optimizer") or name.endswith("_function")
    return not (is_set_by_keras or isinstance(value, (*_OWNERS, *VARIABLES)) or tf.is_symbolic_tensor(value))


def _generators_in(value: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    """Yield the generators inside a library's object, such as a list of augmentations."""
    if type(value).__module__.startswith(("safetrain.", "logging")) or isinstance(value, _CODE):
        return
    held = (_items(value) if isinstance(value, (dict, *_SEQUENCES)) else _attributes(value)) or {}
    for key, child in held.items():
        if isinstance(child, GENERATORS) and not isinstance(child, random.SystemRandom):
            yield (key,), child
        elif depth and not isinstance(child, (str, int, float, *_OWNERS, *VARIABLES)):
            yield from (((key, *path), found) for path, found in _generators_in(child, depth - 1))
