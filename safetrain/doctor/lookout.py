"""Watches a patched script's memory between its steps. It names what the program keeps, and stops it at the limit."""

import math
import time

from safetrain import activity, leaks
from safetrain.doctor.diagnosis import Diagnosis, locate
from safetrain.leaks.recorder import MemoryRecorder
from safetrain.leaks.sites import LineTracer, SourceLine, current_line
from safetrain.leaks.verdict import blame, judge
from safetrain.memory import MemoryGuard, Size, format_size, memory_usage
from safetrain.memory.causes import Named
from safetrain.memory.growth import Growth, roughly
from safetrain.memory.guard import check_with_cause
from safetrain.memory.sizes import MIB
from safetrain.memory.supervision import report_cause
from safetrain.messages import tell

# A warm-up grows steadily too, so a forecast looks ahead only this many times as long as the script has run.
_HORIZON = 20
_SAMPLES = 16
_LEAST_RISE = 48 * MIB
_SECONDS_OF_A_WINDOW = 4.0
_LOOKS_OF_A_WARM_UP = 3
_SECONDS_BETWEEN_READINGS_OF_THE_ROOM = 1.0
# A census of the script's objects can show the others; these are what is left when it shows nothing.
_NO_FINDING = ("native", "allocator-slack", "uncollected-cycles")


class _Examination:
    """A window of samples between two censuses. It lasts until memory has risen by `rise`, however long that takes."""

    def __init__(self, used: int, rise: float, most_seconds: float) -> None:
        self._recorder, self._pauses = MemoryRecorder(), 0.0
        self._next_sample, self._step, self._end = used + rise / _SAMPLES, rise / _SAMPLES, used + rise
        self._recorder.sample(0)
        self._recorder.start_window()
        self._began, self._most_seconds = time.monotonic(), most_seconds
        self._home: SourceLine | None = current_line()

    def is_over(self, used: int) -> bool:
        """Take a sample if one is due, and tell whether the window has ended."""
        seconds = time.monotonic() - self._began
        if used >= self._next_sample or seconds > self._most_seconds:
            self._next_sample = used + self._step
            self._recorder.sample(seconds)
        return used >= self._end or seconds > self._most_seconds

    def conclude(self) -> tuple[Diagnosis, bool]:
        """Return what accounts for the rise, and whether the rise was steady."""
        with self._recorder as recorder:
            recorder.start_window()
        files = recorder.census.files if recorder.census else []
        diagnosis = locate(blame(recorder.windows[-1]), LineTracer(), files, self._home, round="second")
        return diagnosis, bool(judge(recorder.windows).leaking)

    def abandon(self) -> None:
        self._recorder.__exit__(None, None, None)


class Lookout:
    """The watcher of one script. It costs a reading of memory now and then, until that heads for the limit."""

    def __init__(self, limit: Size | None) -> None:
        self._limit = limit
        self._guard: MemoryGuard | None = None
        self._growth, self._looks = Growth(), 0
        self._began, self._base = time.monotonic(), 0
        self._ceiling, self._ceiling_is_good_until = math.inf, 0.0
        self._examination: _Examination | None = None
        self._has_forecast = False

    def look(self) -> None:
        """Read the memory, between two steps of the script.

        Raises:
            MemoryLimitError: At the limit, unless a trainer is at work, which saves before it stops.
        """
        self._guard = guard = self._guard or MemoryGuard(self._limit)
        now, used = time.monotonic(), memory_usage()
        self._growth.add(now, used)
        self._looks += 1
        self._base = used if self._looks <= _LOOKS_OF_A_WARM_UP else min(self._base, used)
        if now >= self._ceiling_is_good_until:
            self._ceiling, self._ceiling_is_good_until = (
                used + guard.left(),
                now + _SECONDS_BETWEEN_READINGS_OF_THE_ROOM,
            )
        if self._examination is None:
            self._begin_if_due(now, used)
        elif self._examination.is_over(used):
            self._conclude(self._examination)
        if activity.current() is None:
            check_with_cause(guard, leaks.likely_cause)

    def close(self) -> None:
        if self._examination:
            self._examination.abandon()
        Named.sentence, Named.is_coming = None, False

    def _begin_if_due(self, now: float, used: int) -> None:
        left, risen = self._ceiling - used, used - self._base
        if risen < _LEAST_RISE or math.isinf(left):
            return
        rate = self._growth.steady_rate()
        is_forecast_due = rate is not None and left / rate < _HORIZON * (now - self._began) and not self._has_forecast
        if is_forecast_due or risen > left / 2:
            rise = left / 4 if rate is None else min(left / 4, max(_LEAST_RISE, rate * _SECONDS_OF_A_WINDOW))
            most_seconds = 4 * rise / rate if rate else 4 * _SECONDS_OF_A_WINDOW
            self._examination, Named.is_coming = _Examination(used, rise, most_seconds), True

    def _conclude(self, examination: _Examination) -> None:
        self._examination, Named.is_coming = None, False
        diagnosis, is_steady = examination.conclude()
        self._base, self._growth = memory_usage(), Growth()
        if not diagnosis.findings or (found := diagnosis.findings[0]).cause in _NO_FINDING:
            Named.sentence = None  # what was named before may have been a buffer that is full by now
            report_cause("")
            return
        place = f" at {found.where}" + f" (`{found.code}`)" * bool(found.code) if found.where else ""
        # On a busy machine no growth looks steady. One cause behind two rises in a row is as telling.
        is_lasting = is_steady or bool(place and place in (Named.sentence or ""))
        Named.sentence = f"The cause is{place or ' this'}: {found.evidence} {found.fix}"
        report_cause(Named.sentence)
        rate = diagnosis.mib_per_round * MIB
        if is_lasting and rate and not self._has_forecast:
            self._has_forecast = True
            tell(
                f"memory grows by {format_size(int(rate))} a second, and will reach its limit in about "
                f"{roughly(max(0, self._ceiling - self._base) / rate)}. {Named.sentence}"
            )
