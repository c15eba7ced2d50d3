"""Proves that a split step gives what the whole batch gives, or names the op that stands in the way.

Each tensor in the loop gets a `Relation`: how its value in a part stands to its value for the whole batch. An op's
follows from its inputs', by `known_ops` and by the shapes at the very sizes that will run. All else is unproven.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.data.layout import Layout
from safetrain.tracing.copying import reads_only_a_shape, running_ops
from safetrain.tracing.splitting import known_ops
from safetrain.tracing.splitting.division import Division, Sharing, shares_nothing
from safetrain.tracing.splitting.known_ops import Call, Summed
from safetrain.tracing.splitting.rows import UnsplittableError
from safetrain.tracing.splitting.shapes import Shapes


class Is(enum.Enum):
    """What a part's value is."""

    EMPTY = "a list or an optional that holds nothing yet"
    ZERO = "zero, as the whole batch's is"
    SAME = "the whole batch's"
    SIZE = "something that depends on the number of its rows"
    ROWS = "its own rows of the whole batch's, along the one axis that grows"
    PLACES = "the places in the part that a mask selects"
    TERM = "a term of the sum that is the whole batch's"
    MEAN = "a term of the mean that is the whole batch's"
    UNKNOWN = "anything"


class Selection(NamedTuple):
    """What a mask selects, with its largest count and the length of its first axis, in the whole batch."""

    mask: str
    most: int
    extent: int


class Relation(NamedTuple):
    """How a tensor in a part stands to the whole batch's. That of a list is that of its elements."""

    kind: Is
    layout: tuple[int, Selection | None] | None = None
    """For rows: how often their axis runs through the batch, and the selection that they are, if any. None suits any
    layout, as a tensor does that is the same along that axis."""
    culprit: tf.Operation | None = None

    def join(self, other: "Relation", op: tf.Operation) -> "Relation":
        """Return what holds of a tensor that may be either."""
        low, high = sorted((self, other), key=lambda each: (list(Is).index(each.kind), each.layout is not None))
        is_covered = (
            low.kind is Is.EMPTY
            or (low.kind is Is.ZERO and high.kind in (Is.SAME, Is.SIZE, Is.TERM))
            or (low.kind, high.kind) == (Is.SAME, Is.SIZE)
            or (low.kind is high.kind and low.layout in (None, high.layout))
        )
        if self.kind is Is.UNKNOWN:
            return self
        return high if is_covered or high.kind is Is.UNKNOWN else Relation(Is.UNKNOWN, culprit=op)


EMPTY, ZERO, SAME, SIZE, TERM = map(Relation, (Is.EMPTY, Is.ZERO, Is.SAME, Is.SIZE, Is.TERM))
UNIFORM, IN_ORDER = Relation(Is.ROWS), Relation(Is.ROWS, (1, None))
_ALIKE = (Is.ZERO, Is.SAME)


def require_proof(division: Division, layout: Layout, size: int) -> None:
    """Raise UnsplittableError, unless batches of `layout` give the same in parts of `size` rows."""
    rows, count = division.rows, layout.rows or 1
    sizes = dict.fromkeys([count, size, count % size or size, rows.unit])
    sizes |= {} if len(sizes.keys() - {1}) > 1 else {2 * rows.unit: None}
    shapes = [rows.shapes(layout, each) for each in sizes]
    loop = _Prover(shapes, may_draw=True)
    loop.run_part(division, division.in_loop, division.is_shared)
    for tensor in division.results:
        relation = loop.relations[tensor.name]
        if rows.has_rows(tensor):
            is_joined = relation.kind is Is.ROWS and (relation.layout or [1])[0] == 1
            _require(is_joined and [loop.axis(tensor)] == rows.axes(tensor), relation, tensor)
        else:
            is_summed = relation.kind is (Is.MEAN if division.is_mean(tensor) else Is.TERM)
            _require(is_summed or relation.kind is Is.ZERO, relation, tensor)
    for tensor in _read_for_their_shapes(division):
        if rows.is_fixed(tensor):
            _require(
                all(each[tensor].shape == rows.shape(tensor) for each in shapes) or tensor.shape.is_fully_defined(),
                SIZE,
                tensor,
            )
        elif division.is_irregular(tensor):  # its parts are counted in a loop of their own
            (count_alone := _Prover(shapes, may_draw=False)).run_part(
                division, division.leading_to([tensor.op], shares_nothing), shares_nothing
            )
            relation = count_alone.relations[tensor.name]
            _require(
                relation.kind in (Is.ROWS, Is.PLACES) and [loop.axis(tensor)] == rows.axes(tensor), relation, tensor
            )
        else:
            _require(
                [loop.axis(tensor)] == rows.axes(tensor) if rows.has_rows(tensor) else loop.is_fixed(tensor),
                SIZE,
                tensor,
            )


