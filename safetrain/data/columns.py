"""One of the user's arrays, from which rows are gathered and cast without copying the whole."""

import abc
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain.data.buffers import Buffers
from safetrain.data.layout import Form

Rows = np.ndarray | slice

# Gathering and casting in pieces keeps the uncast copy in the processor's cache.
_PIECE_BYTES = 256 << 10


class Column(abc.ABC):
    form: Form
    """That of the whole array, after the cast."""

    def __len__(self) -> int:
        return self.form.shape[0] or 0

    def batch_form(self, rows: int | None) -> Form:
        return self.form._replace(shape=(rows, *self.form.shape[1:]))

    @property
    def part_dtypes(self) -> list[tf.DType]:
        return [self.form.dtype]

    @abc.abstractmethod
    def gather(self, rows: Rows) -> list[np.ndarray]:
        """Return the parts of these rows' tensor, as copies for TensorFlow to adopt.

        It runs on the pipeline's thread, so uses NumPy alone.
        """

    def assemble(self, parts: Sequence[tf.Tensor], rows: int | None) -> Any:
        """Make one batch from its parts, eagerly or in a graph."""
        return tf.ensure_shape(parts[0], self.batch_form(rows).shape)


class DenseColumn(Column):
    def __init__(self, array: np.ndarray, name: str, cast: bool) -> None:
        self._array, self._buffers = array, Buffers()
        self._dtype = batch_dtype(array, name, cast)
        self.form = Form.of(np.empty(0, self._dtype))._replace(shape=array.shape)

    def gather(self, rows: Rows) -> list[np.ndarray]:
        if self.form.dtype == tf.string:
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
    """A data frame, whose `to_numpy()` would copy all of it as soon as its columns differ in dtype."""

    def __init__(self, frame: Any, name: str, cast: bool) -> None:
        self._frame = frame
        head = frame.iloc[:1]
        dtypes = [batch_dtype(values.to_numpy(), f"{name}[{label!r}]", cast) for label, values in head.items()]
        text = [str(label) for label, dtype in zip(head.columns, dtypes, strict=True) if dtype.kind == "O"]
        if 0 < len(text) < len(dtypes):
            raise ValueError(
                f"`{name}` mixes numbers with the text columns {text}, and one tensor can't hold both. "
                f"Encode them, drop them, or pass a dict of columns: dict({name})"
            )
        floats = cast and any(dtype.kind == "f" for dtype in dtypes)
        self._dtype = np.dtype(keras.config.floatx()) if floats else np.result_type(*dtypes)
        self.form = Form.of(np.empty(0, self._dtype))._replace(shape=frame.shape)

    def gather(self, rows: Rows) -> list[np.ndarray]:
        return [np.array(self._frame.iloc[rows].to_numpy(self._dtype), order="C")]


class SparseColumn(Column):
    """Compressed rows: row `i` has the `values` and inner `coordinates` from `splits[i]` to `splits[i + 1]`."""

    def __init__(
        self,
        splits: np.ndarray,
        coordinates: np.ndarray,
        values: np.ndarray,
        shape: Sequence[int],
        name: str,
        cast: bool,
    ) -> None:
        self._splits, self._coordinates, self._values = splits, coordinates, DenseColumn(values, name, cast)
        self.form = Form(self._values.form.dtype, tuple(int(size) for size in shape), sparse=True)

    @property
    def part_dtypes(self) -> list[tf.DType]:
        return [tf.int64, self.form.dtype, tf.int64]

    def gather(self, rows: Rows) -> list[np.ndarray]:
        positions, splits = _spans(self._splits, rows)
        count = len(splits) - 1
        indices = np.column_stack([np.repeat(np.arange(count), np.diff(splits)), self._coordinates[positions]])
        order = np.lexsort(indices.T[::-1])  # many sparse ops assume row-major order
        shape = np.array([count, *self.form.shape[1:]], np.int64)
        return [indices[order].astype(np.int64), *self._values.gather(positions[order]), shape]

    def assemble(self, parts: Sequence[tf.Tensor], rows: int | None) -> Any:
        indices, values, shape = parts
        if not tf.executing_eagerly():
            indices, values = tf.ensure_shape(indices, [None, len(self.form.shape)]), tf.ensure_shape(values, [None])
            shape = tf.stack(
                [tf.reshape(shape[0], []) if rows is None else tf.constant(rows, tf.int64), *self.form.shape[1:]]
            )
        return tf.SparseTensor(indices, values, shape)


