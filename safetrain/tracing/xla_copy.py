"""Copies a traced function, op by op and with its guards, into the graph that XLA will compile.

The trace itself gets no guards: a second reader of a tensor changes what TensorFlow fuses, and so what a NaN becomes.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing import xla_guards
from safetrain.tracing.xla_guards import Guards

Guarded = tuple[list[tf.Tensor], tf.Tensor]
"""Outputs, and a flag that is true if they can be trusted."""

# Each check takes long to compile, so small variables share one. That copies them, so large ones don't.
_MOST_ELEMENTS_TO_JOIN = 1 << 14


def guarded_call(function: Any, tensors: Sequence[tf.Tensor], guards: Guards) -> Guarded:
    """Call a concrete function with its guards. The caller must still check the variables that it writes."""
    return finish(function, needed(function.graph), Copies.of_inputs(function, tensors), guards)


def finish(function: Any, ops: Iterable[tf.Operation], copies: "Copies", guards: Guards) -> Guarded:
    """The same, where only these ops are left to copy."""
    sound = _copy_ops(ops, copies, guards)
    outputs = list(map(copies.of, function.graph.outputs))
    if Guards.VALUES in guards:
        sound &= _all(xla_guards.ordinary(output) for output in outputs if output.dtype.is_floating)
    return tf.nest.pack_sequence_as(function.structured_outputs, outputs, expand_composites=True), sound


class Copies(dict[tf.Operation, list[tf.Tensor]]):
    """The outputs of each op's copy."""

    @classmethod
    def of_inputs(cls, function: Any, tensors: Sequence[Any]) -> "Copies":
        given = zip(function.graph.inputs, [*tensors, *function.captured_inputs], strict=True)
        return cls({placeholder.op: [argument] for placeholder, argument in given})

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return a tensor's copy in the present graph, which captures only what it reads."""
        return graphs.captured(self[tensor.op][tensor.value_index])


def all_finite(variables: Iterable[tf.Variable]) -> tf.Tensor:
    """Adding to a NaN or an infinity never mends it, so a check after many steps speaks for each of them."""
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
    copies = Copies({placeholder.op: [each] for placeholder, each in zip(graph.inputs, arguments, strict=True)})
    sound = _copy_ops(needed(graph), copies, guards)
    return list(map(copies.of, graph.outputs)), sound


def _copy_ops(ops: Iterable[tf.Operation], copies: Copies, guards: Guards) -> tf.Tensor:
    conditions: list[tf.Tensor] = []
    for op in ops:
        inputs = list(map(copies.of, op.inputs))
        if copy_nested := _NESTED.get(op.type):
            copies[op], sound = copy_nested(op, inputs, guards)
            conditions.append(sound)
        else:
            conditions += xla_guards.conditions(op, inputs, guards)
            copies[op] = xla_guards.apply(op, inputs, guards)
    return _all(conditions)


def needed(graph: Any) -> Iterator[tf.Operation]:
    """Yield the ops that the graph would run, each after its inputs. Stateful ones keep their order."""
    last = {tensor.op for tensor in graph.outputs}
    done = {placeholder.op for placeholder in graph.inputs}
    pending = [op for op in reversed(graph.get_operations()) if op in last or op.op_def.is_stateful]
    while pending:
        op = pending.pop()
        if op in done:
            continue
        if before := [each for each in (*op.control_inputs, *(tensor.op for tensor in op.inputs)) if each not in done]:
            pending += [op, *before]
        else:
            done.add(op)
            yield op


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


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """Return the tensor that this one merely passes on."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


_NESTED = {
    "If": _copy_branches,
    "StatelessIf": _copy_branches,
    "While": _copy_loop,
    "StatelessWhile": _copy_loop,
    "PartitionedCall": _copy_call,
    "StatefulPartitionedCall": _copy_call,
}
