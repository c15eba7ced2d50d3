"""Measures the bytes that each of the program's names keeps alive. Two such tables show which holder has grown."""

import collections
import ctypes
import dataclasses
import functools
import gc
import math
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from safetrain._private import counters
from safetrain.introspection.authorship import is_users

OP_BYTES = 6000  # what one op of a graph costs in Python and C++ together, roughly

_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
_LRU_CACHE = type(functools.lru_cache(len))
_TRANSPARENT = frozenset({"builtins", "numpy", "datetime", "decimal", "_thread", "itertools", "_struct", "re"})
_MAX_OBJECTS = 300_000
_MAX_ITEMS = 256  # of a longer container, an even sample stands for the rest
_MAX_NAMED_ITEMS = 32
_MAX_NAMED_DEPTH = 8
_NEW_NAME = "\n"  # in a path: what follows is a name of its own, such as a variable of a closure


@dataclasses.dataclass(slots=True)
class Holder:
    """An object that has a name, with the size of all that was first reached through it."""

    parent: "Holder | None"
    path: str
    identity: int
    kind: type
    depth: int
    length: int | None = None
    max_length: int | None = None
    nbytes: float = 0
    opaque: float = 0  # objects of native libraries, whose size can't be read

    @property
    def name(self) -> str:
        return self.path.rpartition(_NEW_NAME)[2]


class SizeWalk:
    """A walk over Python objects that adds up their sizes, and runs none of their code.

    It goes breadth first, so that each object counts once, under its shortest name.
    """

    def __init__(self) -> None:
        self.table: dict[str, Holder] = {}
        self.files: list[str] = []
        self._seen: dict[int, object] = {}
        self._queue: collections.deque[tuple[object, Holder | None, str | None, float]] = collections.deque()
        self._tf = {name: counters.tf_class(name) for name in ("EagerTensor", "BaseResourceVariable", "Graph")}
        self._graph_parts = counters.tf_class("Operation"), counters.tf_class("SymbolicTensor")

    def add_names(self, scope: str, names: dict[str, Any]) -> None:
        """Queue the variables of a module or a frame."""
        if id(names) not in self._seen:
            self._seen[id(names)] = names
            self.files.append(scope.partition(_NEW_NAME)[0])
            for name, value in reversed(list(names.items())):
                if isinstance(name, str) and not name.startswith("__"):
                    self._queue.appendleft((value, None, f"{scope}{_NEW_NAME}{name}", 1))

    def skip(self, objects: Iterable[object]) -> None:
        self._seen.update((id(item), item) for item in objects)

    def measure(self, name: str, root: object) -> Holder:
        """Walk whatever is queued, and then `root`. Return the holder of what only `root` keeps alive."""
        self._queue.append((root, None, name, 1))
        first, budget = len(self.table), _MAX_OBJECTS
        while self._queue and (budget := budget - 1):
            self._visit(*self._queue.popleft())
        self._queue.clear()
        for holder in reversed(list(self.table.values())[first:]):
            if holder.parent is not None:
                holder.parent.nbytes += holder.nbytes
                holder.parent.opaque += holder.opaque
        return self.table.get(name) or Holder(None, name, id(root), type(root), 0)

    def _visit(self, item: Any, holder: Holder | None, label: str | None, weight: float) -> None:
        if id(item) in self._seen:
            return
        self._seen[id(item)] = item
        named = label is not None and (holder is None or holder.depth < _MAX_NAMED_DEPTH)
        if named:
            path, depth = (f"{holder.path}{label}", holder.depth + 1) if holder else (str(label), 0)
            # Two threads that run one function have the same names, and share an entry.
            holder = self.table.setdefault(path, Holder(holder, path, id(item), type(item), depth, *_lengths(item)))
        assert holder is not None
        nbytes = self._own_bytes(item)
        holder.nbytes += weight * (nbytes or 0)
        holder.opaque += weight * (nbytes is None)
        children, share = self._children(item)
        for child_label, child in children:
            # Numbers are too many to name, and never grow.
            keep_label = named and not issubclass(type(child), int | float | None)
            self._queue.append((child, holder, child_label if keep_label else None, weight * share))

    def _own_bytes(self, item: Any) -> int | None:
        """Return an object's size without its children, or None for a native object of unknown size."""
        kind = type(item)
        if issubclass(kind, self._tf["EagerTensor"]):
            nbytes = counters.tensor_bytes(item)
            return None if nbytes is None else nbytes + 600
        if issubclass(kind, self._tf["Graph"]):
            return graph_bytes(item)
        if issubclass(kind, ctypes.Array):
            return ctypes.sizeof(item)
        if _is_array(kind):
            return sys.getsizeof(item) if item.base is None or _is_array(type(item.base)) else _borrowed_bytes(item)
        if type(getattr(kind, "__sizeof__", None)) is types.FunctionType:
            return 64  # its own answer, like that of pandas, would count its parts twice
        if gc.is_tracked(item) or str(kind.__module__).partition(".")[0] in _TRANSPARENT:
            return sys.getsizeof(item, 64)
        return None

    def _children(self, item: Any) -> tuple[Iterable[tuple[str | None, object]], float]:
        """Return what an object refers to, with labels, and how many children each stands for."""
        kind = type(item)
        if issubclass(kind, _CONTAINERS):
            return _items(item)
        if issubclass(kind, types.ModuleType | type | types.FunctionType):
            return self._code_children(item), 1
        if issubclass(kind, self._tf["EagerTensor"]) or kind in (types.FrameType, types.CodeType):
            return (), 1
        if _is_array(kind):
            return [(None, item.base)] * _is_array(type(item.base)), 1
        if issubclass(kind, self._tf["BaseResourceVariable"]):
            return [(None, counters.variable_handle(item))], 1
        if issubclass(kind, self._tf["Graph"]):
            return [(None, child) for child in counters.held_by_graph(item)], 1
        if issubclass(kind, self._graph_parts):
            return [(None, item.graph)], 1
        if kind is types.MethodType:
            return [(f"{_NEW_NAME}self", item.__self__), ("", item.__func__)], 1
        named = [(f".{name}", value) for name, value in attributes(item)]
        self._seen[id(_namespace(item))] = _namespace(item)
        return [*named, *((None, child) for child in gc.get_referents(item))], 1

    def _code_children(self, item: Any) -> Iterator[tuple[str | None, object]]:
        """Yield the children of a function, or of the user's class, and queue the globals of the user's modules."""
        if type(item) is types.FunctionType:
            if is_users(item.__code__.co_filename) and is_users(item.__globals__.get("__file__") or ""):
                self.add_names(item.__code__.co_filename, item.__globals__)
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                yield from ((f"{_NEW_NAME}{name}", value) for value in gc.get_referents(cell))
            yield ".__defaults__", item.__defaults__
            yield from ((f".{name}", value) for name, value in attributes(item))
        elif issubclass(type(item), type):
            home = _namespace(item).get("__module__")
            if type(home) is str and (home not in sys.modules or file_of(sys.modules[home])):
                yield from ((f"{_NEW_NAME}{item.__name__}.{name}", value) for name, value in attributes(item))
        elif file := file_of(item):
            self.add_names(file, _namespace(item))