class RaggedColumn(Column):
    def __init__(self, ragged: tf.RaggedTensor, name: str, cast: bool) -> None:
        self._splits = [np.asarray(splits) for splits in ragged.nested_row_splits]
        self._values = DenseColumn(np.asarray(ragged.flat_values), name, cast)
        self.form = Form.of(ragged)._replace(dtype=self._values.form.dtype)

    @property
    def part_dtypes(self) -> list[tf.DType]:
        return [*[self.form.splits_dtype] * self.form.ragged_rank, self.form.dtype]

    def gather(self, rows: Rows) -> list[np.ndarray]:
        parts = []
        for level in self._splits:
            rows, splits = _spans(level, rows)
            parts.append(splits.astype(level.dtype))
        return [*parts, *self._values.gather(rows)]

    def assemble(self, parts: Sequence[tf.Tensor], rows: int | None) -> Any:
        batch = self._values.assemble(parts[-1:], None)
        for level in reversed(range(self.form.ragged_rank)):
            splits = tf.ensure_shape(parts[level], [rows + 1 if rows and not level else None])
            if (length := self.form.shape[level + 1]) is None:
                batch = tf.RaggedTensor.from_row_splits(batch, splits, validate=False)
            else:
                batch = tf.RaggedTensor.from_uniform_row_length(
                    batch, tf.constant(length, splits.dtype), validate=False
                )
        return batch


def is_array(value: Any) -> bool:
    return isinstance(value, (tf.SparseTensor, tf.RaggedTensor)) or hasattr(value, "__array__") or _is_scipy(value)


def column_of(value: Any, name: str, *, cast: bool = True) -> Column:
    """Wrap an array of any kind. With `cast`, floats are gathered as Keras's `floatx`."""
    if isinstance(value, tf.RaggedTensor):
        return RaggedColumn(value, name, cast)
    if isinstance(value, tf.SparseTensor):
        row_ids = np.asarray(value.indices)[:, 0]
        if (row_ids[1:] < row_ids[:-1]).any():
            value = tf.sparse.reorder(value)
        indices, shape = np.asarray(value.indices), value.dense_shape.numpy()
        splits = np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
        return SparseColumn(splits, indices[:, 1:], np.asarray(value.values), shape, name, cast)
    if _is_scipy(value):
        matrix = value.tocsr()
        return SparseColumn(matrix.indptr, matrix.indices[:, None], matrix.data, matrix.shape, name, cast)
    if hasattr(value, "iloc") and value.ndim == 2:
        return FrameColumn(value, name, cast)
    array = as_numpy(value)
    if array.ndim == 0:
        raise ValueError(f"`{name}` is the single value {array}, but needs one row for each sample.")
    # Keras gives a pandas Series the shape (n, 1).
    return DenseColumn(array[:, None] if hasattr(value, "iloc") else array, name, cast)


def as_numpy(value: Any) -> np.ndarray:
    """Return a view of `value` where its library allows one."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def batch_dtype(array: np.ndarray, name: str, cast: bool) -> np.dtype[Any]:
    """Return the dtype in which an array's rows reach TensorFlow; text travels as objects."""
    dtype = array.dtype
    if dtype.kind in "SUT" or (dtype.kind == "O" and all(isinstance(item, (str, bytes)) for item in array.flat)):
        return np.dtype(object)
    if dtype.kind == "f" or dtype.name == "bfloat16":
        return np.dtype(keras.config.floatx()) if cast else dtype.newbyteorder("=")
    if dtype.kind in "biuc":
        return dtype.newbyteorder("=")
    raise ValueError(
        f"`{name}` has the dtype {dtype}, and a tensor holds only numbers or only text. Convert it with "
        '.astype("float32"); if its rows differ in length, pad them or use tf.ragged.constant.'
    )


def _is_scipy(value: Any) -> bool:
    return type(value).__module__.startswith("scipy.sparse")


def _spans(splits: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of these rows' values, and the splits that cut those into rows again."""
    starts = splits[:-1][rows].astype(np.int64)
    lengths = splits[1:][rows] - starts
    new_splits = np.concatenate([[0], np.cumsum(lengths)])
    return np.repeat(starts - new_splits[:-1], lengths) + np.arange(new_splits[-1]), new_splits
