"""Additions to a traced graph that make XLA behave as the plain graph does."""

import tensorflow as tf

from safetrain._private import graphs

_GATHERS = ("GatherV2", "ResourceGather", "GatherNd")
_SCATTERS = ("ResourceScatterAdd", "ResourceScatterSub", "ResourceScatterUpdate")
_DIVISIONS = ("Div", "FloorDiv", "FloorMod")
_INDEXING = (*_GATHERS, *_SCATTERS, "SparseSoftmaxCrossEntropyWithLogits", "UnsortedSegmentSum")


def can_fail(op: tf.Operation) -> bool:
    """Tell whether some values make this op raise on the plain graph, where XLA would carry on."""
    if op.type == "Cast":  # a NaN label becomes an invalid index on the graph, and 0 under XLA
        return op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_integer
    return op.type in _INDEXING or (op.type in _DIVISIONS and op.inputs[1].dtype.is_integer)


def checked_inputs(op: tf.Operation) -> list[tf.Tensor]:
    return [op.inputs[0 if op.type == "Cast" else 1]]


def all_in_range(graph: tf.Graph) -> tf.Tensor | None:
    """Add a flag that is false when the plain graph might raise. Return None if nothing in it can."""
    flags = [tf.reduce_all(_in_range(op)) for op in graph.get_operations() if can_fail(op)]
    return tf.reduce_all(flags) if flags else None


def _in_range(op: tf.Operation) -> tf.Tensor:
    (values,) = checked_inputs(op)
    if op.type == "Cast":
        return tf.abs(tf.cast(values, tf.float32)) < 2.0**31
    if op.type in _DIVISIONS:
        return tf.not_equal(values, 0)
    indices = tf.cast(values, tf.int64)
    if op.type == "UnsortedSegmentSum":  # drops negative ids on both
        return indices < tf.cast(op.inputs[2], tf.int64)
    indexed = op.inputs[0]
    is_variable = indexed.dtype == tf.resource
    shape = tf.raw_ops.VariableShape(input=indexed, out_type=tf.int64) if is_variable else tf.shape(indexed, tf.int64)
    if op.type == "GatherNd":
        size = shape[: tf.shape(indices)[-1]]
    elif op.type == "GatherV2":
        size = shape[op.inputs[2]]
    elif op.type == "ResourceGather":
        size = shape[op.get_attr("batch_dims")]
    else:
        size = shape[0 if op.type in _SCATTERS else -1]
    return (indices >= 0) & (indices < size)


def is_swappable(op: tf.Operation) -> bool:
    return op.type == "StatelessRandomUniformV2" and op.outputs[0].dtype == tf.float32


def match_uniform_draws(graph: tf.Graph) -> None:
    """Make dropout masks the same under XLA.

    Both draw the same Philox bits, but XLA makes a float from the high ones and TensorFlow from the low ones.
    """
    for op in filter(is_swappable, graph.get_operations()):
        shape, key, counter, algorithm = op.inputs
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=shape, key=key, counter=counter, alg=algorithm, dtype=tf.uint32
        )
        one_to_two = tf.bitwise.bitwise_or(tf.bitwise.bitwise_and(bits, 0x7FFFFF), 0x3F800000)
        graphs.replace_uses(op.outputs[0], tf.bitcast(one_to_two, tf.float32) - 1.0)
