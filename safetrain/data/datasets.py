"""A `tf.data.Dataset` as a source of chunks, and how to find a place in one again."""

import functools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain import marks
from safetrain._private import counters, datasets
from safetrain.data import cache_locks
from safetrain.data.chunks import Chunk
from safetrain.data.iterator_states import MOST_BYTES, IteratorStates
from safetrain.data.layout import Layout
from safetrain.data.pipeline_info import PipelineInfo
from safetrain.data.source import Consumed, OutsideState, ResumePoint, SourceIdentity, SourceMemory
from safetrain.data.streams import Prepare, StreamSource, discard
from safetrain.fingerprints.computation import Fingerprint
from safetrain.fingerprints.files import files_digest, thorough_files_digest
from safetrain.variables import remember

_WORTH_ANNOUNCING = 2000


class DatasetSource(StreamSource):
    """The batches of a `tf.data.Dataset`."""

    skips_a_pass = False
    """Whether to begin by opening a pass that is never read, which moves a seeded shuffle on."""

    def __init__(self, dataset: tf.data.Dataset, prepare: Prepare) -> None:
        super().__init__(prepare)
        self.given = dataset
        self._cardinality = int(dataset.cardinality())
        self._states: IteratorStates | None = None
        self._is_checkpointed = self._is_opened = False
        self._pulled = self._handed_out = self._trained = 0
        self._values_at_first: list[np.ndarray] = []

    @property
    def batches(self) -> int | None:
        return self._cardinality if self._cardinality >= 0 else None

    @functools.cached_property
    def info(self) -> PipelineInfo:
        return PipelineInfo(self.given)

    def memory(self) -> SourceMemory:
        tensors = (tensor for stage in self.info.stages for tensor in datasets.defining_tensors(stage))
        resident = {
            id(each): each.shape.num_elements() * each.dtype.size for each in tensors if each.dtype != tf.string
        }
        return SourceMemory(self.info.bytes_shuffled_from_files, resident, buffers=counters.buffers(self.given))

    def expect_saves(self, *, often: bool) -> None:
        self._states, self._is_checkpointed = IteratorStates(self.info), often

    def layouts(self, most: int) -> list[Layout]:
        find = functools.partial(super().layouts, most)
        if not self._is_opened:
            self._is_opened = True
            self._before_the_first_read()
        if self._iterator is None and self.info.shuffles:  # a buffer that is too large may never let this thread go
            self._iterator = self._open()
            layouts = self._result(self._in_background(find))
        else:
            layouts = find()
        if self._states and self._is_checkpointed and layouts and self._handed_out == 0:
            size = sum(spec.nbytes for spec in layouts[0].specs if spec.dense and None not in spec.shape)
            size += self._waiting[0].text_bytes() if self._waiting else 0
            is_bounded = self.info.state_bytes(size, layouts[0].rows or 1) <= MOST_BYTES
            self._states.saves_iterators = is_bounded and self.info.why_inexact is None
        return layouts

    def seek(self, data_pass: int, index: int = 0) -> None:
        super().seek(data_pass, index)
        self._pulled = self._handed_out = self._trained = 0
        self._values_at_first = []
        if self._states:
            self._states.end_pass()

    def read(self, budget: int | None, *, singly: bool = False) -> Chunk | None:
        self._trained = self._handed_out
        chunk = super().read(budget, singly=singly)
        self._handed_out += chunk.steps if chunk else 0
        return chunk

    def marks_of_order(self, first: Chunk) -> list[str]:
        if self.info.starts_in_python:
            return super().marks_of_order(first)
        seeds = [datasets.seeds(shuffle) for shuffle in self.info.shuffles]
        is_by_chance = not all(map(any, seeds)) or any(map(datasets.is_unordered, self.info.stages))
        return [secrets.token_hex(8) if is_by_chance else str(seeds)]

    def state(self, index: int, unread: int) -> dict[str, Any]:
        return self._states.to_stored(index) if self._states else {}

    def resume(self, to: ResumePoint) -> None:
        """Open the earlier passes again, since each has moved the shuffles' seeds on. Then find the batch."""
        passes, is_lazy = to.data_pass - self._pass, self.info.shuffles_lazily
        if to.is_final and is_lazy and self.info.reshuffles:
            self._put_off(to)
        elif to.is_final or passes > 0:
            opened = passes + bool(to.is_final and to.batch)
            _skip_passes(self.given, self._iterator, self._pulled, opened, to.pass_cap if is_lazy else 0, to.progress)
        if to.is_final or passes > 0:
            self.seek(to.data_pass)
            _assign(self.info.written, to)
        if to.batch and not to.is_final:
            self._find(to)
        self._trained = self._handed_out = to.batch

    def identity(self) -> SourceIdentity:
        info = self.info
        return SourceIdentity(
            f"a tf.data.Dataset of {self.batches or 'unknown'} batches with checksum {info.origin(ordered=False)}",
            info.origin(ordered=True),
            [list(datasets.seeds(shuffle)) for shuffle in info.shuffles],
            functools.partial(self._files, files_digest),
        )

    def consumed(self) -> Consumed:
        contents = {**self.info.checksums(), "files": self._files(thorough_files_digest)}
        return Consumed(contents, self.info.python_functions(), self.info.computation())

    def first_batches(self, *, has_drawn: bool) -> Fingerprint | None:
        # Python functions in several threads race for a generator.
        return super().first_batches(has_drawn=False) if self.info.begins_alike() and not has_drawn else None

    def outside_state(self) -> OutsideState:
        return outside_state_of(self.info)

    def why_inexact(self, *, has_changed: bool = False) -> str | None:
        if has_changed and self._sees_changes_within_a_pass():
            return (
                "its data set reads a variable that changes within a pass, and prefetching sees that late. "
                "Change it between the epochs of a finite data set, or read it in the model"
            )
        if any(history_of(part).was_left_midway for part in self.outside_state().moved_by_prefetching):
            return (
                "an earlier fit left its data set in mid-pass, at a point that depends on prefetching. "
                "Build the data set, and any layer that augments it, anew for each fit"
            )
        return self.info.why_inexact

    def _sees_changes_within_a_pass(self) -> bool:
        """Tell whether a variable that the pipeline only reads has changed since the present pass began."""
        return self._handed_out > 0 and not all(map(np.array_equal, self._read_values(), self._values_at_first))

    def begin_epoch(self, budget: int | None) -> None:
        if self._is_checkpointed and not self._values_at_first:
            self._values_at_first = self._read_values()

    def replay_skipped_epochs(self, progress: Callable[[], None]) -> None:
        for shuffle in self.info.reshuffles:
            while skipped_replays := history_of(shuffle).skipped_replays:
                skipped_replays.pop(0)(progress)

    def why_slow(self, steps: int | None) -> str | None:
        data_pass = self.batches or steps or _WORTH_ANNOUNCING
        is_endless = self._cardinality == tf.data.INFINITE_CARDINALITY
        if self.info.shuffles_lazily and self.batches and (steps or 0) >= _WORTH_ANNOUNCING:
            return "each pass before it, as a shuffle lies beneath repeat(), cache() or a nested data set"
        if (
            self._states
            and not self._states.saves_iterators
            and min(data_pass, steps or data_pass) >= _WORTH_ANNOUNCING
        ):
            fix = ". A data set without repeat() is replayed for one epoch at most" if is_endless else ""
            return f"the batches before it, as the pipeline's state is too large to save, or can't be saved{fix}"
        return None

    def close(self) -> None:
        super().close()
        if self._states:
            for shuffle in self.info.reshuffles:
                history_of(shuffle).was_read = True
            for part in self.outside_state().moved_by_prefetching if self._handed_out else ():
                history_of(part).was_left_midway = True
        self._states = None
        vars(self).pop("info", None)
        del self.given

    def _before_the_first_read(self) -> None:
        cache_locks.remove_stale(self.given)
        if self.skips_a_pass and self.info.reshuffles:
            iter(self.given)
        if left := marks.current():
            moved = [*self.info.reshuffles, *(self.info.reshuffled_on_opening if self.skips_a_pass else ())]
            left.undos.append(remember(self.info.written))
            left.undos += [functools.partial(datasets.take_back_a_pass, each) for each in moved]

    def _files(self, describe: Callable[[list[bytes], list[bytes]], str]) -> str:
        folders = self.info.constant_texts()
        return describe([*self.info.texts(), *folders], folders)

    def _break_in(self) -> None:
        if isinstance(iterator := self._iterator, tf.data.Iterator):
            datasets.cancel(iterator)

    def _open(self) -> Iterator[Any]:
        if self._states:
            self._states.begin_pass()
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
        """Leave a finished fit's replay to any later fit that comes to read the same shuffle."""
        replay = functools.partial(
            _skip_passes, self.given, self._iterator, self._pulled, to.data_pass - self._pass, to.pass_cap
        )
        written = self.info.written

        def pay(progress: Callable[[], None]) -> None:
            replay(progress)
            _assign(written, to)

        if not to.batch:  # or that fit can't be exact in any case, and says so
            history_of(self.info.reshuffles[0]).skipped_replays.append(pay)


