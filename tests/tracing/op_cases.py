"""A small program for each op that jit="auto" compiles.

A case takes `a` and `b`, two 4 × 4 matrices of the dtype under test, and `i`, four indices.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow import raw_ops as raw

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64", "uint8", "uint32")
INDICES = ("int32", "int64")
WIDE = (*FLOATS, *INDICES)
NUMBERS = (*FLOATS, *INTEGERS)
COMMON = (*NUMBERS, "bool")
EVERY = (*COMMON, "int8", "int16", "uint16", "uint64")


class Case(NamedTuple):
    ops: str
    """The ops that it stands for. Its graph must hold each."""
    dtypes: tuple[str, ...]
    body: Callable


def unary(ops, dtypes):
    return [Case(op, dtypes, lambda a, b, i, op=op: call(op, a)) for op in ops.split()]


def binary(ops, dtypes):
    return [Case(op, dtypes, lambda a, b, i, op=op: call(op, a, b)) for op in ops.split()]


def along_rows(ops, dtypes):
    return [Case(op, dtypes, lambda a, b, i, op=op: call(op, a, 1)) for op in ops.split()]


def call(op, *inputs, **attributes):
    return getattr(raw, op).__wrapped__(*inputs, **attributes)


@functools.cache
def variable_of(dtype):
    with tf.init_scope():
        return tf.Variable(tf.zeros([4, 4], dtype))


def on_variable(change):
    def body(a, b, i):
        variable = variable_of(a.dtype)
        variable.assign(a)
        result = change(variable, b, i)
        variable.assign(tf.zeros_like(a))
        return result

    return body


def array_of(a):
    return tf.TensorArray(a.dtype, 4, element_shape=[4]).unstack(a)


def recurrence(a, b, i):
    """A differentiated loop, whose gradient keeps each turn's values on a stack."""
    with tf.GradientTape() as tape:
        tape.watch(b)
        rows = array_of(a)
        _, state = tf.while_loop(
            lambda turn, _: turn < 4,
            lambda turn, state: (turn + 1, tf.tanh(state * rows.read(turn))),
            (0, b),
            maximum_iterations=4,
        )
    return state, tape.gradient(state, b)


def push_and_pop(a, b, i):
    stack = call("EmptyTensorList", [4, 4], 2, a.dtype)
    stack = call("TensorListPushBack", call("TensorListPushBack", stack, a), b)
    return call("TensorListPopBack", stack, [4, 4], a.dtype).tensor


def shapes(dtype):
    return tf.constant([4, 1], dtype), tf.constant([3], dtype)


def loop(turn, start):
    return tf.while_loop(lambda _: True, lambda value: [turn(value)], [start], maximum_iterations=2)


