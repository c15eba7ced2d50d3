"""Padding a varying length up to one of a few, so that few programs serve all batches."""

import bisect
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain import arguments
from safetrain.data import nests
from safetrain.data.batches import Batch
from safetrain.data.layout import Layout, LeafSpec


def check_buckets(lengths: Any) -> list[int]:
    """Return the `buckets` argument as sorted, distinct lengths, or raise an error."""
    if isinstance(lengths, str) or not isinstance(lengths, Iterable) or not (listed := list(lengths)):
        raise ValueError(f"`buckets` must list the lengths to pad to, as [32, 64, 128] does, but is {lengths!r}.")
    return sorted({arguments.count("buckets", length) for length in listed})


class Padder:
    """Pads batches to the next of a few fixed lengths.

    It pads axis 1 of each tensor in which that axis is ragged, is left open by `spec`, or has been seen to vary.
    """

    def __init__(self, buckets: list[int], spec: Any = ()) -> None:
        self._buckets = buckets
        self._first_lengths: dict[int, int | None] = {}
        self._varying = {
            position
            for position, leaf in enumerate(nests.flatten(spec)[0])
            if isinstance(leaf, tf.TensorSpec) and (leaf.shape.rank or 0) > 1 and leaf.shape[1] is None
        }

    def __call__(self, batch: Batch) -> Batch:
        tree, leaves = batch.layout.tree, batch.layout.fill(batch.values)
        for position, spec in enumerate(batch.layout.leaves):
            if not isinstance(spec, LeafSpec) or spec.sparse or spec.ragged_rank > 1 or len(spec.shape) < 2:
                continue
            if spec.ragged_rank:
                leaves[position] = leaves[position].to_tensor()
            if spec.ragged_rank or self._first_lengths.setdefault(position, spec.shape[1]) != spec.shape[1]:
                self._varying.add(position)
            if position in self._varying:
                leaves[position] = self._pad(np.asarray(leaves[position]), tree, position)
        return Batch(Layout.of(tree, leaves), [leaf for leaf in leaves if leaf is not None])

    def _pad(self, array: np.ndarray, tree: nests.Tree, position: int) -> np.ndarray:
        length, buckets = array.shape[1], self._buckets
        if length > buckets[-1]:
            raise ValueError(
                f"`{nests.leaf_names(tree, 'batch')[position]}` holds sequences of length {length}, but the last of "
                f"`buckets` is {buckets[-1]}. Add a longer one, as in buckets={[*buckets, length]}, or cut them."
            )
        shape = (len(array), buckets[bisect.bisect_left(buckets, length)], *array.shape[2:])
        padded = np.full(shape, b"" if array.dtype.kind == "O" else 0, array.dtype)
        padded[:, :length] = array
        return padded
