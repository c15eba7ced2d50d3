"""Finds the code that some objects would run, and the values that it reads, without running any of it."""

import datetime
import functools
import inspect
import os
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs, models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection import lookups
from safetrain.introspection.bytecode import (
    CALLED_ON_EVERY_STEP,
    Link,
    Op,
    instructions,
    names_in,
    with_inner_code,
    without_prints,
)
from safetrain.introspection.calls import RecordedCall
from safetrain.introspection.expressions import Expression, analyse
from safetrain.introspection.libraries import holds_state, is_followed, package_of
from safetrain.introspection.lookups import MISSING, PLAIN, Lookup
from safetrain.introspection.reads import ReadFinder
from safetrain.introspection.walk import KERAS_OWNERS, NAMESPACES, VARIABLES

_MOST_FUNCTIONS, _MOST_ITEMS = 400, 4096
# Python calls these without the code naming them.
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "__len__", "__iter__", "__next__", "__enter__", "__exit__")
_KEPT_BY_KERAS = ("name", "built", "history", "stop_training", "optimizer", "loss", "compiled")
_TAKE_ALL_ITEMS = ("dict", "list", "sorted", "sum", "min", "max", "zip", "enumerate", "iter", "")


class Uses(ReadFinder):
    """All that some hooks may read, in every branch, and through every function of the user's or a helper's they name.

    Call `add` for each root, and then `follow`. A statement that only prints reads nothing.

    Args:
        model: What a callback's `self.model` is.
        with_exits: Whether to count the statements that only end the run, which can't change its result.
    """

    def __init__(self, model: Any = None, *, with_exits: bool = False) -> None:
        super().__init__(())
        self.functions: list[tuple[str, types.CodeType]] = []
        """The code that may run, by name and without its prints."""
        self.values: list[tuple[str, Any]] = []
        """The plain values, arrays and variables that it reads, by name."""
        self.expressions: list[Expression] = []
        self.names: set[str] = set()
        """The attributes and the globals that it mentions."""
        self.texts: set[str] = set()
        """The text that it spells out."""
        self.assigned: set[str] = set()
        """The attributes, the globals and the variables of enclosing functions that it assigns to."""
        self.filled: set[int] = set()
        """The ids of the containers in which it assigns an item."""
        self._model, self._with_exits = model, with_exits
        self._noted: dict[Any, Any] = {}
        self._followed: set[tuple[int, int]] = set()
        self._passed_dicts: list[tuple[str, dict[str, Any]]] = []

    def add(self, name: str, root: Any, methods: Iterable[str] | None = None) -> None:
        """Count an object's `methods` as called; without any, the object itself as called or read."""
        self.reach(name, root)
        if methods is None:
            self.let_loose(name, root)
        else:
            self._take_attributes(name, root, methods)

    def follow(self) -> None:
        self._settle()
        while len(self.functions) < _MOST_FUNCTIONS and (self._read_new_calls() or self._read_passed_dicts()):
            self._settle()

    # What `ReadFinder` would watch is only noted

    def watch(self, name: str, holder: Any, lookup: Lookup, key: Any) -> Any:
        value = lookup(holder, key)
        if isinstance(value, PLAIN) and _is_a_setting(holder, key):
            self._note(name, value, (id(holder), key), holder)
        return value

    def is_opaque(self, value: Any) -> bool:
        return isinstance(value, (tf.Tensor, *VARIABLES)) or is_array_like(value)

    def meet(self, name: str, value: Any) -> None:
        if self.is_opaque(value) or isinstance(value, (os.PathLike, datetime.date, datetime.timedelta)):
            self._note(name, value, id(value), value)
        elif isinstance(value, kinds.Layer):
            for layer in filter(is_followed, models.all_layers(value)):  # `layers` and `get_layer` hand it out
                self.let_loose(name if layer is value else type(layer).__name__, layer)
        elif graphs.is_traced(value):
            self.let_loose(name, graphs.body_of(value))
        elif inspect.isgenerator(value) and value.gi_frame:
            self._of_generator(name, value)
        elif callable(value) and not is_followed(value) and not inspect.ismethod(value):
            self.let_loose(name, lookups.own_attributes(value).get("__wrapped__"))  # as behind functools.cache
        elif inspect.isfunction(value):
            for key, default in lookups.defaults(value).items():
                if isinstance(default, PLAIN):
                    self._note(key, default, (id(value), key), value)

    def _watch_array(self, name: str, array: np.ndarray, link: Link | None) -> None:
        self._note(name, array, id(array), array)

    def _watch_items(self, name: str, holder: Any, keys: Any, items: Callable[[Any], Any], lookup: Lookup) -> None:
        found = list(items(holder))
        if len(found) > _MOST_ITEMS or checksum(found, 0) is not None or _are_paths(found):
            is_plain = checksum(holder, 0) is not None
            plain = holder if is_plain else dict(zip(keys(holder), found, strict=False)) if keys else found
            self._note(name, plain, id(holder), holder)
            found = [] if checksum(found, 0) is not None else found[:1]
        for label, each in zip(keys(holder) if keys else range(len(found)), found, strict=False):
            shown = f"{name}[{label if isinstance(label, PLAIN) else ...!r}]"
            if isinstance(each, PLAIN):
                self._note(shown, each, (id(holder), label), holder)
            self.let_loose(shown, each)

    def _visit(self, name: str, value: Any, named: bool) -> None:
        if isinstance(value, functools.partial):
            for key, each in [*enumerate(value.args), *value.keywords.items()]:
                if isinstance(each, PLAIN):
                    self._note(f"{name}'s {key}", each, (id(value), key), value)
        if value is not os.environ:
            super()._visit(name, value, named)

    def _use(self, call: RecordedCall, expression: Expression, name: str, value: Any) -> None:
        if expression.use == "unread" and isinstance(value, lookups.CONTAINERS) and self._assigns_items(call.code):
            self.filled.add(id(value))
        is_passed = expression.use == "argument" and expression.callee not in _TAKE_ALL_ITEMS
        if is_passed and isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
            self._passed_dicts.append((name, value))
        else:
            super()._use(call, expression, name, value)

    def _take_attribute(self, name: str, value: Any, key: str) -> tuple[str, Any] | None:
        path = f"{name}.{key}"
        if key == "model" and isinstance(value, kinds.Callback) and key not in lookups.own_attributes(value):
            return path, self._model
        if isinstance(value, dict) and lookups.attribute(value, key) is MISSING and key in value:
            return path, self.watch(path, value, lookups.item, key)  # a config whose keys are attributes
        if isinstance(value, (type, types.ModuleType)) and is_followed(value):
            return path, self.watch(path, value, lookups.attribute, key)
        return super()._take_attribute(name, value, key)

    @staticmethod
    def _assigns_items(code: types.CodeType) -> bool:
        return any(op.name == "STORE_SUBSCR" for each in with_inner_code(code) for op in instructions(each))

    def _note(self, name: str, value: Any, place: Any, holder: Any) -> None:
        if place not in self._noted:
            self._noted[place] = holder  # which keeps its id its own
            self.values.append((name, value))

    # Which functions run

    def _read_new_calls(self) -> bool:
        """Read each function that has been reached since the last time, and tell whether there was one."""
        calls = list(self._calls())
        for name, function, owner in calls:
            if (key := (id(function), id(owner))) not in self._followed and len(self.functions) < _MOST_FUNCTIONS:
                self._followed |= {key, (id(function), id(MISSING))}
                code = function.__code__
                given = lookups.defaults(function) | ({} if owner is MISSING else {code.co_varnames[0]: owner})
                cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
                self._read_code(name, code, function.__globals__, given, cells)
        return bool(calls)

    def _calls(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield the methods that are to be read, each with its object, and then the plain functions."""
        found = [call for name, value in list(self.reached.values()) for call in self._methods(name, value)]
        found += [(name, each, MISSING) for name, each in self.reached.values() if inspect.isfunction(each)]
        bound = {id(function) for _, function, owner in found if owner is not MISSING}
        for name, function, owner in found:
            is_new = (id(function), id(owner)) not in self._followed
            if is_new and is_followed(function) and (owner is not MISSING or id(function) not in bound):
                yield name, function, owner

    def _methods(self, name: str, value: Any) -> Iterator[tuple[str, Any, Any]]:
        if isinstance(value, (types.FunctionType, types.ModuleType)) or not is_followed(value):
            return
        is_class = isinstance(value, type)
        implicit = ("__init__",) if is_class else () if isinstance(value, (*KERAS_OWNERS, dict)) else _IMPLICIT
        for kind in filter(is_followed, (value if is_class else type(value)).__mro__):
            for key, member in vars(kind).items():
                if key in implicit or id(member) in self.reached or (is_class and key in self.names):
                    function = _function_behind(member)
                    if inspect.isfunction(function):
                        is_bound = not (is_class or isinstance(member, staticmethod)) and function.__code__.co_argcount
                        yield f"{name}.{key}", function, value if is_bound else MISSING

    def _of_generator(self, name: str, generator: Any) -> None:
        """Read a generator's code with its arguments. Once it has begun, its locals say only how far it has come."""
        frame, code = generator.gi_frame, generator.gi_code
        if is_followed(frame):
            outside = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
            has_begun = inspect.getgeneratorstate(generator) != inspect.GEN_CREATED
            moved = {op.argument for op in instructions(code) if op.name == "STORE_LOCAL" and has_begun}
            given = {key: each for key, each in frame.f_locals.items() if key in outside and key not in moved}
            for key, each in given.items():
                self.reach(key, each)
                if isinstance(each, PLAIN):
                    self._note(key, each, (id(generator), key), generator)
            self._read_code(name, code, frame.f_globals, given, {})

    def _read_code(
        self, name: str, code: types.CodeType, namespace: dict[str, Any], given: Mapping[str, Any], cells: Any
    ) -> None:
        code = without_prints(code, not self._with_exits)
        self.functions.append((name, code))
        for each in with_inner_code(code):
            ops = list(instructions(each))
            self.names.update(
                op.argument for op in ops if isinstance(op.argument, str) and op.argument in names_in(each)
            )
            self.assigned.update(op.argument for op in ops if _is_an_outer_store(op, code))
            constants = [op.argument for op in ops if op.name == "LOAD_CONST"]
            self.texts.update(text for text in tf.nest.flatten(constants) if isinstance(text, str))
        call = RecordedCall(code, namespace, {key: lookups.reference(each) for key, each in given.items()}, cells)
        analysis = analyse(code, frozenset(each.co_name for each in with_inner_code(code)))
        self._loose_names |= analysis.loose_names
        self.expressions += analysis.expressions
        for expression in analysis.expressions:
            is_put_off = expression.callee in CALLED_ON_EVERY_STEP  # no trace bakes that in, but a run uses it
            self._read(call, analysis, expression._replace(callee="") if is_put_off else expression)

    def _read_passed_dicts(self) -> bool:
        """Of each dict that is handed to a function, read the keys that any code spells out; if none, all of them."""
        passed, self._passed_dicts = self._passed_dicts, []
        for name, value in passed:
            spelled = [key for key in value if key in self.texts or key in self._loose_names]
            for key in spelled if self._loose_names.isdisjoint(("items", "values")) and spelled else value:
                self.let_loose(shown := f"{name}[{key!r}]", self.watch(shown, value, lookups.item, key))
        return bool(passed)


def is_array_like(value: Any) -> bool:
    """Tell whether a value is a data frame or another library's array."""
    kind = type(value)
    is_own = isinstance(value, (np.ndarray, np.generic, tf.Tensor, *VARIABLES))
    return not is_own and all(hasattr(kind, name) for name in ("shape", "__getitem__", "__array__"))


def _is_an_outer_store(op: Op, code: types.CodeType) -> bool:
    return op.name in ("STORE_ATTR", "STORE_GLOBAL") or (op.name == "STORE_LOCAL" and op.argument in code.co_freevars)


def _are_paths(items: Collection[Any]) -> bool:
    return bool(items) and all(isinstance(each, os.PathLike) for each in items)


def _is_a_setting(holder: Any, key: Any) -> bool:
    """Tell whether a value is one that the program has set, and not a record of a library's."""
    if isinstance(holder, KERAS_OWNERS):
        return is_followed(holder) and key not in _KEPT_BY_KERAS
    is_plain = isinstance(holder, (*lookups.CONTAINERS, *NAMESPACES, Mapping, types.CellType, kinds.Callback))
    return is_plain or holds_state(holder) or package_of(holder) in ("absl", "wandb")  # their flags, and its config


def _function_behind(member: Any) -> Any:
    if graphs.is_traced(member):
        return member.python_function
    for name in ("fget", "func", "__func__"):  # a property, a cached one, and a static or a class method
        if not inspect.isfunction(member) and hasattr(member, name):
            return getattr(member, name)
    return member
