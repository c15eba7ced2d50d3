"""The sparse arrays of SciPy, JAX and TensorFlow, read as compressed rows and never modified."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain.data.storage import comes_from

_SCIPY, _JAX = "scipy.sparse", "jax.experimental.sparse"


class CompressedRows(NamedTuple):
    """A sparse array by rows: row `i` has the `values` and `coordinates` from `splits[i]` to `splits[i + 1]`."""

    splits: np.ndarray
    coordinates: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]
    repeats_add_up: bool = True
    """Whether entries at one place stand for their sum. TensorFlow leaves that to each op."""


def is_sparse(value: Any) -> bool:
    return isinstance(value, tf.SparseTensor) or comes_from(value, _SCIPY, _JAX)


def compressed_rows(value: Any, name: str) -> CompressedRows:
    if isinstance(value, tf.SparseTensor):
        rows = _compress(np.asarray(value.indices), np.asarray(value.values), value.dense_shape.numpy())
        return rows._replace(repeats_add_up=False)
    if comes_from(value, _JAX):
        return _from_jax(value, name)
    if value.ndim != 2:
        entries = value.tocoo()
        return _compress(np.column_stack(entries.coords), entries.data, entries.shape)
    matrix = value.tocsr()
    return CompressedRows(matrix.indptr, matrix.indices[:, None], matrix.data, matrix.shape)


def _from_jax(value: Any, name: str) -> CompressedRows:
    if hasattr(value, "to_bcoo"):
        value = value.to_bcoo()
    if not hasattr(value, "update_layout"):
        raise ValueError(
            f"`{name}` is a JAX {type(value).__name__} array, and only BCOO and BCSR can be read. "
            f"Convert it: BCOO.fromdense({name}.todense())"
        )
    if value.n_batch or value.n_dense:
        value = value.update_layout(n_batch=0, n_dense=0)
    indices, values = np.asarray(value.indices), np.asarray(value.data)
    if not (inside := (indices < value.shape).all(axis=1)).all():  # JAX pads with entries beyond the shape
        indices, values = indices[inside], values[inside]
    return _compress(indices, values, value.shape)


def _compress(indices: np.ndarray, values: np.ndarray, shape: Any) -> CompressedRows:
    if (indices[1:, 0] < indices[:-1, 0]).any():
        order = np.argsort(indices[:, 0], kind="stable")
        indices, values = indices[order], values[order]
    splits = np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
    return CompressedRows(splits, indices[:, 1:], values, tuple(int(size) for size in shape))
