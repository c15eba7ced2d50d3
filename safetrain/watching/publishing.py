"""Publishes a running fit's status: in its checkpoint directory, and to the page of `safetrain run --report`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from safetrain.memory import MemoryGuard, memory_usage
from safetrain.memory.guard import ceiling_of
from safetrain.state.status import SECONDS_BETWEEN_WRITES, Status
from safetrain.watching.progress import Progress, every

listeners: list[Callable[[Status, Progress], None]] = []


class _Publisher:
    """The maker of one call's statuses."""

    def __init__(self, progress: Progress, series: str, directory: Path | None, guard: MemoryGuard) -> None:
        self._progress, self._series, self._directory = progress, series, directory
        self._limit = ceiling_of(guard)
        self._first: tuple[float, float] | None = None

    def publish(self, ended: str | None = None) -> None:
        at = self._progress
        status = Status(self._series, at.unit, at.epoch, at.epochs, at.step, at.steps, self._seconds_left())
        status.memory, status.limit, status.stall, status.ended = memory_usage(), self._limit, at.stall, ended
        if self._directory:
            status.directory = str(self._directory)
            status.write(self._directory)
        for listener in list(listeners):
            listener(status, at)

    def _seconds_left(self) -> float | None:
        """Go by the pace since the first steps, which come after any tracing and restoring."""
        at, now = self._progress, time.monotonic()
        done = at.epoch + (min(at.step / at.steps, 1) if at.steps else 0)
        if self._first is None and (at.step or not at.counters):
            self._first = now, done
        if self._first is None or done <= self._first[1]:
            return None
        return (now - self._first[0]) / (done - self._first[1]) * max(0, at.epochs - done)


@contextlib.contextmanager
def published(progress: Progress, series: str, directory: Path | None, guard: MemoryGuard) -> Iterator[None]:
    """Keep the status up to date for the length of the block, and leave one that says how that ended."""
    if directory is None and not listeners:
        yield
        return
    publisher, ended = _Publisher(progress, series, directory, guard), "finished"
    publisher.publish()
    try:
        with every(SECONDS_BETWEEN_WRITES, publisher.publish):
            yield
    except (SystemExit, KeyboardInterrupt, GeneratorExit):
        ended = "was stopped"
        raise
    except BaseException as error:
        ended = f"failed with {type(error).__name__}"
        raise
    finally:
        publisher.publish(ended)
