"""The place of each op in a split step: before the loop over the parts, in it, or after it."""

import enum
import math
from collections.abc import Callable, Iterable

import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing.copying import reads_only_a_shape
from safetrain.tracing.splitting.rows import SELECTING, Rows, UnsplittableError

_ADDING_OVER_ROWS = (
    *("Sum", "MatMul", "BatchMatMul", "Einsum", "BiasAddGrad", "Conv", "DepthwiseConv", "FusedBatchNormGrad"),
    *("While", "StatelessWhile", "PartitionedCall"),
)


Sharing = Callable[[tf.Operation, tf.Tensor], bool]


def shares_nothing(op: tf.Operation, tensor: tf.Tensor) -> bool:
    return False


class Coupling(enum.Enum):
    """How a row's gradient depends on the other rows. The values end a sentence."""

    NONE = ""
    LAYERS = "a layer mixes the rows, as BatchNormalization does in training"
    LOSS = "its loss compares rows, or is no sum or mean over them"


class Division:
    """The ops of one step, divided. An activation is a tensor with rows that depends on the weights.

    Where rows are coupled, what couples them stays in the loop, so that each part has its own statistics.

    Raises:
        UnsplittableError: If a gradient needs what only the end of the loop can give.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows, self._ops = rows, rows.ops
        graph = rows.trace.function.graph
        self.settled = {op for op in self._ops if reads_only_a_shape(op) and all(map(rows.is_fixed, op.inputs))}
        """The ops that read only shapes which no batch changes, and so wait for nothing."""
        batch = [each.op for each in graph.inputs[: len(rows.example.specs)] if rows.has_rows(each)]
        self._of_batch = self._descendants(batch, shapes_too=True)
        self._of_data = self._descendants(batch)
        self._of_weights = self._descendants(filter(_reads_weights, self._ops))
        self._writers = set(filter(graphs.may_write, self._ops))
        gradients = [op for op in self._ops if _is_gradient(op)]
        self.backward = self._descendants(gradients)
        self._selected = self._descendants((op for op in self._ops if op.type in SELECTING), shapes_too=True)
        gradients += self._custom_gradients()

        self._active = self._descendants(op for op in self._ops if op in self._of_weights and self._makes_rows(op))
        by_row = [op for op in gradients if op in self._active and any(map(self._has_rows, (*op.inputs, *op.outputs)))]
        self._local = graphs.ancestors(by_row, lambda op, _: not reads_only_a_shape(op)) & self._active
        self.coupling = self._find_coupling()
        if self.coupling is not Coupling.NONE:  # a gradient that reads a part's own statistics is that part's
            mixed = [op for op in gradients if any(map(self._is_statistic, op.inputs))]
            self._local |= graphs.ancestors(mixed, lambda op, _: not reads_only_a_shape(op)) & self._active
        self._inner, self._late = self._divide(graphs.ancestors(gradients, lambda op, _: op not in self.settled))
        if not self._late.isdisjoint(by_row):
            raise UnsplittableError("a gradient depends on a variable that the step has just changed")

        self.after = [op for op in self._ops if op in self._late]
        read = [tensor for op in self.after if not reads_only_a_shape(op) for tensor in op.inputs] + graph.outputs
        self.results = list({each.name: each for each in read if each.op in self._inner}.values())
        """What the loop gives: sums and means over the parts, and tensors with rows, joined."""
        if any(each.dtype in (tf.variant, tf.resource) for each in self.results):
            raise UnsplittableError("one of its loops or branches also changes a variable")

        checks = [op for op in self._inner if op.op_def.is_stateful]
        self.in_loop = self.leading_to([*checks, *(each.op for each in self.results)], self.is_shared)
        self.shared = [
            x.op for op in self.in_loop for x in op.inputs if op not in self.settled and self.is_shared(op, x)
        ]
        effects = [op for op in self._ops if op.op_def.is_stateful and (op in self._writers or not op.outputs)]
        self.before = self.outside([*self.shared, *effects, *self.after, *(each.op for each in graph.outputs)])

    def is_inner(self, tensor: tf.Tensor) -> bool:
        return tensor.op in self._inner

    def is_shared(self, op: tf.Operation, tensor: tf.Tensor) -> bool:
        """Tell whether an op of the loop reads this input from the whole batch, as a loss does its divisor."""
        source = tensor.op
        if source in self._inner or self._has_rows(tensor):
            return False
        if source.type == "Placeholder" or source.op_def.is_stateful:
            return True
        if source not in self._of_batch:
            return source in self._of_weights
        if self.coupling is Coupling.LOSS:
            return False
        if source in self._of_data:
            return True
        if op in self._inner and self.coupling is Coupling.LAYERS:  # a layer's own divisor counts the part's rows
            return tensor.dtype.is_floating and self._makes_rows(op) and op not in self.backward
        return tensor.dtype.is_floating and (op in self._inner or self._makes_rows(op))

    def is_irregular(self, tensor: tf.Tensor) -> bool:
        """Tell whether a tensor's length may depend on the data, as that of tf.boolean_mask does."""
        return tensor.op in self._selected or not self.rows.is_sized(tensor)

    def is_mean(self, total: tf.Tensor) -> bool:
        """Tell whether a result without rows is averaged over the parts, rather than added up."""
        if total.op in self.backward and total.op.type != "Mean":
            return self.coupling is Coupling.LOSS
        return total.op.type not in ("L2Loss", "Sum")

    def bytes_joined(self) -> int:
        """Return the bytes for each row that outlast its part."""
        joined = [each for each in self.results if self.rows.has_rows(each)]
        return sum(math.prod(self.rows.shape(each)) * each.dtype.size for each in joined) // self.rows.unit

    def leading_to(self, roots: Iterable[tf.Operation], is_shared: Sharing) -> list[tf.Operation]:
        """Return the ops that a part runs to reach these. Whatever changes a variable runs once, and so elsewhere."""
        found = graphs.ancestors(
            roots, lambda op, x: not (op in self._writers or op in self.settled or is_shared(op, x))
        )
        return [op for op in self._ops if op in found and op not in self._writers]

    def outside(self, roots: Iterable[tf.Operation]) -> list[tf.Operation]:
        """Return the ops that must run on the whole batch, before the loop, to reach these."""
        roots = [*roots, *(op for op in self._writers - self._late if op.outputs)]
        found = graphs.ancestors(
            set(roots) - self._inner, lambda op, x: op not in self.settled and x.op not in self._inner
        )
        return [op for op in self._ops if op in found and op not in self._late]

    def _custom_gradients(self) -> list[tf.Operation]:
        """Return the ops that end a `tf.custom_gradient`. They have no name scope that tells them from clipping."""
        adding = [op for op in self._ops if op in self.backward and op.type.startswith(_ADDING_OVER_ROWS)]
        totals = {op for op in adding if _is_total(op, self._has_rows)}
        later = self._descendants(op for op in self._ops if any(each.op in totals for each in op.inputs))
        ends = set(adding) - later - self._writers
        return [op for op in adding if op in ends and any(map(self._has_rows, op.inputs))]

    def _divide(self, core: set[tf.Operation]) -> tuple[set[tf.Operation], set[tf.Operation]]:
        """Return the ops that work on activations in the loop, and those that must wait for its end."""
        inner: set[tf.Operation] = set()
        late: set[tf.Operation] = set()
        for op in self._ops:
            earlier = [each for each in op.control_inputs if _has_handle(each)] if _has_handle(op) else []
            waits = op not in self.settled and any(each in late for each in (*earlier, *(x.op for x in op.inputs)))
            if waits or (op in self._writers and any(each in inner for each in earlier)):
                late.add(op)
            elif op in self._active:
                is_past_gradients = op in self.backward and op not in core  # what follows needs the whole gradient
                stays = op not in self._writers and not is_past_gradients and self._works_in_parts(op, inner)
                (inner if stays else late).add(op)
        return inner, late

    def _works_in_parts(self, op: tf.Operation, inner: set[tf.Operation]) -> bool:
        if op in self._local or not op.outputs:
            return bool(op.outputs)
        if any(each.op in inner and not self._has_rows(each) and each.dtype.is_floating for each in op.inputs):
            return False  # it reads a total
        if any(self.rows.has_rows(each) and not self.rows.is_in_proportion(each) for each in op.outputs):
            return op in self.backward
        return op.type in ("Sum", "Mean") or op in self.backward or (self._makes_rows(op) and op.type not in SELECTING)

    def _find_coupling(self) -> Coupling:
        totals = [op for op in self._local if op not in self.backward and _is_total(op, self._has_rows)]
        made = [
            each for op in self._local for each in op.outputs if each.dtype.is_floating and self.rows.has_rows(each)
        ]
        # The gradient of a sum over rows reaches the rows as a constant. That of any other loss meets a total first.
        at_the_rows = self._descendants(filter(self._makes_rows, self.backward))
        first = [op for op in self._local & at_the_rows if not any(each.op in at_the_rows for each in op.inputs)]
        meets_a_total = any(x.op in self._active and x.op in self.backward for op in first for x in op.inputs)
        if meets_a_total or not all(map(self.rows.is_in_proportion, made)):
            return Coupling.LOSS
        fused = [op for op in self._local if op.type.startswith("FusedBatchNorm") and op.get_attr("is_training")]
        is_fused = any(self.rows.axes(op.inputs[0]) == [0] for op in fused)  # or the rows are its channels
        return Coupling.LAYERS if totals or is_fused else Coupling.NONE

    def _is_statistic(self, tensor: tf.Tensor) -> bool:
        is_forward = tensor.op in self._active and tensor.op not in self.backward
        return is_forward and tensor.dtype.is_floating and not self._has_rows(tensor)

    def _has_rows(self, tensor: tf.Tensor) -> bool:
        return self.rows.has_rows(tensor) or (tensor.dtype == tf.variant and tensor.op in self._of_batch)

    def _makes_rows(self, op: tf.Operation) -> bool:
        return any(map(self._has_rows, op.outputs))

    def _descendants(self, roots: Iterable[tf.Operation], *, shapes_too: bool = False) -> set[tf.Operation]:
        found = set(roots)
        for op in self._ops:
            passes_on = op not in self.settled if shapes_too else not reads_only_a_shape(op)
            if passes_on and any(tensor.op in found for tensor in op.inputs):
                found.add(op)
        return found


def _is_total(op: tf.Operation, has_rows: Callable[[tf.Tensor], bool]) -> bool:
    is_reduced = not any(map(has_rows, op.outputs)) and any(each.dtype.is_floating for each in op.outputs)
    return is_reduced and any(map(has_rows, op.inputs))


def _is_gradient(op: tf.Operation) -> bool:
    return any(scope.startswith(("gradient_tape", "gradients")) for scope in op.name.split("/")[:-1])


def _has_handle(op: tf.Operation) -> bool:
    return any(tensor.dtype == tf.resource for tensor in op.inputs)


def _reads_weights(op: tf.Operation) -> bool:
    """Tell whether an op reads a weight. A lone number, such as a loss scale, is none."""
    return _has_handle(op) and any(each.dtype.is_floating and each.shape.rank != 0 for each in op.outputs)
