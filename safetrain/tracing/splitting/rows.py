"""Which tensors of a step have rows: those whose shape changes when the step runs on twice as many."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.data.layout import Layout, LeafSpec, is_batched
from safetrain.tracing.copying import ancestors, copy_ops, inputs_of, running_ops
from safetrain.tracing.trace import Trace
from safetrain.variables import remember

Shape = tuple[int, ...]


class UnsplittableError(Exception):
    """A step can't be run in parts. The message says why, as the end of a sentence."""


class Rows:
    """The shapes of a trace's tensors, as measured on `unit` made-up rows and on twice as many.

    Args:
        trace: One whose batch axis is open.
        example: A real batch's layout, for the sizes of any other open axes.
    """

    def __init__(self, trace: Trace, example: Layout, unit: int) -> None:
        self.trace, self.example, self.unit = trace, example, unit
        self.ops = running_ops(trace.function.graph)
        self.has_open_axes = any(None in spec.shape[1:] for spec in trace.layout.specs)
        self._shapes = self._measure()

    def has_rows(self, tensor: tf.Tensor) -> bool:
        if tensor.name not in self._shapes:
            return False
        few, more = self._shapes[tensor.name]
        return few != more or 0 in few  # what a mask selects may be empty both times

    def is_fixed(self, tensor: tf.Tensor) -> bool:
        """Tell whether a tensor has the same shape for every batch."""
        is_measured = tensor.name in self._shapes and not self.has_open_axes
        return not self.has_rows(tensor) if is_measured else tensor.shape.is_fully_defined()

    def axes(self, tensor: tf.Tensor) -> list[int]:
        """Return the axes that grow with the batch."""
        few, more = self._shapes[tensor.name]
        return [axis for axis, sizes in enumerate(zip(few, more, strict=False)) if len(set(sizes)) > 1] or [0]

    def is_in_proportion(self, tensor: tf.Tensor) -> bool:
        """Tell whether twice the rows make a tensor twice as large, where pairs of rows would make it four times."""
        few, more = self._shapes[tensor.name]
        return len(few) == len(more) and np.prod(more) == 2 * np.prod(few)

    def shape(self, tensor: tf.Tensor) -> Shape:
        """Return a tensor's shape for `unit` rows."""
        return self._shapes[tensor.name][0] if tensor.name in self._shapes else tuple(tensor.shape)

    def made_up(self, rows: int) -> list[np.ndarray]:
        """Return a batch that any step takes: fractions, and labels, tokens and masks of 0 and 1."""
        rng = np.random.default_rng(0)

        def draw(spec: LeafSpec) -> np.ndarray:
            sizes = (rows, *spec.shape[1:]) if is_batched(spec, self.example.rows) else spec.shape
            shape = [size or 0 for size in sizes]
            fractions = np.asarray(rng.uniform(0.1, 0.9, shape))
            if spec.dtype == tf.string:
                return np.where(fractions < 0.5, "0", "1").astype(object)
            whole = not (spec.dtype.is_floating or spec.dtype.is_complex)
            return np.asarray(fractions < 0.6 if whole else fractions).astype(spec.dtype.as_numpy_dtype)

        return list(map(draw, self.example.specs))

    def try_out(self, body: Callable[..., Any], batches: Sequence[Sequence[np.ndarray]]) -> list[Any]:
        """Return `body(*tensors)` for each made-up batch, and leave the variables as they were."""
        specs = [spec.type_spec() for spec in self.trace.layout.specs]
        function = tf.function(body, autograph=False).get_concrete_function(*specs)
        undo = remember(graphs.written_variables(function))
        try:
            with graphs.unoptimized():
                return [function(*map(tf.constant, batch)) for batch in batches]
        except tf.errors.OpError as error:
            fault = error.message.strip().splitlines()[-1].strip()
            raise UnsplittableError(f"it fails on a few made-up rows ({fault})") from None
        finally:
            undo()

    def _measure(self) -> dict[str, tuple[Shape, Shape]]:
        function = self.trace.function
        tensors = [*function.graph.inputs, *(tensor for op in self.ops for tensor in op.outputs)]
        read = {tensor.name for op in self.ops for tensor in op.inputs} | {each.name for each in function.graph.outputs}
        unknown = [
            tensor
            for tensor in tensors
            if tensor.name in read and tensor.dtype not in (tf.resource, tf.variant)
            if not tensor.shape.is_fully_defined()
        ]
        needed = ancestors(tensor.op for tensor in unknown)

        def shapes(*batch: tf.Tensor) -> list[tf.Tensor]:
            values = inputs_of(function, batch)
            copy_ops([op for op in self.ops if op in needed], values)
            return [tf.raw_ops.Shape(input=values[tensor.name]) for tensor in unknown]

        once = self.made_up(self.unit)
        twice = [
            np.concatenate([array, array]) if is_batched(spec, self.example.rows) else array
            for array, spec in zip(once, self.example.specs, strict=True)
        ]
        few, more = ([tuple(shape.numpy().tolist()) for shape in run] for run in self.try_out(shapes, [once, twice]))
        return {tensor.name: pair for tensor, pair in zip(unknown, zip(few, more, strict=True), strict=True)}


def with_open_rows(traced: Layout, example: Layout) -> Layout:
    """Return the layout that was traced for `example`, with its batch axis left open."""
    leaves = (
        leaf._replace(shape=(None, *leaf.shape[1:]))
        if isinstance(leaf, LeafSpec) and is_batched(real, example.rows)
        else leaf
        for leaf, real in zip(traced.leaves, example.leaves, strict=True)
    )
    return Layout(traced.tree, tuple(leaves))
