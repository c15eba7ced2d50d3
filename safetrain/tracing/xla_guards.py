"""What is added around each op so that XLA either agrees with the plain graph, or says that it may not.

XLA and the graph part ways on NaN, on infinities and on bad indices. So each op is one of three kinds:

- It *carries* a NaN into its result, and needs nothing.
- It is *marked*: its result is made NaN wherever an input isn't `ordinary`. That fuses, so it costs a step little.
- It has *conditions*, which go into the step's flag. By default, that every float it reads is ordinary.

A bad value that matters thus ends in a condition, an output or a variable, and all three are checked. One that doesn't
matter, as in the branch that a `tf.where` drops, costs nothing. tests/tracing/test_xla_ops.py checks each op.
"""

import enum
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing import philox
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit


class Guards(enum.Flag):
    """The ways in which an XLA program is held to the plain graph."""

    NONE = 0
    DRAWS = enum.auto()
    """It draws the same uniform numbers, and so the same dropout masks."""
    ERRORS = enum.auto()
    """It fails a step on which the graph might raise."""
    VALUES = enum.auto()
    """It fails a step on which the graph might give other values. This holds only for the ops in `xla_ops`."""
    ALL = DRAWS | ERRORS | VALUES
    XLA_DRAWS = enum.auto()
    """The other way round: a copy for the plain graph draws the uniform numbers that XLA would."""
    ZEROS = enum.auto()
    """An index out of range reads zeros, as in a GPU's own kernels. XLA would read the nearest row."""


def guards_for(jit: Jit, device: Device) -> Guards:
    """Return a step's guards.

    Whoever forces XLA gets its own treatment of bad values, and under `compile()` its own random numbers too.
    """
    guards = {Jit.AUTO: Guards.ALL, Jit.ON: Guards.DRAWS | Guards.ERRORS}.get(jit, Guards.ERRORS)
    # On a GPU the plain graph raises nothing either, and a copy of the state would be dear.
    if device.is_gpu:
        return Guards.DRAWS | Guards.ZEROS if Guards.DRAWS in guards else Guards.NONE
    return guards


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CARRYING = _names(
    """
    Abs Add AddN AddV2 AssignAddVariableOp AssignSubVariableOp BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAdd
    BiasAddGrad BroadcastTo ConcatV2 Cumsum DynamicStitch Einsum ExpandDims Fill GatherNd GatherV2 Identity IdentityN
    L2Loss MatMul MatrixBandPart Mean Mul Neg OneHot OnesLike Pack Pad PadV2 PreventGradient Rank Reshape
    ResourceScatterAdd ResourceScatterSub ReverseV2 Select SelectV2 Shape ShapeN SigmoidGrad Size Slice Softmax Split
    SplitV Square SquaredDifference Squeeze StopGradient StridedSlice StridedSliceGrad Sub Sum TanhGrad
    TensorListFromTensor TensorListPushBack TensorListSetItem Tile Transpose Unpack UnsortedSegmentSum ZerosLike
    """
)
# Some of these would carry a NaN too, but XLA may cancel them against each other, as in log(exp(x)).
_MARKED = _names(
    """
    Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil ClipByValue Cos Cosh Div DivNoNan Elu EluGrad Erf Erfc Exp Expm1 Floor
    FloorDiv FloorMod LeakyRelu LeakyReluGrad Log Log1p Maximum Minimum MulNoNan Pow RealDiv Reciprocal ReciprocalGrad
    Relu Relu6 Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad Selu SeluGrad Sigmoid Sign Sin Sinh Softplus SoftplusGrad
    Softsign SoftsignGrad Sqrt SqrtGrad Tan Tanh Xdivy Xlog1py Xlogy
    """
)
_COMPARISONS = _names("Equal Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual NotEqual")
_BOUNDED = _COMPARISONS | _names("ClipByValue Maximum Minimum")
_SCATTERS = _names("ResourceScatterAdd ResourceScatterSub ResourceScatterUpdate")
_INDEXING = _SCATTERS | _names(
    """
    GatherNd GatherV2 ResourceGather SparseSoftmaxCrossEntropyWithLogits TensorListGetItem TensorListSetItem
    UnsortedSegmentSum
    """
)
_HEADROOM = 2**20
_PHILOX = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)
# Fewer don't repay the longer compile.
_LEAST_DRAWS_TO_SPELL_OUT = 1 << 15


def conditions(op: tf.Operation, inputs: Sequence[tf.Tensor], guards: Guards) -> Iterator[tf.Tensor]:
    """Yield tensors that are true throughout if XLA can be trusted with `op` on these inputs. Call it before `op`."""
    if Guards.ERRORS in guards:
        yield from _raises_nothing(op, inputs)
    if Guards.VALUES in guards:
        yield from _gives_the_same(op, inputs)


