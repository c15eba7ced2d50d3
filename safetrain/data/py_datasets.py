"""A `keras.utils.PyDataset` as a source of chunks, with its workers and its epoch hooks."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from safetrain.data.layout import Layout
from safetrain.data.streams import Prepare, StreamSource
from safetrain.data.table import Order
from safetrain.data.worker_seeds import WorkerSeeds

_adopted: tuple[keras.utils.PyDataset, WorkerSeeds]  # set in worker processes only


def _adopt(dataset: keras.utils.PyDataset, *key: int) -> None:
    global _adopted
    _adopted = dataset, WorkerSeeds(dataset, *key)


def _read_adopted(index: int) -> Any:
    dataset, seeds = _adopted
    seeds.begin_batch(index)
    return dataset[index]


class PyDatasetSource(StreamSource):
    """Workers last one epoch, so that they see what `on_epoch_end` changed."""

    def __init__(
        self, dataset: keras.utils.PyDataset, prepare: Prepare, shuffle: bool, seed: int, training: bool
    ) -> None:
        super().__init__(prepare)
        self._dataset, self._shuffle, self._seed, self._training = dataset, shuffle, seed, training
        self._budget: int | None = None
        self._workers: Executor | None = None
        self._begun = False

    @property
    def batches(self) -> int | None:
        return self._dataset.num_batches

    def layouts(self, most: int) -> list[Layout]:
        count = most if self.batches is None else min(most, self.batches)
        batches = [self._prepare(self._dataset[index]) for index in range(count)]
        return [batch.layout for batch in self._prepare.again(batches)]

    def begin_epoch(self, budget: int | None) -> None:
        if not self._begun:
            self._begun = True
            self._dataset.on_epoch_end()  # as Keras does: many data sets make their first shuffle there
        self._dataset.on_epoch_begin()
        self._forget()
        self._budget = budget

    def end_epoch(self) -> None:
        self._forget()
        self._dataset.on_epoch_end()

    def why_inexact(self) -> str | None:
        hooks = ("on_epoch_begin", "on_epoch_end")
        if all(getattr(type(self._dataset), hook) is getattr(keras.utils.PyDataset, hook) for hook in hooks):
            return None
        return "its PyDataset changes between epochs. Leave the shuffle to `shuffle=True`, and drop the epoch hooks"

    def close(self) -> None:
        super().close()
        del self._dataset

    def _forget(self) -> None:
        super()._forget()
        if self._workers:
            self._workers.shutdown(cancel_futures=True)
            self._workers = None

    def _open(self) -> Iterator[Any]:
        indices = itertools.islice(self._indices(self._index), self._budget)
        self._index += self._budget or 0
        dataset = self._dataset
        if dataset.workers <= 1 and not (dataset.workers == 1 and dataset.use_multiprocessing):
            return map(dataset.__getitem__, indices)
        if dataset.use_multiprocessing:
            key = self._seed, self._training, self._lap
            self._workers = ProcessPoolExecutor(dataset.workers, initializer=_adopt, initargs=(dataset, *key))
            futures = (self._workers.submit(_read_adopted, index) for index in indices)
        else:
            self._workers = ThreadPoolExecutor(dataset.workers, "safetrain-worker")
            futures = (self._workers.submit(dataset.__getitem__, index) for index in indices)
        return _results(futures, max(1, dataset.max_queue_size))

    def _indices(self, start: int) -> Iterable[int]:
        if (count := self.batches) is None:
            return itertools.count(start)
        order = Order(range(count), 1, self._shuffle, self._seed).batches(self._lap, start, count)
        return np.arange(count)[order].tolist()


def _results(futures: Iterator[Future[Any]], ahead: int) -> Iterator[Any]:
    started = collections.deque(itertools.islice(futures, ahead))
    while started:
        yield started.popleft().result()
        started.extend(itertools.islice(futures, 1))
