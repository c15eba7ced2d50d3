"""How much memory one step takes while it runs, read from its graph before it has run."""

import collections
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from safetrain._private import graphs
from safetrain.data.layout import Layout
from safetrain.tracing.copying import copy_ops, inputs_of, running_ops
from safetrain.tracing.trace import Trace, is_static
from safetrain.variables import nbytes

_VIEWS = frozenset(("Identity", "IdentityN", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "EnsureShape"))
_FREE = frozenset(("Placeholder", "Const", "ReadVariableOp"))
_SHAPES_ONLY = frozenset(("Shape", "ShapeN", "Size", "Rank"))
# These write over an input of the same size that nothing else reads.
_IN_PLACE = frozenset(
    (
        *("Add", "AddN", "AddV2", "BiasAdd", "Sub", "Neg", "Mul", "RealDiv", "DivNoNan", "Reciprocal", "SelectV2"),
        *(
            "Abs",
            "Maximum",
            "Minimum",
            "Square",
            "SquaredDifference",
            "Sqrt",
            "Rsqrt",
            "RsqrtGrad",
            "Pow",
            "Exp",
            "Log",
        ),
        *("Relu", "ReluGrad", "Relu6", "Relu6Grad", "LeakyRelu", "LeakyReluGrad", "Elu", "EluGrad", "Erf", "Erfc"),
        *("Sigmoid", "SigmoidGrad", "Tanh", "TanhGrad", "Softplus", "Softmax", "LogSoftmax"),
        *("SparseSoftmaxCrossEntropyWithLogits", "FusedBatchNormGradV3"),
    )
)
# These work on copies of some of their inputs and outputs, in the order that suits the processor.
_REORDERING = ("Conv2D", "Conv3D", "DepthwiseConv", "Einsum")
_GUESSED_TURNS = 100
_SETUP_OF_AN_OP = 24 << 10
# A loop's many small tensors leave gaps that the large ones after it can't use.
_WASTE_IN_A_LIST = 2.0
_MOST_IN_GAPS = 50 << 20  # between the tensors
_ALIKE = 1.4


@dataclass(frozen=True)
class Need:
    """The most that a step holds at once, beside the variables and the batch itself."""

    rows: int
    total: int
    gradients: int
    """What of the total is the weights' gradients, which don't shrink with the batch."""
    setup: int
    """What of it TensorFlow takes to optimize the graph and make its kernels."""

    def of(self, rows: int) -> int:
        """Return the need of a smaller batch."""
        fixed = self.gradients + self.setup
        return fixed + (self.total - fixed) * rows // self.rows

    def in_parts(self, rows: int) -> int:
        """Return the need of a batch in parts, whose gradients are added to a running total."""
        return self.of(rows) + self.gradients


