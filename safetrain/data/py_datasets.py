"""A `keras.utils.PyDataset` or `Sequence` as a source of chunks, with its workers and its epoch hooks."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from safetrain import marks
from safetrain._private import editions
from safetrain._private.editions.behaviour import LoaderOptions
from safetrain.data import nests
from safetrain.data.batches import Batch
from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.data.order import Order, Shuffle
from safetrain.data.source import Consumed, OutsideState, ResumePoint, SourceMemory
from safetrain.data.streams import Prepare, StreamSource
from safetrain.data.worker_seeds import WorkerSeeds, state_of_generators
from safetrain.fingerprints.computation import Fingerprint, of_tensors
from safetrain.introspection.generators import generators_of, remember_generators

_adopted: tuple[keras.utils.PyDataset, WorkerSeeds]  # set in worker processes only


def _adopt(dataset: keras.utils.PyDataset, *key: int) -> None:
    global _adopted
    _adopted = dataset, WorkerSeeds(dataset, *key)


def _read_adopted(index: int) -> Any:
    dataset, seeds = _adopted
    seeds.begin_batch(index)
    return dataset[index]


class PyDatasetSource(StreamSource):
    """The batches of a PyDataset. Its workers last one epoch, so that they see what `on_epoch_end` changed."""

    def __init__(
        self,
        dataset: keras.utils.PyDataset,
        prepare: Prepare,
        shuffle: bool,
        seed: int,
        training: bool,
        loading: LoaderOptions,
    ) -> None:
        super().__init__(prepare)
        self.given, self._shuffle, self._seed, self._training = dataset, shuffle, seed, training
        self._edition = editions.of(dataset)
        self._loading, self._hooks = self._edition.loading(dataset, loading), self._edition.sequence_hooks(training)
        self.starts_processes = self._loading.use_multiprocessing and self._loading.workers > 0
        self._budget: int | None = None
        self._workers: Executor | None = None
        self._begun = self._is_checkpointed = self._has_lost_batches = False
        self.changes_when_read = False
        """Whether its first batches drew random numbers."""
        self._first: Layout | None = None
        self._first_batches: Fingerprint | None = None
        self._last: Chunk | None = None
        self._owed: list[list[np.ndarray]] = []

    @property
    def batches(self) -> int | None:
        return self._edition.length(self.given)

    def layouts(self, most: int) -> list[Layout]:
        count = most if self.batches is None else min(most, self.batches)
        if left := marks.current():
            left.undos.append(remember_generators(generators_of("data", self.given)))
        before = state_of_generators(self.given) if self._is_checkpointed else None
        batches = [self._prepare(self.given[index]) for index in range(count)]
        self.changes_when_read = before is not None and before != state_of_generators(self.given)
        # A batch hook may draw from the same generators, and then the two must take turns.
        self._races_with_hooks = self.changes_when_read and self.is_read_in_turn
        self._first_batches = of_tensors([batch.values for batch in batches]) if self._is_checkpointed else None
        self._first = batches[0].layout if batches else None
        return [batch.layout for batch in self._prepare.again(batches)]

    @property
    def is_read_in_turn(self) -> bool:
        """Whether one thread of this process reads its batches, in order."""
        return self._loading.workers < 1 or (self._loading.workers == 1 and not self._loading.use_multiprocessing)

    def read(self, budget: int | None, *, singly: bool = False) -> Chunk | None:
        chunk = super().read(budget, singly=singly)
        self._last = chunk if chunk and chunk.stacked else None
        return chunk

    def memory(self) -> SourceMemory:
        return SourceMemory(advice="lower the PyDataset's `max_queue_size`, or have it load less at a time")

    def consumed(self) -> Consumed:
        return Consumed(python=[self.given])

    def first_batches(self, *, has_drawn: bool) -> Fingerprint | None:
        return self._first_batches

    def take_up(self, seed: int, first_pass: int) -> None:
        self._seed = seed

    def outside_state(self) -> OutsideState:
        return OutsideState(python=self.given)

    def why_inexact(self, *, has_changed: bool = False) -> str | None:
        if self.changes_when_read and self._loading.workers > 1 and not self._loading.use_multiprocessing:
            return "its PyDataset draws random numbers in several threads. Pass workers=1, or use_multiprocessing=True"
        if self.changes_when_read and self._has_cut_a_read:
            return "its PyDataset draws random numbers, and was stopped in the middle of a batch"
        if self.changes_when_read and self._has_lost_batches:
            return "its PyDataset draws random numbers, and its batches aren't dense arrays. Save at the ends of epochs"
        return None

    def expect_saves(self, *, often: bool) -> None:
        self._is_checkpointed = often

    def pause(self) -> None:
        self._wait_for_reader()

    def state(self, index: int, unread: int) -> dict[str, Any]:
        """Return the batches that were read ahead, since reading them again would draw other random numbers."""
        self.pause()
        chunks = [self._last._replace(start=self._last.stop - unread)] if self._last and unread else []
        if self._ahead and not self._ahead.exception() and (ahead := self._ahead.result()):
            chunks.append(ahead)
        chunks += [batch.alone() for batch in self._waiting]
        self._has_lost_batches = self.is_read_in_turn and not all(self._can_store(chunk.layout) for chunk in chunks)
        if self._has_lost_batches or not self.is_read_in_turn:
            return {}
        return {"read ahead": [_as_stacks(chunk) for chunk in chunks]}

    def resume(self, to: ResumePoint) -> None:
        self.seek(to.data_pass, to.batch)
        self._owed = to.state.get("read ahead", [])
        if to.data_pass or to.batch:
            self._begin()  # now, before the data set's saved attributes are put back

    def begin_epoch(self, budget: int | None) -> None:
        self._begin()
        self._call("begin")
        self._forget()
        self._waiting += [self._batch(values) for stacks in self._owed for values in zip(*stacks, strict=True)]
        self._index, self._owed = self._index + len(self._waiting), []
        self._budget = budget and budget - len(self._waiting)

    def end_epoch(self) -> None:
        self._forget()
        self._call("end")

    def after_hooks(self) -> None:
        self._call("after hooks")

    def close(self) -> None:
        super().close()
        del self.given

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._call("first")  # many data sets make their first shuffle there

    def _call(self, moment: str) -> None:
        if moment in self._hooks:
            getattr(self.given, self._hooks[moment])()

    def _can_store(self, layout: Layout) -> bool:
        return self._first is not None and layout.tree == self._first.tree and all(f.dense for f in layout.specs)

    def _batch(self, values: Sequence[np.ndarray]) -> Batch:
        assert self._first is not None
        return Batch.of(nests.unflatten(self._first.tree, self._first.fill(values)))

    def _forget(self) -> None:
        super()._forget()
        self._last = None
        if self._workers:
            self._workers.shutdown(wait=not self._has_cut_a_read, cancel_futures=True)
            self._workers = None

    def _open(self) -> Iterator[Any]:
        indices = itertools.islice(self._indices(self._index), self._budget)
        self._index += self._budget or 0
        dataset = self.given
        if self.is_read_in_turn:
            return map(dataset.__getitem__, indices)
        if self._loading.use_multiprocessing:
            key = self._seed, self._training, self._pass
            self._workers = ProcessPoolExecutor(self._loading.workers, initializer=_adopt, initargs=(dataset, *key))
            futures = (self._workers.submit(_read_adopted, index) for index in indices)
        else:
            self._workers = ThreadPoolExecutor(self._loading.workers, "safetrain-worker")
            futures = (self._workers.submit(dataset.__getitem__, index) for index in indices)
        return _results(futures, max(1, self._loading.max_queue_size))

    def _indices(self, start: int) -> Iterable[int]:
        if (count := self.batches) is None:
            return itertools.count(start)
        order = Order(range(count), 1, Shuffle(self._shuffle, self._seed)).between(self._pass, start, count)
        return np.arange(count)[order].tolist()


def _as_stacks(chunk: Chunk) -> list[np.ndarray]:
    arrays = map(np.asarray, chunk.tensors)
    return [array[chunk.start : chunk.stop] if chunk.stacked else array[None] for array in arrays]


def _results(futures: Iterator[Future[Any]], ahead: int) -> Iterator[Any]:
    started = collections.deque(itertools.islice(futures, ahead))
    while started:
        yield started.popleft().result()
        started.extend(itertools.islice(futures, 1))
