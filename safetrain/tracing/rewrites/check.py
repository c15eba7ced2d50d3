"""Checks the rewrites of a trace against Keras's own ops, on a real batch.

The trace runs, op by op, as far as one site of each kind. There both forms of the call run on the very tensors that the
step would give it, and must agree in their outputs, in their gradients and in what they write to variables.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing.copying import arguments_of, copy_ops, in_order, reads_only_a_shape
from safetrain.tracing.interpreter import Interpreter, Stop, is_repeatable
from safetrain.tracing.rewrites.context import RewriteContext
from safetrain.tracing.rewrites.sites import Site
from safetrain.tracing.trace import Trace, components, custom_gradients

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

    def __init__(self, site: Site, call: Callable[[tf.Graph], Any], differentiable: Set[int]) -> None:
        self.graph = graph = graphs.new_function_graph()
        tape = tf.GradientTape(watch_accessed_variables=False) if site.is_taped else contextlib.nullcontext()
        try:
            with graph.as_default(), site.scope():
                with tape:
                    result = call(graph)
                self.outputs = [each for each in tf.nest.flatten(result) if tf.is_symbolic_tensor(each)]
                self.gradients = _gradients(graph, self.outputs, differentiable) if site.is_taped else {}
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


def failed_rewrites(
    trace: Trace, sites: Sequence[Site], batch: Sequence[Any], room: Callable[[float], float]
) -> set[str]:
    """Return the rewrites that don't agree with Keras at each kind among these sites, or that can't be shown to.

    Args:
        room: Given the bytes that are wanted, returns those that may still be taken.
    """
    check = _Check(trace, room)
    first, last = ({site.kind: site for site in each} for each in (sites[::-1], sites))
    chosen = [site for site in sites if (last if site.rewrite.is_checked_last else first)[site.kind] is site]
    # What can't be run is unproven. A batch on which the step itself fails then gets its error from Keras's own ops.
    for site in chosen:
        with contextlib.suppress(Exception):
            check.add(site)
    with contextlib.suppress(Exception):
        check.run(batch)
    return {site.rewrite.name for site in chosen if site not in check.agreed}


class _Check:
    """The check of one trace."""

    def __init__(self, trace: Trace, room: Callable[[float], float]) -> None:
        self._trace, self._variables = trace, {id(each.handle): each for each in trace.variables}
        self._new_interpreter = functools.partial(Interpreter, self._variables, room, {})
        self._differentiable = _differentiable(trace)
        self._stops: list[Stop] = []
        self._repeatable: set[tf.Operation] = set()
        self.agreed: set[Site] = set()

    def add(self, site: Site) -> None:
        """Have the run stop at a site, unless that would repeat something that has an effect."""

        absorbed: list[tf.Operation] = []
        is_given: list[bool] = []

        def rewritten(graph: tf.Graph) -> Any:
            context = RewriteContext(graph, (), compiles=self._trace.compiles_rewrites)
            context.needs_graph, context.absorbed = True, absorbed
            results = tf.nest.flatten(site.rewrite.apply(context, site.original, *site.args, **site.kwargs))
            is_given.extend(each is not None for each in results)
            return results

        def original(_: tf.Graph) -> Any:
            args, kwargs = _made_again(absorbed, (site.args, site.kwargs))
            results = tf.nest.flatten(site.original(*args, **kwargs))
            return list(itertools.compress(results, itertools.chain(is_given, itertools.repeat(True))))

        def compare(values: list[tf.Tensor]) -> None:
            with contextlib.suppress(tf.errors.OpError, MemoryError):
                if self._agree(forms, captures | dict(zip(inputs, values, strict=True))):
                    self.agreed.add(site)

        forms = [_Form(site, each, self._differentiable) for each in (rewritten, original)]
        captures = {id(outer): outer for form in forms for outer, _ in form.graph.captures}
        inputs = {key: each for key, each in captures.items() if tf.is_symbolic_tensor(each)}
        needed = graphs.ancestors((each.op for each in inputs.values()), lambda _, x: x.op not in self._repeatable)
        if all(map(is_repeatable, [*needed, *(op for form in forms for op in form.ops)])):
            self._repeatable |= needed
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

    def _agree(self, forms: Sequence[_Form], given: dict[int, tf.Tensor]) -> bool:
        ours, theirs = (form.run(self._new_interpreter(), given) for form in forms)
        before = {key: self._variables[id(given[key])] for key in theirs.variables}
        # Statistics are judged together, as a mean's rounding goes by the spread. Weights are judged apart from them.
        groups = ([key for key, each in before.items() if each.trainable is flag] for flag in (True, False))
        return (
            _are_close(ours.outputs, theirs.outputs)
            and _are_close(ours.gradients, theirs.gradients)
            and ours.variables.keys() == theirs.variables.keys()
            and all(_are_close(ours.variables, {key: theirs.variables[key] for key in keys}, before) for keys in groups)
        )


def _made_again(ops: Sequence[tf.Operation], arguments: Any) -> Any:
    """Return some arguments, with those that these ops make taken from copies of the ops. So both forms start alike."""
    if not ops:
        return arguments
    copies = {each.name: each for op in ops for each in op.inputs if each.op not in ops}
    copy_ops(ops, copies)
    return tf.nest.map_structure(lambda x: copies.get(x.name, x) if tf.is_symbolic_tensor(x) else x, arguments)


def _differentiable(trace: Trace) -> set[int]:
    """Return the ids of the weights' handles, and of the floats that a gradient may pass. A dropout mask is none."""
    graph = trace.function.graph
    reached = {id(each) for each in graph.inputs if each.dtype.is_floating or each.dtype == tf.resource}
    found = {id(each) for each in graph.inputs if each.dtype.is_floating}
    for op in graph.get_operations():
        if not reads_only_a_shape(op) and not reached.isdisjoint(map(id, op.inputs)):
            reached.update(id(each) for each in op.outputs if each.dtype.is_floating or each.dtype == tf.variant)
            found.update(id(each) for each in op.outputs if each.dtype.is_floating)
    return found | {id(each.handle) for each in trace.variables if each.trainable}


def _gradients(graph: Any, outputs: Sequence[tf.Tensor], differentiable: Set[int]) -> dict[int, tf.Tensor]:
    """Return the gradients of an arbitrary weighted sum of the outputs, for the captures that are `differentiable`."""
    floats = [each for each in outputs if each.dtype.is_floating]
    sources = {id(outer): inner for outer, inner in graph.captures if id(outer) in differentiable}
    if not (floats and sources):
        return {}
    weights = [
        tf.random.stateless_uniform(tf.shape(each), [at, 0], -1, 1, each.dtype) for at, each in enumerate(floats)
    ]
    found = zip(sources, tf.gradients(floats, list(sources.values()), weights), strict=True)
    return {key: tf.convert_to_tensor(each) for key, each in found if each is not None}


def _are_close(ours: dict[int, Any], theirs: dict[int, Any], before: dict[int, Any] | None = None) -> bool:
    """Tell whether some tensors agree, each relative to its largest value; variables, to the largest change."""
    if not theirs.keys() <= ours.keys():
        return False
    gaps = [_gap(ours[key], each) for key, each in theirs.items()]
    sizes = [_gap(each, None) for each in theirs.values()]
    floor = _EPSILON * max(sizes, default=0) + _DENORMAL  # what should be zero is all rounding
    if before:
        sizes = [max((_gap(each, before[key]) for key, each in theirs.items()), default=0)] * len(gaps)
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
