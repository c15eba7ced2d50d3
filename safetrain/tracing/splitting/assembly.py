"""Builds the graph of a split step."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing.copying import Values, copy_ops, from_shapes, inputs_of, note, reads_only_a_shape
from safetrain.tracing.splitting.division import Division, Sharing, shares_nothing

Part = Callable[[Any, Any], list[tf.Tensor]]
"""Takes a part's first row and its number of rows."""

# One value of a Philox counter gives four numbers, so a part can draw just what the whole batch would have there.
_BYTES_A_COUNT = 16


class Assembly:
    """One batch on its way through a split step, in parts of at most `size` rows, in the graph that is being traced."""

    def __init__(self, division: Division, batch: Sequence[tf.Tensor], size: int) -> None:
        self._division, self._rows, self._size = division, division.rows, size
        function = self._rows.trace.function
        self._whole = inputs_of(function, batch)  # the tensors outside the loop
        first = next(self._whole[each.name] for each in function.graph.inputs if self._rows.has_rows(each))
        self._count = first.shape[0] or tf.shape(first)[0]
        self._sample: Values = {}  # the first rows' activations, which are made only for their shapes

    def run(self) -> list[tf.Tensor]:
        """Add the whole step, and return its flat outputs."""
        self._copy(self._division.before)
        self._whole |= dict(zip((each.name for each in self._division.results), self._results(), strict=True))
        self._copy(self._division.after)
        return [self._whole[each.name] for each in self._rows.trace.function.graph.outputs]

    def _results(self) -> list[tf.Tensor]:
        """Add the loop, and return the division's results for the whole batch."""
        results = self._division.results
        joined = [each for each in results if self._rows.has_rows(each)]
        totals = [each for each in results if not self._rows.has_rows(each)]

        def part(start: Any, rows: Any) -> list[tf.Tensor]:
            values = self._part(self._division.in_loop, start, rows, self._division.is_shared, {})
            terms = [term for each in totals for term in self._terms(each, values, rows)]
            return [*terms, *(self._rows_first(each, values[each.name]) for each in joined)]

        zeros = [zero for each in totals for zero in (self._zero(each), tf.zeros([]))]
        done = self._over_parts(part, zeros, [each.dtype for each in joined])
        found = {each.name: self._rows_first(each, new) for each, new in zip(joined, done[len(zeros) :], strict=True)}
        for each, total, weight in zip(totals, done[::2], done[1::2], strict=False):
            mean = total / tf.cast(weight, total.dtype) if self._division.is_mean(each) else total
            found[each.name] = tf.cast(mean, each.dtype)
        return [tf.ensure_shape(found[each.name], each.shape) for each in results]

    def _copy(self, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            if reads_only_a_shape(op) and (
                op in self._division.settled or any(map(self._division.is_inner, op.inputs))
            ):
                note(self._whole, op, from_shapes(op, [self._whole_shape(each) for each in op.inputs]))
            else:
                copy_ops([op], self._whole)

    def _whole_shape(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return a tensor's shape in the whole batch, though it may exist only in parts."""
        if self._rows.is_fixed(tensor):
            return tf.constant(self._rows.shape(tensor), tf.int32)
        if not self._division.is_inner(tensor):
            return tf.shape(self._whole[tensor.name])
        shape = self._rows.shape(tensor)
        axes = self._rows.axes(tensor) if self._rows.has_rows(tensor) else []
        grows = tf.constant([axis in axes for axis in range(len(shape))], tf.bool)
        is_irregular = self._division.is_irregular(tensor)
        if not (is_irregular or self._rows.has_open_axes):
            return tf.stack([n * self._count // self._rows.unit if at in axes else n for at, n in enumerate(shape)])
        ops = self._division.leading_to([tensor.op], shares_nothing)

        def measure(start: Any, rows: Any) -> list[tf.Tensor]:
            return [tf.shape(self._part(ops, start, rows, shares_nothing, {})[tensor.name])]

        few = tf.minimum(self._rows.unit, self._count)
        first = tf.shape(self._part(ops, 0, few, shares_nothing, self._sample)[tensor.name])
        if is_irregular:
            return tf.where(grows, self._over_parts(measure, [tf.zeros_like(first)], [])[0], first)
        return tf.where(grows, first * self._count // few, first)

    def _part(self, ops: Sequence[tf.Operation], start: Any, rows: Any, is_shared: Sharing, values: Values) -> Values:
        """Copy these ops for some rows, into `values`."""

        def read(op: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
            if is_shared(op, tensor):
                return self._whole[tensor.name]
            if tensor.name not in values:
                values[tensor.name] = self._slice(tensor, start, rows)
            return values[tensor.name]

        for op in ops:
            name = op.outputs[0].name
            # What the whole batch has drawn or read already must be the same in its parts.
            if name in values or (name in self._whole and (_is_draw(op) or op.op_def.is_stateful)):
                continue
            if op in self._division.settled:
                note(values, op, from_shapes(op, [self._whole_shape(each) for each in op.inputs]))
                continue
            inputs = [read(op, tensor) for tensor in op.inputs]
            if op.type.startswith("Stateless") and _is_draw(op) and self._rows.has_rows(op.outputs[0]):
                inputs = _moved_on(op, inputs, start, rows, self._size)
            note(values, op, graphs.copy_op(op, inputs))
        return values

    def _slice(self, tensor: tf.Tensor, start: Any, rows: Any) -> tf.Tensor:
        whole = self._whole[tensor.name]
        if not self._rows.has_rows(tensor):
            return whole
        axis = self._rows.axes(tensor)[0]
        each = 1 if tensor.op.type == "Placeholder" else tf.shape(whole)[axis] // self._count
        return tf.gather(whole, start * each + tf.range(rows * each), axis=axis)

    def _terms(self, total: tf.Tensor, values: Values, rows: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Return what a part adds to a total, and to the divisor if that is a mean."""
        value = tf.cast(values[total.name], _wide(total.dtype))
        if not self._division.is_mean(total):
            return value, tf.zeros([])
        weight = tf.cast(tf.size(values[total.op.inputs[0].name]) if total.op.type == "Mean" else rows, tf.float32)
        return tf.where(weight > 0, value * tf.cast(weight, value.dtype), tf.zeros([], value.dtype)), weight

    def _zero(self, total: tf.Tensor) -> tf.Tensor:
        is_known = total.shape.is_fully_defined() or not self._rows.has_open_axes
        return tf.zeros(self._rows.shape(total) if is_known else [], _wide(total.dtype))

    def _rows_first(self, tensor: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """Swap the axis that has the rows with the first."""
        order = list(range(len(self._rows.shape(tensor))))
        axis = self._rows.axes(tensor)[0]
        order[0], order[axis] = axis, 0
        return tf.transpose(value, order) if axis else value

    def _over_parts(self, part: Part, zeros: list[tf.Tensor], joined: list[tf.DType]) -> list[tf.Tensor]:
        """Add up the first outputs of `part` over the batch, and join the others."""
        count, size, summed = self._count, self._size, len(zeros)
        # With fixed sizes the last, short part gets ops of its own, since XLA needs fixed shapes.
        is_static = isinstance(count, int)
        turns = count // size if is_static else (count + size - 1) // size

        def turn(index: tf.Tensor, sums: list[tf.Tensor], lists: list[tf.TensorArray]) -> tuple[Any, ...]:
            made = part(index * size, size if is_static else tf.minimum(size, count - index * size))
            sums = [total + term for total, term in zip(sums, made, strict=False)]
            return index + 1, sums, [each.write(index, piece) for each, piece in zip(lists, made[summed:], strict=True)]

        lists = [tf.TensorArray(dtype, turns, infer_shape=False) for dtype in joined]
        anything = tf.TensorShape(None)
        end, sums, lists = tf.while_loop(
            lambda index, *_: index < turns,
            turn,
            (tf.constant(0), zeros, lists),
            shape_invariants=(tf.TensorShape([]), [anything] * summed, [anything] * len(lists)),
            parallel_iterations=1,
        )
        pieces = [each.concat() for each in lists]
        if not (is_static and count % size):
            return [*sums, *pieces]
        last = part(end * size, count % size)  # by reading `end`, it waits for the loop and has its memory
        sums = [total + term for total, term in zip(sums, last, strict=False)]
        return [*sums, *(tf.concat(pair, 0) for pair in zip(pieces, last[summed:], strict=True))]


def _is_draw(op: tf.Operation) -> bool:
    return ("Random" in op.type or "TruncatedNormal" in op.type) and "GetKeyCounter" not in op.type


def _moved_on(op: tf.Operation, inputs: list[tf.Tensor], start: Any, rows: Any, size: int) -> list[tf.Tensor]:
    """Return the inputs with which a stateless draw gives a part other numbers than the parts before it."""
    names = [argument.name for argument in op.op_def.input_arg]
    given = dict(zip(names, inputs, strict=True))
    first = tf.cast(start, tf.int64)
    if "counter" in given:
        each = tf.reduce_prod(tf.cast(given["shape"], tf.int64)) // tf.cast(rows, tf.int64)
        draws = _BYTES_A_COUNT // max(4, op.outputs[0].dtype.size)
        passed = tf.where(size * each % draws == 0, first * each // draws, first * each)
        counter = given["counter"]
        given["counter"] = counter + tf.cast(passed * tf.one_hot(0, tf.size(counter), dtype=tf.int64), counter.dtype)
    elif "seed" in given:  # Keras's generators count up in the second number
        given["seed"] += tf.cast(tf.stack([first, 0]), given["seed"].dtype)
    return list(given.values())


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype
