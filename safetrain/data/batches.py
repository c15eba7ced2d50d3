"""One batch from the user, in any array library's types, made ready for a step."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import editions, graphs
from safetrain.data import nests
from safetrain.data.chunks import Chunk
from safetrain.data.columns import as_numpy, column_of
from safetrain.data.dtypes import batch_dtype
from safetrain.data.layout import Layout, LeafSpec
from safetrain.data.sparse_arrays import is_sparse


class Batch(NamedTuple):
    """One batch, as a flat list of values and the layout that puts them together again."""

    layout: Layout
    values: list[Any]
    """Tensors, or NumPy arrays that nothing else refers to."""

    @classmethod
    def of(cls, nest: Any, *, cast: bool = False, sequence: type = tuple) -> "Batch":
        """Copy a nest of arrays into a batch. With `cast`, NumPy floats become `floatx`. Lists become a `sequence`."""
        leaves, tree = nests.flatten(nest, sequence=sequence)
        values = [own_copy(leaf, cast) for leaf in leaves]
        return cls(Layout.of(tree, values), [value for value in values if value is not None])

    def check_rows(self) -> None:
        """Refuse a model's batch of no rows, or one whose labels don't match its inputs and would be broadcast."""
        sizes_by_leaf = [
            leaf.shape[0] if isinstance(leaf, LeafSpec) and leaf.shape else None for leaf in self.layout.leaves
        ]
        parts = nests.unflatten(self.layout.tree, sizes_by_leaf)
        rows = [set(nests.flatten(part)[0]) - {None} for part in parts]
        if rows[0] == {0}:
            raise ValueError("The batch is empty: `x` has zero rows. Check the filter or the slice that made it.")
        for name, sizes in zip(("y", "sample_weight"), rows[1:], strict=False):
            if len(rows[0]) == 1 and sizes - rows[0]:
                raise ValueError(
                    f"`x` has {min(rows[0])} rows, but `{name}` has {min(sizes - rows[0])}. "
                    "Axis 0 must count the samples in each."
                )

    def text_bytes(self) -> int:
        """Return the total length of the batch's strings."""
        return text_bytes(value for value, spec in zip(self.values, self.layout.specs, strict=True) if spec.dense)

    def alone(self) -> Chunk:
        """Return a chunk of just this batch."""
        return Chunk(self.layout, [as_tensor(value) for value in self.values])


def text_bytes(values: Iterable[Any]) -> int:
    total = 0
    for value in values:
        if isinstance(value, np.ndarray):
            total += sum(map(len, value.flat)) if value.dtype.hasobject else 0
        elif value.dtype == tf.string:
            total += int(np.sum(tf.strings.length(value)))
    return total


def stack(batches: Sequence[Batch]) -> Chunk:
    """Stack batches of one layout into a chunk."""
    columns = zip(*[batch.values for batch in batches], strict=True)
    return Chunk(batches[0].layout, list(map(_stacked, columns)), True, 0, len(batches))


def _stacked(column: Sequence[Any]) -> tf.Tensor:
    """Stack values along a new first axis.

    NumPy does it, since `tf.stack` caches a kernel for each count. String tensors, which NumPy would have to convert,
    are stacked by TensorFlow, with their count padded to a power of two.
    """
    if all(isinstance(value, tf.Tensor) for value in column) and column[0].dtype == tf.string:
        return tf.raw_ops.Pack(values=[*column, *column[: (1 << (len(column) - 1).bit_length()) - len(column)]])
    return as_tensor(np.array(list(map(np.asarray, column))))


def as_tensor(value: Any) -> Any:
    """Return a tensor as it is, and wrap an array without a copy. Nothing else may write to that array."""
    if not isinstance(value, np.ndarray):
        return value
    return graphs.adopt(value, tf.string if value.dtype.kind == "O" else None)


def own_copy(leaf: Any, cast: bool) -> Any:
    """Return a tensor as it is, and copy an array, since generators often refill one buffer."""
    if leaf is None or isinstance(leaf, (tf.Tensor, tf.SparseTensor, tf.RaggedTensor)):
        return leaf
    if isinstance(leaf, (tf.Variable, keras.Variable)):
        return tf.convert_to_tensor(leaf)
    if isinstance(leaf, tf.experimental.Optional):  # how older data sets spell None
        return None
    if type(leaf) in (float, int):
        return np.array(leaf, editions.floatx() if isinstance(leaf, float) else np.int32 if abs(leaf) < 2**31 else None)
    if not isinstance(leaf, np.ndarray) and is_sparse(leaf):
        column = column_of(leaf, "batch", cast=cast)
        return column.assemble(column.gather(slice(None)), len(column))
    array = as_numpy(leaf, "batch")
    return array.astype(batch_dtype(array, "batch", cast), order="C")


def blank_chunk(layout: Layout) -> Chunk:
    """Return one batch of zeros."""

    def blank(spec: LeafSpec) -> Any:
        zeros = tf.zeros([size or 1 for size in spec.shape], spec.dtype)
        if spec.ragged_rank:
            return tf.RaggedTensor.from_tensor(zeros, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.splits_dtype)
        return tf.sparse.from_dense(zeros) if spec.sparse else zeros

    return Chunk(layout, [blank(spec) for spec in layout.specs])
