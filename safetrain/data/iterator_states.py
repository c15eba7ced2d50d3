"""Saved states of a `tf.data` iterator, so that a resumed run needn't read its way back from the start."""

import time
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private import datasets
from safetrain.data.pipeline_info import PipelineInfo

MOST_BYTES = 64 << 20
_LEAST_BATCHES = 64
_LEAST_SECONDS = 0.2
_SECONDS_A_SECOND_SPENT = 30
_TRIES = 20


class IteratorState(NamedTuple):
    """A pipeline's state before batch `index` of a pass. At the pass's start it has no iterator yet."""

    batch: int
    variables: list[np.ndarray]
    iterator: bytes | None = None


class IteratorStates:
    """The iterator states of the present pass. The reader takes them as it goes, so a save needn't stop it.

    It runs ahead of the training, so a checkpoint takes the newest that isn't past its position.
    """

    def __init__(self, info: PipelineInfo) -> None:
        self._info = info
        self._made: list[IteratorState] = []
        self.saves_iterators = False
        self._not_before = (0, 0.0)
        self._failures = 0

    def begin_pass(self) -> None:
        self._made, self._not_before = [IteratorState(0, self._values())], (_LEAST_BATCHES, 0.0)

    def end_pass(self) -> None:
        self._made = []

    def make_if_due(self, iterator: Any, index: int, trained: int) -> None:
        """Call this between batches. `trained` is a position that no later checkpoint falls short of."""
        if not self.saves_iterators or index < self._not_before[0] or time.monotonic() < self._not_before[1]:
            return
        started = time.monotonic()
        if snapshot := self._make(iterator, index):
            ahead = [each for each in self._made if each.batch > trained]
            self._made = [self._made[0], self._newest(trained), *ahead[:1], snapshot]
        elif len(self._made) == 1:
            self._failures += 1
            self.saves_iterators &= self._failures < _TRIES
        pause = max(_LEAST_SECONDS, _SECONDS_A_SECOND_SPENT * (time.monotonic() - started))
        self._not_before = index + _LEAST_BATCHES, started + pause

    def to_stored(self, index: int) -> dict[str, Any]:
        """Return what it takes to get back to batch `index`."""
        start, newest = (self._made[0], self._newest(index)) if self._made else [IteratorState(0, self._values())] * 2
        stored: dict[str, Any] = {"variables": start.variables}
        if newest.iterator is not None:
            state = np.frombuffer(newest.iterator, np.uint8)
            stored["bookmark"] = {"index": newest.batch, "variables": newest.variables, "iterator": state}
            stored["valid for"] = self._validity()
        return stored

    def can_open(self, stored: dict[str, Any]) -> bool:
        return stored.get("valid for") == self._validity()

    def open(self, stored: dict[str, Any], dataset: tf.data.Dataset) -> tuple[Any, int]:
        """Return an iterator at a stored state, and its index. No other iterator of the data set may be alive."""
        saved = stored["bookmark"]
        snapshot = IteratorState(saved["index"], saved["variables"], saved["iterator"].tobytes())
        self._made = [IteratorState(0, stored["variables"]), snapshot]
        self._not_before = snapshot.batch + _LEAST_BATCHES, 0.0
        for variable, value in zip(self._info.written, snapshot.variables, strict=True):
            variable.assign(value)
        return datasets.restored_iterator(dataset, snapshot.iterator), snapshot.batch

    def _newest(self, index: int) -> IteratorState:
        return [each for each in self._made if each.batch <= index][-1]

    def _make(self, iterator: Any, index: int) -> IteratorState | None:
        for _ in range(_TRIES):  # until the pipeline's prefetching has come to rest
            before, state = self._values(), datasets.iterator_state(iterator)
            if state is None or len(state) > MOST_BYTES:
                self.saves_iterators = False
                return None
            if all(map(np.array_equal, before, self._values())):
                # A shuffle that is between two passes is left out of the state, and would lose its count of them.
                is_whole = datasets.seeds_in(state) >= len(self._info.shuffles)
                return IteratorState(index, before, state) if is_whole else None
        return None

    def _values(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self._info.written]

    def _validity(self) -> str:
        """Describe what an iterator's state depends on: the release, the stages and the paths of files."""
        texts = b"\0".join([*self._info.texts(), *self._info.constant_texts()])
        return f"{tf.__version__} {' '.join(map(datasets.kind, self._info.stages))} {zlib.crc32(texts)}"
