"""Which of a patched process's fits are checkpointed, and under which number."""

import contextlib
import math
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from safetrain.data.table import Table
from safetrain.errors import MemoryLimitError
from safetrain.loop.fit_arguments import FitArguments

_ALWAYS_SAVED = 32
_SHORT_SECONDS = 1.0


class Numbering:
    """The count of a process's fits. A program that is started again makes the same ones, in the same order.

    Past the first few, a short fit isn't saved: training it again costs less than thousands of files would.
    """

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        names = [path.name for path in Path(directory).expanduser().glob("safetrain-fit*")] if directory else []
        self._saved = {int(number) for name in names for number in re.findall(r"^safetrain-fit(\d+)-\d", name)}
        self._count = 0
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def next_fit(self, *, is_short: bool) -> Iterator[int | None]:
        """Yield a fit's number, or None if it isn't to be saved."""
        # A fit inside another's callback doesn't recur when that one is restored, so it takes no number.
        if not self._turn.acquire(blocking=False):
            yield None
            return
        self._count += 1
        try:
            yield None if is_short and self._count > _ALWAYS_SAVED and self._count not in self._saved else self._count
        except (KeyboardInterrupt, MemoryLimitError):
            self._count -= 1  # the next call resumes it
            raise
        finally:
            self._turn.release()

    @staticmethod
    def short_work(work: float, seconds: float) -> float:
        """Return how much work is a short fit for a model that has just done `work` in so many seconds."""
        return 0 if math.isinf(work) else work * _SHORT_SECONDS / max(seconds, 1e-6)


def work_of(given: FitArguments) -> float:
    """Return a fit's number of steps, or infinity where only reading the data would show it."""
    how, data = given.batching, given.data
    if how.steps:
        return how.steps * len(given.epochs)
    return (
        math.ceil(len(data.rows) / (how.batch_size or 32)) * len(given.epochs) if isinstance(data, Table) else math.inf
    )
