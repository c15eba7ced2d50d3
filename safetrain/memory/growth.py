"""What a series of memory readings says: how fast it grows, and whether it is about to hit a wall."""

import collections
import itertools
import math

from safetrain.memory.causes import Cause
from safetrain.memory.sizes import MIB, format_size

_MAX_READINGS = 128
_MIN_STEADY_SECONDS = 5.0
_NOISE = 16 * MIB
# No leak that lets a job get anywhere is this fast.
_SUDDEN_BYTES, _SUDDEN_RATE = 256 * MIB, 300 * MIB
_YOUNG_SECONDS = 30.0


class Growth:
    """A run's readings, thinned as it goes on so that they cover all of it in fixed space."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, int]] = []
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=_MAX_READINGS)
        self._spacing = 0.02
        self.latest = (0.0, 0)
        self.peak = 0

    def add(self, seconds: float, used: int) -> None:
        self.latest, self.peak = (seconds, used), max(self.peak, used)
        if not self._recent or seconds - self._recent[-1][0] >= 0.05:
            self._recent.append(self.latest)
        if not self._readings or seconds - self._readings[-1][0] >= self._spacing:
            self._readings.append(self.latest)
        if len(self._readings) > _MAX_READINGS:
            self._readings = self._readings[::2]
            self._spacing = (seconds - self._readings[0][0]) / len(self._readings)

    @property
    def readings(self) -> list[tuple[float, int]]:
        return [*self._readings, self.latest] if self._readings else []

    def describe(self) -> str:
        """Return a sentence on the later half of the run, which leaves out its warm-up."""
        now, used = self.latest
        earlier = [reading for reading in self._readings if reading[0] < now]
        if not earlier:
            return ""
        then, used_then = earlier[len(earlier) // 2]
        if used - used_then < MIB:
            return "Memory was not growing."
        rate = (used - used_then) / (now - then)
        amount, period = (rate, "second") if rate >= MIB else (60 * rate, "minute")
        return f"Memory grew by {format_size(int(amount))} a {period}."

    def cause(self, last_write: float = math.inf) -> Cause:
        """Judge by the pace alone. A job that has written nothing since `last_write` has saved nothing since."""
        now, used = self.latest
        rises = [(used - then_used - _SUDDEN_RATE * (now - then), then, then_used) for then, then_used in self._recent]
        _, began, before = max(rises, default=(0, now, used))
        if used - before < max(_SUDDEN_BYTES, used / 4):
            return Cause("", is_growth=True)
        earlier = [nbytes for then, nbytes in self._readings if then <= began] or [before]
        has_leaked = began - self._readings[0][0] > _YOUNG_SECONDS and before - earlier[len(earlier) // 4] > 4 * _NOISE
        return Cause(
            f"Memory rose by {format_size(used - before)} in the last {now - began:.1f} s. That is the pace of one "
            "large allocation, such as a batch that is too large or data that is loaded whole.",
            restart_helps=has_leaked or last_write > (began + now) / 2,
        )

    def steady_rate(self) -> float | None:
        """Return bytes a second if the last four fifths of the run each began well above the one before."""
        fifth = len(self._readings) // 5
        if not fifth or self._readings[-1][0] - self._readings[0][0] < _MIN_STEADY_SECONDS:
            return None
        recent = self._readings[-4 * fifth :]
        floors = [min(used for _, used in recent[i : i + fifth]) for i in range(0, 4 * fifth, fifth)]
        rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
        if sum(rises) < _NOISE or min(rises) < max(rises) / 3:
            return None
        return sum(rises) / (recent[3 * fifth][0] - recent[0][0])


class Approach:
    """A judge that tells a job that is about to hit a wall from one that merely sits near it.

    It is about to hit when, since it came within `zone` bytes, it has itself taken more than is now left. A job
    that grows in leaps could cross the zone between two readings, so three leaps count too, when `leaps` more
    would not fit.
    """

    def __init__(self, *, leaps: int) -> None:
        self._leaps_to_fit = leaps
        self._leaps: collections.deque[int] = collections.deque(maxlen=3)
        self._peak: int | None = None
        self._leaping = False
        self._used_on_entry: int | None = None

    def add(self, used: int, *, left: int, zone: int) -> None:
        rise = 0 if self._peak is None else used - self._peak
        self._peak = max(used, self._peak or 0)
        self._leaping = rise > zone / 4
        if self._leaping:
            self._leaps.append(rise)
        if left >= zone:
            self._used_on_entry = None
        elif self._used_on_entry is None:
            self._used_on_entry = used

    def about_to_hit(self, used: int, *, left: int) -> bool:
        if self._leaping and len(self._leaps) == 3 and left < self._leaps_to_fit * min(self._leaps):
            return True
        return self._used_on_entry is not None and used - self._used_on_entry > max(left, _NOISE)