def graph_bytes(graph: Any) -> int:
    return sum(OP_BYTES + counters.constant_bytes(op) for op in graph.get_operations())


def file_of(module: object) -> str | None:
    """Return a module's file, if the module is the user's."""
    names = _namespace(module)
    file = names.get("__file__") or ("<string>" if names.get("__name__") == "__main__" else None)
    return file if isinstance(file, str) and is_users(file) else None


def attributes(item: object) -> list[tuple[str, Any]]:
    return list(_namespace(item).items())


def _namespace(item: object) -> Any:
    if issubclass(type(item), type):
        return type.__getattribute__(item, "__dict__")
    try:
        names = object.__getattribute__(item, "__dict__")
    except Exception:  # it has none, or it is a proxy that makes one up
        return {}
    return names if type(names) is dict else {}


def length(container: Any) -> int:
    return _builtin_base(container).__len__(container)


def _builtin_base(container: Any) -> Any:
    """Return the class to read a container through, so that no method of the user's subclass runs."""
    return next(base for base in _CONTAINERS if issubclass(type(container), base))


def _lengths(item: Any) -> tuple[int | None, int | None]:
    if type(item) is _LRU_CACHE:
        return item.cache_info().currsize, item.cache_info().maxsize
    if not issubclass(type(item), _CONTAINERS):
        return None, None
    return length(item), item.maxlen if issubclass(type(item), collections.deque) else None


def _items(container: Any) -> tuple[list[tuple[str | None, object]], float]:
    base = _builtin_base(container)
    is_dict = base is dict
    items = list(dict.items(container) if is_dict else base.__iter__(container))
    sample = items[:: math.ceil(len(items) / _MAX_ITEMS) or 1]
    pairs = sample if is_dict else list(enumerate(sample))
    few = len(items) <= _MAX_NAMED_ITEMS and base in (dict, list, tuple)
    children: list[tuple[str | None, object]] = [
        (f"[{key!r:.40}]" if few and type(key) in (str, int) else None, value) for key, value in pairs
    ]
    if is_dict:
        children += [(None, key) for key, _ in pairs]
    return children, len(items) / len(sample) if sample else 1


def _is_array(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _borrowed_bytes(array: Any) -> int:
    """Return the bytes of an array that views another object's buffer, such as a tensor's. A mapped file counts 0."""
    return 0 if type(array.base).__name__ == "mmap" else array.nbytes