@dataclass
class ReadHistory:
    """The marks that this process's earlier fits have left on a pipeline's shuffle or variable."""

    was_read: bool = False
    was_left_midway: bool = False
    """If so, its state depends on how far prefetching had come."""
    skipped_replays: list[Callable[[Callable[[], None]], None]] = field(default_factory=list)
    """The replays that restored fits have put off."""


def outside_state_of(info: PipelineInfo) -> OutsideState:
    """Return the state that a pipeline keeps between its readers."""
    was_read = any(history_of(shuffle).was_read for shuffle in info.reshuffles)
    return OutsideState(None, info.variables, info.written, info.reshuffles, info.shuffles_lazily, was_read)


def history_of(part: Any) -> ReadHistory:
    return vars(part).setdefault("safetrain_history", ReadHistory())


def _assign(variables: Sequence[tf.Variable], to: ResumePoint) -> None:
    for variable, value in zip(variables, to.state.get("variables", []), strict=False):
        variable.assign(value)


def _skip_passes(
    dataset: tf.data.Dataset,
    first: Iterator[Any] | None,
    pulled: int,
    passes: int,
    pass_cap: int | None,
    progress: Callable[[], None],
) -> None:
    """Open some passes, and read `pass_cap` batches of each. The `first` may be open already, with some `pulled`."""
    reshuffles = PipelineInfo(dataset).reshuffles if passes and pass_cap == 0 else []
    for _ in range(passes):
        if first is None and pass_cap == 0:  # a shuffle opens its input only once it is read, so each is opened here
            for shuffle in reshuffles:
                iter(shuffle)
        else:
            discard(first or iter(dataset), pass_cap and max(0, pass_cap - pulled), progress)
        first, pulled = None, 0
