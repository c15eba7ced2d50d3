"""Cuts a source's passes over its data into epochs: step caps, restarts, and the position that a checkpoint records."""

from collections.abc import Callable
from typing import Any, NamedTuple

from safetrain import costs
from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.data.shares import Sharing
from safetrain.data.source import ResumePoint, Source
from safetrain.messages import warn


class DataPosition(NamedTuple):
    """Where a feed stands in its data."""

    data_pass: int
    batch: int
    counted: int | None
    """The length of the last whole pass."""


class EpochRules(NamedTuple):
    """How epochs with a cap on their steps draw on passes. By default, one pass runs on across epochs."""

    rewinds: bool = False
    """Each epoch begins a new pass."""
    wraps: bool = False
    """An epoch that meets the end of a pass goes on into the next."""
    keeps_length: bool = False
    """The length of the first pass becomes the cap."""
    most_passes: int | None = None
    ends_fit: bool = False
    """An epoch that falls short of its cap is the last."""


class Feed:
    """A source, cut into epochs. It hands out an epoch's batches in chunks of any size."""

    def __init__(
        self, source: Source, steps: int | None, rules: EpochRules, *, look_ahead: int, sharing: Sharing | None
    ) -> None:
        self._sharing = sharing
        self.source, self._cap, self._rules, self._end = source, steps, rules, rules.most_passes
        self._look_ahead = min(look_ahead, steps or look_ahead)
        self.data_pass = self.index = 0
        self.step = 0
        """How many batches this epoch has had."""
        self.counted: int | None = None
        """The length of the last whole pass."""
        self.ran_out = self._fell_short = False
        self.steps_since_largest = 0
        """How many batches it has given since the first of the largest, counting that one."""
        self._rest: Chunk | None = None
        self._last_layout: Layout | None = None
        self._largest = -1

    @property
    def cap(self) -> int | None:
        """The most batches in an epoch."""
        return self._cap or (self.counted if self._rules.keeps_length else None)

    @property
    def is_spent(self) -> bool:
        """Whether the last epoch has shown that there is no data for another."""
        return self._rules.ends_fit and self._fell_short

    @property
    def steps(self) -> int | None:
        """How many batches an epoch has, as far as is known."""
        return self.cap or self.source.batches or self.counted

    @property
    def position(self) -> DataPosition:
        return DataPosition(self.data_pass, self.index, self.counted)

    @costs.timed("input")
    def layouts(self) -> list[Layout]:
        """Return the layouts of the first batches, and lose none of them."""
        layouts = self.source.layouts(self._look_ahead)
        return [self._sharing.layout(layout) for layout in layouts] if self._sharing else layouts

    def start_at(self, data_pass: int) -> None:
        """Make this pass a fit's first."""
        self._end = self._rules.most_passes and data_pass + self._rules.most_passes
        self.seek(data_pass)

    def seek(self, data_pass: int, index: int = 0) -> None:
        self.data_pass, self.index, self._rest = data_pass, index, None
        self.source.seek(data_pass, index)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint must hold beside the `position`."""
        return self.source.state(self.index, self._rest.steps if self._rest else 0)

    @costs.timed("input")
    def resume(self, at: DataPosition, state: dict[str, Any], progress: Callable[[], None], *, is_final: bool) -> None:
        """Go to where an earlier process stopped."""
        (self.data_pass, self.index, self.counted), self._rest = at, None
        pass_cap = self.cap if self._rules.rewinds else None
        self.source.resume(ResumePoint(self.data_pass, self.index, pass_cap, state, is_final, progress))

    @costs.timed("input")
    def begin_epoch(self, step: int = 0) -> None:
        self.step, self.ran_out = step, False
        self.source.begin_epoch(self._budget)

    @costs.timed("input")
    def take(
        self, most: int, *, singly: bool = False, agree: Callable[[Chunk | None], int] | None = None
    ) -> Chunk | None:
        """Return up to `most` batches, or None at the epoch's end. `agree` may lower the count to other workers'."""
        budget = self._budget
        if budget == 0:
            return None
        chunk = self._rest or self._read(singly)
        if chunk is None and self.index > 0 and (self.step == 0 or self._rules.wraps):  # a pass may end with an epoch
            self._next_pass(whole=True)
            chunk = self._read(singly)
        most = min(most, budget or most)
        if agree:
            most = agree(chunk.split(most)[0] if chunk else None)
        if chunk is None:
            self.ran_out = True
            return None
        chunk, self._rest = chunk.split(most)
        self.index += chunk.steps
        self.step += chunk.steps
        self._note_size(chunk)
        return chunk

    def give_back(self, chunk: Chunk) -> None:
        """Undo the last `take`."""
        self._rest = chunk._replace(stop=self._rest.stop) if self._rest else chunk
        self.index -= chunk.steps
        self.step -= chunk.steps

    @costs.timed("input")
    def end_epoch(self) -> None:
        """Finish an epoch, even one that a callback cut short."""
        self._fell_short = bool(self.ran_out and self.cap and self.step)
        if self._fell_short:
            warn(
                f"Your input ran out of data after {self.step} of {self.cap} steps, so this pass ends early. "
                "Lower the step count, or repeat the data set with .repeat()."
            )
        whole = self.ran_out or self.index == self.source.batches
        if whole and not self.ran_out:
            self.source.read(1)  # a data set's cache() is kept only once its end has been seen
        self.source.end_epoch()
        if whole or self._rules.rewinds or not self.cap:
            self._next_pass(whole)

    @costs.timed("input")
    def after_hooks(self) -> None:
        """Tell the source that the callbacks' `on_epoch_end` has run, and that training goes on."""
        self.source.after_hooks()

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *exception: object) -> None:
        self._rest = None
        self.source.close()

    @property
    def _budget(self) -> int | None:
        return None if self.cap is None else self.cap - self.step

    def _read(self, singly: bool) -> Chunk | None:
        chunk = None if self._end and self.data_pass >= self._end else self.source.read(self._budget, singly=singly)
        if not (chunk and self._sharing):
            return chunk
        if self.index == 0 and len(self._sharing.local) < self._sharing.replicas:
            chunk = chunk._replace(marks=self.source.marks_of_order(chunk))
        return self._sharing.chunk(chunk, is_cut=self.source.gathers_own_share)

    def _note_size(self, chunk: Chunk) -> None:
        if chunk.layout != self._last_layout:
            self._last_layout = chunk.layout
            if (size := sum(spec.nbytes for spec in chunk.layout.specs)) > self._largest:
                self._largest, self.steps_since_largest = size, 0
        self.steps_since_largest += chunk.steps

    def _next_pass(self, whole: bool) -> None:
        if whole and self.index:
            self.counted = self.index
        self.seek(self.data_pass + 1)
