"""Copies a traced function, op by op and with its guards, into the graph that XLA will compile.

The trace itself gets no guards: a second reader of a tensor changes what TensorFlow fuses, and so what a NaN becomes.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing import xla_guards
from safetrain.tracing.copying import Values, arguments_of, copies, note, origin, running_ops
from safetrain.tracing.xla_guards import Guards

Guarded = tuple[list[tf.Tensor], tf.Tensor]
"""Outputs, and a flag that is true if they can be trusted."""

# Each check takes long to compile, so small variables share one. That copies them, so large ones don't.
_MOST_ELEMENTS_TO_JOIN = 1 << 14


def guarded_call(function: Any, tensors: Sequence[tf.Tensor], guards: Guards) -> Guarded:
    """Call a concrete function with its guards. The caller must still check the variables that it writes."""
    values = arguments_of(function.graph, [*tensors, *function.captured_inputs])
    return finish(function, running_ops(function.graph), values, guards)


def finish(function: Any, ops: Iterable[tf.Operation], values: Values, guards: Guards) -> Guarded:
    """Copy the last ops of a concrete function with their guards, and return its outputs."""
    sound = _copy_ops(ops, values, guards)
    outputs = copies(values, function.graph.outputs)
    if Guards.VALUES in guards:
        sound &= _all(xla_guards.ordinary(output) for output in outputs if output.dtype.is_floating)
    return tf.nest.pack_sequence_as(function.structured_outputs, outputs, expand_composites=True), sound


def all_finite(variables: Iterable[tf.Variable]) -> tf.Tensor:
    """Tell whether variables are finite. Adding never mends a NaN, so one check speaks for all steps before it."""
    flat = [tf.reshape(variable, [-1]) for variable in variables if variable.dtype.is_floating]
    large: list[tf.Tensor] = []
    small: dict[tf.DType, list[tf.Tensor]] = collections.defaultdict(list)
    for values in flat:
        (small[values.dtype] if (values.shape[0] or 0) <= _MOST_ELEMENTS_TO_JOIN else large).append(values)
    return _all(map(tf.math.is_finite, [*large, *(tf.concat(group, 0) for group in small.values())]))


def _all(conditions: Iterable[tf.Tensor]) -> tf.Tensor:
    flags = [each if each.shape.rank == 0 else tf.reduce_all(each) for each in conditions]
    return functools.reduce(lambda x, y: tf.raw_ops.LogicalAnd(x=x, y=y), flags) if flags else tf.constant(True)


def copy_graph(graph: Any, arguments: Sequence[tf.Tensor], guards: Guards) -> Guarded:
    """Copy a function's graph. A bad value may still be in the outputs, as a NaN or an infinity."""
    values = arguments_of(graph, arguments)
    sound = _copy_ops(running_ops(graph), values, guards)
    return copies(values, graph.outputs), sound


def _copy_ops(ops: Iterable[tf.Operation], values: Values, guards: Guards) -> tf.Tensor:
    conditions: list[tf.Tensor] = []
    for op in ops:
        inputs = copies(values, op.inputs)
        if copy_nested := _NESTED.get(op.type):
            outputs, sound = copy_nested(op, inputs, guards)
            conditions.append(sound)
        else:
            conditions += xla_guards.conditions(op, inputs, guards)
            outputs = xla_guards.apply(op, inputs, guards)
        note(values, op, outputs[: len(op.outputs)])
    return _all(conditions)


def _copy_call(op: tf.Operation, inputs: list[tf.Tensor], guards: Guards) -> Guarded:
    if graphs.is_compiled_call(op):  # it draws XLA's numbers on the plain graph too
        guards &= ~Guards.DRAWS
    return copy_graph(graphs.inner_graph(op, "f"), inputs, guards)


def _copy_branches(op: tf.Operation, inputs: list[tf.Tensor], guards: Guards) -> Guarded:
    def branch(name: str) -> Guarded:
        outputs, sound = copy_graph(graphs.inner_graph(op, name), inputs[1:], guards)
        return outputs[: len(op.outputs)], sound

    *outputs, sound = tf.nest.flatten(
        tf.cond(inputs[0], lambda: branch("then_branch"), lambda: branch("else_branch")),
    )
    return outputs, sound


def _copy_loop(op: tf.Operation, inputs: list[tf.Tensor], guards: Guards) -> Guarded:
    test, body = graphs.inner_graph(op, "cond"), graphs.inner_graph(op, "body")
    changing = [index for index, output in enumerate(body.outputs) if origin(output) is not body.inputs[index]]

    def with_the_rest(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        changed = dict(zip(changing, values, strict=True))
        return [changed.get(index, tensor) for index, tensor in enumerate(inputs)]

    def state(values: list[tf.Tensor], sound: tf.Tensor) -> tuple[Any, ...]:
        (goes_on,), test_is_sound = copy_graph(test, values, guards)
        return tf.reshape(goes_on, []), sound & test_is_sound, [values[index] for index in changing]

    def turn(_: tf.Tensor, __: tf.Tensor, values: list[tf.Tensor]) -> tuple[Any, ...]:
        return state(*copy_graph(body, with_the_rest(values), guards))

    scalar = tf.TensorShape([])
    _, sound, values = tf.while_loop(
        lambda goes_on, sound, _: goes_on & sound,
        turn,
        state(inputs, tf.constant(True)),
        shape_invariants=(scalar, scalar, [body.inputs[index].shape for index in changing]),
    )
    return with_the_rest(values), sound


_NESTED = {
    "If": _copy_branches,
    "StatelessIf": _copy_branches,
    "While": _copy_loop,
    "StatelessWhile": _copy_loop,
    "PartitionedCall": _copy_call,
    "StatefulPartitionedCall": _copy_call,
}
