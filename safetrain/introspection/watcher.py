"""Watches all that a step's Python read while it was traced: when any of it changes, the trace is stale."""

import contextlib
import copy
import functools
import inspect
import os
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import autograph, graphs, models
from safetrain._private.editions import kinds
from safetrain.errors import TraceError
from safetrain.introspection import effects, keras_settings, lookups
from safetrain.introspection.authorship import packages_of
from safetrain.introspection.calls import CallRecorder
from safetrain.introspection.reads import ReadFinder
from safetrain.introspection.watches import AttributesWatch, CopyWatch, ItemsWatch, Watch, WatchKey

_CONFIGURED = (
    *(kinds.Layer, kinds.Optimizer, kinds.Loss, kinds.Metric),
    *(kinds.Regularizer, kinds.Constraint, kinds.Schedule),
)
_ENTRY_POINTS = ("__call__", "call", "update_step")


def _values(mapping: Any) -> Any:
    return mapping.values()


class _HasGraph(Protocol):
    """A trace, as far as the watcher looks at it. An eager call has no graph."""

    @property
    def graph(self) -> tf.Graph | None: ...


Traced = TypeVar("Traced", bound=_HasGraph)


class Watcher:
    """The watcher of all that some traces of one step have read. Once any of it changes, they need a new watcher.

    Args:
        strict: Whether to watch every attribute of the layers, optimizers, losses and metrics on the way, and not only
            those that are known to be settings.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict
        self.effect: str | None = None
        """The first thing that an observed trace did in Python beside building a graph, as words that follow "it"."""
        self.codes: set[types.CodeType] = set()
        """The user's functions that ran in an observed trace."""
        self._kept: dict[WatchKey, Watch] = {}
        self._latest: dict[WatchKey, Watch] = {}
        self._written: set[WatchKey] = set()
        self._frozen: list[str] = []
        self._traced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._recorder: CallRecorder | None = None

    def change(self) -> Watch | None:
        """Return a watch whose value has changed."""
        for watch in self._kept.values():
            if watch.differs():
                return watch
        return None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Return the scope in which to call the user's function, on whichever thread does that."""
        return self._recorder.listening() if self._recorder else contextlib.nullcontext()

    def trace(self, roots: Mapping[str, Any], known: Sequence[Any], make: Callable[[Sequence[Any]], Traced]) -> Traced:
        """Return `make(functions_to_inline)`, and learn what it read, for `keep`.

        The `known` `tf.function`s are inlined. One that turns up only now may have served a stale trace of its own, so
        the step is traced again with that inlined too.
        """
        earlier = {**self._kept, **self._latest}
        steady = [key for key, watch in earlier.items() if not watch.differs()]
        while True:
            inlined = [*known, *self._traced]
            trace, finder = self._record(roots, functools.partial(make, inlined))
            if not (found := [each for each in finder.traced if id(each) not in map(id, inlined)]):
                break
            self._traced.update(found)
        # What the body itself changes, such as a timer, would make each trace stale for the next.
        self._written.update(key for key in steady if earlier[key].differs())
        self._latest = finder.watches
        self._frozen = [each.name for each in graphs.written_among(trace.graph, finder.fetched)]
        return trace

    def observe(self, roots: Mapping[str, Any], make: Callable[[], Traced]) -> Traced:
        """Return `make()`, which traces or runs as it would have anyway. Watch what it read, and note any `effect`."""

        def listened_to() -> Traced:
            with self.listening():
                return make()

        trace, finder = self._record(roots, listened_to)
        self.effect = self.effect or effects.first_effect(
            finder.codes, finder.reached.values(), finder.changed, packages_of(roots.values())
        )
        if changed := self.change():
            self.effect = self.effect or f"changes `{changed.name}`"
        self.codes.update(finder.codes)
        self._latest = finder.watches
        self.keep()
        return trace

    def keep(self) -> None:
        """Start to watch what the last trace read. Raises TraceError if it has read what it changes itself."""
        if self._frozen:
            raise TraceError(
                f"The step changes the variable `{self._frozen[0]}`, and also takes its value as a NumPy array, as "
                "get_value() does. That happens once, when it is traced. Compute with the variable itself."
            )
        merged = {**self._latest, **{key: watch for key, watch in self._kept.items() if watch.holder() is not None}}
        self._kept = {key: watch for key, watch in merged.items() if key not in self._written}
        self._latest = {}

    def _record(self, roots: Mapping[str, Any], make: Callable[[], Traced]) -> tuple[Traced, "_TensorFlowReadFinder"]:
        own_packages = packages_of(roots.values())
        recorder = self._recorder = _AutoGraphRecorder(own_packages)
        try:
            trace = make()
        finally:
            self._recorder = None
        finder = _TensorFlowReadFinder(own_packages, trace.graph, strict=self._strict)
        finder.run(roots, recorder.finish(), recorder.copied_names)
        for key in recorder.environment:
            finder.watch(f"os.environ[{key!r}]", os.environ, _setting, key)
        for variable in recorder.fetched.values():
            if isinstance(variable, tf.Variable):
                finder.read_value(variable)
        return trace, finder


