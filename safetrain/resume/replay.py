"""The wait while a resumed run reads its way back to its place in the data."""

import time
from collections.abc import Callable

from safetrain.messages import tell

_SECONDS_BETWEEN_LINES = 5.0


class Replay:
    """A count of the batches replayed, which shows progress and lets a signal end the wait."""

    def __init__(self, answer_signals: Callable[[], None]) -> None:
        self._answer_signals = answer_signals
        self._count, self._next_line = 0, float("nan")

    def __call__(self, most: int | None = None) -> None:
        """Count one batch, of at `most` so many."""
        self._answer_signals()
        if not self._count:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._count += 1
        if time.monotonic() >= self._next_line:
            self._next_line += _SECONDS_BETWEEN_LINES
            tell(
                f"finding its place in the data: {self._count:,}{f' of at most {most:,}' if most else ''} batches read"
            )
