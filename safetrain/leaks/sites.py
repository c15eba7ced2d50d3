"""Lines of the user's own code: which one is running, which one allocates, and which one matches."""

import linecache
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from safetrain._private import counters
from safetrain.introspection.authorship import is_users
from safetrain.memory import live_heap, memory_usage

_MAX_TRACED_LINES = 3000
_OWN_REFERENCES = 3  # the frame's, our variable, and the argument of getrefcount


class SourceLine(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def definition(function: Any) -> SourceLine | None:
    """Return where a function, method, partial or callable object was written."""
    for inner in ("func", "__wrapped__", "__func__"):
        function = getattr(function, inner, function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return SourceLine(code.co_filename, code.co_firstlineno) if code and is_users(code.co_filename) else None


def user_frames(frame: FrameType | None) -> Iterable[FrameType]:
    """Yield the frames of a stack that run the user's code, innermost first."""
    while frame is not None:
        file = frame.f_code.co_filename
        if is_users(file) and (file != "<string>" or frame.f_globals.get("__name__") == "__main__"):
            yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a function's variables."""
    names = frame.f_locals
    copy = dict(names)
    # Before Python 3.13, `names` is a snapshot that stays with the frame and would keep the values alive. But it is
    # also what `locals()` returns, and Python writes it back into the variables when a trace function returns.
    if type(names) is dict and sys.getrefcount(names) <= _OWN_REFERENCES and not _waits_for_tracer(frame):
        names.clear()
    return copy


def _waits_for_tracer(frame: FrameType) -> bool:
    """Tell whether a frame is paused in a callback of `LineTracer`."""
    callbacks = (LineTracer._on_call.__code__, LineTracer._on_line.__code__)
    running = (each for top in sys._current_frames().values() for each, _ in traceback.walk_stack(top))
    return any(each.f_back is frame and each.f_code in callbacks for each in running)


def current_line() -> SourceLine | None:
    """Return the user's line that led to this call."""
    return next((SourceLine(frame.f_code.co_filename, frame.f_lineno) for frame in user_frames(sys._getframe())), None)


def line_of_op(op: Any) -> SourceLine | None:
    """Return the user's innermost line that made an op. TensorFlow maps AutoGraph's copies back to their source."""
    frames = (frame for frame in reversed(op.traceback) if is_users(frame.filename))
    return next((SourceLine(frame.filename, frame.lineno) for frame in frames), None)


class LineTracer:
    """A tracer that follows the user's code briefly, to see which lines run and which leave memory behind."""

    def __init__(self) -> None:
        self.ran: Counter[SourceLine] = Counter()
        self._lines_left = 0
        self._unfreed: list[tuple[int, SourceLine]] = []
        self._running: SourceLine | None = None
        self._held = 0
        self._outside_heap = False
        self._previous: Any = None

    def start(self, frames: Iterable[FrameType] = (), *, outside_heap: bool) -> None:
        """Trace this thread's calls from now on, and these frames, which are already running."""
        self._previous, self._running, self._lines_left = sys.gettrace(), None, _MAX_TRACED_LINES
        for frame in frames:
            frame.f_trace = self._on_line
        self._held, self._outside_heap = 0, outside_heap
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(self._previous)
            self._attribute_change()
        self._lines_left = 0

    def top_allocator(self) -> SourceLine | None:
        """Return the line that left the most memory behind, or else the one that ran most often."""
        kept: Counter[SourceLine] = Counter()
        for nbytes, line in self._unfreed:
            kept[line] += nbytes
        return next((line for line, _ in (kept or self.ran).most_common(1)), None)

    def find(self, pattern: str, files: Iterable[str], near: SourceLine | None) -> SourceLine | None:
        """Return a line that matches `pattern`: one that was seen to run if possible, and the closest to `near`."""
        matches = [
            SourceLine(file, number)
            for file in dict.fromkeys([*(line.file for line in self.ran), *files])
            for number, text in enumerate(linecache.getlines(file), start=1)
            if re.search(pattern, text.partition("#")[0])
        ]
        file, line = near or ("", 0)
        return min(matches, key=lambda at: (at not in self.ran, at.file != file, abs(at.line - line)), default=None)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        return self._on_line if is_users(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, arg: object) -> Any:
        if self._lines_left <= 0:
            self.stop()
            return None
        self._lines_left -= 1
        self._attribute_change()
        current = next(iter(user_frames(frame.f_back if event == "return" else frame)), None)
        self._running = current and SourceLine(current.f_code.co_filename, current.f_lineno)
        if self._running is not None:
            self.ran[self._running] += 1
        return self._on_line

    def _attribute_change(self) -> None:
        """Attribute the change in memory to the line that has just run."""
        heap = None if self._outside_heap else live_heap()
        held = memory_usage() if heap is None else heap + counters.tensor_pool()[0]
        change, self._held = held - self._held, held
        if change > 4096 and self._running is not None:
            self._unfreed.append((change, self._running))
        elif change < -4096 and self._unfreed:
            # What was freed is most likely a temporary of about that size, which another line made.
            nbytes, origin = min(reversed(self._unfreed), key=lambda entry: abs(entry[0] + change))
            self._unfreed.remove((nbytes, origin))
            if nbytes + change > 4096:
                self._unfreed.append((nbytes + change, origin))
