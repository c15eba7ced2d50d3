"""Monitors a whole script, which has no rounds: decides when to take a census, and which part of the run to judge."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from safetrain import packages
from safetrain.doctor.diagnosis import Diagnosis, locate
from safetrain.leaks.census import take_census
from safetrain.leaks.holders import Holder
from safetrain.leaks.recorder import MemoryRecorder, is_importing
from safetrain.leaks.sites import LineTracer, SourceLine, current_line, user_frames
from safetrain.leaks.verdict import Verdict, judge
from safetrain.leaks.window import Window
from safetrain.memory import memory_usage
from safetrain.memory.sizes import MIB

_WARM_UP_STEPS = 3
_TRACE_SECONDS = 2.0
_TOO_SHORT = Verdict(None, note="It saw too little training to judge: let the script run longer, or raise --seconds.")


class _Stage(NamedTuple):
    """How far the program has come."""

    imported: bool  # whether TensorFlow has been imported
    training: bool


class ScriptMonitor:
    """The monitor of one running program. Call `sample()` often, then `conclude()`.

    Each window is as long as all before it, so that a short script gets a verdict and a long one is seldom paused.
    """

    def __init__(self, seconds: float) -> None:
        self.recorder = MemoryRecorder()
        self._seconds = seconds
        self._clock = 0.0  # leaves out our own pauses and the import of TensorFlow
        self._last_sample = time.monotonic()
        self._stage = _Stage(imported=False, training=False)
        self._stage_start = 0.0
        self._used_at_stage_start = memory_usage()
        self._verdict = _TOO_SHORT
        self._tracer = LineTracer()
        self._trace_until = 0.0
        self._lines: Counter[SourceLine | None] = Counter()

    @property
    def clock(self) -> float:
        return self._clock

    @property
    def pause(self) -> float:
        """The time until the next sample: short when training has just begun, since it may soon be over."""
        return max(0.01, min((self._clock - self._stage_start) / 20, 0.05), self._clock / 600)

    def sample(self, frame: FrameType | None) -> None:
        """Take a sample. `frame` is where the program was paused for it, unless this is another thread."""
        if not any(map(is_importing, ("tensorflow", *packages.KERAS))):
            self._clock += time.monotonic() - self._last_sample
            self.recorder.sample(self._clock)
            self._lines[current_line()] += 1
            if self._clock >= self._trace_until:
                self._tracer.stop()
            self._end_window_if_due(frame)
        self._last_sample = time.monotonic()

    def diagnosis(self) -> Diagnosis:
        """Return the verdict so far."""
        home = next((line for line, _ in self._lines.most_common() if line), None)
        files = self.recorder.census.files if self.recorder.census else []
        return locate(self._verdict, self._tracer, files, home, round="second")

    def conclude(self, frames: Sequence[FrameType], *, returned: bool) -> None:
        """Judge the last window. If the script has `returned`, the variables of its functions are gone."""
        self._tracer.stop()
        window, earlier = self.recorder.current, self.recorder.windows
        if window is None:
            return
        suspects = self._suspects()
        if returned:  # the very end is a last evaluation, saving and cleaning up
            del window.samples[len(window.samples) * 9 // 10 + 1 :]
        if self._is_long_enough(window) and not (earlier and window.span < earlier[-1].span / 4):
            rose = window.is_steady()
            verdict = self._judge(frames)
            held = any(candidate.cause not in ("uncollected-cycles", "native") for candidate, _ in verdict.causes)
            if not (returned and rose and not held):
                self._verdict = verdict
            elif not self._verdict.leaking:
                self._verdict = verdict if verdict.leaking or window.growth() else _TOO_SHORT
        if suspects and self._were_replaced(suspects, frames):
            name = suspects[0].name
            self._verdict = Verdict(None, note=f"`{name}` grew and was then replaced, as when data is loaded.")
        if not returned and not self._stage.training and self._verdict.leaking is False:
            filling = f"{self._verdict.note} " if self._verdict.is_filling else ""
            self._verdict = Verdict(None, note=filling + _TOO_SHORT.note)  # it may still be preparing

    def _suspects(self) -> list[Holder]:
        """Return the holders that the verdict blames most, which may be data that is loading; none during training."""
        if self._stage.training or not (self._verdict.causes and self.recorder.census):
            return []
        return [
            holder
            for holder in self.recorder.census.names.values()
            if holder.name == self._verdict.causes[0][0].subject
        ]

    def _were_replaced(self, suspects: Sequence[Holder], frames: Sequence[FrameType]) -> bool:
        """Tell whether the suspects' names now refer to objects of another type, as after `x = np.stack(x)`."""
        names = take_census(None, frames, None, skip=self.recorder.calls.graphs).names
        return all(holder.path in names and names[holder.path].kind is not holder.kind for holder in suspects)

    def _end_window_if_due(self, frame: FrameType | None) -> None:
        stage = _Stage("tensorflow" in sys.modules, self.recorder.calls.totals["steps"] >= _WARM_UP_STEPS)
        if stage != self._stage:  # what came before was preparation
            self._stage, self._stage_start, self._verdict = stage, self._clock, _TOO_SHORT
            self._used_at_stage_start = self.recorder.samples[-1].used
            self.recorder.current, self.recorder.windows = None, []
        window = self.recorder.current
        if window is None:
            waited = self._clock - self._stage_start > (3 if stage.imported else 0.5)
            if stage.training or waited or self.recorder.samples[-1].used > self._used_at_stage_start + 128 * MIB:
                self.recorder.start_window()
            return
        due = self._stage_start + 2 * (window.samples[0].at - self._stage_start) <= self._clock < 0.6 * self._seconds
        if due and len(window.samples) % 5 == 0 and self._is_long_enough(window):
            self._tracer.stop()
            self._verdict = self._judge(())
            if frame is not None and self._verdict.needs_tracing:
                self._tracer.start(user_frames(frame), outside_heap=self._verdict.outside_heap)
                self._trace_until = self._clock + _TRACE_SECONDS

    def _is_long_enough(self, window: Window) -> bool:
        if len(window.samples) < 10:
            return False
        return window.steps >= 4 if self._stage.training else window.span >= 1 or window.growth() > 256 * MIB

    def _judge(self, frames: Sequence[FrameType]) -> Verdict:
        window = self.recorder.current
        assert window is not None
        end = window.samples[-1].at
        start = min(window.samples[0].at, self._stage_start + (end - self._stage_start) / 5)
        long_view = Window([sample for sample in self.recorder.samples if start <= sample.at <= end], aligned=False)
        if self.recorder.worth_a_census() or long_view.is_steady():
            self.recorder.start_window(frames)
            verdict = judge(self.recorder.windows, long_view)
        else:
            verdict = judge([window], long_view)
        if verdict.leaking is False and window.span < 0.5:
            return _TOO_SHORT
        return verdict
