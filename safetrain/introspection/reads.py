"""Follows the expressions of recorded calls through the live objects, and puts a watch on each value that they read."""

import collections
import functools
import inspect
import itertools
import math
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from safetrain.introspection import lookups, watches
from safetrain.introspection.authorship import is_users
from safetrain.introspection.bytecode import CALLED_ON_EVERY_STEP, Link, with_inner_code
from safetrain.introspection.calls import RecordedCall
from safetrain.introspection.expressions import Analysis, Expression, analyse
from safetrain.introspection.lookups import MISSING, PLAIN, Lookup
from safetrain.introspection.watches import Watch, WatchKey

_WRITERS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "update"}
_CHANGERS = {*_WRITERS, "fill", "pop", "popitem", "popleft", "put", "remove", "reverse", "rotate", "setdefault", "sort"}
_ARRAY_FACTS = {"shape", "dtype", "ndim", "size", "nbytes"}
_READ_ALL_ATTRIBUTES = {"vars", "asdict", "astuple", "replace", "copy", "deepcopy"}
_ITEMS_WATCHED_SINGLY = 256
# Limits on what merely lies inside a container that was read, and may be the data set.
_MOST_UNNAMED_ITEMS = 10_000
_MOST_UNNAMED_BYTES = 1 << 20

_library_attribute, _library_item = lookups.by_library(getattr), lookups.by_library(operator.getitem)


