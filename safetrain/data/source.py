"""What the loop, the memory guard and the checkpoints ask of an input of any kind."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private.counters import Buffer
from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.fingerprints.computation import Fingerprint
from safetrain.fingerprints.values import digest


class ResumePoint(NamedTuple):
    """The place where an earlier process stopped reading, and the means of getting back there."""

    data_pass: int
    batch: int
    pass_cap: int | None
    """The most batches that were read of each pass before."""
    state: dict[str, Any]
    """What `Source.state` gave there. Checkpoints of format 1 have none."""
    is_final: bool
    """Whether the fit had finished, so that no more is read."""
    progress: Callable[[], None]
    """To be called for each batch that is replayed. It raises if the run is to stop."""


class SourceMemory(NamedTuple):
    """The memory that an input takes, as far as that is known."""

    for_reading: int = 0
    """The bytes that reading will allocate, at the least."""
    resident: Mapping[int, int] = {}
    """The bytes of the user's own arrays, by their ids, since two inputs may share one."""
    buffers: Sequence[Buffer] = ()
    advice: str = "have it load less at a time, or make its batches or its buffers smaller"
    """What to do if reading takes too much."""


class SourceIdentity(NamedTuple):
    """A quick description of an input. Checkpoints store these texts, so their spelling never changes."""

    fingerprint: str
    order: str = ""
    """The order of the data, where `fingerprint` leaves that out."""
    shuffle_seeds: Sequence[list[int]] = ()
    sample_of_files: Callable[[], str] | None = None
    """Returns format 2's description of the files that it reads."""


class Consumed(NamedTuple):
    """All that a fit would take from an input, as far as shows without reading a batch."""

    contents: Mapping[str, str] = {}
    """Checksums of its arrays and its files, by name."""
    python: Sequence[Any] = ()
    """The objects and functions whose code makes its batches."""
    computation: Fingerprint | None = None
    """What its traced functions compute. This holds for one release of each library."""


class OutsideState(NamedTuple):
    """The state that an input keeps in the user's objects, where other code can reach it too."""

    python: Any = None
    """The object whose Python code makes the batches."""
    read: Sequence[Any] = ()
    """The variables that it uses."""
    written: Sequence[Any] = ()
    """Those of them that it assigns to, and saves in its own `state`."""
    shuffles: Sequence[Any] = ()
    """The shuffles that count their passes, whoever reads them."""
    shuffles_lazily: bool = False
    """Whether a shuffle draws its seed only when it is reached."""
    was_read: bool = False
    """Whether an earlier fit of this process has moved a shuffle on."""

    @property
    def moved_by_prefetching(self) -> list[Any]:
        return [*self.written, *(self.shuffles if self.shuffles_lazily else ())]


class Source(abc.ABC):
    """An input of any kind, as batches in passes. A pass goes once over the data, and need not be an epoch.

    A new kind needs `layouts`, `seek` and `read`. The other defaults suit one that can seek and keeps no state.
    """

    rows: int | None = None
    """How many rows a pass has, if that is known."""
    gathers_own_share = False
    """Whether, among several workers, its tensors hold only this one's rows of each batch."""
    starts_processes = False

    # Reading

    @property
    def batches(self) -> int | None:
        """How many batches a pass has, if that is known."""
        return None

    @abc.abstractmethod
    def layouts(self, most: int) -> list[Layout]:
        """Return the layouts to trace before the run, reading at most `most` batches and losing none."""

    @abc.abstractmethod
    def seek(self, data_pass: int, index: int = 0) -> None:
        """Make batch `index` of that pass the next one. A pass's number chooses its shuffle."""

    @abc.abstractmethod
    def read(self, budget: int | None, *, singly: bool = False) -> Chunk | None:
        """Return the next batches, or None at the end of the pass.

        A source that the user could watch reads no further than `budget` batches, and only one ahead if `singly`.
        """

    def marks_of_order(self, first: Chunk) -> list[str]:
        """Return what shows that several workers read a pass in one order, given its first chunk.

        These are checksums of the first batch's tensors. Augmentation may change some of them, but hardly all.
        """
        parts = (tf.nest.flatten(tensor, expand_composites=True) for tensor in first.batch(first.start))
        return [digest(np.asarray(each) for each in part) for part in parts]

    def begin_epoch(self, budget: int | None) -> None:  # noqa: B027
        """Get ready for an epoch of at most `budget` batches."""

    def end_epoch(self) -> None:  # noqa: B027
        """Finish an epoch, before the callbacks' `on_epoch_end`."""

    def after_hooks(self) -> None:  # noqa: B027
        """Finish an epoch, after the callbacks' `on_epoch_end`, unless they have stopped the training."""

    def close(self) -> None:  # noqa: B027
        """Let go of every thread, iterator and array."""

    # For the memory guard

    def memory(self) -> SourceMemory:
        return SourceMemory()

    def end_wait(self) -> None:  # noqa: B027
        """From another thread: make any reading, now or later, raise `WaitEnded`."""

    # For checkpoints

    def identity(self) -> SourceIdentity:
        """Describe the data closely enough to tell it from another run's. It reads no batch."""
        return SourceIdentity(f"a stream of {self.batches or 'unknown'} batches")

    def consumed(self) -> Consumed:
        """Describe the data in full. It reads every byte of arrays in memory."""
        return Consumed()

    def first_batches(self, *, has_drawn: bool) -> Fingerprint | None:
        """Describe the batches that `layouts` has read, unless chance may have had a part that nothing else shows.

        Args:
            has_drawn: Whether reading them moved one of Python's or NumPy's generators.
        """
        return None

    def take_up(self, seed: int, first_pass: int) -> None:  # noqa: B027
        """Go by the seed and the first pass of the run that is about to be resumed."""

    def outside_state(self) -> OutsideState:
        return OutsideState()

    def expect_saves(self, *, often: bool) -> None:  # noqa: B027
        """Get ready, before any reading, for calls of `state`: `often`, or only in an emergency."""

    def pause(self) -> None:  # noqa: B027
        """Wait until no thread is running the user's Python."""

    def state(self, index: int, unread: int) -> dict[str, Any]:
        """Return what a checkpoint at batch `index` must hold. Of the last chunk, `unread` batches remain."""
        return {}

    def resume(self, to: ResumePoint) -> None:
        self.seek(to.data_pass, to.batch)

    def replay_skipped_epochs(self, progress: Callable[[], None]) -> None:  # noqa: B027
        """Read the passes that an earlier, restored fit skipped, so that a shuffle is where they would have left it."""

    def why_inexact(self, *, has_changed: bool = False) -> str | None:
        """Say why a resumed run wouldn't get the same batches, and the fix.

        Args:
            has_changed: Whether something has changed its `outside_state` since the fit began.
        """
        return None

    def why_slow(self, steps: int | None) -> str | None:
        """Say what a resumed run of `steps` steps in all must read again to find its place, if that is much."""
        return None