CASES = [
    *unary(
        """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan L2Loss
        LeakyRelu Log Log1p LogSoftmax Reciprocal Rint Round Rsqrt Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt
        Tan Tanh BiasAddGrad""",
        FLOATS,
    ),
    *unary("Abs Neg Relu Relu6 Sign Square", WIDE),
    *unary("Identity Shape", EVERY),
    *unary("PreventGradient Rank Size StopGradient ZerosLike", COMMON),
    *unary("OnesLike", (*WIDE, "bool")),
    *binary(
        """Atan2 BatchMatMul BatchMatMulV2 DivNoNan EluGrad LeakyReluGrad MulNoNan RealDiv Relu6Grad ReluGrad SeluGrad
        SoftmaxCrossEntropyWithLogits SoftplusGrad SoftsignGrad Xdivy Xlog1py Xlogy""",
        FLOATS,
    ),
    *(
        Case(f"{op}Grad", FLOATS, lambda a, b, i, op=op: call(f"{op}Grad", call(op, a), b))
        for op in ("Reciprocal", "Rsqrt", "Sigmoid", "Sqrt", "Tanh")
    ),
    *binary("AddV2 FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mul Sub", NUMBERS),
    *binary("Add Div MatMul Pow SquaredDifference", WIDE),
    *binary("Equal NotEqual", COMMON),
    *binary("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", INTEGERS),
    *binary("LogicalAnd LogicalOr", ("bool",)),
    *unary("LogicalNot", ("bool",)),
    *along_rows("All Any", ("bool",)),
    *along_rows("ArgMax ArgMin", (*WIDE, "bool")),
    *along_rows("Cumprod Cumsum Max Min Prod Sum", WIDE),
    *along_rows("Mean", FLOATS),
    *(Case("Cast", EVERY, lambda a, b, i, to=to: raw.Cast(x=a, DstT=to)) for to in EVERY),
    Case("Bitcast", NUMBERS, lambda a, b, i: tf.bitcast(a, f"int{8 * a.dtype.size}")),
    Case("Bitcast", ("int32", "uint32", "int64"), lambda a, b, i: tf.bitcast(a, tf.float32)),
    Case("AddN", WIDE, lambda a, b, i: tf.add_n([a, b, a])),
    Case("BatchMatMulV3", FLOATS, lambda a, b, i: raw.BatchMatMulV3(x=a[None], y=b[None], Tout=a.dtype)),
    Case("BiasAdd", WIDE, lambda a, b, i: tf.nn.bias_add(a, b[0])),
    Case("ClipByValue", WIDE, lambda a, b, i: call("ClipByValue", a, b, tf.ones_like(a) * 3)),
    Case("Einsum", WIDE, lambda a, b, i: raw.Einsum(inputs=[a, b], equation="ij,kj->ik")),
    Case("TopKV2", WIDE, lambda a, b, i: tuple(tf.math.top_k(a, 3))),
    # Moving values about.
    Case("BroadcastTo", COMMON, lambda a, b, i: tf.broadcast_to(a, [2, 4, 4])),
    Case("ConcatV2 Pack", COMMON, lambda a, b, i: (tf.concat([a, b], 1), tf.stack([a, b]))),
    Case("DynamicStitch", COMMON, lambda a, b, i: tf.dynamic_stitch([[0, 1, 2, 3], [3, 4, 4, 5]], [a, b])),
    Case("DynamicStitch", FLOATS, lambda a, b, i: tf.dynamic_stitch([[0, 1, 2, 3]], [a])),
    Case("ExpandDims Squeeze", EVERY, lambda a, b, i: tf.squeeze(tf.expand_dims(a, 1))),
    Case("Fill StridedSlice", EVERY, lambda a, b, i: tf.fill([3], a[1, 2])),
    Case("IdentityN ShapeN", COMMON, lambda a, b, i: (tf.identity_n([a, b]), raw.ShapeN(input=[a, b]))),
    Case("MatrixBandPart", COMMON, lambda a, b, i: tf.linalg.band_part(a, 1, 0)),
    Case("MatrixBandPart", FLOATS, lambda a, b, i: tf.linalg.band_part(a, i[0], i[1])),
    Case("Pad PadV2", COMMON, lambda a, b, i: (tf.pad(a, [[1, 0]] * 2), call("PadV2", a, [[0, 1]] * 2, b[0, 0]))),
    Case("Reshape Transpose", EVERY, lambda a, b, i: tf.reshape(tf.transpose(a), [-1])),
    Case("ReverseV2 Tile", COMMON, lambda a, b, i: tf.tile(tf.reverse(a, [1]), [2, 1])),
    Case("Select SelectV2", COMMON, lambda a, b, i: (call("Select", i > 1, a, b), tf.where(i > 1, a, b))),
    Case("Slice Unpack", COMMON, lambda a, b, i: tf.unstack(tf.slice(a, [1, 1], [2, 3]))),
    Case("Split SplitV", COMMON, lambda a, b, i: (tf.split(a, 2), tf.split(b, [1, 3]))),
    Case("StridedSliceGrad", COMMON, lambda a, b, i: call("StridedSliceGrad", [8, 4], [0], [8], [2], a)),
    Case("NoOp Placeholder", ("float32",), lambda a, b, i: (tf.no_op(), a)[1]),
    # Shapes, which are constants by the time that XLA compiles.
    Case("BroadcastArgs Const", INDICES, lambda a, b, i: call("BroadcastArgs", *shapes(a.dtype))),
    Case(
        "BroadcastGradientArgs",
        INDICES,
        lambda a, b, i: tf.reshape(call("BroadcastGradientArgs", *shapes(a.dtype))[0], [1]),
    ),
    Case("ConcatOffset", ("int32",), lambda a, b, i: call("ConcatOffset", 0, [[2, 3], [4, 3]])),
    Case("InvertPermutation", INDICES, lambda a, b, i: call("InvertPermutation", tf.constant([2, 0, 1], a.dtype))),
    Case("Range", WIDE, lambda a, b, i: tf.range(9, -2, -3, a.dtype)),
    Case("Range", FLOATS, lambda a, b, i: tf.range(0, 1, 0.1, a.dtype)),
    # Indices.
    Case("GatherV2", COMMON, lambda a, b, i: tf.gather(a, i, axis=-1)),
    Case("GatherV2", INDICES, lambda a, b, i: tf.gather(b, a, batch_dims=1)),
    Case("GatherNd", COMMON, lambda a, b, i: tf.gather_nd(a, tf.reshape(i, [2, 2]))),
    Case("OneHot", WIDE, lambda a, b, i: tf.one_hot(i, 4, a[0, 0], b[0, 0])),
    Case("OneHot", INDICES, lambda a, b, i: tf.one_hot(a, 3)),
    Case("UnsortedSegmentSum", WIDE, lambda a, b, i: tf.math.unsorted_segment_sum(a, i, 4)),
    Case(
        "SparseSoftmaxCrossEntropyWithLogits",
        FLOATS,
        lambda a, b, i: tuple(call("SparseSoftmaxCrossEntropyWithLogits", a, i)),
    ),
    # Variables.
    Case("AssignVariableOp ReadVariableOp", COMMON, on_variable(lambda v, b, i: tf.identity(v))),
    Case("AssignAddVariableOp", NUMBERS, on_variable(lambda v, b, i: tf.identity(v.assign_add(b)))),
    Case("AssignSubVariableOp", WIDE, on_variable(lambda v, b, i: tf.identity(v.assign_sub(b)))),
    Case("ResourceGather", COMMON, on_variable(lambda v, b, i: tf.gather(v, i))),
    Case("VariableShape", COMMON, on_variable(lambda v, b, i: raw.VariableShape(input=v.handle))),
    *(
        Case(op, WIDE, on_variable(lambda v, b, i, op=op: (call(op, v.handle, i, b), tf.identity(v))[1]))
        for op in ("ResourceScatterAdd", "ResourceScatterSub", "ResourceScatterUpdate")
    ),
    # Lists.
    Case("TensorListFromTensor TensorListGetItem", COMMON, lambda a, b, i: array_of(a).read(i[0])),
    Case(
        "TensorListReserve TensorListSetItem TensorListStack",
        COMMON,
        lambda a, b, i: tf.TensorArray(a.dtype, 4, element_shape=[4]).write(i[0], a[0]).stack(),
    ),
    Case(
        "TensorListLength TensorListElementShape",
        ("float32",),
        lambda a, b, i: (
            call("TensorListLength", (flow := array_of(a).flow)),
            call("TensorListElementShape", flow, tf.int32),
        ),
    ),
    Case("EmptyTensorList TensorListPushBack TensorListPopBack", FLOATS, recurrence),
    Case("EmptyTensorList TensorListPushBack TensorListPopBack", COMMON, push_and_pop),
    # Random numbers.
    Case(
        "StatelessRandomGetKeyCounter StatelessRandomUniformV2",
        INDICES,
        lambda a, b, i: tf.random.stateless_uniform([5], a[0, :2]),
    ),
    Case(
        "StatelessWhile StatelessRandomUniformV2",
        ("int32",),
        lambda a, b, i: loop(lambda x: x + tf.random.stateless_uniform([5], a[0, :2]), tf.zeros(5)),
    ),
    # Loops, branches and calls, each around ops that need guards.
    Case("StatelessWhile", FLOATS, lambda a, b, i: loop(lambda x: tf.nn.relu(tf.gather(x, i) - b), a)),
    Case("StatelessIf", FLOATS, lambda a, b, i: tf.cond(i[3] > 1, lambda: tf.gather(a, i), lambda: tf.maximum(a, b))),
    Case("PartitionedCall", FLOATS, lambda a, b, i: tf.function(lambda: tf.reduce_max(tf.gather(a, i), 1))()),
    Case("While", FLOATS, on_variable(lambda v, b, i: loop(lambda x: tf.nn.relu(v.assign_add(x)), b))),
    Case("If", FLOATS, on_variable(lambda v, b, i: tf.cond(b[0, 0] > 1, lambda: tf.gather(v, i), lambda: b))),
    Case("StatefulPartitionedCall", FLOATS, on_variable(lambda v, b, i: tf.function(lambda: tf.gather(v, i))())),
    Case(
        "StatelessWhile",
        FLOATS,
        lambda a, b, i: tf.while_loop(lambda x: tf.reduce_max(x) < 4, lambda x: [x + b], [a], maximum_iterations=2),
    ),
    # What one of the two compilers rewrites as a whole.
    *(
        Case("", FLOATS, body)
        for body in [
            lambda a, b, i: tf.nn.relu(tf.nn.bias_add(a @ b, b[0])),
            lambda a, b, i: tf.tanh(tf.nn.bias_add(b @ a, b[0])),
            lambda a, b, i: a * tf.sigmoid(a),
            lambda a, b, i: a * tf.cast(i > 1, a.dtype),
            lambda a, b, i: a * tf.cast(tf.cast(i > 1, tf.int32), a.dtype),
            lambda a, b, i: a * tf.one_hot(i, 4, dtype=a.dtype),
            lambda a, b, i: a * tf.zeros_like(a),
            lambda a, b, i: (a - a, a / a),
            lambda a, b, i: tf.math.log(tf.exp(a)),
            lambda a, b, i: tf.exp(a) * tf.exp(-b),
            lambda a, b, i: tf.sqrt(a * a),
            lambda a, b, i: tf.square(tf.sqrt(a)),
            lambda a, b, i: (a**2, a**0.5, a**-1, a**0, a**3, a**-0.5),
            lambda a, b, i: a / b / b,
            lambda a, b, i: a / tf.sqrt(b),
            lambda a, b, i: (a / (1 - b), tf.sqrt(a - b), tf.cast(i, a.dtype) ** b, b ** tf.cast(i, a.dtype)),
            lambda a, b, i: (a / (b + 1e-7), tf.sqrt(a + b), a / (tf.sqrt(b + 1) + 1e-7), 1 / (1 + tf.exp(a))),
            on_variable(lambda v, b, i: (b / v, tf.sqrt(v), tf.square(tf.sqrt(v)), b / (tf.sqrt(v) + 1e-7))),
            lambda a, b, i: tf.reduce_max(tf.sqrt(a), 1),
            lambda a, b, i: tf.argmax(tf.sigmoid(a), 1),
            lambda a, b, i: tf.clip_by_value(a, 0, float("inf")),
            lambda a, b, i: tf.nn.softmax(tf.where(i > 0, a, -float("inf"))),
            lambda a, b, i: tf.where(b > 0, tf.math.log(b), a),
            lambda a, b, i: tf.cast(tf.cast(a, tf.float32), tf.float64),
        ]
    ),
]
