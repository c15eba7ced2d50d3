"""Which rows of each global batch fall to which replica, and so to which worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain.data.chunks import Chunk
from safetrain.data.column import Rows
from safetrain.data.layout import Layout, StaticLeaf, is_batched
from safetrain.data.nests import Branch


class Shared(NamedTuple):
    """A step's batch under a strategy: this worker's rows, and how many the whole batch has."""

    batch: Any
    rows: int


@dataclass(frozen=True)
class Sharing:
    """The division of each batch's rows among replicas."""

    replicas: int
    local: range
    """This worker's replicas."""

    def of_replica(self, rows: int, replica: int) -> range:
        size, extra = divmod(rows, self.replicas)
        return range(replica * size + min(replica, extra), (replica + 1) * size + min(replica + 1, extra))

    def of_worker(self, rows: int) -> range:
        """Return this worker's rows. With none, it must still join the collectives, so runs row 0 with no weight."""
        return range(self.of_replica(rows, self.local[0]).start, self.of_replica(rows, self.local[-1]).stop) or range(1)

    def layout(self, whole: Layout) -> Layout:
        """Return this worker's layout. It has the whole batch's size too, so that all trace at the same steps."""
        rows = whole.rows or 0
        own = len(self.of_worker(rows))
        leaves = [
            leaf._replace(shape=(own, *leaf.shape[1:])) if is_batched(leaf, rows) else leaf for leaf in whole.leaves
        ]
        return Layout(Branch(Shared, None, (whole.tree, None)), (*leaves, StaticLeaf(int, rows)))

    def own_rows(self, rows: Rows, batches: int) -> Rows:
        """Return this worker's among the rows of some equal batches."""
        if len(self.local) == self.replicas:
            return rows
        grid = (np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows).reshape(batches, -1)
        own = self.of_worker(grid.shape[1])
        return grid[:, own.start : own.stop].ravel()

    def chunk(self, whole: Chunk, *, is_cut: bool = False) -> Chunk:
        """Cut this worker's rows out of whole batches, unless only they were gathered."""
        rows, tensors = whole.layout.rows or 0, whole.tensors
        if len(self.local) < self.replicas and not is_cut:
            own = self.of_worker(rows)
            tensors = [
                tensor
                if not is_batched(spec, rows)
                else tensor[:, own.start : own.stop]
                if whole.stacked
                else cut(tensor, own)
                for spec, tensor in zip(whole.layout.specs, tensors, strict=True)
            ]
        return whole._replace(layout=self.layout(whole.layout), tensors=tensors)


def cut(tensor: Any, rows: range) -> Any:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[rows.start : rows.stop]
    inner: Sequence[Any] = tf.unstack(tensor.dense_shape)[1:]
    part = tf.sparse.slice(tensor, [rows.start, *[0] * len(inner)], [len(rows), *inner])
    part.set_shape([len(rows), *tensor.shape[1:]])
    return part
