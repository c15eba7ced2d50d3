"""Which tensors of a step have rows: those whose shape depends on the size of the batch."""

import math
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from safetrain.data.layout import Layout, LeafSpec, is_batched
from safetrain.tracing.copying import running_ops
from safetrain.tracing.splitting.shapes import Fact, Shapes
from safetrain.tracing.trace import Trace

SELECTING = ("Where", "DynamicPartition", "Unique", "UniqueV2", "UniqueWithCounts")


class UnsplittableError(Exception):
    """A step can't be run in parts. The message says why, as the end of a sentence."""


class Rows:
    """The shapes of a trace's tensors for `unit` rows, for twice as many, and for a real batch. Nothing is run.

    Args:
        trace: One whose batch axis is open.
        example: A real batch's layout, for the sizes of any other open axes.
    """

    unit = 2

    def __init__(self, trace: Trace, example: Layout) -> None:
        self.trace, self.example = trace, example
        self.ops = running_ops(trace.function.graph)
        self.has_open_axes = any(None in spec.shape[1:] for spec in trace.layout.specs)
        self._memo: dict[Hashable, Any] = {}
        self._samples: list[Shapes] = []
        self._samples = [
            self.shapes(example, rows) for rows in sorted({self.unit, 2 * self.unit, example.rows or 1} - {1})
        ]
        self._of_batch = {each.op for each in trace.function.graph.inputs[: len(example.specs)]}
        self._selected: set[tf.Operation] = set()
        for op in self.ops:
            for found in (self._of_batch, self._selected):
                if any(each.op in found for each in op.inputs) or (found is self._selected and op.type in SELECTING):
                    found.add(op)

    def shapes(self, layout: Layout, rows: int) -> Shapes:
        """Return the shapes for so many rows of a batch of this layout."""
        if known := [each for each in self._samples if layout == self.example and each.rows == rows]:
            return known[0]
        function = self.trace.function
        batch = [(rows, *spec.shape[1:]) if is_batched(spec, layout.rows) else spec.shape for spec in layout.specs]
        of_handles = {id(variable.handle): variable.shape for variable in function.variables}
        captured = [tuple(of_handles.get(id(each), each.shape)) for each in function.captured_inputs]
        like = self.shapes(layout, self.unit) if rows == 1 else None
        try:
            return Shapes(function.graph, list(map(Fact, [*batch, *captured])), rows, self._memo, like)
        except (ValueError, tf.errors.OpError) as error:
            fault = str(getattr(error, "message", error)).partition(" for '{{node")[0].strip()
            raise UnsplittableError(f"its shapes don't fit a part of {rows:,} rows ({fault:.200})") from None

    def has_rows(self, tensor: tf.Tensor) -> bool:
        if tensor.dtype in (tf.resource, tf.variant) or tensor.op not in self._of_batch:
            return False
        return len({each[tensor].shape for each in self._samples}) > 1 or not self.is_sized(tensor)

    def is_sized(self, tensor: tf.Tensor) -> bool:
        """Tell whether the graph shows a tensor's shape."""
        return all(each[tensor].is_sized for each in self._samples)

    def is_fixed(self, tensor: tf.Tensor) -> bool:
        """Tell whether a tensor has the same shape for every batch."""
        if self.has_open_axes or tensor.op in self._selected or tensor.dtype in (tf.resource, tf.variant):
            return tensor.shape.is_fully_defined()
        return self.is_sized(tensor) and not self.has_rows(tensor)

    def axes(self, tensor: tf.Tensor) -> list[int]:
        """Return the axes that grow with the batch."""
        by_axis = zip(*(each[tensor].shape or () for each in self._samples), strict=False)
        return [axis for axis, sizes in enumerate(by_axis) if len(set(sizes)) > 1 or None in sizes] or [0]

    def is_in_proportion(self, tensor: tf.Tensor) -> bool:
        """Tell whether twice the rows make a tensor twice as large, as far as the graph shows."""
        if not self.is_sized(tensor):
            return True
        shapes: list[tuple[Any, int]] = [(each[tensor].shape, each.rows) for each in self._samples]
        return len({(len(shape), math.prod(shape) / rows) for shape, rows in shapes}) == 1

    def shape(self, tensor: tf.Tensor) -> tuple[int, ...]:
        """Return a tensor's shape for `unit` rows, with that number for any size that the graph doesn't show."""
        is_handle = tensor.dtype in (tf.resource, tf.variant)
        if (shape := tuple(tensor.shape) if is_handle else self._samples[0][tensor].shape) is None:
            raise UnsplittableError(f"its graph doesn't show the rank of `{tensor.op.name}` (tf.ensure_shape gives it)")
        return tuple(self.unit if size is None else size for size in shape)


def with_open_rows(traced: Layout, example: Layout) -> Layout:
    """Return the layout that was traced for `example`, with its batch axis left open."""
    leaves = (
        leaf._replace(shape=(None, *leaf.shape[1:]))
        if isinstance(leaf, LeafSpec) and is_batched(real, example.rows)
        else leaf
        for leaf, real in zip(traced.leaves, example.leaves, strict=True)
    )
    return Layout(traced.tree, tuple(leaves))
