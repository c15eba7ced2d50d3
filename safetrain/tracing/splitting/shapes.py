"""The shapes that a graph's tensors have for one size of batch, worked out without running it.

TensorFlow infers each op's shapes, and small whole numbers that follow from shapes alone are computed.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private import caches, graphs, kernels
from safetrain.tracing.copying import running_ops

Shape = tuple[int | None, ...]
_MOST_ELEMENTS = 64
_UNFOLDED = ("Const", "Where")


class Fact(NamedTuple):
    """What is known of a tensor. A variable's handle has the variable's shape, and a list has its length."""

    shape: Shape | None = None
    value: tuple[Any, ...] | None = None
    """Its elements, flat."""
    held: "Fact | None" = None
    """What a list or an optional holds; None while it holds nothing."""

    @property
    def is_sized(self) -> bool:
        return self.shape is not None and None not in self.shape

    def join(self, other: "Fact") -> "Fact":
        """Return what holds of both."""
        shape = tf.TensorShape(self.shape).most_specific_compatible_shape(other.shape)
        held = self.held.join(other.held) if self.held and other.held else self.held or other.held
        return Fact(_tuple(shape), self.value if self[:2] == other[:2] else None, held)


class Shapes:
    """The facts about one graph's tensors, and about those of its loops, branches and calls.

    What a mask selects is taken at its largest.

    Args:
        rows: The size of the batch.
        memo: What has been inferred so far, for any graph.
        like: For a batch of one row, the facts for two. A gradient sums over any axis of size one, to no effect.
    """

    def __init__(
        self, graph: Any, inputs: Sequence[Fact], rows: int, memo: dict[Hashable, Any], like: "Shapes | None" = None
    ) -> None:
        self.rows, self._memo, self._like = rows, memo, like
        self._facts = {tensor.name: fact for tensor, fact in zip(graph.inputs, inputs, strict=True)}
        self.inner: dict[tuple[str, str], Shapes] = {}
        """By the op's name and the attribute that names the inner graph."""
        if (key := (graph, "ops")) not in memo:
            memo[key] = running_ops(graph)
        for op in memo[key]:
            facts = self._of_op(op, [self[each] for each in op.inputs])
            self._facts.update(zip((each.name for each in op.outputs), facts, strict=False))
        self.outputs = [self[each] for each in graph.outputs]

    def __getitem__(self, tensor: tf.Tensor) -> Fact:
        return self._facts.get(tensor.name) or Fact(_tuple(tensor.shape))

    def _of_op(self, op: tf.Operation, inputs: list[Fact]) -> Sequence[Fact]:
        kind = op.type
        if kind in ("Identity", "IdentityN", "StopGradient"):
            return inputs
        if kind.endswith("While"):
            return self._of_loop(op, inputs)
        if kind.endswith("If"):
            branches = (self._enter(op, name, inputs[1:]) for name in ("then_branch", "else_branch"))
            return list(map(Fact.join, *branches))
        if kind.endswith("PartitionedCall"):
            return self._enter(op, "f", inputs)
        if kind == "BroadcastGradientArgs" and self._like:
            return [self._like[each] for each in op.outputs]
        if any(each.dtype == tf.variant for each in (*op.inputs, *op.outputs)):
            return _of_list_op(op, inputs)
        if facts := _from_shapes(op, inputs):
            return facts
        if caches.calls_python(op) or (kind == "EnsureShape" and inputs[0].shape is None):  # a guess, and no proof
            return [Fact(shape and (shape[0] or self.rows, *shape[1:])) for shape in map(_static, op.outputs)]
        return self._inferred(op, inputs)

    def _enter(self, op: tf.Operation, name: str, inputs: Sequence[Fact]) -> list[Fact]:
        like = self._like and self._like.inner[op.name, name]
        shapes = self.inner[op.name, name] = Shapes(graphs.inner_graph(op, name), inputs, self.rows, self._memo, like)
        return shapes.outputs

    def _of_loop(self, op: tf.Operation, carried: list[Fact]) -> list[Fact]:
        while (after := list(map(Fact.join, carried, self._enter(op, "body", carried)))) != carried:
            carried = after
        self._enter(op, "cond", carried)
        return carried

    def _inferred(self, op: tf.Operation, inputs: list[Fact]) -> list[Fact]:
        static = tuple(map(_static, op.outputs))
        is_whole = bool(op.outputs) and all(each.dtype.is_integer or each.dtype.is_bool for each in op.outputs)
        if op.type == "Const" and is_whole and op.outputs[0].shape.num_elements() <= _MOST_ELEMENTS:
            return [_known(tf.get_static_value(op.outputs[0]))]
        folds = is_whole and not op.op_def.is_stateful and op.type not in _UNFOLDED
        folds = folds and all(each.value is not None for each in inputs)
        is_opaque = any(each.dtype == tf.resource for each in op.inputs) or graphs.inner_graphs(op)
        if is_opaque or (not folds and all(Fact(shape).is_sized for shape in static)):
            return list(map(Fact, static))
        attributes = tuple((name, each.SerializeToString()) for name, each in sorted(op.node_def.attr.items()))
        if (key := (op.type, attributes, static, *inputs)) not in self._memo:
            self._memo[key] = _infer(op, inputs, folds)
        return self._memo[key]


