"""What each known op does with the axis that holds the rows. An op that isn't listed here may do anything."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Call(NamedTuple):
    """An op, with what is known of its inputs on the whole batch."""

    op: tf.Operation
    ranks: Sequence[int]
    values: Sequence[Any]
    """Each input's elements, flat; or None."""
    output_rank: int

    def axes(self, argument: int, of: int = 0) -> list[int]:
        """Return the axes of one input that another names. Raises TypeError if its value isn't known."""
        return [axis % max(1, self.ranks[of]) for axis in self.values[argument]]


class Summed(NamedTuple):
    """The fate of an axis that is added up. Inputs are added up together only if their labels are equal."""

    label: Any = None
    is_mean: bool = False


Fate = int | Summed | None
"""The output's axis that runs along an input's axis, element by element. None means that its elements are mixed."""

Rule = Callable[[Call, int, int], Fate | Sequence[Fate]]
"""From a call, the number of an input and an axis of it, to that axis's fate in all outputs, or in each."""

PASSING = _names("CheckNumerics EnsureShape Identity IdentityN PreventGradient Snapshot StopGradient")
RESHAPING = _names("ExpandDims Reshape Squeeze")
SPREADING = _names("BroadcastTo Fill Tile")
DRAWING = _names(
    """
    RandomStandardNormal RandomUniform RandomUniformInt StatelessRandomNormal StatelessRandomNormalV2
    StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2
    """
)
READING = _names("LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather VariableShape")
"""The stateful ops that only read."""

