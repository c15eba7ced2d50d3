"""`safetrain run`: an unmodified script under a hard memory limit, restarted when memory stops it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import psutil

from safetrain.memory.causes import Cause
from safetrain.memory.growth import Growth, Reading
from safetrain.memory.room import oom_kills
from safetrain.memory.supervision import Supervision, dead_end, take_notes
from safetrain.memory.tree import ProcessTree
from safetrain.memory.watchdog import TreeMonitor
from safetrain.messages import tell
from safetrain.runs.restarts import Restarts

_KILLED = 128 + 9
_PR_SET_PDEATHSIG = 1


def _signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_STOP_SIGNALS = _signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1")
_FORWARDED_SIGNALS = _STOP_SIGNALS + _signals("SIGUSR2")
_KEYBOARD_SIGNALS = _signals("SIGINT", "SIGQUIT")


class Supervisor:
    """Runs a command with this process's streams and signals, and kills the command's process tree at `limit`.

    Without `restarts` it runs the command once, and leaves any advice to its caller. `meanwhile` is called with the
    command's process id after each reading of its memory.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        limit: int | None,
        restarts: Restarts | None,
        environment: Mapping[str, str] | None = None,
        meanwhile: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.attempts: list[Growth] = []
        """The readings of each attempt's memory."""
        self.endings: list[str] = []
        """Why each attempt ended early, or "" if the script ended by itself."""
        self._environment, self._meanwhile = dict(environment or {}), meanwhile
        self._command = command
        self._limit = limit
        self._restarts = restarts
        self._child: subprocess.Popen[bytes] | None = None
        self._stop_signal: int | None = None

    def run(self) -> int:
        """Return the exit code of the last attempt, as a shell would report it."""
        with self._forwarding_signals(), tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
            notes_path = Path(folder, "notes")
            supervision = Supervision(str(notes_path), self._limit, root=os.getpid(), spare=[os.getpid()])
            while True:
                code, monitor, killed_because, seen = self._attempt(supervision)
                notes = take_notes(notes_path)
                reason = killed_because or next(iter(notes["restart"]), None)
                if code == 0 or reason is None:
                    self.endings.append("")
                    return code
                monitor.tree.kill()  # whatever the script left running would count against the next attempt
                # A guard inside knows what the script was doing. If it stopped the script itself, it has said so.
                if leak := "".join(notes["cause"][-1:]):  # however large its last step was
                    seen = Cause(leak)
                cause = (dead_end(notes) or seen.text or monitor.growth.describe()) if killed_because else ""
                tell(f"the script ended early: {reason.rstrip('.')}. {cause}".rstrip())
                self.endings.append(f"{reason.rstrip('.')}. {cause or dead_end(notes) or leak}".rstrip())
                if self._restarts is None or self._stop_signal is not None or code - 128 in _STOP_SIGNALS:
                    return code
                is_dead_end = bool(dead_end(notes)) or not (seen.restart_helps or notes["progress"])
                if refusal := self._restarts.take(
                    notes["progress"],
                    is_dead_end=is_dead_end,
                    is_sudden=bool(seen.text) and not leak,
                    is_named=bool(leak),
                ):
                    tell(refusal)
                    return code
                tell(f"restart {self._restarts.used} of {self._restarts.allowed}.")

    def _attempt(self, supervision: Supervision) -> tuple[int, TreeMonitor, str | None, Cause]:
        """Run the command once. Return its exit code, its monitor, and for a memory kill, the reason and the cause."""
        oom_kills_before = oom_kills()
        self._child = child = subprocess.Popen(
            self._command,
            env=os.environ | self._environment | supervision.environment(),
            close_fds=False,  # `3>log` and `<(...)` in a shell are streams too
            preexec_fn=_end_with_parent(),
        )
        if self._stop_signal is not None:  # it came while there was no child to pass it to
            child.send_signal(self._stop_signal)
        monitor, writes = TreeMonitor(ProcessTree(child.pid), self._limit), _WriteWatcher(child.pid)
        self.attempts.append(monitor.growth)
        while child.poll() is None:
            writes.poll(monitor.growth.latest)
            if breach := monitor.breach():
                monitor.tree.kill()
                child.wait()
                return _KILLED, monitor, f"it was killed because {breach}", monitor.growth.cause(writes.latest)
            self._meanwhile(child.pid)
            time.sleep(monitor.pause)
        code = child.returncode if child.returncode >= 0 else 128 - child.returncode
        if code == _KILLED and oom_kills() > oom_kills_before:
            return code, monitor, "the system killed it for lack of memory", monitor.growth.cause()
        return code, monitor, None, Cause("")

    @contextlib.contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        # An ignored signal, as under nohup, stays ignored, and the child inherits that.
        wanted = [number for number in _FORWARDED_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
        previous = {number: signal.signal(number, self._forward) for number in wanted}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        if number in _STOP_SIGNALS:
            self._stop_signal = number
        # A terminal sends Ctrl-C to the child as well, and a second one would abort its checkpoint.
        if self._child is not None and not (number in _KEYBOARD_SIGNALS and _in_terminal_foreground()):
            self._child.send_signal(number)


class _WriteWatcher:
    """Watches when a process last wrote anything, and so may have saved a checkpoint of its own."""

    def __init__(self, pid: int) -> None:
        self._pid, self._count = pid, 0
        self.latest: Reading | None = Reading(0.0, 0)
        """The last memory reading before the latest write, or None where the system doesn't count writes."""

    def poll(self, previous: Reading) -> None:
        """Check for writes since the reading `previous`."""
        try:
            count = psutil.Process(self._pid).io_counters().write_count
        except (AttributeError, OSError, psutil.Error):  # macOS doesn't say
            self.latest = None
            return
        if count != self._count:
            self._count, self.latest = count, previous


def _in_terminal_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _end_with_parent() -> Callable[[], object] | None:
    """Return a `preexec_fn` that has Linux send the child SIGTERM if the supervisor dies, so none runs unguarded."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
