"""Tells a stall from slow work, says so once, and lets a signal end such a wait."""

import contextlib
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import FrameType

from safetrain import activity, costs
from safetrain.leaks.sites import current_line
from safetrain.memory.growth import roughly
from safetrain.messages import tell
from safetrain.watching import waits
from safetrain.watching.progress import Progress, every
from safetrain.watching.waits import Kind

_SECONDS_BETWEEN_LOOKS = 0.25
_LEAST_SECONDS, _TIMES_THE_LONGEST = 15.0, 5
# A first batch has nothing to be compared with. And work, unlike a wait, is likely to end.
_TIMES_FOR_A_FIRST, _TIMES_FOR_WORK = 20, 10
_SECONDS_BEFORE_CPU_COUNTS, _BUSY = 1.0, 0.15
_LEAST_VALIDATION_STEPS, _TIMES_AN_EPOCH = 1000, 100
# After a signal, a batch or a hook may take this long, or twice its longest so far, up to a scheduler's patience.
_SECONDS_OF_GRACE = {"input": 2.0, "saving": 2.0, "callback": 5.0}
_MOST_GRACE = 15.0
_KINDS: dict[costs.Part, Kind] = {"callbacks": "callback", "saving": "saving", "input": "input", "tracing": "tracing"}

EndWait = Callable[[Kind, Callable[[], str]], None]
"""Ends a wait of some kind if a signal has come. It is given the means to describe the wait."""


@dataclass
class _Wait:
    """A stretch in which the loop has done one thing, and no step has ended."""

    pulse: Hashable
    kind: Kind
    sort: Hashable
    """It is compared with earlier waits of the same sort."""
    is_first: bool
    began: float = field(default_factory=time.monotonic)
    cpu: tuple[float, float] | None = None
    is_told: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def is_busy(self) -> bool:
        """Tell whether the job has computed meanwhile, as it does while it compiles."""
        now, used = time.monotonic(), waits.cpu_seconds()
        then, before = self.cpu or (now, used)
        return used - before >= _BUSY * (now - then)


