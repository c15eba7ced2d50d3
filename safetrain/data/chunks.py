"""The unit in which data reaches a step, and the protocol of whatever supplies it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from safetrain.data.layout import Layout


class Chunk(NamedTuple):
    """The batches `start` to `stop` of a stack of batches that share a layout; or one batch, if not `stacked`."""

    layout: Layout
    tensors: list[Any]
    stacked: bool = False
    start: int = 0
    stop: int = 1

    @property
    def steps(self) -> int:
        return self.stop - self.start

    def split(self, steps: int) -> tuple["Chunk", "Chunk | None"]:
        """Return the first `steps` batches and the rest, both on the same tensors."""
        if steps >= self.steps:
            return self, None
        return self._replace(stop=self.start + steps), self._replace(start=self.start + steps)

    def batch(self, index: int) -> list[Any]:
        return [tensor[index] for tensor in self.tensors] if self.stacked else self.tensors


class ResumePoint(NamedTuple):
    """The place where an earlier process stopped reading, and the means of getting back there."""

    lap: int
    batch: int
    lap_cap: int | None
    """The most batches that were read of each lap before."""
    state: dict[str, Any]
    """What `Source.state` gave there. Checkpoints of format 1 have none."""
    is_final: bool
    """Whether the fit had finished, so that no more is read."""
    progress: Callable[[], None]
    """To be called for each batch that is replayed. It raises if the run is to stop."""


class Source(abc.ABC):
    """An input of any kind, as batches in laps. A lap is one pass over the data, and need not be an epoch."""

    rows: int | None = None
    """How many rows a lap has, if that is known."""

    given: Any = None
    """The user's data set, if it is one that has a state of its own."""

    gathers_own_share = False
    """Whether, among several workers, its tensors hold only this one's rows of each batch."""

    starts_processes = False

    @property
    def batches(self) -> int | None:
        """How many batches a lap has, if that is known."""
        return None

    @abc.abstractmethod
    def layouts(self, most: int) -> list[Layout]:
        """Return the layouts to trace before the run, reading at most `most` batches and losing none."""

    @abc.abstractmethod
    def seek(self, lap: int, index: int = 0) -> None:
        """Make batch `index` of `lap` the next one. A lap's number chooses its shuffle."""

    @abc.abstractmethod
    def read(self, budget: int | None, *, singly: bool = False) -> Chunk | None:
        """Return the next batches, or None at the lap's end.

        A source that the user could watch reads no further than `budget` batches, and only one ahead if `singly`.
        """

    def keep_place(self, *, often: bool) -> None:  # noqa: B027
        """Before any reading: be ready for `state`, `often` or only in an emergency."""

    def pause(self) -> None:  # noqa: B027
        """Wait until no thread is running the user's Python."""

    def end_wait(self) -> None:  # noqa: B027
        """From another thread: make any reading, now or later, raise `WaitEnded`."""

    def state(self, index: int, unread: int) -> dict[str, Any]:
        """Return what a checkpoint at batch `index` must hold. Of the last chunk, `unread` batches remain."""
        return {}

    def resume(self, to: ResumePoint) -> None:
        self.seek(to.lap, to.batch)

    def fingerprint(self) -> str:
        """Describe the data closely enough to tell it from another run's."""
        return f"a stream of {self.batches or 'unknown'} batches"

    def order(self) -> str:
        """Describe the order of the data, where `fingerprint` leaves that out."""
        return ""

    def why_inexact(self) -> str | None:
        """Say why a resumed run wouldn't get the same batches, and the fix."""
        return None

    def why_slow(self, steps: int | None) -> str | None:
        """Say what a resumed run of `steps` steps in all must read again to find its place, if that is much."""
        return None

    @property
    def nbytes(self) -> int:
        """What reading will allocate, at the least."""
        return 0

    @property
    def resident_bytes(self) -> int:
        """What the user's data takes of the process's memory, as far as that is known."""
        return 0

    def begin_epoch(self, budget: int | None) -> None:  # noqa: B027
        """Called before an epoch of at most `budget` batches."""

    def end_epoch(self) -> None:  # noqa: B027
        """Called after an epoch that ran to its end."""

    def after_hooks(self) -> None:  # noqa: B027
        """Called after the callbacks' `on_epoch_end`, unless they have stopped the training."""

    def close(self) -> None:  # noqa: B027
        """Let go of every thread, iterator and array."""
