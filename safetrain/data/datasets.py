"""A `tf.data.Dataset` as a source of chunks, and how to find a place in one again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import datasets
from safetrain.data.chunks import Chunk, ResumePoint
from safetrain.data.iterator_states import MOST_BYTES, IteratorStates
from safetrain.data.layout import Layout
from safetrain.data.pipeline_info import PipelineInfo
from safetrain.data.streams import Prepare, StreamSource, discard

_WORTH_ANNOUNCING = 2000


class DatasetSource(StreamSource):
    """The batches of a `tf.data.Dataset`."""

    def __init__(self, dataset: tf.data.Dataset, prepare: Prepare) -> None:
        super().__init__(prepare)
        self.given = dataset
        self._cardinality = int(dataset.cardinality())
        self._states: IteratorStates | None = None
        self._is_checkpointed = False
        self._pulled = self._handed_out = self._trained = 0
        self._values_at_first: list[np.ndarray] = []

    @property
    def batches(self) -> int | None:
        return self._cardinality if self._cardinality >= 0 else None

    @functools.cached_property
    def info(self) -> PipelineInfo:
        return PipelineInfo(self.given)

    @property
    def resident_bytes(self) -> int:
        tensors = (tensor for stage in self.info.stages for tensor in datasets.defining_tensors(stage))
        return sum((each.shape.num_elements() or 0) * each.dtype.size for each in tensors if each.dtype != tf.string)

    def keep_place(self, *, often: bool) -> None:
        self._states, self._is_checkpointed = IteratorStates(self.info), often

    def layouts(self, most: int) -> list[Layout]:
        find = functools.partial(super().layouts, most)
        if self._iterator is None and self.info.shuffles:  # a buffer that is too large may never let this thread go
            self._iterator = self._open()
            layouts = self._result(self._in_background(find))
        else:
            layouts = find()
        if self._states and self._is_checkpointed and layouts and self._handed_out == 0:
            size = sum(spec.nbytes for spec in layouts[0].specs if spec.dense and None not in spec.shape)
            is_bounded = self.info.state_bytes(size, layouts[0].rows or 1) <= MOST_BYTES
            self._states.saves_iterators = is_bounded and self.info.why_inexact() is None
        return layouts

    def seek(self, lap: int, index: int = 0) -> None:
        super().seek(lap, index)
        self._pulled = self._handed_out = self._trained = 0
        self._values_at_first = []
        if self._states:
            self._states.end_lap()

    def read(self, budget: int | None, *, singly: bool = False) -> Chunk | None:
        self._trained = self._handed_out
        chunk = super().read(budget, singly=singly)
        self._handed_out += chunk.steps if chunk else 0
        return chunk

    def state(self, index: int, unread: int) -> dict[str, Any]:
        return self._states.to_stored(index) if self._states else {}

    def resume(self, to: ResumePoint) -> None:
        """Open the earlier laps again, since each has moved the shuffles' seeds on. Then find the batch."""
        laps, is_lazy = to.lap - self._lap, self.info.shuffles_lazily
        if to.is_final and is_lazy and self.info.reshuffles:
            self._put_off(to)
        elif to.is_final or laps > 0:
            opened = laps + bool(to.is_final and to.batch)
            _pass_laps(self.given, self._iterator, self._pulled, opened, to.lap_cap if is_lazy else 0, to.progress)
        if to.is_final or laps > 0:
            self.seek(to.lap)
            _assign(self.info.written, to)
        if to.batch and not to.is_final:
            self._find(to)
        self._trained = self._handed_out = to.batch

    def fingerprint(self) -> str:
        batches = self.batches or "unknown"
        return f"a tf.data.Dataset of {batches} batches with checksum {self.info.origin(ordered=False)}"

    def order(self) -> str:
        return self.info.origin(ordered=True)

    def why_inexact(self) -> str | None:
        if any(history_of(part).was_left_midway for part in self.moved_by_prefetching):
            return (
                "an earlier fit left its data set in mid-pass, at a point that depends on prefetching. "
                "Build the data set, and any layer that augments it, anew for each fit"
            )
        return self.info.why_inexact()

    @property
    def moved_by_prefetching(self) -> list[Any]:
        return [*self.info.written, *(self.info.reshuffles if self.info.shuffles_lazily else ())]

    def sees_changes_within_a_pass(self) -> bool:
        """Tell whether a variable that the pipeline only reads has changed since the present pass began."""
        return self._handed_out > 0 and not all(map(np.array_equal, self._read_values(), self._values_at_first))

    def begin_epoch(self, budget: int | None) -> None:
        if self._is_checkpointed and not self._values_at_first:
            self._values_at_first = self._read_values()

    def replay_skipped_epochs(self, progress: Callable[[], None]) -> None:
        """Make up for the replays that restored fits have put off. Call it before any reading."""
        for shuffle in self.info.reshuffles:
            while skipped_replays := history_of(shuffle).skipped_replays:
                skipped_replays.pop(0)(progress)

    def why_slow(self, steps: int | None) -> str | None:
        lap = self.batches or steps or _WORTH_ANNOUNCING
        is_endless = self._cardinality == tf.data.INFINITE_CARDINALITY
        if self.info.shuffles_lazily and self.batches and (steps or 0) >= _WORTH_ANNOUNCING:
            return "each pass before it, as a shuffle lies beneath repeat(), cache() or a nested data set"
        if self._states and not self._states.saves_iterators and min(lap, steps or lap) >= _WORTH_ANNOUNCING:
            fix = ". A data set without repeat() is replayed for one epoch at most" if is_endless else ""
            return f"the batches before it, as the pipeline's state is too large to save, or can't be saved{fix}"
        return None

    def close(self) -> None:
        super().close()
        if self._states:
            for shuffle in self.info.reshuffles:
                history_of(shuffle).was_read = True
            for part in self.moved_by_prefetching if self._handed_out else ():
                history_of(part).was_left_midway = True
        self._states = None
        vars(self).pop("info", None)
        del self.given

    def _break_in(self) -> None:
        if isinstance(iterator := self._iterator, tf.data.Iterator):
            datasets.cancel(iterator)

    def _open(self) -> Iterator[Any]:
        if self._states:
            self._states.begin_lap()
        return iter(self.given)

    def _pull(self) -> bool:
        if not super()._pull():
            return False
        self._pulled += 1
        if self._states:
            self._states.make_if_due(self._iterator, self._pulled, self._trained)
        return True

    def _read_values(self) -> list[np.ndarray]:
        written = set(map(id, self.info.written))
        return [variable.numpy() for variable in self.info.variables if id(variable) not in written]

    def _find(self, to: ResumePoint) -> None:
        if self._states and self._states.can_open(to.state):
            self._forget()
            self._iterator, self._pulled = self._states.open(to.state, self.given)
        elif self._iterator is None:
            self._iterator = self._open()
        for _ in range(min(len(self._waiting), to.batch)):
            self._waiting.popleft()
        self._pulled += discard(self._iterator, max(0, to.batch - self._pulled), to.progress)

    def _put_off(self, to: ResumePoint) -> None:
        """A finished fit replays nothing, unless a later one comes to read the same shuffle."""
        replay = functools.partial(_pass_laps, self.given, self._iterator, self._pulled, to.lap - self._lap, to.lap_cap)
        written = self.info.written

        def pay(progress: Callable[[], None]) -> None:
            replay(progress)
            _assign(written, to)

        if not to.batch:  # or that fit can't be exact in any case, and says so
            history_of(self.info.reshuffles[0]).skipped_replays.append(pay)


@dataclass
class ReadHistory:
    """What this process's earlier fits have done to a part of a pipeline that keeps state: a shuffle or a variable."""

    was_read: bool = False
    was_left_midway: bool = False
    """If so, its state depends on how far prefetching had come."""
    skipped_replays: list[Callable[[Callable[[], None]], None]] = field(default_factory=list)
    """The replays that restored fits have put off."""


def history_of(part: Any) -> ReadHistory:
    return vars(part).setdefault("safetrain_history", ReadHistory())


def _assign(variables: Sequence[tf.Variable], to: ResumePoint) -> None:
    for variable, value in zip(variables, to.state.get("variables", []), strict=False):
        variable.assign(value)


def _pass_laps(
    dataset: tf.data.Dataset,
    first: Iterator[Any] | None,
    pulled: int,
    laps: int,
    lap_cap: int | None,
    progress: Callable[[], None],
) -> None:
    """Open some laps, and read `lap_cap` batches of each. The `first` may be open already, with some `pulled`."""
    for _ in range(laps):
        discard(first or iter(dataset), lap_cap and max(0, lap_cap - pulled), progress)
        first, pulled = None, 0
