"""`isolated`: a fresh process for each call, so that whatever the call leaks ends with it."""

import dataclasses
import functools
import inspect
import math
import numbers
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, overload

from safetrain import metal
from safetrain.errors import MemoryLimitError
from safetrain.memory.sizes import Size, parse_limit
from safetrain.memory.supervision import Supervision, dead_end, take_notes
from safetrain.messages import tell
from safetrain.runs.attempt import Attempt
from safetrain.runs.child import RESULT_ADVICE, Outcome, ProcessContext, describe
from safetrain.runs.errors import ChildTraceback, TransferError
from safetrain.runs.launch import start_child
from safetrain.runs.payload import Payload, pack, unpack
from safetrain.runs.restarts import Restarts
from safetrain.runs.settings import Settings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@overload
def isolated(
    fn: Callable[_Arguments, _Result],
    *,
    memory_limit: Size | None = None,
    timeout: float | None = None,
    restarts: int = 0,
) -> Callable[_Arguments, _Result]: ...
@overload
def isolated(
    *, memory_limit: Size | None = None, timeout: float | None = None, restarts: int = 0
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...
def isolated(
    fn: Callable[..., Any] | None = None,
    *,
    memory_limit: Size | None = None,
    timeout: float | None = None,
    restarts: int = 0,
) -> Any:
    """Wrap or decorate `fn` so that each call runs in a fresh process, and returns its result or raises its error.

    The function may be a closure or a lambda, or come from a notebook. It and its arguments are copied, so the
    caller sees only what it returns and what it writes to disk.

    Args:
        memory_limit: The size at which the call's process and its descendants are killed. A `SafeTrainer` inside
            checkpoints and stops shortly before. Without one, they are killed only to save the machine.
        timeout: Seconds for a call, with its restarts.
        restarts: How often to call again after a memory stop, for a function that resumes from a checkpoint.

    Raises:
        MemoryLimitError, TransferError, ChildTimeoutError, ChildCrashedError, ChildKilledError: From a call. The
            last four are in `safetrain.runs.errors`.
    """
    limit = parse_limit(memory_limit)
    _check_timeout(timeout)
    Restarts(restarts)  # checks the number now
    if fn is None:
        return functools.partial(isolated, memory_limit=limit, timeout=timeout, restarts=restarts)
    if not callable(fn):
        raise TypeError(f"isolated wraps a function, not {fn!r}. Write isolated(fn, memory_limit=...)(*args).")

    @functools.wraps(fn, updated=())
    def call_isolated(*args: Any, **kwargs: Any) -> Any:
        metal.refuse_broken_install()
        return _IsolatedCall(fn, args, kwargs, limit=limit, timeout=timeout).make(Restarts(restarts))

    return call_isolated


def _check_timeout(timeout: object) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout is a number of seconds, not {timeout!r}.")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, not {timeout!r}. For no timeout, pass None.")


class _IsolatedCall:
    """One call of an isolated function, with its restarts."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[object],
        kwargs: dict[str, object],
        *,
        limit: int | None,
        timeout: float | None,
    ) -> None:
        self._name = f"{getattr(fn, '__name__', type(fn).__name__)}()"
        self._limit = limit
        self._timeout = math.inf if timeout is None else timeout
        try:
            self._payload, self._classes = pack((fn, args, kwargs))
        except Exception as error:
            raise TransferError(
                f"{self._name} can't run in another process, because {_unpicklable_part(fn, args, kwargs)} can't be "
                f"sent: {describe(error)} Create it inside the function, from arrays, paths or numbers."
            ) from error
        self._settings = Settings.take()

    def make(self, restarts: Restarts) -> Any:
        with tempfile.TemporaryDirectory(prefix="safetrain-") as scratch:
            notes_path, deadline = Path(scratch, "notes"), None
            while True:
                attempt, context = self._prepare(notes_path)
                deadline = deadline or time.monotonic() + self._timeout  # the server's one import doesn't count
                try:
                    return self._open(*attempt.run(context, self._payload, deadline=deadline))
                except Exception as error:
                    notes = take_notes(notes_path)
                    if isinstance(error, MemoryLimitError) and (cause := dead_end(notes)) and attempt.was_killed:
                        error.args = (f"{attempt.was_killed} {cause}",)
                    if not restarts.allowed or not (isinstance(error, MemoryLimitError) or notes["restart"]):
                        raise
                    if refusal := restarts.take(notes["progress"], is_dead_end=bool(dead_end(notes))):
                        tell(f"{self._name} is not restarted. {refusal}")
                        raise
                    tell(f"{describe(error)} Restart {restarts.used} of {restarts.allowed}.")

    def _prepare(self, notes_path: Path) -> tuple[Attempt, ProcessContext]:
        directory, outer = os.getcwd(), Supervision.current()
        child = start_child(self._limit)
        supervision = Supervision(str(notes_path), self._limit, root=child.pid, spare=[])
        if self._limit is None and outer is not None:  # the limit of a `safetrain run` around this program holds
            supervision = dataclasses.replace(outer, notes=str(notes_path))
        environment = os.environ | supervision.environment()
        context = ProcessContext(
            directory, environment, sys.path[:], sys.argv[:], str(notes_path.parent), self._settings
        )
        return Attempt(child, self._name, limit=self._limit), context

    def _open(self, outcome: Outcome, payload: Payload) -> Any:
        """Return the child's result, or raise its error."""
        try:
            value, _ = unpack(payload, self._classes)
        except Exception as error:
            if outcome.kind == "returned":
                raise TransferError(
                    f"The result of {self._name} can't be rebuilt here: {describe(error)} {RESULT_ADVICE}"
                ) from error
            value = TransferError(
                f"{self._name} raised the error above, which can't be rebuilt here: {describe(error)}"
            )
        if outcome.kind == "returned":
            return value
        try:
            raise value from ChildTraceback(f"in the process of {self._name}:\n{outcome.traceback.rstrip()}")
        finally:
            del value  # or the error and this frame would keep each other, and the arguments, alive


def _unpicklable_part(fn: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]) -> str:
    """Name the part of a call that can't be pickled."""

    def parts() -> Iterator[tuple[str, object]]:
        yield from ((f"argument {number}", value) for number, value in enumerate(args, start=1))
        yield from ((f"the argument `{name}`", value) for name, value in kwargs.items())
        if inspect.isfunction(fn):
            used = inspect.getclosurevars(fn)
            yield from ((f"its variable `{name}`", value) for name, value in {**used.globals, **used.nonlocals}.items())

    for name, value in parts():
        try:
            pack(value)
        except Exception:
            return f"{name} (a {type(value).__name__})"
    return "the function itself"
