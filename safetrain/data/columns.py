"""A `Column` for each kind of array in memory. Each gathers and casts rows without copying the whole array."""

import copy
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.data import columnar, frames
from safetrain.data.buffers import Buffers
from safetrain.data.column import Column, Rows
from safetrain.data.dtypes import batch_dtype
from safetrain.data.layout import LeafSpec
from safetrain.data.sparse_arrays import CompressedRows, compressed_rows, is_sparse
from safetrain.data.storage import Sliced, measured_row_bytes, stays_where_it_is
from safetrain.data.stored import StoredColumn

# Gathering and casting in pieces keeps the uncast copy in the processor's cache.
_PIECE_BYTES = 256 << 10


class DenseColumn(Column):
    """A column that is an array in memory, or a memory map."""

    def __init__(self, array: np.ndarray, name: str, cast: bool) -> None:
        self._array, self._buffers = array, Buffers()
        self._dtype = batch_dtype(array, name, cast)
        self.spec = LeafSpec.of(np.empty(0, self._dtype))._replace(shape=array.shape)

    @functools.cached_property
    def row_bytes(self) -> int:
        return (
            measured_row_bytes(len(self), lambda rows: self._array[rows])
            if self._dtype.hasobject
            else super().row_bytes
        )

    @property
    def resident(self) -> dict[int, int]:
        whole = self._array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        return {} if isinstance(whole.base, mmap.mmap) else {id(whole): whole.nbytes}

    @property
    def writable(self) -> Any:
        whole = self._array
        while not whole.flags.writeable and isinstance(whole.base, np.ndarray):
            whole = whole.base
        return self._array if whole.flags.writeable else None

    def copied(self) -> Column:
        twin = copy.copy(self)
        twin._array = self._array.copy()
        return twin

    def gather(self, rows: Rows) -> list[np.ndarray]:
        if self.spec.dtype == tf.string:
            return [self._array[rows].astype(object)]
        if isinstance(rows, slice):
            view = self._array[rows]
            batch = self._buffers.empty(view.shape, self._dtype)
            batch[...] = view
            return [batch]
        batch = self._buffers.empty((len(rows), *self._array.shape[1:]), self._dtype)
        piece = max(1, _PIECE_BYTES // max(1, self._array[:1].nbytes))
        # np.take is the faster, but would first copy the whole of any other array.
        plain = self._array.flags.c_contiguous and self._array.flags.aligned
        for start in range(0, len(rows), piece):
            some = rows[start : start + piece]
            batch[start : start + piece] = self._array.take(some, axis=0) if plain else self._array[some]
        return [batch]


class FrameColumn(Column):
    """A column that is a pandas frame, converted by the batch: `to_numpy()` copies a whole frame of mixed dtypes."""

    def __init__(self, frame: Any, name: str, cast: bool) -> None:
        self._frame, self._dtype = frame, frames.common_dtype(frame, name, cast)
        self.spec = LeafSpec.of(np.empty(0, self._dtype))._replace(shape=frame.shape)

    @functools.cached_property
    def row_bytes(self) -> int:
        return (
            measured_row_bytes(len(self), lambda rows: self.gather(rows)[0])
            if self._dtype.hasobject
            else super().row_bytes
        )

    @property
    def resident(self) -> dict[int, int]:
        return {id(self._frame): int(self._frame.memory_usage().sum())}

    @property
    def writable(self) -> Any:
        return self._frame

    def copied(self) -> Column:
        twin = copy.copy(self)
        twin._frame = self._frame.copy()
        return twin

    def gather(self, rows: Rows) -> list[np.ndarray]:
        return [frames.to_array(self._frame.iloc[rows], self._dtype)]


class SparseColumn(Column):
    """A column that is a sparse array. A batch's entries are distinct and in row-major order, as sparse ops assume."""

    def __init__(self, array: CompressedRows, name: str, cast: bool) -> None:
        self._array, self._dtype = array, batch_dtype(array.values, name, cast)
        self.spec = LeafSpec(LeafSpec.of(np.empty(0, self._dtype)).dtype, tuple(map(int, array.shape)), sparse=True)

    @property
    def part_dtypes(self) -> list[tf.DType]:
        return [tf.int64, self.spec.dtype, tf.int64]

    def gather(self, rows: Rows) -> list[np.ndarray]:
        indices, values, shape = self._entries(rows)
        if self._array.repeats_add_up and not (moves_on := np.diff(indices, axis=0).any(axis=1)).all():
            starts = np.flatnonzero(np.concatenate([[True], moves_on]))
            indices, values = indices[starts], np.add.reduceat(values, starts, dtype=values.dtype)
        return [indices, values.astype(self._dtype, copy=False), shape]

    def sample(self, rows: Rows) -> list[np.ndarray]:
        indices, values, shape = self._entries(rows)
        return [indices, values.astype(self._dtype), shape]

    def _entries(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        positions, splits = _spans(self._array.splits, rows)
        count = len(splits) - 1
        indices = np.column_stack([np.repeat(np.arange(count), np.diff(splits)), self._array.coordinates[positions]])
        order = np.lexsort(indices.T[::-1])
        shape = np.array([count, *self.spec.shape[1:]], np.int64)
        return indices[order].astype(np.int64), self._array.values[positions[order]], shape

    def assemble(self, parts: Sequence[tf.Tensor], rows: int | None) -> Any:
        indices, values, shape = parts
        if not tf.executing_eagerly():
            indices, values = tf.ensure_shape(indices, [None, len(self.spec.shape)]), tf.ensure_shape(values, [None])
            shape = tf.stack(
                [tf.reshape(shape[0], []) if rows is None else tf.constant(rows, tf.int64), *self.spec.shape[1:]]
            )
        return tf.SparseTensor(indices, values, shape)


class RaggedColumn(Column):
    """A column that is a ragged tensor."""

    def __init__(self, ragged: tf.RaggedTensor, name: str, cast: bool) -> None:
        self._splits = [np.asarray(splits) for splits in ragged.nested_row_splits]
        self._values = DenseColumn(np.asarray(ragged.flat_values), name, cast)
        self.spec = LeafSpec.of(ragged)._replace(dtype=self._values.spec.dtype)

    @property
    def part_dtypes(self) -> list[tf.DType]:
        return [*[self.spec.splits_dtype] * self.spec.ragged_rank, self.spec.dtype]

    def gather(self, rows: Rows) -> list[np.ndarray]:
        parts = []
        for level in self._splits:
            rows, splits = _spans(level, rows)
            parts.append(splits.astype(level.dtype))
        return [*parts, *self._values.gather(rows)]

    def assemble(self, parts: Sequence[tf.Tensor], rows: int | None) -> Any:
        batch = self._values.assemble(parts[-1:], None)
        for level in reversed(range(self.spec.ragged_rank)):
            splits = tf.ensure_shape(parts[level], [rows + 1 if rows and not level else None])
            if (length := self.spec.shape[level + 1]) is None:
                batch = tf.RaggedTensor.from_row_splits(batch, splits, validate=False)
            else:
                batch = tf.RaggedTensor.from_uniform_row_length(
                    batch, tf.constant(length, splits.dtype), validate=False
                )
        return batch


def is_array(value: Any) -> bool:
    is_known = isinstance(value, tf.RaggedTensor) or hasattr(value, "__array__") or is_sparse(value)
    return is_known or stays_where_it_is(value) or columnar.is_columnar(value)


def column_of(value: Any, name: str, *, cast: bool = True) -> Column:
    """Return the `Column` for an array of any kind. With `cast`, floats are gathered as Keras's `floatx`."""
    if isinstance(value, tf.RaggedTensor):
        return RaggedColumn(value, name, cast)
    if is_sparse(value):
        return SparseColumn(compressed_rows(value, name), name, cast)
    if frames.is_pandas(value) and value.ndim == 2:
        return FrameColumn(value, name, cast)
    if not isinstance(value, np.ndarray) and not frames.is_pandas(value):
        if columnar.is_columnar(value):
            return StoredColumn(columnar.storage_of(value, name), cast)
        if stays_where_it_is(value):
            return StoredColumn(Sliced(value, name), cast)
    array = as_numpy(value, name)
    if array.ndim == 0:
        raise ValueError(f"`{name}` is the single value {array}, but needs one row for each sample.")
    # Keras gives a pandas Series the shape (n, 1).
    return DenseColumn(array[:, None] if frames.is_pandas(value) else array, name, cast)


def as_numpy(value: Any, name: str) -> np.ndarray:
    """Return `value` as a NumPy array: a view, where its library allows one."""
    if frames.is_pandas(value):
        dtype = frames.common_dtype(value, name, cast=False)
        is_plain = value.ndim == 1 and isinstance(value.dtype, np.dtype)
        return value.to_numpy() if is_plain else frames.to_array(value, dtype)
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _spans(splits: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of these rows' values, and the splits that cut those into rows again."""
    starts = splits[:-1][rows].astype(np.int64)
    lengths = splits[1:][rows] - starts
    new_splits = np.concatenate([[0], np.cumsum(lengths)])
    return np.repeat(starts - new_splits[:-1], lengths) + np.arange(new_splits[-1]), new_splits
