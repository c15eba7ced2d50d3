"""Labels for the parts of a call's work, such as "input" or "saving", and the clock that adds up their time.

The code that does a part names it, wherever in the package it is. The report and the memory guard read the labels.
"""

import contextvars
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, get_args

import psutil

from safetrain.memory import memory_usage

Part = Literal["tracing", "input", "steps", "validation", "callbacks", "saving"]
PARTS: tuple[Part, ...] = get_args(Part)

Function = TypeVar("Function", bound=Callable[..., Any])

_SECONDS_BETWEEN_READINGS = 0.05
_TOO_LATE, _PART = "_safetrain_too_late", "_safetrain_part"
_meter: contextvars.ContextVar["Meter | None"] = contextvars.ContextVar("meter", default=None)


class _ThisThread(threading.local):
    """The state that each thread has for itself."""

    def __init__(self) -> None:
        self.open_parts: list[part] = []


_thread = _ThisThread()


class Meter:
    """The clock of one call. Each moment counts towards one part: "steps", unless another has been named."""

    _reading = (0.0, 0)  # the process's, so that a call of a millisecond needn't read the memory

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.steps = 0
        """How many steps have begun, not counting validation's."""
        self._part: Part = "steps"
        self._since = time.perf_counter()
        self._peak, self._high_water = 0, _high_water()

    @staticmethod
    def current() -> "Meter | None":
        return _meter.get()

    def __enter__(self) -> "Meter":
        self._token = _meter.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _meter.reset(self._token)
        if error is not None and self.steps:
            vars(error)[_TOO_LATE] = True

    def switch(self, part: Part) -> Part:
        """Count the time so far, and return the part that it went to."""
        before, now = self._part, time.perf_counter()
        self.seconds[before] += now - self._since
        self._part, self._since = part, now
        if now >= Meter._reading[0]:
            Meter._reading = now + _SECONDS_BETWEEN_READINGS, memory_usage()
        self._peak = max(self._peak, Meter._reading[1])
        return before

    def stop(self) -> int:
        """Count the last stretch, and return the peak memory. Within a step, only the system's own mark sees that."""
        self.switch("steps")
        if (high_water := _high_water()) > self._high_water:
            return max(self._peak, memory_usage() + high_water - psutil.Process().memory_info().rss)
        return self._peak


class part:
    """A context manager that labels its block as one part. Validation's time includes the wait for its own input."""

    def __init__(self, name: Part) -> None:
        self.name, self._meter = name, _meter.get()
        self.frame = id(sys._getframe(1))
        """The id of the frame that runs the block."""

    def __enter__(self) -> None:
        _thread.open_parts.append(self)
        if meter := self._meter:
            stays = meter._part == "validation" and self.name == "input"
            self._before = meter.switch(meter._part if stays else self.name)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _thread.open_parts.pop()
        if meter := self._meter:
            meter.switch(self._before)
        if error is not None:
            vars(error).setdefault(_PART, self.name)
        if error is not None and self.name == "callbacks":
            vars(error)[_TOO_LATE] = True


def is_in(name: Part) -> bool:
    """Tell whether this thread is doing that part of a call."""
    return any(each.name == name for each in _thread.open_parts)


def follow_parts() -> Callable[[], list[part]]:
    """Return a function that lists the parts which this thread opens from now on and is still in, outermost first.

    Any thread may call that function.
    """
    opened, depth = _thread.open_parts, len(_thread.open_parts)
    return lambda: opened[depth:]


def timed(name: Part) -> Callable[[Function], Function]:
    """Return a decorator that labels all of a function as one part."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with part(name):
                return function(*args, **kwargs)

        return cast(Function, call)

    return decorate


def count_steps(steps: int) -> None:
    if (meter := _meter.get()) and meter._part != "validation":
        meter.steps += steps


def seconds_of_training() -> float:
    """Return the present call's time so far, less its tracing and saving."""
    meter = _meter.get()
    return sum(meter.seconds[name] for name in PARTS if name not in ("tracing", "saving")) if meter else 0.0


def is_harmless(error: BaseException) -> bool:
    """Tell whether an error left a call before any step had begun, and isn't a callback's own."""
    return _TOO_LATE not in vars(error)


def part_of(error: BaseException) -> Part | None:
    """Return the innermost part that an error has left."""
    return vars(error).get(_PART)


def _high_water() -> int:
    """Return the peak resident set on Linux; 0 elsewhere, where it can't be compared with `memory_usage`."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
