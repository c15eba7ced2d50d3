"""Checks the rewrites of a trace against Keras's own ops, on a real batch.

The trace runs, op by op, as far as each site. There both forms of the call run on the very tensors that the step would
give it, and must agree in their outputs, in their gradients and in what they write to variables.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing.copying import ancestors, arguments_of, in_order
from safetrain.tracing.interpreter import Interpreter, Stop, is_repeatable
from safetrain.tracing.rewrites.context import RewriteContext
from safetrain.tracing.rewrites.sites import Site
from safetrain.tracing.trace import Trace, components, custom_gradients
from safetrain.variables import raw

# Keras's own sums over a large batch are off by several ten-thousandths.
_TOLERANCE = 1e-3
_EPSILON, _DENORMAL = 1e-6, 1e-30
_PIECE = 1 << 16


class _Results(NamedTuple):
    """What one form of a call gives. Gradients and variables go by the ids of what the site captures."""

    outputs: dict[int, Any]
    gradients: dict[int, Any]
    variables: dict[int, Any]


class _Form:
    """One form of a site's call, with its gradients, as a graph of its own that captures the trace's tensors."""

    def __init__(self, site: Site, call: Callable[[tf.Graph], Any]) -> None:
        self.graph = graph = graphs.new_function_graph()
        tape = tf.GradientTape(watch_accessed_variables=False) if site.is_taped else contextlib.nullcontext()
        try:
            with graph.as_default(), site.scope():
                with tape:
                    result = call(graph)
                self.outputs = [each for each in tf.nest.flatten(result) if tf.is_symbolic_tensor(each)]
                self.gradients = _gradients(graph, self.outputs) if site.is_taped else {}
        finally:
            graphs.drop_gradients(list(custom_gradients(graph)))
        wanted = [*self.outputs, *self.gradients.values()]
        self.ops = in_order(graph, [*(each.op for each in wanted), *filter(graphs.may_write, graph.get_operations())])

    def run(self, interpreter: Interpreter, given: dict[int, tf.Tensor]) -> _Results:
        """Run it, `given` a value under the id of each tensor that it has captured."""
        found: list[tf.Tensor] = []
        steps = [*self.ops, Stop([*self.outputs, *self.gradients.values()], found.extend)]
        interpreter.run(steps, {inner.name: given[id(outer)] for outer, inner in self.graph.captures})
        outputs, gradients = found[: len(self.outputs)], found[len(self.outputs) :]
        written = {key: interpreter.written[id(each)] for key, each in given.items() if id(each) in interpreter.written}
        return _Results(dict(enumerate(outputs)), dict(zip(self.gradients, gradients, strict=True)), written)


class _Pair:
    """Both forms of a site's call. They serve any site of the same kind and shapes, if they read only its `_parts`."""

    def __init__(self, site: Site, compiles: bool) -> None:
        def rewritten(graph: tf.Graph) -> Any:
            context = RewriteContext(graph, (), compiles=compiles)
            context.needs_graph = True
            return site.rewrite.apply(context, site.original, *site.args, **site.kwargs)

        self.forms = _Form(site, rewritten), _Form(site, lambda _: site.original(*site.args, **site.kwargs))
        self._places = {id(part): place for place, part in enumerate(_parts(site))}
        self._captured = {id(outer): outer for form in self.forms for outer, _ in form.graph.captures}
        self.serves_others = self._captured.keys() <= self._places.keys()

    def captures(self, site: Site) -> dict[int, Any]:
        """Return what stands at a site for each tensor that the forms have captured, under that one's id."""
        parts = _parts(site)
        return {key: parts[self._places[key]] if key in self._places else each for key, each in self._captured.items()}


def failed_rewrites(
    trace: Trace, sites: Sequence[Site], batch: Sequence[Any], room: Callable[[float], float]
) -> set[str]:
    """Return the rewrites that don't agree with Keras at all of these sites, or that can't be shown to.

    Args:
        room: Given the bytes that are wanted, returns those that may still be taken.
    """
    check = _Check(trace, room)
    first, last = ({site.kind: site for site in each} for each in (sites[::-1], sites))
    for site in sites:
        if (last if site.rewrite.is_elementwise else first)[site.kind] is site:
            check.add(site)
    # A batch on which the step itself fails gets its error from Keras's own ops.
    with contextlib.suppress(tf.errors.OpError, MemoryError, KeyError):
        check.run(batch)
    return check.failed | {site.rewrite.name for site in check.pending}