class Stalls:
    """The watcher of the calling thread's loop.

    Args:
        is_keras: Whether the loop is Keras's own, which labels none of its parts.
        has_a_signal: Tells whether a signal is waiting for its answer.
    """

    def __init__(
        self,
        progress: Progress,
        *,
        is_keras: bool = False,
        has_a_signal: Callable[[], object] = bool,
        end_wait: EndWait = lambda *_: None,
    ) -> None:
        self._progress, self._is_keras, self._has_a_signal, self._end_wait = progress, is_keras, has_a_signal, end_wait
        self._thread, self._call, self._parts = threading.get_ident(), current_line(), costs.follow_parts()
        self._wait: _Wait | None = None
        self._longest: dict[Hashable, float] = {}
        self._validating_since: float | None = None
        self._next_thought = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with every(_SECONDS_BETWEEN_LOOKS, self._look):
            yield

    def _look(self) -> None:
        wait = self._present_wait()
        self._look_at_validation()
        if wait.seconds < _SECONDS_BEFORE_CPU_COUNTS or time.monotonic() < self._next_thought:
            return
        self._next_thought = time.monotonic() + _SECONDS_BEFORE_CPU_COUNTS  # it takes a look at every process
        if wait.cpu is None:  # work that held the GIL may have kept us out until now, and it takes two readings to tell
            wait.cpu = time.monotonic(), waits.cpu_seconds()
            return
        longest = self._longest.get(wait.sort, 0.0)
        if self._has_a_signal() and wait.kind in _SECONDS_OF_GRACE:
            grace = min(max(_SECONDS_OF_GRACE[wait.kind], 2 * longest), _MOST_GRACE)
            if wait.seconds > grace and not (wait.kind == "callback" and wait.is_busy()):
                self._end_wait(wait.kind, lambda: self._describe(wait))
        if not wait.is_told and self._is_a_stall(wait, longest):
            wait.is_told, unit = True, "round" if wait.kind == "round" else "step"
            self._tell(
                f"no {unit} has ended for {roughly(wait.seconds)}. The run is waiting for {self._describe(wait)}."
            )
        if wait.kind == "round" and wait.is_told and self._has_a_signal():  # a round may rightly take hours
            self._end_wait(wait.kind, lambda: self._describe(wait))

    def _is_a_stall(self, wait: _Wait, longest: float) -> bool:
        usual = max(_LEAST_SECONDS, _TIMES_THE_LONGEST * longest)
        if wait.seconds < usual:
            return False
        if wait.is_busy():
            is_work = wait.kind not in ("input", "callback")
            return not is_work and wait.seconds > usual * (_TIMES_FOR_A_FIRST if wait.is_first else _TIMES_FOR_WORK)
        if wait.is_first and (wait.kind in ("input", "callback", "saving", "round") or not waits.is_forked()):
            return wait.seconds > usual * _TIMES_FOR_A_FIRST
        return wait.kind != "saving" or wait.seconds > usual * _TIMES_FOR_WORK

    def _present_wait(self) -> _Wait:
        steps = [counter.step for counter in self._progress.counters]
        names = [part.name for part in self._parts()]
        pulse: tuple[float, ...] = (self._progress.epoch, *steps)
        kind: Kind = next((_KINDS[name] for name in _KINDS if name in names), "step")
        phase = int("validation" in names and len(steps) > 1)
        if self._is_keras:
            frames = self._frames()
            kind = "saving" if "saving" in names else "callback" if waits.is_in_a_hook(frames) else "input or step"
            phase = int(any(each.f_code.co_name == "evaluate" for each in frames))
        if self._progress.unit == "round":  # a fit inside it has a watcher of its own
            kind, steps = "saving" if "saving" in names else "round", [0]
            pulse += (time.monotonic(),) if activity.current() else ()
        wait = self._wait
        if wait is None or (wait.pulse, wait.kind) != (pulse, kind):
            if wait:
                self._longest[wait.sort] = max(wait.seconds, self._longest.get(wait.sort, 0.0))
            self._progress.stall = None
            # A pass's first batch may have to fill a buffer, and its first step may be compiled.
            is_first_pass = not self._progress.has_validated if phase else self._progress.epochs_begun <= 1
            is_first = is_first_pass and steps[phase] <= (kind in ("step", "tracing"))
            is_first &= not (kind == "input" and not phase and self._progress.has_read)
            wait = self._wait = _Wait(pulse, kind, (kind, phase, steps[phase] == 0), is_first)
        self._validating_since = (self._validating_since or time.monotonic()) if phase else None
        return wait

    def _look_at_validation(self) -> None:
        at, since = self._progress, self._validating_since
        if not (at.validation_may_be_endless and since and time.monotonic() - since > _LEAST_SECONDS):
            return
        if (steps := at.counters[1].step) > max(_LEAST_VALIDATION_STEPS, _TIMES_AN_EPOCH * at.step):
            at.validation_may_be_endless = False
            self._tell(
                f"validation has run {steps:,} steps after an epoch of {at.step:,}, and its data has no length. If "
                f"that data never ends, pass `validation_steps`{f' at {self._call}' if self._call else ''}."
            )

    def _describe(self, wait: _Wait) -> str:
        return waits.describe(wait.kind, self._frames(), self._call, time.time() - wait.seconds)

    def _tell(self, message: str) -> None:
        self._progress.stall = message
        tell(message)

    def _frames(self) -> list[FrameType]:
        """Return the loop's frames inside the user's call, innermost first."""
        top, call = sys._current_frames().get(self._thread), self._call
        stack = [frame for frame, _ in traceback.walk_stack(top)] if top else []
        return list(
            itertools.takewhile(
                lambda each: call is None or (each.f_code.co_filename, each.f_lineno) != (call.file, call.line), stack
            )
        )
