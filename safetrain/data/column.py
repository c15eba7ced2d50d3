"""The interface through which a `Table` reads rows from any kind of array."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.data.buffers import Buffers
from safetrain.data.layout import LeafSpec

Rows = np.ndarray | slice


def as_indices(rows: Rows | range) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else np.arange(rows.start, rows.stop)


class Column(abc.ABC):
    """An array of any kind, from which batches gather their rows."""

    spec: LeafSpec
    """The dtype and shape of the whole array, after the cast."""

    chunk_rows: int | None = None
    """The rows in a chunk, if only neighbouring rows are cheap to read."""

    is_fixed = True
    """Whether a row is known to be the same each time that it is read. Only then may it be held for another pass."""

    is_read_by_batch = False
    """Whether the user's code makes its rows, and so must be handed one batch at a time."""

    def __len__(self) -> int:
        return self.spec.shape[0] or 0

    def batch_spec(self, rows: int | None) -> LeafSpec:
        """Return the spec of a batch of this many rows."""
        return self.spec._replace(shape=(rows, *self.spec.shape[1:]))

    @property
    def part_dtypes(self) -> list[tf.DType]:
        """The dtypes of the arrays that `gather` returns."""
        return [self.spec.dtype]

    @property
    def row_bytes(self) -> int:
        """The memory that a gathered row takes; for text, on average."""
        return max(1, self.batch_spec(1).nbytes)

    @property
    def draws_at_random(self) -> bool:
        """Whether two readings of its first rows differ."""
        return False

    @property
    def resident(self) -> dict[int, int]:
        """The bytes that the user's array takes of the process's memory, under its id, if that is known."""
        return {}

    @property
    def writable(self) -> Any:
        """The user's array or frame, if other code could write to it while it is read."""
        return None

    def copied(self) -> "Column":
        """Return a column on a copy of what is `writable`."""
        return self

    def empty(self, rows: int, buffers: Buffers) -> np.ndarray:
        """Return room for so many rows of a dense column."""
        shape, dtype = (rows, *(size or 0 for size in self.spec.shape[1:])), np.dtype(self.spec.dtype.as_numpy_dtype)
        return np.empty(shape, object) if dtype.hasobject else buffers.empty(shape, dtype)

    def gather_into(self, out: np.ndarray, rows: np.ndarray) -> None:
        """Put these rows of a dense column in `out`."""
        out[...] = self.gather(rows)[0]

    @abc.abstractmethod
    def gather(self, rows: Rows) -> list[np.ndarray]:
        """Return the component arrays of these rows' tensor, as copies for TensorFlow to adopt.

        This runs on the pipeline's thread, so uses NumPy alone.
        """

    def sample(self, rows: Rows) -> list[np.ndarray]:
        """Return the arrays that a fingerprint hashes for these rows. Checkpoints store it, so they can't change."""
        return self.gather(rows)

    def assemble(self, parts: Sequence[tf.Tensor], rows: int | None) -> Any:
        """Make one batch from the components that `gather` returned, eagerly or in a graph."""
        return parts[0] if tf.executing_eagerly() else tf.ensure_shape(parts[0], self.batch_spec(rows).shape)
