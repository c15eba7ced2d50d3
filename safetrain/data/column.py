"""The interface through which a `Table` reads rows from any kind of array."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.data.block_shuffle import BlockShuffle
from safetrain.data.layout import LeafSpec

Rows = np.ndarray | slice


class Column(abc.ABC):
    """An array of any kind, from which batches gather their rows."""

    spec: LeafSpec
    """The dtype and shape of the whole array, after the cast."""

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
    def chunking(self) -> tuple[int, int] | None:
        """The bytes in a row and the rows in a chunk, if only neighbouring rows are cheap to read."""
        return None

    @property
    def held_bytes(self) -> int:
        """The bytes that the column allocates to cache rows."""
        return 0

    @property
    def resident(self) -> dict[int, int]:
        """The bytes that the user's array takes of the process's memory, under its id, if that is known."""
        return {}

    def prepared(self, rows: range, order: BlockShuffle | bool) -> "Column":
        """Return a column from which one thread can read `rows` efficiently.

        Args:
            order: How the rows will be read: by `BlockShuffle`, shuffled row by row (True), or in sequence (False).
        """
        return self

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
