"""A thread that reads memory between a loop's checks: it sees where memory rises, and acts while the loop can't."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from safetrain.memory.causes import Activity, Cause, Ledger
from safetrain.memory.sizes import GIB

_FASTEST_FILL = 16 * GIB  # bytes a second
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.1


class Status(Protocol):
    """The questions that a guard may ask the loop that it watches."""

    has_workers: bool
    """Whether it starts processes."""

    def activity(self, frame: FrameType | None) -> Activity:
        """Say what the loop is doing, given the innermost frame of its thread."""

    def data_bytes(self) -> int:
        """Return what the user's data takes of this process's memory."""

    def explain(self, growth: int) -> Cause | None:
        """Account for memory that has risen step after step, if something is known to."""

    def end_wait(self) -> None:
        """From another thread, make the wait for a batch raise `WaitEnded`."""


class WaitEnded(Exception):
    """The error of a wait for a batch that the guard has ended. Its text, if any, adds to the guard's."""


class Watch:
    """The watch over one call of a trainer, whose thread made it.

    Args:
        look: Takes a reading while the loop is at some activity, and returns the bytes that are left.
    """

    def __init__(self, status: Status, used: int, left: int, look: Callable[["Watch", Activity], int]) -> None:
        self.status, self.ledger = status, Ledger(used)
        self.breach: tuple[str, Cause] | None = None
        """A breach that no check was there to see, with its cause."""
        self._target, self._ended = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(left, look), name="safetrain-watch", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        if self._thread is not threading.current_thread():  # as when a collection ends a dropped `iter_predict`
            self._thread.join()

    def _run(self, left: int, look: Callable[["Watch", Activity], int]) -> None:
        while not self._ended.wait(min(max(left / _FASTEST_FILL, _SHORTEST_PAUSE), _LONGEST_PAUSE)):
            left = look(self, self.status.activity(sys._current_frames().get(self._target)))
