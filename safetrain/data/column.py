"""What every kind of array offers to a table."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.data.lanes import Lanes
from safetrain.data.layout import LeafSpec

Rows = np.ndarray | slice


class Column(abc.ABC):
    """An array of any kind, as the rows that a batch takes from it."""

    spec: LeafSpec
    """That of the whole array, after the cast."""

    def __len__(self) -> int:
        return self.spec.shape[0] or 0

    def batch_form(self, rows: int | None) -> LeafSpec:
        return self.spec._replace(shape=(rows, *self.spec.shape[1:]))

    @property
    def part_dtypes(self) -> list[tf.DType]:
        return [self.spec.dtype]

    @property
    def chunking(self) -> tuple[int, int] | None:
        """The bytes in a row and the rows in a chunk, if only neighbouring rows are cheap to read."""
        return None

    @property
    def held_bytes(self) -> int:
        """What it allocates to hold rows that it has read."""
        return 0

    @property
    def resident(self) -> dict[int, int]:
        """The bytes that the user's array takes of the process's memory, under its id, if that is known."""
        return {}

    def prepared(self, rows: range, order: Lanes | bool) -> "Column":
        """Return a column for one thread to read these rows from: by lanes, shuffled row by row, or in turn."""
        return self

    @abc.abstractmethod
    def gather(self, rows: Rows) -> list[np.ndarray]:
        """Return the parts of these rows' tensor, as copies for TensorFlow to adopt.

        It runs on the pipeline's thread, so uses NumPy alone.
        """

    def sample(self, rows: Rows) -> list[np.ndarray]:
        """Return what stands for these rows in a fingerprint. Checkpoints store that, so it must never change."""
        return self.gather(rows)

    def assemble(self, parts: Sequence[tf.Tensor], rows: int | None) -> Any:
        """Make one batch from its parts, eagerly or in a graph."""
        return parts[0] if tf.executing_eagerly() else tf.ensure_shape(parts[0], self.batch_form(rows).shape)
