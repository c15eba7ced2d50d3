"""Decides whether a window shows a leak, and which candidate causes account for it."""

import dataclasses
from collections.abc import Sequence

from safetrain.leaks.candidates import BOUNDED, UNSURE, Candidate
from safetrain.leaks.window import BLOCK_BYTES, Window
from safetrain.memory import format_size

_SMALLEST_SHARE = 0.1
_CYCLES = Candidate(
    "uncollected-cycles",
    0,
    0,
    "Dead objects pile up in reference cycles, which Python collects too rarely: `gc.collect()` freed them",
    "Call `gc.collect()` after each round, or `safetrain.cleanup()` between models",
)
_SLACK = Candidate(
    "allocator-slack",
    0,
    0,
    "The live heap is flat, but malloc keeps more and more freed memory: asking it to trim gave that back",
    "On Linux, start Python with `MALLOC_MMAP_THRESHOLD_=1048576 MALLOC_ARENA_MAX=2`, or call `psutil.heap_trim()`",
)
_UNNAMED = Candidate(
    "retained-objects",
    0,
    0,
    "Python objects pile up, but no variable of yours leads to them: a library keeps what this line makes",
    "Close or release what the line creates; `tracemalloc.take_snapshot()` shows where the objects come from",
)
_NATIVE = Candidate(
    "native",
    0,
    0,
    "No Python object, trace, graph or known cache accounts for the growth, so it isn't your Python code: "
    "it is inside TensorFlow, a driver or another native library",
    "Upgrade that library. Until then, checkpoint and restart: `safetrain run --restarts 20 script.py`, "
    "or `safetrain.isolated(fn, restarts=20)`",
)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The judgement of one window: whether memory leaks, how fast, and from which causes."""

    leaking: bool | None  # None: can't tell
    rate: float = 0.0  # bytes per round or second
    causes: Sequence[tuple[Candidate, float]] = ()  # each with its rate, the largest first
    note: str = ""
    outside_heap: bool = False
    is_filling: bool = False  # the note names something that fills up

    @property
    def needs_tracing(self) -> bool:
        """Whether a cause still lacks its line."""
        return any(candidate.line is None for candidate, _ in self.causes)


def judge(windows: Sequence[Window], long_view: Window | None = None) -> Verdict:
    """Judge the last window. The earlier windows serve to tell growth that comes in bursts from a single jump.

    The `long_view` reaches further back, for a program whose rounds are so slow that one window holds only a few.
    """
    window = windows[-1]
    growth, garbage, gauge = window.growth(), window.garbage(), window.gauge()
    if gauge is not None and _keeps_growing(windows, gauge):
        slack = gauge == "used" and window.trimmed >= growth / 2
        return _verdict(window, [(_SLACK, growth)] if slack else _attribute_growth(growth, window, garbage), garbage)
    if garbage:
        return _verdict(window, _attribute_growth(growth, window, garbage), garbage)
    if shares := _small_but_certain(window):
        return _verdict(window, shares, 0)
    if long_view is not None and (wide := long_view.gauge()) in ("heap", "tensors"):
        rate = long_view.growth() / long_view.span
        if long_view.trend(wide).steady:
            return _verdict(window, _attribute_growth(rate * window.span, window, 0), 0)
        if not long_view.trend(wide).settled:
            return _unsteady(long_view)
    if gauge is None:
        return _flat(window)
    if window.trend(gauge).settled:
        return Verdict(False, note=f"Memory rose by {format_size(int(growth))}, and then stayed level.")
    return _unsteady(window)


def blame(window: Window) -> Verdict:
    """Share out a window's growth among its candidates, whether or not that growth was steady."""
    first, last = window.samples[0], window.collected or window.samples[-1]
    growth = window.growth() or last.used - first.used
    return _verdict(window, _attribute_growth(growth, window, 0), 0) if growth > window.noise else Verdict(False)


def _flat(window: Window) -> Verdict:
    """Return the verdict on flat memory. A trace on every step is named all the same, since it costs so much time."""
    note = f"Memory is flat, to within {format_size(window.noise)}."
    wasteful = [(candidate, 0.0) for candidate in window.candidates if candidate.wastes_time]
    return Verdict(False, max(0, window.trend("heap").rate), wasteful, note + " But time is wasted." * bool(wasteful))


def _unsteady(window: Window) -> Verdict:
    note = f"Memory rose by {format_size(int(window.growth()))}, but not steadily: that may be a warm-up or a leak."
    return Verdict(None, window.growth() / window.span, note=f"{note} Watch for longer.")


def _keeps_growing(windows: Sequence[Window], gauge: str) -> bool:
    if windows[-1].trend(gauge).steady:
        # Resident memory drifts upward in healthy programs too, so it must rise in two windows.
        return gauge != "used" or (len(windows) > 1 and windows[-2].gauge() is not None)
    rates = [window.growth() / window.span for window in windows[-3:]]
    return len(rates) == 3 and min(rates) > max(rates) / 3


def _attribute_growth(growth: float, window: Window, garbage: float) -> list[tuple[Candidate, float]]:
    """Give each candidate what was measured for it, and the rest to the first that could explain it."""
    measured = sum(candidate.least for candidate in window.candidates)
    scale = min(1, growth / measured) if measured else 0
    rest, shares = growth - measured * scale, []
    for candidate in window.candidates:
        extra = min(rest, candidate.most - candidate.least)
        rest -= extra
        shares.append((candidate, candidate.least * scale + extra))
    if rest > (growth + garbage) / 3:
        objects = (window.collected or window.samples[-1]).counts["Python objects"]
        in_python = (objects - window.samples[0].counts["Python objects"]) * BLOCK_BYTES > rest / 2
        shares.append((_UNNAMED if in_python else _NATIVE, rest))
    return shares


def _small_but_certain(window: Window) -> list[tuple[Candidate, float]]:
    """Attribute steady growth below the noise to traces, ops or compiled programs, if any: they are never freed."""
    trend = dataclasses.replace(window.trend("heap"), noise=window.noise / 32)
    certain = [candidate for candidate in window.candidates if candidate.never_freed]
    return [(max(certain, key=lambda candidate: candidate.least), trend.rise)] if certain and trend.steady else []


def _verdict(window: Window, shares: list[tuple[Candidate, float]], garbage: float) -> Verdict:
    shares = sorted([*shares, (_CYCLES, garbage)], key=lambda share: -share[1])
    total = sum(nbytes for _, nbytes in shares)
    large = [(candidate, nbytes) for candidate, nbytes in shares if nbytes > 0 and nbytes >= _SMALLEST_SHARE * total]
    shares = large or shares[:1]
    note = " ".join(f"{candidate.evidence}." for candidate, _ in shares if candidate.cause in (BOUNDED, UNSURE))
    causes = [
        (candidate, nbytes / window.span) for candidate, nbytes in shares if candidate.cause not in (BOUNDED, UNSURE)
    ]
    unsure = not causes and any(candidate.cause == UNSURE for candidate, _ in shares)
    leaking = None if unsure else bool(causes)
    return Verdict(leaking, total / window.span, causes, note, window.gauge() == "used", is_filling=bool(note))