def _infer(op: tf.Operation, inputs: Sequence[Fact], folds: bool) -> list[Fact]:
    """Return an op's shapes, and if it `folds` its small values. Raises ValueError if the inputs don't fit it."""

    def tensor(fact: Fact, dtype: tf.DType) -> tf.Tensor:
        if fact.value is None:
            return tf.compat.v1.placeholder(dtype, fact.shape)
        return tf.constant(np.array(fact.value, dtype.as_numpy_dtype).reshape(fact.shape))  # type: ignore[arg-type]

    def tensors() -> list[tf.Tensor]:
        return [tensor(fact, each.dtype) for fact, each in zip(inputs, op.inputs, strict=True)]

    with tf.Graph().as_default():
        shapes = [each.shape for each in graphs.copy_op(op, tensors())]
    if folds and all((shape.num_elements() or 0) <= _MOST_ELEMENTS for shape in shapes):
        return [_known(each.numpy()) for each in kernels.run_like(op, tensors())]
    return [Fact(_tuple(shape)) for shape in shapes]


def _from_shapes(op: tf.Operation, inputs: list[Fact]) -> list[Fact] | None:
    """Return the outputs of the ops that TensorFlow can't infer from placeholders; None for the others."""
    if not inputs or not all(each.is_sized for each in inputs):
        return None
    shapes: list[Any] = [each.shape for each in inputs]
    match op.type:
        case "Shape" | "ShapeN" | "VariableShape":
            return [_known(np.array(shape, int)) for shape in shapes]
        case "Size" | "Rank":
            return [_known(np.prod(shapes[0], dtype=int) if op.type == "Size" else len(shapes[0]))]
        case "ResourceGather" if not op.get_attr("batch_dims"):
            return [Fact(shapes[1] + shapes[0][1:])]
        case "LookupTableFindV2" if not shapes[2]:
            return [Fact(shapes[1])]
        case "Where":
            return [Fact((int(np.prod(shapes[0])), len(shapes[0])))]
    return None


def _of_list_op(op: tf.Operation, inputs: list[Fact]) -> list[Fact]:
    """Follow the tensors into and out of the lists in which loops keep them, and the optionals of branches."""
    first = inputs[0] if inputs else Fact()

    def element(shape: Fact) -> Fact:
        """Return an element of the first input, which is zeros of this shape if none was set."""
        given = shape.value if shape.value is not None and shape.shape and -1 not in shape.value else None
        return first.held if first.held and (first.held.is_sized or given is None) else Fact(given)

    match op.type.removeprefix("TensorList"):
        case "Reserve":
            return [Fact(inputs[1].value)]
        case "FromTensor" if first.shape:
            return [Fact(first.shape[:1], held=Fact(first.shape[1:]))]
        case "SetItem":
            return [first.join(first._replace(held=inputs[2]))]
        case "PushBack":
            return [Fact(held=first.held).join(Fact(held=inputs[1]))]
        case "GetItem":
            return [element(inputs[2])]
        case "PopBack":
            return [Fact(held=first.held), element(inputs[1])]
        case "Stack" if (shape := element(inputs[1]).shape) is not None:
            length = (_static(op.outputs[0]) or (None,))[0] or (first.shape or (None,))[0]
            return [Fact((length, *shape))]
        case "Length" if first.is_sized:
            return [Fact((), first.shape)]
        case "ZerosLike":
            return [first._replace(held=first.held and Fact(first.held.shape))]
        case "AddN":
            return [first.join(inputs[-1])]
        case "OptionalFromValue" if len(inputs) == 1:
            return [Fact(held=first)]
        case "OptionalGetValue" if first.held:
            return [first.held]
    return [Fact(_static(each)) for each in op.outputs]


def _known(value: Any) -> Fact:
    return Fact(np.shape(value), tuple(np.ravel(value).tolist()))


def _static(tensor: tf.Tensor) -> Shape | None:
    return _tuple(tensor.shape)


def _tuple(shape: tf.TensorShape) -> Shape | None:
    return None if shape.rank is None else tuple(shape)