class _Check:
    """The check of one trace."""

    def __init__(self, trace: Trace, room: Callable[[float], float]) -> None:
        self._trace, self._variables = trace, {id(each.handle): each for each in trace.variables}
        self._new_interpreter = functools.partial(Interpreter, self._variables, room, {})
        self._pairs: dict[Hashable, _Pair] = {}
        self._stops: list[Stop] = []
        self._repeatable: set[tf.Operation] = set()
        self.pending: set[Site] = set()
        self.failed: set[str] = set()

    def add(self, site: Site) -> None:
        parts = _parts(site)
        ids = list(map(id, parts))
        key = site.kind, *(str(each.shape) for each in parts), *map(ids.index, ids), *_shapes_of_weights(site)
        pair = self._pairs.get(key) or _Pair(site, self._trace.compiles_rewrites)
        if pair.serves_others:
            self._pairs[key] = pair
        captures = pair.captures(site)
        inputs = {key: each for key, each in captures.items() if tf.is_symbolic_tensor(each)}
        needed = ancestors((each.op for each in inputs.values()), lambda _, x: x.op not in self._repeatable)
        if not all(map(is_repeatable, [*needed, *(op for form in pair.forms for op in form.ops)])):
            self.failed.add(site.rewrite.name)
            return

        def compare(values: list[tf.Tensor]) -> None:
            given = captures | dict(zip(inputs, values, strict=True))
            if site.rewrite.name not in self.failed and not self._agree(pair, given):
                self.failed.add(site.rewrite.name)
            self.pending.remove(site)

        self._repeatable |= needed
        self.pending.add(site)
        self._stops.append(Stop(list(inputs.values()), compare))

    def run(self, batch: Sequence[Any]) -> None:
        function = self._trace.function
        ops = in_order(function.graph, self._repeatable)
        place = {op: number for number, op in enumerate(ops)}

        def turn(step: tf.Operation | Stop) -> float:
            is_stop = isinstance(step, Stop)
            return max((place.get(each.op, -1) for each in step.inputs), default=-1) + 0.5 if is_stop else place[step]

        values = arguments_of(function.graph, [*components(batch), *function.captured_inputs])
        try:
            self._new_interpreter().run(sorted([*ops, *self._stops], key=turn), values)
        finally:
            self._stops.clear()  # they refer back to this

    def _agree(self, pair: _Pair, given: dict[int, tf.Tensor]) -> bool:
        try:
            ours, theirs = (form.run(self._new_interpreter(), given) for form in pair.forms)
        except (tf.errors.OpError, MemoryError):
            return False
        before = {key: self._variables[id(given[key])] for key in theirs.variables}
        return (
            _are_close(ours.outputs, theirs.outputs)
            and _are_close(ours.gradients, theirs.gradients)
            and _are_close(ours.variables, theirs.variables, before)
        )


def _parts(site: Site) -> list[Any]:
    """Return a site's tensors, and the handles of its layer's variables."""
    return [
        *filter(tf.is_symbolic_tensor, tf.nest.flatten((site.args, site.kwargs))),
        *(each.handle for each in _weights(site)),
    ]


def _weights(site: Site) -> list[tf.Variable]:
    return [raw(each) for layer in site.args[:1] if isinstance(layer, keras.Layer) for each in layer.variables]


def _shapes_of_weights(site: Site) -> list[str]:
    return [str(each.shape) for each in _weights(site)]


def _gradients(graph: Any, outputs: Sequence[tf.Tensor]) -> dict[int, tf.Tensor]:
    """Return the gradients of some arbitrary weighted sum of the outputs, for all that the graph has captured."""
    floats = [each for each in outputs if each.dtype.is_floating]
    trained = {id(each.handle) for each in graph.variables if each.trainable}
    sources = {id(outer): inner for outer, inner in graph.captures if inner.dtype.is_floating or id(outer) in trained}
    if not (floats and sources):
        return {}
    weights = [
        tf.random.stateless_uniform(tf.shape(each), [at, 0], -1, 1, each.dtype) for at, each in enumerate(floats)
    ]
    found = zip(sources, tf.gradients(floats, list(sources.values()), weights), strict=True)
    return {key: tf.convert_to_tensor(each) for key, each in found if each is not None}


def _are_close(ours: dict[int, Any], theirs: dict[int, Any], before: dict[int, Any] | None = None) -> bool:
    """Tell whether some tensors agree, each relative to its largest value; variables, to the largest change."""
    if not theirs.keys() <= ours.keys() or (before is not None and ours.keys() != theirs.keys()):
        return False
    gaps = [_gap(ours[key], each) for key, each in theirs.items()]
    sizes = [_gap(each, None) for each in theirs.values()]
    floor = _EPSILON * max(sizes, default=0) + _DENORMAL  # what should be zero is all rounding
    if before:
        sizes = [max(_gap(each, before[key]) for key, each in theirs.items())] * len(gaps)
    return all(gap <= _TOLERANCE * size + floor for gap, size in zip(gaps, sizes, strict=True))


def _gap(tensor: Any, other: Any) -> float:
    """Return the largest difference from another tensor, or from zero. What isn't finite must be so in both."""
    if other is not None and tensor.shape != other.shape:
        return np.inf
    largest = 0.0
    with np.errstate(all="ignore"):
        for first, second in zip(_pieces(tensor), _pieces(tensor if other is None else other), strict=True):
            gaps = np.abs(first if other is None else first - second)
            if not np.isfinite(gap := gaps.max()):
                gap = np.where(
                    np.isfinite(first) | np.isfinite(second), np.nan_to_num(gaps, nan=np.inf, posinf=np.inf), 0
                ).max()
            largest = max(largest, float(gap))
    return largest


def _pieces(tensor: Any) -> Iterator[np.ndarray]:
    flat = np.asarray(tf.convert_to_tensor(tensor)).reshape(-1)
    return (flat[start : start + _PIECE] for start in range(0, len(flat), _PIECE))
