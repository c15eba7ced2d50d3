"""Records which of the user's functions run, and with which arguments."""

import contextlib
import gc
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from safetrain import packages
from safetrain.introspection.authorship import is_users
from safetrain.introspection.lookups import Reference, reference

Hook = Callable[[types.FrameType, str, Any], None]

_READS_THE_ENVIRONMENT = type(os.environ).__getitem__.__code__
_NOTED = ("__getitem__", "numpy")
_FRAMEWORKS = ("importlib", "safetrain", "tensorflow", *packages.KERAS)


@dataclass
class RecordedCall:
    """One call of a function of the user's, with the values that it could reach."""

    code: types.CodeType
    namespace: dict[str, Any]
    values: dict[str, Reference]
    """Its arguments, and what its closure held."""
    cells: dict[str, types.CellType] = field(default_factory=dict)
    """The part of its closure that is older than the recording."""
    is_copy: bool = False
    """Whether a converted copy ran in its place, and so in place of the functions inside it."""


class CallRecorder:
    """A collector of the calls of the user's functions, on each thread that is `listening`."""

    def __init__(self, own_packages: Collection[str]) -> None:
        self._own_packages = own_packages
        self._library_files: set[str] = set()
        self._calls: dict[Any, tuple[RecordedCall, dict[str, Any], Any]] = {}
        self._enclosing: list[types.FrameType] = []
        self.copied_names: set[str] = set()
        """The names of the converted functions that ran."""
        self.environment: set[Any] = set()
        """The environment variables that the user's code has read, itself or through a library."""
        self.fetched: dict[int, Any] = {}
        """The objects whose `numpy` method was called, by their ids."""

    def is_copy(self, code: types.CodeType) -> bool:
        """Tell whether code was generated from a function, to run in its place."""
        return False

    def original(self, frame: types.FrameType) -> types.FunctionType | None:
        """Return the function that a copy stands for; None for the functions inside the copy."""
        return None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Record this thread's calls in the block. A debugger or coverage keeps its hook, if the profiler's will do."""
        with _profiling(self._note) if sys.gettrace() and _can_share_the_profiler() else _tracing(self._note):
            yield

    def finish(self) -> list[RecordedCall]:
        """Return the calls. What only the recording kept alive is let go."""
        young = {id(cell) for frame in self._enclosing for cell in _cells(frame)[0]}
        for call, values, source in self._calls.values():
            closure = _cells(source)[1] if isinstance(source, types.FrameType) else source or ()
            named = zip(call.code.co_freevars, closure, strict=False)
            call.cells = {name: cell for name, cell in named if id(cell) not in young}
            call.values = {name: reference(value) for name, value in values.items()}
        calls = [call for call, _, _ in self._calls.values()]
        self._calls, self._enclosing = {}, []
        return calls

    def _note(self, frame: types.FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if code.co_name in _NOTED and event == "call":
            self._note_read(frame)
        if code.co_filename in self._library_files or event != "call":
            return
        namespace, original = frame.f_globals, None
        source: Any = frame if code.co_freevars else None
        if is_copy := self.is_copy(code):
            self.copied_names.add(code.co_name)
            if (original := self.original(frame)) is None:
                return
            code, namespace, source = original.__code__, original.__globals__, original.__closure__
        if not is_users(original or frame, self._own_packages):
            if code.co_filename != "<string>":
                self._library_files.add(code.co_filename)
            return
        if code.co_cellvars and not is_copy:
            self._enclosing.append(frame)
        values = dict(frame.f_locals) if code.co_name != "<module>" else {}
        # Two closures of one function may hold equal values in cells of their own.
        key = id(code), id(namespace), id(source), *map(id, values.values())
        self._calls.setdefault(key, (RecordedCall(code, namespace, {}, is_copy=is_copy), values, source))

    def _note_read(self, frame: types.FrameType) -> None:
        if frame.f_code.co_name == "numpy" and "self" in (values := frame.f_locals):
            self.fetched[id(values["self"])] = values["self"]
        elif frame.f_code is _READS_THE_ENVIRONMENT and self._is_for_the_user(frame):
            self.environment.add(frame.f_locals["key"])

    def _is_for_the_user(self, frame: Any) -> bool:
        """Tell whether the user's code has led to a call with no framework between, which has settings of its own."""
        while frame and not (self.is_copy(frame.f_code) or is_users(frame, self._own_packages)):
            module = frame.f_globals.get("__name__", "")
            if module.partition(".")[0] in _FRAMEWORKS and ".autograph." not in module:
                return False
            frame = frame.f_back
        return True


def _cells(frame: types.FrameType) -> tuple[list[types.CellType], list[types.CellType]]:
    """Return the cells that an ended frame made, and those of its closure. Only the garbage collector shows them."""
    cells = [each for each in gc.get_referents(frame) if type(each) is types.CellType]
    split = max(0, len(cells) - len(frame.f_code.co_freevars))
    return cells[:split], cells[split:]


@contextlib.contextmanager
def _tracing(hook: Hook) -> Iterator[None]:
    earlier = sys.gettrace()
    sys.settrace(hook)
    try:
        yield
    finally:
        if sys.gettrace() is hook:  # or else the step has reached a breakpoint()
            sys.settrace(earlier)


def _can_share_the_profiler() -> bool:
    """Tell whether the profiler's hook is free, or could be put back. That of a native profiler couldn't."""
    profiler = sys.getprofile()
    return profiler is None or callable(profiler) or hasattr(profiler, "enable")


@contextlib.contextmanager
def _profiling(hook: Hook) -> Iterator[None]:
    earlier: Any = sys.getprofile()

    def both(frame: types.FrameType, event: str, argument: Any) -> None:
        hook(frame, event, argument)
        earlier(frame, event, argument)

    sys.setprofile(both if callable(earlier) else hook)
    try:
        yield
    finally:
        if earlier is None or callable(earlier):
            sys.setprofile(earlier)
        else:
            earlier.enable()  # cProfile
