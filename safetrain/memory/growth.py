"""Verdicts on a series of memory readings: a leak or one large allocation, its rate, and whether a limit is near."""

import collections
import itertools
from typing import NamedTuple

from safetrain.memory.causes import Cause
from safetrain.memory.sizes import MIB, format_size
from safetrain.memory.work import WorkClock

_MAX_READINGS = 128
_MIN_STEADY_SECONDS = 5.0
_NOISE = 16 * MIB
_SUDDEN_BYTES = 256 * MIB
# Work is in the unit of `WorkClock`: additions in Python, of which a CPU does some 50 million a second.
_SUDDEN_BYTES_PER_ADDITION = 4  # a job that gains a float32 for each addition has no time to train
_WORK_BETWEEN_RECENT_READINGS = 2.5e6
_START_UP_WORK = 1.5e9


class Reading(NamedTuple):
    """A job's memory in bytes, with the time and the job's work so far."""

    seconds: float
    used: int
    work: float = 0.0


class Growth:
    """A run's memory readings, thinned as the run goes on so that they cover all of it in fixed space.

    Args:
        clock: Measures the work of the job that is read. The default measures this process.
    """

    def __init__(self, clock: WorkClock | None = None) -> None:
        self._clock = clock or WorkClock()
        self._readings: list[Reading] = []
        self._recent: collections.deque[Reading] = collections.deque(maxlen=_MAX_READINGS)
        self._spacing = 0.02
        self.latest = Reading(0.0, 0)
        self.peak = 0

    def add(self, seconds: float, used: int) -> None:
        self.latest, self.peak = Reading(seconds, used, self._clock.read(seconds)), max(self.peak, used)
        if not self._recent or self.latest.work - self._recent[-1].work >= _WORK_BETWEEN_RECENT_READINGS:
            self._recent.append(self.latest)
        if not self._readings or seconds - self._readings[-1].seconds >= self._spacing:
            self._readings.append(self.latest)
        if len(self._readings) > _MAX_READINGS:
            self._readings = self._readings[::2]
            self._spacing = (seconds - self._readings[0].seconds) / len(self._readings)

    @property
    def readings(self) -> list[tuple[float, int]]:
        """The time and the bytes of each reading that is kept."""
        return [(each.seconds, each.used) for each in [*self._readings, self.latest]] if self._readings else []

    def describe(self) -> str:
        """Return a sentence that gives the rate of growth in the later half of the run, which leaves out warm-up."""
        now, used, _ = self.latest
        earlier = [reading for reading in self._readings if reading.seconds < now]
        if not earlier:
            return ""
        then, used_then, _ = earlier[len(earlier) // 2]
        if used - used_then < MIB:
            return "Memory was not growing."
        rate = (used - used_then) / (now - then)
        amount, period = (rate, "second") if rate >= MIB else (60 * rate, "minute")
        return f"Memory grew by {format_size(int(amount))} a {period}."

    def cause(self, last_write: Reading | None = None) -> Cause:
        """Tell one large allocation from a leak, by how little work the job did while its memory rose.

        After one large allocation a restart helps only if the job had leaked before, or may have saved a checkpoint
        in the second half of the rise.

        Args:
            last_write: The last reading before the job last wrote anything, or None if that is unknown.
        """
        end = self.latest

        def rise_beyond_work(start: Reading) -> float:
            return end.used - start.used - _SUDDEN_BYTES_PER_ADDITION * (end.work - start.work)

        start = max([end, *self._recent, *self._readings], key=rise_beyond_work)
        if end.used - start.used < max(_SUDDEN_BYTES, end.used / 4):
            return Cause("", is_growth=True)
        earlier = [each.used for each in self._readings if each.seconds <= start.seconds]
        has_leaked = start.work > _START_UP_WORK and start.used - earlier[len(earlier) // 4] > 4 * _NOISE
        may_have_saved = last_write is None or (
            last_write.seconds > start.seconds and last_write.used > (start.used + end.used) / 2
        )
        return Cause(
            f"Memory rose by {format_size(end.used - start.used)} in the last {end.seconds - start.seconds:.1f} s, "
            "with little other work. That points to one large allocation, such as a batch that is too large or data "
            "that is loaded whole.",
            restart_helps=has_leaked or may_have_saved,
        )

    def steady_rate(self) -> float | None:
        """Return bytes a second if the last four fifths of the run each began well above the one before."""
        fifth = len(self._readings) // 5
        if not fifth or self._readings[-1].seconds - self._readings[0].seconds < _MIN_STEADY_SECONDS:
            return None
        recent = self._readings[-4 * fifth :]
        floors = [min(each.used for each in recent[i : i + fifth]) for i in range(0, 4 * fifth, fifth)]
        rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
        if sum(rises) < _NOISE or min(rises) < max(rises) / 3:
            return None
        return sum(rises) / (recent[3 * fifth].seconds - recent[0].seconds)


class LimitForecast:
    """Tells a job that is about to hit a limit from one that merely stays near it.

    A job is about to hit the limit when, since it came within `margin` bytes, it has itself taken more than is now
    left. A job that grows in jumps could cross the margin between two readings. So after three jumps it also counts
    as about to hit, if `jumps` more would not fit.
    """

    def __init__(self, *, jumps: int) -> None:
        self._jumps_to_fit = jumps
        self._jumps: collections.deque[int] = collections.deque(maxlen=3)
        self._peak: int | None = None
        self._jumping = False
        self._used_on_entry: int | None = None

    def add(self, used: int, *, left: int, margin: int) -> None:
        rise = 0 if self._peak is None else used - self._peak
        self._peak = max(used, self._peak or 0)
        self._jumping = rise > margin / 4
        if self._jumping:
            self._jumps.append(rise)
        if left >= margin:
            self._used_on_entry = None
        elif self._used_on_entry is None:
            self._used_on_entry = used

    def about_to_hit(self, used: int, *, left: int) -> bool:
        if self._jumping and len(self._jumps) == 3 and left < self._jumps_to_fit * min(self._jumps):
            return True
        return self._used_on_entry is not None and used - self._used_on_entry > max(left, _NOISE)


def roughly(seconds: float) -> str:
    """Return a time in round seconds, minutes or hours."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
