"""The three things that a job can run into: a stated limit, a kill limit, and the end of the machine's memory."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Protocol

from safetrain.memory.growth import LimitForecast
from safetrain.memory.room import room
from safetrain.memory.sizes import GIB, MIB, format_size
from safetrain.memory.tree import ProcessTree


class Limit(Protocol):
    """A bound on a job's memory."""

    def breach(self, used: int, *, again: bool = False) -> str | None:
        """Say why a job that holds `used` bytes must stop, if it must. `again` marks a second, exact check."""

    def left(self, used: int) -> int:
        """Return the bytes that the job can still allocate."""

    def remedy(self, needed: int) -> str:
        """Say how to make room for `needed` more bytes than are left."""


class StatedLimit:
    """A limit that the user gave as a number. Any byte beyond it is a breach."""

    def __init__(self, nbytes: int, holder: str = "this process") -> None:
        self._nbytes = nbytes
        self._holder = holder

    def breach(self, used: int, *, again: bool = False) -> str | None:
        if used <= self._nbytes:
            return None
        return f"{self._holder} holds {format_size(used)}, over its limit of {format_size(self._nbytes)}"

    def left(self, used: int) -> int:
        return self._nbytes - used

    def remedy(self, needed: int) -> str:
        return f"The limit is {format_size(self._nbytes)}; {_enough(self._nbytes + needed)} would fit."


class _OtherProcesses:
    """The memory of a tree's processes other than this one. Reading it is slow, so a reading is cached briefly."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._expires = 0.0
        self.latest = 0

    def beside(self, used: int, *, exact: bool = False) -> int:
        now = time.monotonic()
        if exact or now > self._expires:
            self.latest, self._expires = self._tree.usage(exact=exact) - used, now + 0.1
        return self.latest


class KillLimit:
    """The size at which another process will kill this whole tree. A breach is reported early, in time to save."""

    def __init__(self, nbytes: int, tree: ProcessTree) -> None:
        self._nbytes = nbytes
        self._others = _OtherProcesses(tree)
        self._margin = min(nbytes // 5, 4 * GIB)
        self._forecast = LimitForecast(jumps=2)

    def breach(self, used: int, *, again: bool = False) -> str | None:
        total = self._total(used, exact=again)
        left = self._nbytes - total
        if not again:
            self._forecast.add(total, left=left, margin=self._margin)
        if not self._forecast.about_to_hit(total, left=left):
            return None
        return f"this job holds {format_size(total)}, is growing, and would be killed at {format_size(self._nbytes)}"

    def left(self, used: int) -> int:
        return self._nbytes - self._total(used)

    def remedy(self, needed: int) -> str:
        return f"The job's limit is {format_size(self._nbytes)}; {_enough(self._nbytes + needed)} would fit."

    def _total(self, used: int, *, exact: bool = False) -> int:
        return used + self._others.beside(used, exact=exact)


class MachineLimit:
    """The end of the memory that the machine or the container can give.

    Args:
        last_resort: Whether a breach kills the job. It is then reported later, so that a guard inside acts first.
    """

    def __init__(self, *, last_resort: bool = False) -> None:
        self._last_resort = last_resort
        self._forecast = LimitForecast(jumps=0 if last_resort else 1)
        self._room = room()
        self._used_then = 0
        self._room_expires = 0.0
        self._workers: _OtherProcesses | None = None

    @property
    def in_workers(self) -> int:
        return self._workers.latest if self._workers else 0

    @contextlib.contextmanager
    def counting_workers(self, has_any: bool) -> Iterator[None]:
        """For the length of the block, count the processes that this one starts as part of it."""
        before = self._workers
        self._workers = before or (_OtherProcesses(ProcessTree(os.getpid())) if has_any else None)
        try:
            yield
        finally:
            self._workers = before

    def breach(self, used: int, *, again: bool = False) -> str | None:
        if again:
            self._room_expires = 0.0
        left, used = self.left(used), self._with_workers(used)
        if not again:
            margin = min(max(self._room.total // 25, 128 * MIB), GIB)
            self._forecast.add(used, left=left, margin=margin // 2 if self._last_resort else margin)
        if not self._forecast.about_to_hit(used, left=left):
            return None
        holder = "the job" if self._last_resort or self._workers else "this process"
        return f"{holder} holds {format_size(used)} and is growing, and {self._room.place} has {format_size(left)} left"

    def left(self, used: int) -> int:
        # Asking the system is the slow part. In between, assume that only this job has changed.
        now, used = time.monotonic(), self._with_workers(used)
        if now > self._room_expires:
            self._room, self._used_then, self._room_expires = room(used), used, now + 0.25
        return max(0, self._room.left - (used - self._used_then))

    def remedy(self, needed: int) -> str:
        return (
            f"That is all that {self._room.place} can give: free {format_size(needed)} there, or use smaller batches."
        )

    def _with_workers(self, used: int) -> int:
        return used + self._workers.beside(used) if self._workers else used


def _enough(nbytes: int) -> str:
    """Return the text of a limit that holds `nbytes` with a quarter to spare."""
    return f'"{-(-nbytes * 5 // (4 * 64 * MIB)) * 64}MiB"'
