"""Times how long the program is blocked in one call into TensorFlow, as it is while a shuffle buffer fills."""

import sys
from types import FrameType

# The Python functions beneath which TensorFlow waits: for an iterator, and for a `tf.function` that may read one.
_WAITING = ("iterator_get_next", "quick_execute")


class WaitTimer:
    """A timer of every thread's blocking calls into TensorFlow. It knows a call again by its frame."""

    def __init__(self) -> None:
        self._since: dict[FrameType, float] = {}
        self._longest = 0.0

    def sample(self, at: float) -> None:
        waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_name in _WAITING]
        self._since = {frame: self._since.get(frame, at) for frame in waiting}
        self._longest = max([self._longest, *(at - since for since in self._since.values())])

    def take_longest(self) -> float:
        """Return the length so far of the longest wait that was seen since the last call."""
        longest, self._longest = self._longest, 0.0
        return longest