def apply(op: tf.Operation, inputs: Sequence[tf.Tensor], guards: Guards) -> list[tf.Tensor]:
    """Add a copy of `op` to the current graph, in a form that loses no bad value."""
    if Guards.DRAWS in guards and is_swappable(op):
        return [_uniform_as_on_the_graph(op, *inputs)]
    if Guards.XLA_DRAWS in guards and is_swappable(op):
        return [_uniform_as_under_xla(*inputs)]
    if Guards.ZEROS in guards and op.type in ("GatherNd", "GatherV2", "ResourceGather"):
        return [_zero_where_out_of_range(op, inputs)]
    if Guards.VALUES not in guards:
        return graphs.copy_op(op, inputs)
    if op.type == "Cast" and inputs[0].dtype == tf.bool and op.outputs[0].dtype != tf.bool:
        # XLA would turn `x * cast(mask)` into a selection, which drops a NaN that the graph keeps.
        one, zero = (tf.constant(value, op.outputs[0].dtype) for value in (1, 0))
        return [tf.raw_ops.SelectV2(condition=inputs[0], t=one, e=zero)]
    outputs = graphs.copy_op(op, inputs)
    for good in _marks(op, inputs):
        outputs = [tf.raw_ops.SelectV2(condition=good, t=outputs[0], e=tf.constant(math.nan, outputs[0].dtype))]
    return outputs


def ordinary(values: tf.Tensor) -> tf.Tensor:
    """Tell which floats are finite, and so far from overflowing that the order of a sum can't have decided that."""
    return tf.raw_ops.Less(x=tf.raw_ops.Abs(x=values), y=_limit(values.dtype))


def _limit(dtype: tf.DType) -> float:
    return math.inf if dtype == tf.float16 else float(dtype.max) / _HEADROOM


