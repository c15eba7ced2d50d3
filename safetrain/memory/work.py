"""A clock that measures a job's own work, so that its memory growth can be judged alike on any machine."""

import functools
import os
import time
from collections.abc import Callable
from typing import NamedTuple

_SECONDS_BETWEEN_SAMPLES = 0.05
_ADDITIONS_TIMED = 2000


class CpuSample(NamedTuple):
    """The CPU seconds that a job has used so far, and its state at this moment."""

    user: float
    system: float
    is_asleep: bool | None = None
    """Whether none of its threads runs, or waits for a CPU or a disk. None if that is unknown."""


def own_cpu_sample() -> CpuSample:
    """Return this process's CPU times."""
    times = os.times()
    return CpuSample(times.user, times.system)


@functools.cache
def seconds_per_addition() -> float:
    """Measure how long Python's `sum` takes for one number. The best of a few short tries is unaffected by load."""

    def timed() -> float:
        start = time.perf_counter()
        sum(range(_ADDITIONS_TIMED))
        return time.perf_counter() - start

    return max(min(timed() for _ in range(5)), 1e-6) / _ADDITIONS_TIMED


class WorkClock:
    """A clock that runs while a job computes or sleeps, and stands still while the machine holds the job up.

    Page faults, other time in the kernel, and waits for a CPU or a disk are left out. The unit is one addition in
    Python on this machine, which takes the CPU's speed out too. Threads that compute side by side count once.

    Args:
        sample: Returns the job's CPU times and state.
    """

    def __init__(self, sample: Callable[[], CpuSample] = own_cpu_sample) -> None:
        self._sample = sample
        self._previous: tuple[float, CpuSample] | None = None
        self._seconds = 0.0

    def read(self, now: float) -> float:
        """Return the work that the job has done between the first call and the time `now`."""
        if self._previous is None:
            self._previous = now, self._sample()
        then, before = self._previous
        if now - then >= _SECONDS_BETWEEN_SAMPLES:
            self._previous = now, (after := self._sample())
            self._seconds += _seconds_of_work(now - then, before, after)
        return self._seconds / seconds_per_addition()


def _seconds_of_work(elapsed: float, before: CpuSample, after: CpuSample) -> float:
    """Estimate the work between two samples. The later one's state stands for the whole interval."""
    computing = min(after.user - before.user, elapsed)
    if after.is_asleep is None:  # a wait for a CPU can't be told from sleep
        return max(computing, elapsed - (after.system - before.system))
    return elapsed if after.is_asleep else computing
