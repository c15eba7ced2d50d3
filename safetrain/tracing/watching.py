"""Watches all that a step's Python read while it was traced: when any of it changes, the trace is stale."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import autograph, graphs, models
from safetrain._private.editions import kinds
from safetrain.state import keras_settings
from safetrain.state.authorship import Authorship
from safetrain.state.closures import ClosureScan
from safetrain.state.reads import lookups
from safetrain.state.reads.calls import Recorder
from safetrain.state.reads.walk import Walk
from safetrain.state.reads.watches import Place, Watch
from safetrain.tracing.trace import Trace


class Reads:
    """What the traces of one step have read, for one state of its surroundings."""

    def __init__(self) -> None:
        self._kept: dict[Place, Watch] = {}
        self._latest: dict[Place, Watch] = {}
        self._written: set[Place] = set()
        self._traced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._recorder: Recorder | None = None

    def change(self, *, thorough: bool) -> Watch | None:
        """Return a watch whose value has changed. Unless `thorough`, this is cheap enough for every step."""
        for watch in self._kept.values():
            if watch.differs_anywhere() if thorough else watch.differs():
                return watch
        return None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Wrap the call of the user's function, on whichever thread makes it."""
        return self._recorder.listening() if self._recorder else contextlib.nullcontext()

    def trace(self, roots: Mapping[str, Any], scan: ClosureScan, make: Callable[[Sequence[Any]], Trace]) -> Trace:
        """Return `make(more_functions_to_inline)`, and learn what it read, for `keep`.

        A `tf.function` of the user's that turns up only now may have served a stale trace of its own, so the step is
        traced again with that inlined.
        """
        earlier = {**self._kept, **self._latest}
        steady = [place for place, watch in earlier.items() if not watch.differs()]
        while True:
            inlined = list(self._traced)
            trace, walk = self._record(roots, functools.partial(make, inlined))
            known = set(map(id, (*scan.traced, *inlined)))
            if not (found := [each for each in walk.traced if id(each) not in known]):
                break
            self._traced.update(found)
        # What the body itself changes, such as a timer, would make each trace stale for the next.
        self._written.update(place for place in steady if earlier[place].differs())
        self._latest = walk.watches
        return trace

    def keep(self, scan: ClosureScan) -> None:
        """Start to watch what the last trace read, apart from what `scan` watches."""
        merged = {**self._latest, **{place: watch for place, watch in self._kept.items() if watch.holder() is not None}}
        self._kept = {place: merged[place] for place in merged if not (place in self._written or place in scan.places)}
        self._latest = {}

    def _record(self, roots: Mapping[str, Any], make: Callable[[], Trace]) -> tuple[Trace, "_Walk"]:
        authorship = Authorship(roots.values())
        recorder = self._recorder = _Recorder(authorship)
        try:
            trace = make()
        finally:
            self._recorder = None
        walk = _Walk(authorship, trace)
        walk.run(roots, recorder.finish(), recorder.copied_names)
        return trace, walk


class _Recorder(Recorder):
    """A recorder that sees through AutoGraph's copies."""

    def is_copy(self, code: types.CodeType) -> bool:
        return autograph.is_generated(code)

    def original(self, frame: types.FrameType) -> types.FunctionType | None:
        return autograph.original(frame)


class _Walk(Walk):
    """A walk that knows tensors, layers and `tf.function`s."""

    def __init__(self, authorship: Authorship, trace: Trace) -> None:
        super().__init__(authorship)
        self._graph = trace.function.graph
        self._layers: set[int] = set()
        self.traced: list[Any] = []
        """The user's `tf.function`s on the way."""

    def is_scratch(self, value: Any) -> bool:
        return tf.is_symbolic_tensor(value)

    def is_opaque(self, value: Any) -> bool:
        return isinstance(value, (tf.Tensor, tf.Variable, keras.Variable, tf.SparseTensor, tf.RaggedTensor))

    def is_baked(self, array: np.ndarray) -> bool:
        return array.size in self._sizes_of_constants

    def meet(self, name: str, value: Any) -> None:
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

    def _meet_layer(self, name: str, layer: keras.Layer) -> None:
        self._layers.add(id(layer))
        self.reach(name, layer)
        self.watch(f"{name}.trainable", layer, getattr, "trainable")
        is_users = self._is_users(type(layer))
        for key in {**keras_settings.adapted(layer), **({} if is_users else keras_settings.rates(layer))}:
            self.watch(f"{name}.{key}", layer, lookups.attribute, key)
        if is_users:
            self.let_loose(name, layer)  # `model.layers` and `get_layer` hand it out

    @functools.cached_property
    def _sizes_of_constants(self) -> set[int]:
        return {op.outputs[0].shape.num_elements() for op in graphs.all_ops(self._graph) if op.type == "Const"}
