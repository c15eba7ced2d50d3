"""`diagnose`: call a function again and again, and say what it leaks."""

import inspect
import numbers
from collections.abc import Callable

from safetrain.doctor.diagnosis import Diagnosis, locate
from safetrain.leaks import Baseline
from safetrain.leaks.recorder import MemoryRecorder
from safetrain.leaks.sites import LineTracer, current_line, definition
from safetrain.leaks.trend import GAPS
from safetrain.leaks.verdict import Verdict, judge
from safetrain.leaks.window import Window
from safetrain.memory import MemoryGuard
from safetrain.memory.guard import check_with_cause

__all__ = ["Diagnosis", "diagnose"]

_WARM_UP = 3
_MAX_WINDOWS = 3


def diagnose(fn: Callable[[], object], *, rounds: int = 12) -> Diagnosis:
    """Call `fn()` repeatedly, and say whether it leaks, why, on which line, and how to fix it.

    Three calls warm up, and the next `rounds` are measured. If memory moves but not steadily, it measures again, up
    to three times. One last call finds the line of a leak. Growth under 2 MiB over all the rounds counts as noise,
    so more rounds see smaller leaks. With fewer than 4, the answer is that it can't tell.

    Raises:
        MemoryLimitError: If the machine is about to run out of memory.
    """
    _check(fn, rounds)
    tracer = LineTracer()
    guard, baseline = MemoryGuard(), Baseline()
    with MemoryRecorder(fn) as recorder:

        def run(count: int) -> None:
            for _ in range(count):
                check_with_cause(guard, baseline.likely_cause)
                fn()
                recorder.sample(len(recorder.samples))

        recorder.sample(0)
        run(_WARM_UP)
        if rounds < GAPS:
            run(rounds)
            return Diagnosis(None, note=f"It takes {GAPS} rounds or more to tell a leak from noise, not {rounds}.")
        verdict = _quick_verdict(recorder, run, rounds) or _measure(recorder, lambda: run(rounds))
    if verdict.needs_tracing:
        tracer.start(outside_heap=verdict.outside_heap)
        try:
            fn()
        finally:
            tracer.stop()
    files = recorder.census.files if recorder.census else []
    return locate(verdict, tracer, files, definition(fn) or current_line(), round="call")


def _quick_verdict(recorder: MemoryRecorder, run: Callable[[int], None], rounds: int) -> Verdict | None:
    """Run the rounds with no census, which is slow, and judge them. Return None as soon as memory moves."""
    window = Window(recorder.samples[-2:], aligned=True)
    for _ in range(rounds):
        levels = [sample.heap + sample.tensors for sample in window.samples]
        allowance = window.noise * min(len(levels) / 12, 1) / 2
        if max(levels) - min(levels) > allowance or recorder.calls.saw_graphs_grow():
            return None
        run(1)
        window.samples.append(recorder.samples[-1])
    return None if window.moved() else judge([window])


def _measure(recorder: MemoryRecorder, run_rounds: Callable[[], None]) -> Verdict:
    """Run windows of rounds, with a census after each, until one gives a clear verdict."""
    recorder.start_window()
    while True:
        run_rounds()
        assert recorder.current is not None
        if not recorder.worth_a_census():
            return judge([recorder.current])
        recorder.start_window()
        verdict = judge(recorder.windows)
        # Even a single jump needs another window: it may be the first of many.
        explained = verdict.causes or (recorder.windows[-1].is_steady() and verdict.leaking is False)
        if explained or not recorder.windows[-1].growth() or len(recorder.windows) == _MAX_WINDOWS:
            return verdict


def _check(fn: object, rounds: object) -> None:
    if not callable(fn):
        raise TypeError(f"diagnose needs a function to call, not {type(fn).__name__}. Pass `step`, not `step()`.")
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        raise TypeError(
            "Calling this function doesn't run it. Pass `lambda: list(fn())` or `lambda: asyncio.run(fn())`."
        )
    try:
        inspect.signature(fn, follow_wrapped=False).bind()
    except TypeError as error:
        raise TypeError(f"diagnose calls fn with no arguments, so it is {error}. Pass `lambda: fn(...)`.") from None
    except ValueError:  # a built-in that has no signature
        pass
    if isinstance(rounds, bool) or not isinstance(rounds, numbers.Integral):
        raise TypeError(f"rounds is a whole number, not {rounds!r}.")
    if int(rounds) < 1:
        raise ValueError(f"rounds must be 1 or more, not {rounds}.")
