"""Walks a finished graph, and copies some of its ops into the one that is being traced."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from safetrain._private import graphs

Values = dict[str, tf.Tensor]
"""Tensors of the new graph, by the names of those that they stand for."""


def running_ops(graph: tf.Graph) -> list[tf.Operation]:
    """Return the ops that TensorFlow doesn't prune, `in_order`."""
    stateful = (op for op in graph.get_operations() if op.op_def.is_stateful)
    return in_order(graph, [*stateful, *(each.op for each in graph.outputs)])


def in_order(graph: tf.Graph, roots: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Return these ops and all that they read, in the order of their making but each after its inputs.

    The two differ where a gradient has given an earlier loop more inputs.
    """
    live = graphs.ancestors(roots)
    pending, done = [op for op in reversed(graph.get_operations()) if op in live], dict[tf.Operation, None]()
    while pending:
        if before := [tensor.op for tensor in pending[-1].inputs if tensor.op not in done]:
            pending += before
        else:
            done[pending.pop()] = None
    return [op for op in done if op.type != "Placeholder"]


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """Return the tensor that this one merely passes on."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def reads_only_a_shape(op: tf.Operation) -> bool:
    is_filler = op.type in ("ZerosLike", "OnesLike") and op.outputs[0].dtype != tf.variant
    return is_filler or op.type in ("Shape", "ShapeN", "Size", "Rank")


def from_shapes(op: tf.Operation, shapes: list[tf.Tensor]) -> list[tf.Tensor]:
    """Return the outputs of an op that `reads_only_a_shape`, given its inputs' shapes."""
    dtype = op.outputs[0].dtype
    if op.type in ("ZerosLike", "OnesLike"):
        return [(tf.zeros if op.type == "ZerosLike" else tf.ones)(shapes[0], dtype)]
    read = {"Size": tf.reduce_prod, "Rank": tf.size}.get(op.type, tf.identity)
    return [tf.cast(read(shape), dtype) for shape in shapes]


def arguments_of(graph: Any, tensors: Iterable[Any]) -> Values:
    """Return these tensors as what stands for all of a graph's inputs."""
    return {inner.name: outer for inner, outer in zip(graph.inputs, tensors, strict=True)}


def copies(values: Values, tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """Return what stands for these tensors in the present graph, which thus captures only what it reads."""
    return [graphs.captured(values[tensor.name]) for tensor in tensors]


def inputs_of(function: Any, tensors: Iterable[tf.Tensor]) -> Values:
    """Return what stands for a concrete function's arguments and for all that it has captured."""
    for variable in function.variables:  # so that the new function lists them too; the reads are pruned
        variable.read_value()
    graph = tf.compat.v1.get_default_graph()
    return arguments_of(function.graph, [*tensors, *map(graph.capture, function.captured_inputs)])


def note(values: Values, op: tf.Operation, outputs: Iterable[tf.Tensor]) -> None:
    """Have these tensors stand for an op's outputs."""
    values.update({old.name: new for old, new in zip(op.outputs, outputs, strict=True)})


def copy_ops(ops: Iterable[tf.Operation], values: Values) -> None:
    """Copy ops in this order, but for those that `values` has already. TensorFlow keeps stateful ones in order."""
    for op in ops:
        if not (op.outputs and op.outputs[0].name in values):
            note(values, op, graphs.copy_op(op, copies(values, op.inputs)))
