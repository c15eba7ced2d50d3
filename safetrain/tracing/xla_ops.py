"""The ops that `jit="auto"` compiles, each with the dtypes on which it has been compared with the plain graph.

With its guards, each gives the graph's result up to rounding. To add an op or a dtype, add a case to
tests/tracing/op_cases.py too: a test fails otherwise.
"""

import tensorflow as tf

_FLOATS = "float32 float64"
_WIDE = f"{_FLOATS} int32 int64"
_NUMBERS = f"{_WIDE} uint8 uint32"
_COMMON = f"{_NUMBERS} bool"

_OPS_BY_DTYPES = {
    _FLOATS: """
        Acos Acosh Asin Asinh Atan Atan2 Atanh BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAddGrad Ceil Cos Cosh
        DivNoNan Elu EluGrad Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan L2Loss LeakyRelu LeakyReluGrad Log Log1p
        LogSoftmax Mean MulNoNan RealDiv Reciprocal ReciprocalGrad Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad Selu
        SeluGrad Sigmoid SigmoidGrad Sin Sinh Softmax SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad Softsign
        SoftsignGrad SparseSoftmaxCrossEntropyWithLogits Sqrt SqrtGrad Tan Tanh TanhGrad Xdivy Xlog1py Xlogy
        """,
    _WIDE: """
        Abs Add AddN AssignSubVariableOp BiasAdd ClipByValue Cumprod Cumsum Div Einsum MatMul Max Min Neg OneHot
        Pow Prod Range Relu Relu6 ResourceScatterAdd ResourceScatterSub ResourceScatterUpdate Sign Square
        SquaredDifference Sum TopKV2 UnsortedSegmentSum
        """,
    f"{_WIDE} bool": "ArgMax ArgMin OnesLike",
    _NUMBERS: """
        AddV2 AssignAddVariableOp Bitcast FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mul Sub
        """,
    _COMMON: """
        AssignVariableOp BroadcastTo ConcatV2 DynamicStitch EmptyTensorList Equal GatherNd GatherV2 MatrixBandPart
        NotEqual Pack Pad PadV2 PreventGradient Rank ReadVariableOp ResourceGather ReverseV2 Select SelectV2 ShapeN Size
        Slice Split SplitV StopGradient StridedSliceGrad TensorListFromTensor TensorListGetItem TensorListPopBack
        TensorListPushBack TensorListReserve TensorListSetItem TensorListStack Tile Unpack ZerosLike
        """,
    f"{_COMMON} int8 int16 uint16 uint64": """
        Cast ExpandDims Fill Identity Reshape Shape Squeeze StridedSlice Transpose
        """,
    "int32 int64 uint8 uint32": "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift",
    "int32 int64": "BroadcastArgs BroadcastGradientArgs InvertPermutation",
    # These have no dtype to choose, or only pass values on.
    "": """
        All Any ConcatOffset Const IdentityN If LogicalAnd LogicalNot LogicalOr NoOp PartitionedCall Placeholder
        StatefulPartitionedCall StatelessIf StatelessRandomGetKeyCounter StatelessWhile TensorListElementShape
        TensorListLength VariableShape While
        """,
}
ALLOWED = {op: frozenset(dtypes.split()) for dtypes, ops in _OPS_BY_DTYPES.items() for op in ops.split()}

_DTYPE_ATTRIBUTES = ("T", "TI", "Ta", "Tb", "Tparams", "SrcT", "DstT", "dtype", "element_dtype")
_SHAPING_INPUTS = {
    "BroadcastTo": slice(1, 2),
    "Fill": slice(0, 1),
    "InvertPermutation": slice(0, 1),
    "OneHot": slice(1, 2),
    "Pad": slice(1, 2),
    "PadV2": slice(1, 2),
    "Range": slice(0, 3),
    "Reshape": slice(1, 2),
    "SplitV": slice(1, 3),
    "Tile": slice(1, 2),
    "TopKV2": slice(1, 2),
    "UnsortedSegmentSum": slice(2, 3),
}


def dtypes_of(op: tf.Operation) -> set[str]:
    """Return the dtypes that a listed op works on. Half precision, which only a GPU compiles, counts as float32."""
    if not ALLOWED[op.type]:
        return set()
    attributes = ("Tidx",) if op.type == "Range" else _DTYPE_ATTRIBUTES
    dtypes = [op.get_attr(each.name) for each in op.op_def.attr if each.name in attributes]
    half_precision, handles = (tf.float16, tf.bfloat16), (tf.resource, tf.variant)
    return {"float32" if dtype in half_precision else dtype.name for dtype in dtypes if dtype not in handles}


def shaping_inputs(op: tf.Operation) -> list[tf.Tensor]:
    """Return the inputs whose values XLA must know when it compiles. Given only a bound on one, it checks nothing."""
    return list(op.inputs)[_SHAPING_INPUTS.get(op.type, slice(0))]
