"""Says what a loop that makes no progress is waiting for, and at which of the user's lines."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Literal

import psutil

from safetrain import packages
from safetrain.leaks.sites import SourceLine, user_frames

Kind = Literal["input", "callback", "saving", "tracing", "step", "input or step", "round"]

_WHAT = {
    "input": "its next batch",
    "callback": "a callback",
    "saving": "a checkpoint to be written or read",
    "tracing": "TensorFlow, which is tracing the step",
    "step": "TensorFlow, which is running a step",
    "input or step": "its next batch, or for a step",
    "round": "the loop's own code",
}
_AFTER_A_FORK = (
    "TensorFlow, which doesn't work in a process that was forked after its first use{where}. Start the process with "
    'multiprocessing.get_context("spawn"), or use `safetrain.isolated`'
)
_DEAD_WORKER = (
    "a worker process that has died{where}. It may have crashed, or been killed for memory. To see its error, load "
    "the data without worker processes"
)
_READERS = ("safetrain", "tensorflow", "torch", "grain", *packages.KERAS)


def is_forked() -> bool:
    """Tell whether this process is a copy of its parent."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process().parent()
        return parent is not None and parent.cmdline() == psutil.Process().cmdline()
    return False


def cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants."""
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def is_in_a_hook(frames: Sequence[FrameType]) -> bool:
    """Tell whether Keras's own loop is calling a callback."""
    return any(each.f_code.co_name.startswith("on_") and ".callbacks" in _module(each) for each in frames)


def describe(kind: Kind, frames: Sequence[FrameType], call: SourceLine | None, since: float) -> str:
    """Return words that follow "waiting for".

    Args:
        frames: Those of the loop's thread inside the call, innermost first.
        call: The user's line that made the call.
        since: When the last step ended, by `time.time()`.
    """
    users = set(user_frames(frames[0])) if frames else set()
    frame = next((each for each in frames if each in users), None)
    if frame is None and kind not in ("callback", "saving"):
        frame = _in_a_reader()
    line = SourceLine(frame.f_code.co_filename, frame.f_lineno) if frame else call
    where = f", {'at' if frame else 'in the call at'} {line}" + f" (`{line.code}`)" * bool(line.code) if line else ""
    if kind in ("input", "input or step", "round") and _has_lost_a_worker(since):
        return _DEAD_WORKER.format(where=where)
    if frame is None and kind not in ("callback", "saving") and is_forked():
        return _AFTER_A_FORK.format(where=where)
    if kind == "callback" and frame is None:
        hooks = [each for each in frames if each.f_code.co_name.startswith("on_")]
        owner = hooks[0].f_locals.get("self") if hooks else None
        return f"the callback {type(owner).__name__}{where}" if owner is not None else f"a callback{where}"
    return f"{_WHAT['input' if frame and kind == 'input or step' else kind]}{where}"


def _in_a_reader() -> FrameType | None:
    """Return the user's innermost frame in a thread that a library runs, as for a generator or a `py_function`."""
    others = {threading.get_ident(), threading.main_thread().ident}
    for thread, top in sys._current_frames().items():
        users = [] if thread in others else list(user_frames(top))
        callers = [each for each, _ in traceback.walk_stack(users[-1])] if users else []
        is_a_worker = any(each.ident == thread and each.name.startswith("safetrain") for each in threading.enumerate())
        if users and (is_a_worker or any(_module(each).startswith(_READERS) for each in callers)):
            return users[0]
    return None


def _has_lost_a_worker(since: float) -> bool:
    """Look for a child that has died, or for the one that a pool has started in its place."""
    with contextlib.suppress(psutil.Error):
        children = psutil.Process().children()
        if any(each.status() == psutil.STATUS_ZOMBIE for each in children):
            return True
        births = [each.create_time() for each in children if each.cmdline() == children[-1].cmdline()]
        return bool(births) and max(births) > since - 2 and max(births) - min(births) > 2
    return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