def _read_for_their_shapes(division: Division) -> Iterator[tf.Tensor]:
    """Yield the tensors whose shape in the whole batch the split step works out, rather than reads."""
    for op in (*division.before, *division.in_loop, *division.after):
        if op in division.settled:
            yield from op.inputs
    for op in (*division.before, *division.after):
        if reads_only_a_shape(op):
            yield from filter(division.is_inner, op.inputs)


def _require(holds: bool, relation: Relation, tensor: tf.Tensor) -> None:
    if not holds:
        raise _unproven(relation.culprit or tensor.op)


def _unproven(op: tf.Operation) -> UnsplittableError:
    return UnsplittableError(f"its rows may depend on each other, through the op {op.type} (`{op.name}`)")


class _Prover:
    """The relations of one graph's tensors.

    Args:
        shapes: Those of the whole batch, and then those of its parts.
        may_draw: Whether each part gets random numbers of its own here.
    """

    def __init__(self, shapes: Sequence[Shapes], *, may_draw: bool) -> None:
        self._shapes, self._may_draw = shapes, may_draw
        self.relations: dict[str, Relation] = {}

    def run_part(self, division: Division, ops: Sequence[tf.Operation], is_shared: Sharing) -> None:
        """Follow the ops that one part runs."""

        def read(op: tf.Operation, tensor: tf.Tensor) -> Relation:
            if is_shared(op, tensor):
                return SAME
            if tensor.op.type == "Placeholder" and division.rows.has_rows(tensor):
                return IN_ORDER
            from_outside = Relation(Is.UNKNOWN, culprit=tensor.op) if division.rows.has_rows(tensor) else SAME
            return self.relations.get(tensor.name, from_outside)

        for op in ops:
            self._note(op, [SAME] * len(op.inputs) if op in division.settled else [read(op, x) for x in op.inputs])

    def axis(self, tensor: tf.Tensor) -> int | None:
        """Return the one axis whose size is a multiple of the rows, if all the others keep theirs."""
        shapes = self._shapes_of(tensor)
        if shapes is None or len(set(map(len, shapes))) > 1:
            return None
        growing = [(axis, sizes) for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
        if len(growing) != 1:
            return None
        [(axis, sizes)] = growing
        shares = {divmod(size, each.rows) for size, each in zip(sizes, self._shapes, strict=True)}
        return axis if len(shares) == 1 and shares.pop()[1] == 0 else None

    def is_fixed(self, tensor: tf.Tensor) -> bool:
        return len(set(self._shapes_of(tensor) or ())) == 1

    def _shapes_of(self, tensor: tf.Tensor) -> list[Any] | None:
        facts = [each[tensor] for each in self._shapes]
        return [fact.shape for fact in facts] if all(fact.is_sized for fact in facts) else None

    def _shape(self, tensor: tf.Tensor) -> Any:
        return self._shapes[0][tensor].shape

    def _note(self, op: tf.Operation, inputs: list[Relation]) -> None:
        for tensor, relation in zip(op.outputs, self._of_op(op, inputs), strict=False):
            values = {each[tensor][:2] for each in self._shapes}
            if len(values) == 1 and (value := values.pop()[1]) is not None:
                relation = SAME if any(value) else ZERO
            self.relations[tensor.name] = self._checked(relation, tensor)

    def _checked(self, relation: Relation | None, tensor: tf.Tensor) -> Relation:
        """Return a relation if the tensor's shapes bear it out."""
        if relation and tensor.dtype != tf.variant:
            if relation.kind is Is.EMPTY:  # what was never set reads as zeros
                relation = ZERO if self.is_fixed(tensor) else UNIFORM
            lacks_rows = relation.kind in (Is.ROWS, Is.PLACES) and self.axis(tensor) is None
            if lacks_rows or (relation.kind in (Is.TERM, Is.MEAN) and not self.is_fixed(tensor)):
                relation = None
        return relation or Relation(Is.UNKNOWN, culprit=tensor.op)

    def _of_op(self, op: tf.Operation, inputs: list[Relation]) -> Sequence[Relation | None]:
        """Return the relation of each output; None where there is none to be known."""
        if op.type in known_ops.PASSING:
            return inputs
        if graphs.is_control_flow(op) or op.type.endswith("PartitionedCall"):
            return self._of_control_flow(op, inputs)
        if op.op_def.is_stateful and op.type not in (*known_ops.READING, *known_ops.DRAWING, "Assert", "PrintV2"):
            raise _unproven(op)
        if reads_only_a_shape(op):
            return [self._of_shape(op, tensor, relation) for tensor, relation in zip(op.inputs, inputs, strict=True)]
        if any(each.dtype == tf.variant for each in (*op.inputs, *op.outputs)):
            return self._of_list_op(op, inputs)
        data = {at: each for at, each in enumerate(inputs) if at not in known_ops.SHAPE_ARGUMENTS.get(op.type, ())}
        kinds = {each.kind for each in data.values()}
        if Is.UNKNOWN in kinds:
            return [next(each for each in data.values() if each.kind is Is.UNKNOWN)] * len(op.outputs)
        if kinds <= {*_ALIKE, Is.SIZE}:
            return [self._without_rows(op, tensor, inputs, Is.SIZE in kinds) for tensor in op.outputs]
        if Is.PLACES in kinds or op.type == "Where":
            return [self._of_selection(op, inputs)] * len(op.outputs)
        if kinds <= {*_ALIKE, Is.TERM}:
            return [TERM if _is_linear(op, data) else None] * len(op.outputs)
        if kinds <= {*_ALIKE, Is.ROWS}:
            return self._of_rows(op, {at: each for at, each in data.items() if each.kind is Is.ROWS})
        return [None] * len(op.outputs)

    def _of_shape(self, op: tf.Operation, tensor: tf.Tensor, relation: Relation) -> Relation:
        if relation.kind in _ALIKE or self.is_fixed(tensor):
            return ZERO if op.type == "ZerosLike" else SAME
        return UNIFORM if op.type in ("OnesLike", "ZerosLike") else SIZE

    def _without_rows(
        self, op: tf.Operation, output: tf.Tensor, inputs: list[Relation], reads_a_size: bool
    ) -> Relation | None:
        """Return the relation of an op whose inputs hold no rows, though its output may."""
        if op.type in known_ops.DRAWING and (op.op_def.is_stateful or self.axis(output) is not None):
            return UNIFORM if self._may_draw and not reads_a_size else None
        if reads_a_size:
            return SIZE
        if self.is_fixed(output) or all(each.kind in _ALIKE for each in inputs):
            constant = tf.get_static_value(output) if op.type == "Const" and output.dtype.is_floating else 1
            return ZERO if not np.any(constant) or (op.type == "Fill" and inputs[1] == ZERO) else SAME
        if op.type in known_ops.SPREADING and (axis := self.axis(output)) is not None:
            return IN_ORDER if op.type == "Tile" and self._shape(op.inputs[0])[axis] > 1 else UNIFORM
        return None

    def _of_rows(self, op: tf.Operation, with_rows: dict[int, Relation]) -> Sequence[Relation | None]:
        nothing = [None] * len(op.outputs)
        if len(layouts := {each.layout for each in with_rows.values()} - {None}) > 1:
            return nothing
        layout = next(iter(layouts), None)
        axes: dict[int, Any] = {number: self.axis(op.inputs[number]) for number in with_rows}
        if op.type in (*known_ops.RESHAPING, "BatchToSpaceND", "SpaceToBatchND") and list(axes) == [0]:
            return [self._reshaped(op, axes[0], layout)]
        facts = [self._shapes[0][each] for each in op.inputs]
        if op.type not in known_ops.RULES or not op.outputs or self._shape(op.outputs[0]) is None:
            return nothing
        ranks, values = [len(fact.shape or ()) for fact in facts], [fact.value for fact in facts]
        call = Call(op, ranks, values, len(self._shape(op.outputs[0])))
        try:
            fates = [known_ops.RULES[op.type](call, number, axis) for number, axis in axes.items()]
        except TypeError:  # an axis that is computed
            return nothing
        if any(each != fates[0] for each in fates):
            return nothing
        lengths = {self._shape(op.inputs[number])[axis] for number, axis in axes.items()}

        def relation(tensor: tf.Tensor, fate: Any) -> Relation | None:
            if isinstance(fate, Summed):
                return (
                    None
                    if fate.is_mean and not tensor.dtype.is_floating
                    else Relation(Is.MEAN)
                    if fate.is_mean
                    else TERM
                )
            is_kept = fate is not None and self.axis(tensor) == fate and lengths == {self._shape(tensor)[fate]}
            return Relation(Is.ROWS, layout) if is_kept else None

        return list(map(relation, op.outputs, fates[0] if isinstance(fates[0], list) else fates[:1] * len(op.outputs)))

    def _reshaped(self, op: tf.Operation, axis: int, layout: tuple[int, Selection | None] | None) -> Relation | None:
        """Return the rows of a reshaped tensor. In its flat order, the batch must come round as often as before."""
        if (new_axis := self.axis(op.outputs[0])) is None:
            return None
        before, after = self._shape(op.inputs[0]), self._shape(op.outputs[0])
        laps, selection = layout or (1, None)
        if op.type in known_ops.RESHAPING:
            laps, rest = divmod(laps * math.prod(before[:axis]), math.prod(after[:new_axis]))
        else:  # these move blocks of each image to the front of the batch axis, or back
            laps, rest = divmod(laps * after[0], before[0]) if axis == new_axis == 0 else (0, 1)
        if layout is None and (laps, rest) == (1, 0) and before[axis] == after[new_axis]:
            return UNIFORM
        is_whole = (
            not rest
            and laps
            and after[new_axis] % (laps * (selection.most if selection else self._shapes[0].rows)) == 0
        )
        return Relation(Is.ROWS, (laps, selection)) if is_whole else None

    def _of_selection(self, op: tf.Operation, inputs: list[Relation]) -> Relation | None:
        """Follow the places that a mask selects, which serve only to take rows, and to put gradients back."""
        if not op.outputs or self.axis(op.outputs[0]) != 0:
            return None
        first, length = op.inputs[0], self._shape(op.outputs[0])[0]

        def is_plain(number: int) -> bool:
            return inputs[number] in (UNIFORM, IN_ORDER) and self.axis(op.inputs[number]) == 0

        if op.type == "Where":
            selection = Selection(_source_of(first).name, length, self._shape(first)[0]) if is_plain(0) else None
            return selection and Relation(Is.PLACES, (1, selection))
        if op.type in (*known_ops.RESHAPING, "Cast"):
            is_kept = length == self._shape(first)[0] and op.outputs[0].dtype in (tf.int32, tf.int64)
            return inputs[0] if is_kept and inputs[0].kind is Is.PLACES else None
        number = int(op.type != "ScatterNd")
        if len(inputs) < 2 or (places := inputs[number]).kind is not Is.PLACES:
            return None
        selection, is_flat = places.layout[1], len(self._shape(op.inputs[number])) == 1  # type: ignore[index]
        assert selection is not None
        is_first_axis = op.type == "GatherV2" and inputs[2] == ZERO and not op.get_attr("batch_dims")
        if (is_first_axis and is_flat) or (op.type == "GatherNd" and not is_flat):
            is_taken = is_plain(0) and self._shape(first)[0] == selection.extent
            return Relation(Is.ROWS, places.layout) if is_taken else None
        if (op.type == "UnsortedSegmentSum" and is_flat) or (op.type == "ScatterNd" and not is_flat):
            is_selected = inputs[1 - number] in (UNIFORM, Relation(Is.ROWS, places.layout))
            return (
                IN_ORDER
                if is_selected and self.axis(op.inputs[1 - number]) == 0 and length == selection.extent
                else None
            )
        return None

    def _of_list_op(self, op: tf.Operation, inputs: list[Relation]) -> Sequence[Relation | None]:
        name, first = op.type.removeprefix("TensorList"), inputs[0] if inputs else EMPTY
        if name in ("GetItem", "Reserve", "SetItem") and inputs[1].kind not in _ALIKE:
            return [inputs[1] if inputs[1].kind is Is.UNKNOWN else None]
        match name:
            case "EmptyTensorList" | "OptionalNone" | "Reserve" | "ZerosLike":
                return [EMPTY]
            case "FromTensor":
                return [None if first.kind in (Is.ROWS, Is.PLACES) and self.axis(op.inputs[0]) == 0 else first]
            case "GetItem" | "OptionalFromValue" | "OptionalGetValue" | "PopBack" | "Stack":
                return [first] * len(op.outputs) if len(inputs) == 1 or name != "OptionalFromValue" else [None]
            case "PushBack" | "SetItem":
                return [first.join(inputs[-1], op)]
            case "AddN" if len(inputs) == 2:
                return [first.join(inputs[1], op)]
            case "Length":
                return [first if first.kind is Is.UNKNOWN else SAME]
            case "ElementShape":
                return [SIZE]
        return [None] * len(op.outputs)

    def _of_control_flow(self, op: tf.Operation, inputs: list[Relation]) -> Sequence[Relation | None]:
        """Follow a call, or a branch or a loop that goes the same way for each part as for the whole batch."""

        def joined(some: Sequence[Relation], others: Sequence[Relation]) -> list[Relation]:
            return [one.join(other, op) for one, other in zip(some, others, strict=False)]

        if op.type.endswith("PartitionedCall"):
            return self._enter(op, "f", inputs)
        if op.type.endswith("If"):
            condition = inputs[0]
            outputs = joined(self._enter(op, "then_branch", inputs[1:]), self._enter(op, "else_branch", inputs[1:]))
        else:
            outputs = inputs
            while (after := joined(outputs, self._enter(op, "body", outputs))) != outputs:
                outputs = after
            [condition] = self._enter(op, "cond", outputs)
        return outputs if condition.kind in _ALIKE else [None] * len(op.outputs)

    def _enter(self, op: tf.Operation, name: str, inputs: Sequence[Relation]) -> list[Relation]:
        graph = graphs.inner_graph(op, name)
        inner = _Prover([each.inner[op.name, name] for each in self._shapes], may_draw=False)
        inner.relations = {x.name: inner._checked(each, x) for x, each in zip(graph.inputs, inputs, strict=True)}
        for each in running_ops(graph):
            inner._note(each, [inner.relations[tensor.name] for tensor in each.inputs])
        return [inner.relations[tensor.name] for tensor in graph.outputs]


def _is_linear(op: tf.Operation, data: dict[int, Relation]) -> bool:
    """Tell whether an op, run on each part's terms, gives terms of its result for the whole batch."""
    terms = [number for number, each in data.items() if each.kind is Is.TERM]
    if op.type in known_ops.ADDING:
        summands = list(data.values())[: -1 if op.type == "ConcatV2" else None]
        return all(each.kind is not Is.SAME for each in summands)
    if not all(each.dtype.is_floating for each in op.outputs) or len(terms) != 1:
        return False
    first = {"Split": 1, "StridedSliceGrad": 4}.get(op.type, 0 if op.type in known_ops.LINEAR else None)
    return op.type in known_ops.MULTIPLYING or terms == [first]


def _source_of(mask: tf.Tensor) -> tf.Tensor:
    while mask.op.type in ("Identity", "Reshape"):
        mask = mask.op.inputs[0]
    return mask