def _marks(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
    """Yield masks outside which the op's result must become NaN."""
    if op.type == "Softmax":  # -inf is how attention is masked
        yield inputs[0] < _limit(inputs[0].dtype)
    if op.type not in _MARKED or _is_exact(op):
        return
    for tensor in _doubtful(op, inputs):
        yield ordinary(tensor)
        if op.type in ("Atan2", "Pow"):
            yield _is_no_false_zero(tf.abs(tensor) if op.type == "Pow" else tensor)
        elif op.type == "Erf":  # the graph squares its input
            yield ordinary(tf.square(tensor))
    if op.type == "SeluGrad":  # the two take other sides at the kink
        yield tf.not_equal(inputs[1], 0)


def _is_exact(op: tf.Operation) -> bool:
    """Tell whether an op is a root or a quotient that XLA has nothing to cancel against, so that IEEE 754 fixes it.

    Optimizers have these for each variable, where marks would make compiling far slower.
    """
    return op.type in ("RealDiv", "Sqrt") and op.inputs[-1].op.type in ("AddV2", "Sub", "ReadVariableOp")


def _raises_nothing(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
    if op.type in _INDEXING:
        yield _in_range(op, inputs)
    elif op.type == "Cast" and op.outputs[0].dtype in (tf.int32, tf.int64) and inputs[0].dtype.is_floating:
        yield _fits(inputs[0], op.outputs[0].dtype)  # a NaN label is an invalid index on the graph, and 0 under XLA
    elif op.type in ("Div", "FloorDiv", "FloorMod") and inputs[1].dtype.is_integer:
        yield tf.not_equal(inputs[1], 0)
    elif op.type == "MatrixBandPart":
        size = tf.shape(inputs[0], inputs[1].dtype)
        yield (inputs[1] <= size[-2]) & (inputs[2] <= size[-1])
    elif op.type == "Pow" and inputs[1].dtype.is_integer:
        yield _within(inputs[1], 64)  # XLA also reads only the exponent's low six bits


def _gives_the_same(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
    if op.type == "Cast":
        source, target = inputs[0].dtype, op.outputs[0].dtype
        if source.is_floating and target == tf.bool:
            yield ordinary(inputs[0])
        elif source.is_floating and target.is_integer and target not in (tf.int32, tf.int64):
            yield _fits(inputs[0], target)
    elif op.type in ("AssignVariableOp", "ResourceScatterUpdate"):
        # Variables are checked when a block ends, so a bad value must not be overwritten before that.
        if (dtype := inputs[-1].dtype).is_floating:
            yield tf.math.is_finite(tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=dtype))
    elif op.type not in _CARRYING and op.type not in _MARKED:
        yield from map(ordinary, _doubtful(op, inputs))

    if op.type in ("LeftShift", "RightShift"):
        yield _within(inputs[1], 8 * inputs[1].dtype.size)
    elif op.type == "StatelessRandomGetKeyCounter":
        yield _within(tf.cast(inputs[0], tf.int64), 2**31)
    elif op.type == "ClipByValue":
        yield inputs[1] <= inputs[2]
    elif op.type in ("Bitcast", "TopKV2") and inputs[0].dtype.is_floating:
        yield _is_no_false_zero(inputs[0])
    elif op.type in ("Cumprod", "Prod") and inputs[0].dtype.is_floating:  # in whatever order it is multiplied
        yield ordinary(tf.reduce_prod(tf.maximum(tf.abs(inputs[0]), 1), inputs[1]))


def _doubtful(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
    """Yield the float inputs, but for whole numbers, finite constants, and infinite ones that serve as a bound."""
    for original, tensor in zip(op.inputs, inputs, strict=True):
        source = original.op
        if not tensor.dtype.is_floating or (source.type == "Cast" and not source.inputs[0].dtype.is_floating):
            continue
        value = tf.get_static_value(original) if source.type in ("Cast", "Const") else None
        if value is None or np.any(np.isnan(value) if op.type in _BOUNDED else ~np.isfinite(value)):
            yield tensor


def _in_range(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    indexed, indices = inputs[0], tf.cast(inputs[1], tf.int64)
    if op.type == "UnsortedSegmentSum":  # drops negative ids on both
        return indices < tf.cast(inputs[2], tf.int64)
    if indexed.dtype == tf.variant:
        return _within(inputs[1], tf.raw_ops.TensorListLength(input_handle=indexed))
    is_variable = indexed.dtype == tf.resource
    shape = tf.raw_ops.VariableShape(input=indexed, out_type=tf.int64) if is_variable else tf.shape(indexed, tf.int64)
    if op.type == "GatherNd":
        return _within(indices, shape[: tf.shape(indices)[-1]])
    if op.type == "GatherV2":
        return _within(indices, shape[inputs[2]])
    if op.type == "ResourceGather":
        return _within(indices, shape[op.get_attr("batch_dims")])
    return _within(indices, shape[0 if op.type in _SCATTERS else -1])


def _zero_where_out_of_range(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    [gathered], is_valid = graphs.copy_op(op, inputs), _in_range(op, inputs)
    if op.type == "GatherNd":
        is_valid, shared, axis = tf.reduce_all(is_valid, -1), 0, 0
    else:
        shared = op.get_attr("batch_dims") + (tf.rank(is_valid) if op.get_attr("batch_dims") < 0 else 0)
        axis = tf.cast(inputs[2], tf.int32) % tf.rank(inputs[0]) if op.type == "GatherV2" else shared
    # The result has the axes before `axis`, then the indices' own, and then the rest.
    sizes, after = tf.shape(is_valid), tf.rank(gathered) - tf.rank(is_valid) - (axis - shared)
    spread = tf.concat(
        [sizes[:shared], tf.ones([axis - shared], tf.int32), sizes[shared:], tf.ones([after], tf.int32)], 0
    )
    return tf.ensure_shape(tf.where(tf.reshape(is_valid, spread), gathered, tf.zeros_like(gathered)), gathered.shape)


def _within(values: tf.Tensor, size: int | tf.Tensor) -> tf.Tensor:
    return (values >= 0) & (values < size)


def _fits(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    wide = _widened(values)
    return (wide >= float(dtype.min)) & (wide < float(int(dtype.max) + 1))


def _is_no_false_zero(values: tf.Tensor) -> tf.Tensor:
    """Tell which values are neither -0.0 nor denormal. Those equal 0, and only some kernels tell them from it."""
    wide = _widened(values)
    bits = tf.bitcast(wide, f"int{8 * wide.dtype.size}")
    exponent = np.array(np.inf, wide.dtype.name).view(bits.dtype.name)
    return tf.not_equal(tf.bitwise.bitwise_and(bits, exponent), 0) | tf.equal(bits, 0)


def _widened(values: tf.Tensor) -> tf.Tensor:
    return values if values.dtype == tf.float64 else tf.cast(values, tf.float32)


def is_swappable(op: tf.Operation) -> bool:
    """Tell whether an op is a draw that `apply` can make give the graph's numbers."""
    return op.type == "StatelessRandomUniformV2" and op.outputs[0].dtype == tf.float32


def can_draw_as_xla_does(graph: tf.Graph) -> bool:
    """Tell whether a copy with `Guards.XLA_DRAWS` draws all the random numbers that XLA would."""
    ops = list(graphs.all_ops(graph))
    draws = [
        op for op in ops if ("Random" in op.type or "Rng" in op.type) and op.type != "StatelessRandomGetKeyCounter"
    ]
    others = (
        "StatelessMultinomial",
        "StatelessShuffle",
        "StatelessTruncatedNormal",
        *(("Case", "StatelessCase") if draws else ()),
    )
    return all(map(is_swappable, draws)) and not any(op.type.startswith(others) for op in ops)


def _uniform_as_under_xla(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor) -> tf.Tensor:
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=key, counter=counter, alg=algorithm, dtype=tf.uint32
    )
    return tf.cast(tf.bitwise.right_shift(bits, 9), tf.float32) * 2.0**-23


def _uniform_as_on_the_graph(
    op: tf.Operation, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    """Draw the graph's uniform numbers. It makes a float from the low Philox bits, and XLA from the high ones."""
    count, is_philox = op.outputs[0].shape.num_elements() or 0, tf.get_static_value(op.inputs[3]) in _PHILOX
    if is_philox and _LEAST_DRAWS_TO_SPELL_OUT <= count < 2**31 and not Device.current().is_gpu:
        bits = tf.reshape(philox.bits(count, key, counter), shape)
    else:
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=shape, key=key, counter=counter, alg=algorithm, dtype=tf.uint32
        )
    one_to_two = tf.bitwise.bitwise_or(tf.bitwise.bitwise_and(bits, 0x7FFFFF), 0x3F800000)
    return tf.bitcast(one_to_two, tf.float32) - 1.0