def _setting(environment: Mapping[Any, Any], key: Any) -> Any:
    return environment.get(key) if isinstance(key, str) else None


def _bytes_of(variable: tf.Variable) -> bytes:
    with tf.init_scope():
        return tf.io.serialize_tensor(variable).numpy()


class _AutoGraphRecorder(CallRecorder):
    """A recorder that sees through AutoGraph's copies."""

    def is_copy(self, code: types.CodeType) -> bool:
        return autograph.is_generated(code)

    def original(self, frame: types.FrameType) -> types.FunctionType | None:
        return autograph.original(frame)


class _TensorFlowReadFinder(ReadFinder):
    """A finder that knows tensors, layers and `tf.function`s."""

    def __init__(self, own_packages: Collection[str], graph: tf.Graph | None, *, strict: bool) -> None:
        super().__init__(own_packages)
        self._graph, self._strict = graph, strict
        self._layers: set[int] = set()
        self.traced: list[Any] = []
        """The user's `tf.function`s on the way."""
        self.fetched: list[tf.Variable] = []
        """The variables whose values Python has taken."""

    def is_scratch(self, value: Any) -> bool:
        return tf.is_symbolic_tensor(value)

    def is_opaque(self, value: Any) -> bool:
        return isinstance(value, (tf.Tensor, tf.Variable, keras.Variable, tf.SparseTensor, tf.RaggedTensor))

    def is_baked(self, array: np.ndarray) -> bool:
        return self._graph is not None and array.size in self._sizes_of_constants

    def functions_called_later(self) -> list[Any]:
        # A tape around the call traces them.
        return [] if self._graph is None else graphs.custom_gradient_functions(self._graph)

    def meet(self, name: str, value: Any) -> None:
        if self._strict and isinstance(value, _CONFIGURED):
            self.watches[id(value), vars, False] = AttributesWatch(f"an attribute of {name}", value, self.is_scratch)
            for key in _ENTRY_POINTS:
                self.reach(f"{name}.{key}", self.watch(f"{name}.{key}", type(value), lookups.attribute, key))
            for key, part in list(vars(value).items()):
                if isinstance(part, _CONFIGURED) or (callable(part) and key[0] != "_"):
                    self.reach(f"{name}.{key}", part)
                elif isinstance(part, (list, dict)) and (key[0] != "_" or key == "_hyper"):  # Keras 2's old optimizers
                    items = _values if isinstance(part, dict) else list
                    self.watches.setdefault((id(part), ..., False), ItemsWatch(f"{name}.{key}", part, items))
        if self._strict and self._is_users_function(value):
            self.watch(name, value, getattr, "__code__")  # which `%autoreload` replaces
        if graphs.is_traced(value):
            body = graphs.body_of(value)
            if inspect.isfunction(function := getattr(body, "__func__", body)) and self._is_users(function):
                self.traced.append(value)
        elif isinstance(value, kinds.Layer) and id(value) not in self._layers:
            for number, layer in enumerate(models.all_layers(value)):  # generated names differ from run to run
                self._meet_layer(name if layer is value else f"{name}[{type(layer).__name__} {number}]", layer)
        elif not self._is_users(type(value)):
            for key in keras_settings.of_part(value):
                self.watch(f"{name}.{key}", value, lookups.attribute, key)

    def read_cells(self, name: str, frame: Any) -> None:
        if (key := (id(frame), ..., False)) not in self.watches:
            self.watches[key] = CopyWatch(f"{name}[...]", frame, copy.deepcopy(frame), type(frame).equals)

    def read_value(self, variable: tf.Variable) -> None:
        """Watch a variable whose value Python has taken."""
        self.fetched.append(variable)
        name = self.reached.get(id(variable), (variable.name,))[0]
        watch = CopyWatch(f"{name}.numpy()", variable, _bytes_of(variable), lambda now, then: _bytes_of(now) == then)
        self.watches[id(variable), ..., False] = watch

    def _meet_layer(self, name: str, layer: keras.Layer) -> None:
        self._layers.add(id(layer))
        self.reach(name, layer)
        self.watch(f"{name}.trainable", layer, getattr, "trainable")
        for weight in models.own_weights(layer) if self._strict else ():
            self.watch(f"{name}'s {weight.name}.trainable", weight, getattr, "trainable")
        is_users = self._is_users(type(layer))
        for key in {**keras_settings.adapted(layer), **({} if is_users else keras_settings.rates(layer))}:
            self.watch(f"{name}.{key}", layer, lookups.attribute, key)
        if is_users:
            self.let_loose(name, layer)  # `model.layers` and `get_layer` hand it out

    @functools.cached_property
    def _sizes_of_constants(self) -> set[int]:
        return {op.outputs[0].shape.num_elements() for op in graphs.all_ops(self._graph) if op.type == "Const"}