class ReadFinder:
    """A finder of all that some calls have read. It follows each expression of each call as far as it can.

    Where the trail is lost, as when an object is returned or put in a list, that object is *loose*: all its items
    count as read, and so does each attribute whose name the code reads of something unknown.
    """

    def __init__(self, own_packages: Collection[str]) -> None:
        self.watches: dict[WatchKey, Watch] = {}
        self.codes: list[types.CodeType] = []
        """The code of the calls."""
        self.changed: list[str] = []
        """The names of the containers and arrays from outside whose methods the code calls to change them."""
        self._is_users = functools.partial(is_users, own_packages=own_packages)
        self._attribute_names = functools.partial(lookups.attribute_names, own_packages=own_packages)
        self._users_classes = functools.partial(lookups.users_classes, own_packages=own_packages)
        self._loose: dict[int, tuple[str, Any]] = {}
        self._loose_names: set[str] = set()
        self._unvisited: collections.deque[tuple[str, Any, bool]] = collections.deque()
        self._visited: dict[tuple[int, bool], Any] = {}
        self.reached: dict[int, tuple[str, Any]] = {}
        self._postponed: dict[int, list[tuple[RecordedCall, Analysis, Expression]]] = collections.defaultdict(list)
        self._received: set[tuple[int, str]] = set()
        self._spare_items = _MOST_UNNAMED_ITEMS

    def is_scratch(self, value: Any) -> bool:
        """Tell whether a value belongs to one trace, and so says nothing about the next."""
        return False

    def is_opaque(self, value: Any) -> bool:
        """Tell whether nothing inside a value can be baked into a trace."""
        return False

    def is_baked(self, array: np.ndarray) -> bool:
        """Tell whether the trace holds a constant that may be this array."""
        return False

    def functions_called_later(self) -> list[Any]:
        """Return the functions that haven't run yet, but whose results will become a part of the trace."""
        return []

    def meet(self, name: str, value: Any) -> None:
        """Watch what a library reads of an object on the way. It is called once for each."""

    def read_cells(self, name: str, frame: Any) -> None:
        """Watch a data frame or a series whose cells are read."""

    def run(self, roots: Mapping[str, Any], calls: Sequence[RecordedCall], copied_names: Iterable[str] = ()) -> None:
        """Fill `watches`. The `roots` give their names to what is read of them."""
        self._received = {(id(each()), call.code.co_name) for call in calls for each in call.values.values()}
        for name, root in roots.items():
            self.reach(name, root)
            self.let_loose(name, root)  # a caller may have put it in a list
        inner_names, self.codes = frozenset(copied_names), [call.code for call in calls]
        for call in calls:
            analysis = analyse(call.code, inner_names if call.is_copy else frozenset())
            self._loose_names |= analysis.loose_names
            for expression in analysis.expressions:
                self._read(call, analysis, expression)
        self._read_uncalled(self.functions_called_later())
        self._settle()

    def watch(self, name: str, holder: Any, lookup: Lookup, key: Any) -> Any:
        """Return a value, and watch it."""
        value, place = lookup(holder, key), (id(holder), key, lookup in (lookups.item, _library_item))
        is_fixed = isinstance(value, types.ModuleType) and not self._is_users(value)
        # A library may make a new object for each lookup.
        if not (is_fixed or place in self.watches or self.is_scratch(value)) and lookups.same(
            lookup(holder, key), value
        ):
            self.watches[place] = watches.ValueWatch(name, holder, lookup, key, value)
        return value

    def let_loose(self, name: str, value: Any, *, named: bool = True) -> None:
        """Count a value as read in unknown ways."""
        if not (isinstance(value, PLAIN) or value is MISSING or (id(value), named) in self._visited):
            self._visited[id(value), named] = value
            self._unvisited.append((name, value, named))

    def _read_uncalled(self, functions: list[Any]) -> None:
        """Watch all that these functions, and the user's functions that they name, would read if they ran."""
        done = set()
        for function in filter(self._is_users_function, functions):  # which grows as the loop goes
            if function not in done:
                done.add(function)
                code = function.__code__
                cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
                call = RecordedCall(code, function.__globals__, {}, cells)
                analysis = analyse(code, frozenset(each.co_name for each in with_inner_code(code)))
                self._loose_names |= analysis.loose_names
                functions += [self._read(call, analysis, expression) for expression in analysis.expressions]

    def _read(self, call: RecordedCall, analysis: Analysis, expression: Expression) -> Any:
        """Watch what an expression reads. Return its value, if that is certain."""
        if expression.callee in CALLED_ON_EVERY_STEP:
            return MISSING
        name, value = self._root(call, expression)
        is_certain = expression.scope != "local" or expression.root not in analysis.assigned
        if value is MISSING or not is_certain:
            self._lose_trail(call, analysis, expression.links)
        if value is MISSING:
            return MISSING
        if expression.scope == "local" and not self._may_hold(value):
            self._postponed[id(value)].append((call, analysis, expression))
            return MISSING
        for position, link in enumerate(expression.links):
            self.reach(name, value)
            if link.kind == "lookup":
                key = self._read(call, analysis, link.key)
                link = Link("item", key) if _is_key(key) else link
            if (taken := self._take(name, value, link)) is None:
                self._lose_trail(call, analysis, expression.links[position + (link.kind == "lookup") :])
                return MISSING
            name, value = taken
        self.reach(name, value)
        self._use(call, expression, name, value)
        return value if is_certain else MISSING

    def _root(self, call: RecordedCall, expression: Expression) -> tuple[str, Any]:
        root = expression.root
        if expression.scope == "global":
            return root, self.watch(root, call.namespace, lookups.item, root) if root in call.namespace else MISSING
        if expression.scope == "module":
            relative = f"{call.namespace.get('__package__')}.{root}".rstrip(".")
            return root, sys.modules.get(relative) or sys.modules.get(root, MISSING)
        if root in call.cells:
            value = self.watch(root, call.cells[root], lookups.content, root)
            self.reach(root, value)
            return root, value
        held = call.values.get(root)
        if held is None or ((value := held()) is None and isinstance(held, weakref.ref)):
            return root, MISSING
        return self.reached.get(id(value), (root,))[0], value

    def _may_hold(self, argument: Any) -> bool:
        """Tell whether a watch may refer to an argument: it can be held weakly, or is known to come from outside."""
        is_weak = isinstance(lookups.reference(argument), weakref.ref)
        return is_weak or isinstance(argument, PLAIN) or id(argument) in self.reached

    def _lose_trail(self, call: RecordedCall, analysis: Analysis, links: Sequence[Link]) -> None:
        for link in links:
            if link.kind == "attribute":
                self._loose_names.add(link.key)
            elif link.kind == "lookup":
                self._read(call, analysis, link.key)

    def reach(self, name: str, value: Any) -> None:
        """Note an object that is on the way, and its name."""
        if isinstance(value, PLAIN) or value is MISSING or id(value) in self.reached:
            return
        self.reached[id(value)] = name, value
        self.meet(name, value)
        if isinstance(value, types.MethodType):
            self.reach(name, value.__self__)
            self.reach(name, value.__func__)
        elif isinstance(value, (staticmethod, classmethod)):
            self.reach(name, value.__func__)
        elif isinstance(value, types.FunctionType) and self._is_users(value):
            for default in lookups.defaults(value).values():
                self.reach(f"{name}'s default", default)

    def _take(self, name: str, value: Any, link: Link) -> tuple[str, Any] | None:
        """Return the name and the value after one more link, or None if the trail ends here."""
        if value is MISSING or isinstance(value, PLAIN) or self.is_opaque(value):
            return name, MISSING
        is_data = isinstance(value, np.ndarray) or lookups.builtin_base(value)
        if is_data and link.kind == "attribute" and link.key in _CHANGERS:
            self.changed.append(name)
        if isinstance(value, np.ndarray):
            if link.kind != "attribute" or link.key not in _ARRAY_FACTS:
                self._watch_array(name, value, link)
            return name, MISSING
        if _is_frame(value):
            if link.kind == "attribute" and link.key in _ARRAY_FACTS:
                return f"{name}.{link.key}", self.watch(f"{name}.shape", value, _shape, "shape")
            self.read_cells(name, value)
        if link.kind == "attribute":
            return self._take_attribute(name, value, link.key)
        if link.kind == "item" and (lookup := self._item_lookup(value, link.key)):
            name = f"{name}[{link.key!r}]"
            found = self.watch(name, value, lookup, link.key)
            return None if found is MISSING else (name, found)
        if link.kind == "item" and lookups.builtin_base(value) is None:
            self._loose.setdefault(id(value), (name, value))
        else:
            self.let_loose(name, value)
        return None

    def _item_lookup(self, value: Any, key: Any) -> Lookup | None:
        method = lookups.class_attribute(type(value), "__getitem__")
        if self._is_users_function(method):
            return None
        if lookups.builtin_base(value):
            return lookups.item
        return _library_item if isinstance(value, (Mapping, Sequence)) or isinstance(key, str) else None

    def _take_attribute(self, name: str, value: Any, key: str) -> tuple[str, Any] | None:
        path, found = f"{name}.{key}", lookups.attribute(value, key)
        is_definition = isinstance(value, (type, types.ModuleType))
        if is_definition and not self._is_users(value):
            return path, found
        if found is MISSING:
            hooks = [lookups.class_attribute(type(value), hook) for hook in ("__getattr__", "__getattribute__")]
            is_users = is_definition or any(map(self._is_users_function, hooks))
            lookup = lookups.attribute if is_users else _library_attribute
            found = self.watch(path, value, lookup, key)
            return None if found is MISSING else (path, found)
        is_own = not isinstance(value, type) and key in lookups.own_attributes(value)
        if is_own or lookups.class_attribute(type(found), "__get__") is MISSING:
            return path, self.watch(path, value, lookups.attribute, key)
        # A method or a property. If it is the user's, then its call was recorded.
        self.reach(path, found)
        if any(key in vars(kind) for kind in self._users_classes(value)):
            self.watch(path, value, lookups.attribute, key)
        elif key not in _WRITERS:
            self.let_loose(name, value)
        return None

    def _use(self, call: RecordedCall, expression: Expression, name: str, value: Any) -> None:
        callee = expression.callee
        if expression.use == "unread" or (id(value), callee) in self._received or isinstance(value, PLAIN):
            return
        if callee == "len" and (isinstance(value, np.ndarray) or lookups.builtin_base(value)):
            if not isinstance(value, np.ndarray):
                self.watch(f"len({name})", value, lookups.length, len)
            return
        if callee == "len" and _is_frame(value):
            self.watch(f"{name}.shape", value, _shape, "shape")
            return
        if callee in ("getattr", "hasattr"):
            texts = (*call.code.co_consts, *(each() for each in call.values.values()))
            spelled = [text for text in texts if isinstance(text, str) and text.isidentifier()]
            if not set(spelled) & set(known := self._attribute_names(value)):
                spelled += known  # the name was worked out
            self._take_attributes(name, value, spelled)
        elif callee in _READ_ALL_ATTRIBUTES:
            self._take_attributes(name, value, self._attribute_names(value))
        self.let_loose(name, value)

    def _take_attributes(self, name: str, value: Any, keys: Iterable[str]) -> None:
        for key in keys:
            if taken := self._take(name, value, Link("attribute", key)):
                self.let_loose(*taken)

    def _is_users_function(self, value: Any) -> bool:
        return inspect.isfunction(value) and self._is_users(value)

    def _settle(self) -> None:
        """Go on until no loose object, loose name or postponed argument leads anywhere new."""
        done: set[tuple[int, Any]] = set()
        while True:
            while self._unvisited:
                self._visit(*self._unvisited.popleft())
            if ready := [key for key in self._postponed if key in self.reached]:
                for read in [read for key in ready for read in self._postponed.pop(key)]:
                    self._read(*read)
                continue
            count = len(done), len(self._loose_names), len(self.reached)
            for call, analysis, expression in [read for reads in self._postponed.values() for read in reads]:
                self._loose_names.update(link.key for link in expression.links if link.kind == "attribute")
                for link in expression.links:
                    if link.kind == "lookup" and (id(call), link) not in done:
                        done.add((id(call), link))
                        self._read(call, analysis, link.key)
            for name, value in list(self._loose.values()):
                for key in sorted(self._loose_names.intersection(self._attribute_names(value))):
                    if (id(value), key) not in done:
                        done.add((id(value), key))
                        for holder in [value, *(kind for kind in self._users_classes(value) if key in vars(kind))]:
                            self._take_attributes(name, holder, [key])  # super() reads past the nearest
            if count == (len(done), len(self._loose_names), len(self.reached)) and not self._unvisited:
                return

    def _visit(self, name: str, value: Any, named: bool) -> None:
        """Watch a loose value. It is `named` if an expression gave it, rather than a container that was read."""
        self.reach(name, value)
        if self.is_opaque(value) or (isinstance(value, (type, types.ModuleType)) and not self._is_users(value)):
            return
        if isinstance(value, np.ndarray):
            if named or value.nbytes <= _MOST_UNNAMED_BYTES or self.is_baked(value):
                self._watch_array(name, value, None)
        elif isinstance(value, functools.partial):
            keywords = [self.watch(f"{name}'s {key}", value.keywords, lookups.item, key) for key in value.keywords]
            for part in (value.func, *value.args, *keywords):
                self.reach(name, part)
                if (id(part), getattr(value.func, "__name__", "")) not in self._received:
                    self.let_loose(name, part)
        elif isinstance(value, (types.BuiltinMethodType, types.MethodType, types.MethodWrapperType)):
            if value.__name__ not in _WRITERS and not self._is_users_function(getattr(value, "__func__", None)):
                self.let_loose(name, value.__self__)
        else:
            if _is_frame(value) and (named or 8 * math.prod(value.shape) <= _MOST_UNNAMED_BYTES):
                self.read_cells(name, value)
            self._loose.setdefault(id(value), (name, value))
            self._visit_items(name, value, named)

    def _visit_items(self, name: str, value: Any, named: bool) -> None:
        keys: Any
        items: Any
        lookup: Lookup
        if (base := lookups.builtin_base(value)) is dict:
            kind = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            keys, items, lookup = kind.keys, kind.values, lookups.item
        elif base:
            keys, items, lookup = None, base.__iter__, lookups.item
        elif isinstance(value, (Mapping, Sequence)) and self._item_lookup(value, ""):
            keys, lookup = (lookups.library_keys if isinstance(value, Mapping) else None), _library_item
            items = lookups.library_values
        else:
            return
        if named or (base and base.__len__(value) <= _MOST_UNNAMED_ITEMS) or not (base or _is_long(value)):
            self._watch_items(name, value, keys, items, lookup)

    def _watch_items(self, name: str, holder: Any, keys: Any, items: Callable[[Any], Any], lookup: Lookup) -> None:
        found, base = list(items(holder)), lookups.builtin_base(holder)
        if any(map(self.is_scratch, found[:_ITEMS_WATCHED_SINGLY])):
            return
        labels = list(keys(holder)) if keys else range(len(found))
        is_plain = all(issubclass(kind, PLAIN) for kind in set(map(type, found)))
        is_single = not is_plain and len(found) <= _ITEMS_WATCHED_SINGLY and base in (dict, list, collections.deque)
        if keys and not (is_plain and base and len(found) > _ITEMS_WATCHED_SINGLY):
            self._add(holder, dict.keys, watches.ItemsWatch(f"{name}.keys()", holder, keys))
        if is_single:  # these are held weakly
            self.watch(f"len({name})", holder, lookups.length, len)
            for label in labels:
                self.watch(f"{name}[{label!r}]", holder, lookup, label)
        elif is_plain and base in (list, dict):
            self._add(holder, ..., watches.NumbersWatch(name, holder))
        elif base not in (tuple, frozenset):
            self._add(holder, ..., watches.ItemsWatch(name, holder, items))
        if not is_plain:
            most = max(self._spare_items, 0)
            self._spare_items -= len(found)
            for label, each in itertools.islice(zip(labels, found, strict=False), most):
                self.let_loose(f"{name}[{label!r}]", each, named=False)

    def _watch_array(self, name: str, array: np.ndarray, link: Link | None) -> None:
        index: tuple[Any, ...] = (...,)
        if (
            link
            and array.ndim
            and link.kind == "item"
            and type(link.key) is int
            and -len(array) <= link.key < len(array)
        ):
            index = link.key, ...
        elif link and array.ndim and link.kind == "slice" and all(type(each) in (int, type(None)) for each in link.key):
            index = slice(*link.key), ...
        if (id(array), (repr(index),), False) not in self.watches:
            self._add(array, (repr(index),), watches.array_watch(f"{name}[...]", array, index))

    def _add(self, holder: Any, what: Any, watch: Watch | None) -> None:
        if watch and (isinstance(holder, np.ndarray) or not watch.differs()):  # a library may make new items each time
            self.watches.setdefault((id(holder), what, False), watch)


def _is_frame(value: Any) -> bool:
    return any(kind.__name__ in ("DataFrame", "Series") and "equals" in dir(kind) for kind in type(value).__mro__)


def _shape(frame: Any, _: Any) -> str:
    return str(frame.shape)


def _is_long(container: Any) -> bool:
    """Tell whether a library's container is too long to watch, as it may read a file for each item."""
    count = lookups.by_library(lambda each, _: len(each))(container, None)
    return count is MISSING or count > _ITEMS_WATCHED_SINGLY


def _is_key(value: Any) -> bool:
    return all(map(_is_key, value)) if type(value) is tuple else isinstance(value, PLAIN)