SHAPE_ARGUMENTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("AvgPool3DGrad", "AvgPoolGrad", "Conv2DBackpropInput", "Conv3DBackpropInputV2", "Fill"), (0,)),
    **dict.fromkeys(("DepthwiseConv2dNativeBackpropInput", *DRAWING), (0,)),
    **dict.fromkeys(("BroadcastTo", "Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "Reshape", "SplitV"), (1,)),
    **dict.fromkeys(("DepthwiseConv2dNativeBackpropFilter", "Tile"), (1,)),
    **dict.fromkeys(("ScatterNd", "Slice", "StridedSlice", "UnsortedSegmentSum"), (2,)),
    "StridedSliceGrad": (0, 2),
    "FusedBatchNormGradV3": (5,),  # scratch space
}
"""The inputs that decide nothing but the shape of the result."""

ADDING = _names("Add AddN AddV2 ConcatV2 Pack Sub")
"""The ops that are linear in all their inputs together."""
MULTIPLYING = _names("BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul Mul")
"""The ops that are linear in each input."""
LINEAR = RESHAPING | _names(
    """
    BiasAddGrad BroadcastTo Cast GatherV2 Mean Neg Pad RealDiv ReverseV2 Slice SplitV StridedSlice Sum Tile Transpose
    Unpack UnsortedSegmentSum
    """
)
"""The ops that are linear in their first input."""

_ELEMENTWISE = _names(
    """
    Abs Acos Acosh Add AddN AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e Betainc BitwiseAnd
    BitwiseOr BitwiseXor BroadcastTo Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div
    DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Igamma Igammac
    Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NotEqual Polygamma Pow Real RealDiv Reciprocal
    ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference
    StaticRegexReplace StringLength StringLower StringToHashBucketFast StringToHashBucketStrong StringToNumber Sub Tan
    Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    """
)
# These leave an axis alone if it keeps its size, which the proof checks of every rule.
_KEEPING_AXES = _names("ConcatV2 MirrorPad MirrorPadGrad Pad PadV2 Slice Split SplitV Tile")
_REDUCING = _names("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
_ALONG_AN_AXIS = {"Cumprod": 1, "Cumsum": 1, "CumulativeLogsumexp": 1, "ReverseV2": 1, "Roll": 2}
_ON_THE_LAST_AXES = {
    **dict.fromkeys(_names("FFT HSVToRGB IFFT IRFFT LogSoftmax RFFT RGBToHSV Softmax TopKV2"), 1),
    **dict.fromkeys(_names("Cholesky FFT2D IFFT2D MatrixBandPart MatrixDiagPartV3 MatrixInverse"), 2),
}
# The inputs whose first axis is a batch.
_BATCHED = {
    **dict.fromkeys(
        _names(
            """
            AdjustContrastv2 AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches LRN
            MaxPool MaxPool3D MaxPoolV2 ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
            SpaceToDepth
            """
        ),
        (0,),
    ),
    **dict.fromkeys(
        _names(
            """
            ImageProjectiveTransformV3 InTopKV2 ResizeBicubicGrad ResizeBilinearGrad SoftmaxCrossEntropyWithLogits
            SparseSoftmaxCrossEntropyWithLogits
            """
        ),
        (0, 1),
    ),
    **dict.fromkeys(_names("LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradV2"), (0, 1, 2)),
    **dict.fromkeys(_names("AvgPool3DGrad AvgPoolGrad"), (1,)),
    **dict.fromkeys(_names("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"), (2,)),
}
_FILTER_GRADIENTS = _names("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")


def _broadcast(call: Call, number: int, axis: int) -> Fate:
    return axis + call.output_rank - call.ranks[number]


def _reduction(call: Call, number: int, axis: int) -> Fate:
    reduced = set(call.axes(1))
    if axis in reduced:
        return Summed(is_mean=call.op.type == "Mean") if call.op.type in ("Mean", "Sum") else None
    return axis if call.output_rank == call.ranks[0] else axis - sum(each < axis for each in reduced)


def _channel_axis(call: Call) -> int:
    return 1 if call.op.get_attr("data_format").startswith(b"NC") else call.ranks[0] - 1


def _product(call: Call, number: int, axis: int) -> Fate:
    """Follow an axis through a product, by the labels of its equation. Leading axes are numbered from the right."""
    op = call.op
    if op.type == "Einsum":
        equation = op.get_attr("equation").decode()
    else:
        left, right = (
            op.get_attr(name)
            for name in (("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
        )
        equation = f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik"

    def labels(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    *terms, result = equation.replace("->", ",").split(",")
    own, kept = labels(terms[number], call.ranks[number]), labels(result, call.output_rank)
    if own.count(label := own[axis]) > 1 or kept.count(label) > 1:
        return None
    return kept.index(label) if label in kept else Summed(label)


def _sliced_axes(call: Call, rank: int, strides: Sequence[int]) -> dict[int, int]:
    """Return where a strided slice puts those axes of its input that it takes in order, without gaps."""
    dots, new, dropped = (call.op.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis"))
    named = sum(not (dots | new) >> entry & 1 for entry in range(len(strides)))
    places: dict[int, int] = {}
    source = target = 0
    for entry, stride in enumerate([*strides, *([] if dots else [1])]):
        if dots >> entry & 1 or entry == len(strides):
            places |= {source + each: target + each for each in range(rank - named)}
            source, target = source + rank - named, target + rank - named
        elif new >> entry & 1:
            target += 1
        elif dropped >> entry & 1:
            source += 1
        else:
            places |= {source: target} if stride == 1 else {}
            source, target = source + 1, target + 1
    return places


def _slice_gradient(call: Call, number: int, axis: int) -> Fate:
    places = _sliced_axes(call, call.output_rank, call.values[3])
    return next((source for source, target in places.items() if target == axis and number == 4), None)


def _gather(call: Call, number: int, axis: int) -> Fate:
    shared = call.op.get_attr("batch_dims")
    shared += call.ranks[1] if shared < 0 else 0
    [along] = call.axes(2) if call.op.type == "GatherV2" else [shared]
    if number == 1:
        return axis if axis < shared else along + axis - shared
    return None if axis == along else axis if axis < along else axis + call.ranks[1] - shared - 1


def _segment_sum(call: Call, number: int, axis: int) -> Fate:
    return Summed(axis) if axis < call.ranks[1] else axis - call.ranks[1] + 1


def _batch_norm(call: Call, number: int, axis: int) -> Sequence[Fate]:
    """Follow the channels, in which Keras 2's LayerNormalization has its rows; or the batch, outside training."""
    if call.ranks[number] == 1 or axis == _channel_axis(call):
        return [_channel_axis(call), 0, 0, 0, 0, None]
    if call.op.get_attr("is_training"):
        return [None] * 6
    return [axis, *[Summed(axis) if "Grad" in call.op.type else None] * 2, None, None, None]


def _inserted(at: int, call: Call, axis: int) -> int:
    return axis + (at % call.output_rank <= axis)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _broadcast),
    **dict.fromkeys(
        _KEEPING_AXES,
        lambda call, number, axis: (
            axis
            if call.ranks[number] == call.output_rank and (number == 0 or call.op.type in ("ConcatV2", "Split"))
            else None
        ),
    ),
    **dict.fromkeys(_REDUCING, lambda call, number, axis: None if number else _reduction(call, number, axis)),
    **dict.fromkeys(
        _ALONG_AN_AXIS,
        lambda call, number, axis: None if number or axis in call.axes(_ALONG_AN_AXIS[call.op.type]) else axis,
    ),
    **dict.fromkeys(
        _ON_THE_LAST_AXES,
        lambda call, number, axis: None if number or axis >= call.ranks[0] - _ON_THE_LAST_AXES[call.op.type] else axis,
    ),
    **dict.fromkeys(_BATCHED, lambda call, number, axis: 0 if axis == 0 and number in _BATCHED[call.op.type] else None),
    **dict.fromkeys(_FILTER_GRADIENTS, lambda call, number, axis: Summed() if axis == 0 else None),
    **dict.fromkeys(MULTIPLYING - {"Mul"}, _product),
    **dict.fromkeys(("FusedBatchNormV3", "FusedBatchNormGradV3"), _batch_norm),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    "BiasAdd": lambda call, number, axis: _channel_axis(call) if number else axis,
    "Bitcast": lambda call, number, axis: axis,
    "BiasAddGrad": lambda call, number, axis: 0 if axis == _channel_axis(call) else Summed(),
    "GatherNd": lambda call, number, axis: axis if number == 1 and axis < call.ranks[1] - 1 else None,
    "L2Loss": lambda call, number, axis: Summed(),
    "LookupTableFindV2": lambda call, number, axis: axis if number == 1 else None,
    "OneHot": lambda call, number, axis: None if number else _inserted(call.op.get_attr("axis"), call, axis),
    "Pack": lambda call, number, axis: _inserted(call.op.get_attr("axis"), call, axis),
    "Select": lambda call, number, axis: axis,
    "StridedSlice": lambda call, number, axis: (
        None if number else _sliced_axes(call, call.ranks[0], call.values[3]).get(axis)
    ),
    "StridedSliceGrad": _slice_gradient,
    "Transpose": lambda call, number, axis: None if number else call.axes(1).index(axis),
    "Unpack": lambda call, number, axis: (
        None if (at := call.op.get_attr("axis") % call.ranks[0]) == axis else axis - (at < axis)
    ),
    "UnsortedSegmentSum": _segment_sum,
}
