"""A `tf.data.Dataset` as a source of chunks, and how to find a place in one again."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import datasets, graphs
from safetrain.data.digests import digest, sample_rows
from safetrain.data.streams import Prepare, StreamSource

_MOST_SORTED = 1 << 22
_SHUFFLES = ("Shuffle", "Random", "GlobalShuffle")
# These open their input once, as they are opened, so a shuffle beneath them draws its seed even if nothing is read.
_OPEN_AT_ONCE = frozenset(
    "AssertCardinality Batch Filter FlatMap Interleave Map Options PaddedBatch ParallelBatch ParallelInterleave "  # noqa: SIM905
    "ParallelMap Prefetch Shard Shuffle Skip Take Unbatch Zip".split()
)


class DatasetSource(StreamSource):
    """The batches of a `tf.data.Dataset`."""

    def __init__(self, dataset: tf.data.Dataset, prepare: Prepare) -> None:
        super().__init__(prepare)
        self._dataset = dataset
        self._cardinality = int(dataset.cardinality())

    @property
    def batches(self) -> int | None:
        return self._cardinality if self._cardinality >= 0 else None

    def resume(self, lap: int, index: int, lap_cap: int | None) -> None:
        """Replay the earlier laps, since each has moved the pipeline's seeds on.

        Saving the iterator instead would copy every shuffle buffer and cache, just when memory is short.
        """
        read_through = _shuffles_lazily(self._dataset, beneath_lazy=False)
        while self._lap < lap:
            self._discard(lap_cap if read_through else 0)
            self.seek(self._lap + 1)
        if index:
            self._discard(index)

    def fingerprint(self) -> str:
        """Describe what the pipeline starts from, not what it yields, which an unseeded shuffle changes."""
        parts = [part for stage in _all_stages(self._dataset) for part in _origin(stage, ordered=False)]
        return f"a tf.data.Dataset of {self.batches or 'unknown'} batches with checksum {digest(parts)}"

    def order(self) -> str:
        return digest(part for stage in _all_stages(self._dataset) for part in _origin(stage, ordered=True))

    def why_inexact(self) -> str | None:
        for stage in _all_stages(self._dataset):
            if datasets.kind(stage) in _SHUFFLES and not datasets.is_seeded(stage):
                return "its data set shuffles without a seed. Pass one to shuffle(), or use keras.utils.set_random_seed"
            if datasets.is_unordered(stage):
                return "its data set has deterministic=False. Remove that"
            for op in _mapped_ops(stage):
                if graphs.draws_statefully(op) or op.type in ("PyFunc", "EagerPyFunc"):
                    return (
                        f"its data set has the stateful op {op.type}. Use tf.random.stateless_* ops, "
                        "Keras preprocessing layers in the model, or arrays"
                    )
        return None

    def close(self) -> None:
        super().close()
        del self._dataset

    def _open(self) -> Iterator[Any]:
        return iter(self._dataset)

    def _discard(self, count: int | None) -> None:
        """Pass over batches, or all if None."""
        self._iterator = self._iterator or self._open()
        waiting = [
            self._waiting.popleft()
            for _ in range(len(self._waiting) if count is None else min(count, len(self._waiting)))
        ]
        for _ in itertools.islice(self._iterator, count and count - len(waiting)):
            pass


def _all_stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    for stage in datasets.stages(dataset):
        yield stage
        if (names := datasets.file_names(stage)) is not None:
            yield from _all_stages(names)


def _mapped_ops(stage: tf.data.Dataset) -> Iterator[tf.Operation]:
    return (op for graph in datasets.function_graphs(stage) for op in graphs.all_ops(graph))


def _shuffles_lazily(dataset: tf.data.Dataset, beneath_lazy: bool) -> bool:
    kind = datasets.kind(dataset)
    if (kind in _SHUFFLES and beneath_lazy) or any(
        op.type.startswith(("Shuffle", "RandomData")) for op in _mapped_ops(dataset)
    ):
        return True
    names = datasets.file_names(dataset)
    sources = datasets.inputs(dataset) if names is None else [names]
    return any(
        _shuffles_lazily(source, beneath_lazy or (kind not in _OPEN_AT_ONCE and names is None)) for source in sources
    )


def _origin(stage: tf.data.Dataset, *, ordered: bool) -> Iterator[np.ndarray]:
    """Keras's loaders shuffle their lists of files, labels and indices with a seed of their own, unless given one."""
    if loader := getattr(stage, "safetrain_loader", None):
        yield np.array(loader.table.fingerprint())
    tensors = datasets.defining_tensors(stage)
    if datasets.kind(stage) == "Filter":  # as when folds are cut out of one data set
        (graph,) = datasets.function_graphs(stage)
        tensors += [tf.get_static_value(op.outputs[0]) for op in graph.get_operations() if op.type == "Const"]
        tensors += [outer for outer, _ in graph.captures if outer.dtype.is_integer or outer.dtype.is_floating]
    for tensor in tensors:
        array = np.atleast_1d(np.asarray(tensor))
        if array.ndim == 1 and len(array) <= _MOST_SORTED and not ordered:
            array = np.sort(array)
        sample = array[sample_rows(range(len(array)), 1024 if array.dtype.hasobject else array[:1].nbytes)]
        # A job's files may be in another folder when it is started again.
        yield np.vectorize(os.path.basename, [object])(sample) if array.dtype.hasobject else sample