class Footprint:
    """The needs of one trace. Batches of about one size share an estimate, since each takes a walk of the graph."""

    def __init__(self, trace: Trace) -> None:
        self._trace: Any = weakref.proxy(trace)
        self._known: dict[Hashable, float] = {}

    def rough_bound(self, layout: Layout) -> int:
        """Return more than a step takes, at little cost."""
        return self._scaled(_rough_bound, layout)

    def need(self, layout: Layout) -> Need:
        tensors = self._scaled(_peak_bytes, layout)
        tensors += min(tensors // 3, _MOST_IN_GAPS)
        trained = [variable for variable in self._trace.written_variables if variable.trainable]
        return Need(layout.rows or 1, tensors + self._setup, min(tensors, sum(map(nbytes, trained))), self._setup)

    @functools.cached_property
    def _setup(self) -> int:
        return _SETUP_OF_AN_OP * sum(1 for _ in graphs.all_ops(self._trace.function.graph))

    def _scaled(self, estimate: Callable[[Trace, Layout], int], layout: Layout) -> int:
        size = max(1, sum(spec.nbytes for spec in layout.specs))
        key = estimate, *(round(math.log(each or 1, _ALIKE)) for spec in layout.specs for each in spec.shape)
        if key not in self._known:
            self._known[key] = estimate(self._trace, layout) / size
        return int(self._known[key] * size)


def _rough_bound(trace: Trace, layout: Layout) -> int:
    """Add up all tensors, as if none were freed, and every open axis were as long as all those of an input."""
    opened = [
        [size or 1 for size, traced in zip(spec.shape, open_spec.shape, strict=True) if traced is None]
        for spec, open_spec in zip(layout.specs, trace.layout.specs, strict=True)
    ]
    longest = max((size or 1 for spec in layout.specs for size in spec.shape), default=1)
    unknown = max(map(math.prod, opened), default=1)
    total = 0
    for op in trace.function.graph.get_operations():
        if op.type.endswith("While"):
            total += max(longest, _GUESSED_TURNS) * _all_bytes(graphs.inner_graph(op, "body"), unknown)
        elif op.type.endswith(("If", "PartitionedCall")):
            total += sum(_all_bytes(inner, unknown) for inner in graphs.inner_graphs(op))
        elif op.type not in _FREE and op.type not in _VIEWS:
            total += sum(_bytes(each, unknown) for each in op.outputs)
    return total


def _peak_bytes(trace: Trace, layout: Layout) -> int:
    function = trace.function
    if not is_static(trace.layout) and is_static(layout):

        def with_sizes(*batch: tf.Tensor) -> list[tf.Tensor]:
            values = inputs_of(trace.function, batch)
            copy_ops(running_ops(trace.function.graph), values)
            return [values[each.name] for each in trace.function.graph.outputs]

        specs = [spec.type_spec() for spec in layout.specs]
        function = tf.function(with_sizes, autograph=False).get_concrete_function(*specs)
    return _peak(function.graph, layout.rows or 1)


def _peak(graph: tf.Graph, rows: int) -> int:
    """Run through the ops, keeping each tensor from the op that makes it to the last that reads it."""
    ops = running_ops(graph)
    owner: dict[str, str] = {}
    readers: collections.Counter[str] = collections.Counter()
    for op in ops:
        if op.type in _VIEWS:
            owner.update(
                {new.name: owner.get(old.name, old.name) for new, old in zip(op.outputs, op.inputs, strict=False)}
            )
        elif op.type not in _SHAPES_ONLY:
            readers.update({owner.get(each.name, each.name) for each in op.inputs})
    readers.update(owner.get(each.name, each.name) for each in graph.outputs)
    held: dict[str, int] = {}
    total = peak = 0
    for op in ops:
        if op.type in _VIEWS or op.type in _FREE or op.type in _SHAPES_ONLY:
            continue
        read = {owner.get(each.name, each.name) for each in op.inputs}
        readers.subtract(read)
        freed = [held.pop(name) for name in read if name in held and not readers[name]]
        made, passing = _output_bytes(op, rows, freed), _working_bytes(op, rows)
        reused = max(made) if op.type in _IN_PLACE and max(made) in freed else 0
        peak = max(peak, total + sum(made) - reused + passing)
        kept = {each.name: size for each, size in zip(op.outputs, made, strict=True) if readers[each.name]}
        held |= kept
        total += sum(kept.values()) - sum(freed)
    return peak


def bytes_of_op(op: tf.Operation) -> int:
    """Return what one op takes beside its inputs, counting each open axis as one."""
    return sum(_output_bytes(op, 1, [])) + _working_bytes(op, 1)


def _output_bytes(op: tf.Operation, rows: int, freed: Sequence[int]) -> list[int]:
    if op.type.endswith("While"):
        body, turns = graphs.inner_graph(op, "body"), _turns(op)
        added = [_added_to(each, rows) if each.dtype == tf.variant else 0 for each in body.outputs]
        return [int(_WASTE_IN_A_LIST * turns * each) for each in added]
    if op.type == "TensorListFromTensor":
        return [_bytes(op.inputs[0], rows)]
    if op.type.startswith("FusedBatchNorm"):  # its last output has no known shape, and is empty
        return [_bytes(each, rows) for each in op.outputs]
    # Where the graph doesn't know a shape, the op's largest input is the best guess.
    guess = max([*freed, *(_bytes(each, rows) for each in op.inputs)], default=0)
    return [
        _bytes(each, rows) if each.shape.is_fully_defined() else max(guess, _bytes(each, rows)) for each in op.outputs
    ]


def _working_bytes(op: tf.Operation, rows: int) -> int:
    if op.type.startswith(_REORDERING):
        return max(_bytes(each, rows) for each in (*op.inputs, *op.outputs)) // 2
    if op.type.endswith(("While", "If", "PartitionedCall")):
        return max(_peak(inner, rows) for inner in graphs.inner_graphs(op))
    return 0


def _added_to(stack: tf.Tensor, rows: int) -> int:
    """Return what one turn of a loop adds to a list, such as one that keeps a value for the gradient."""
    while stack.op.type == "Identity":
        stack = stack.op.inputs[0]
    if stack.op.type not in ("TensorListPushBack", "TensorListSetItem"):
        return 0
    item = stack.op.inputs[-1]
    return 0 if item.op.type in _FREE else _bytes(item, rows)


def _turns(loop: tf.Operation) -> int:
    """Return a loop's turns: its bound, or else the length of the sequences that it reads."""
    if most := graphs.most_turns(loop):
        return most
    sequences = [each.op.inputs[0] for each in loop.inputs if each.op.type == "TensorListFromTensor"]
    return max((each.shape[0] or 1 for each in sequences if each.shape.rank), default=1)


def _all_bytes(graph: tf.Graph, unknown: int) -> int:
    return sum(_bytes(each, unknown) for op in graphs.all_ops(graph) if op.type not in _FREE for each in op.outputs)


def _bytes(tensor: tf.Tensor, unknown: int) -> int:
    """Return a tensor's size, with `unknown` for each axis that the graph leaves open."""
    if tensor.dtype in (tf.resource, tf.variant, tf.string) or tensor.shape.rank is None:
        return 0
    return math.prod(unknown if size is None else size for size in tensor.shape) * tensor.dtype.size
