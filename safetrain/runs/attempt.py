"""One attempt at an isolated call, from the parent's side: feed the child, watch it, and leave nothing behind."""

import codecs
import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, TextIO

from safetrain.errors import MemoryLimitError
from safetrain.memory import format_size
from safetrain.memory.room import oom_kills
from safetrain.memory.tree import ProcessTree
from safetrain.memory.watchdog import TreeMonitor
from safetrain.runs.child import Outcome, ProcessContext
from safetrain.runs.errors import ChildCrashedError, ChildKilledError, ChildTimeoutError
from safetrain.runs.launch import Child
from safetrain.runs.payload import Payload

_SECONDS_TO_EXIT = 10.0
_SECONDS_TO_SAVE = 60.0
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP", "SIGSYS")


class Attempt:
    """One try at an isolated call, in one child process."""

    def __init__(self, child: Child, name: str, *, limit: int | None) -> None:
        self._child = child
        self._name = name
        self._monitor = TreeMonitor(ProcessTree(child.pid), limit)
        self._oom_kills = oom_kills()
        self._reply: tuple[Outcome, Payload] | None = None
        self._failure: Exception | None = None
        self.was_killed = ""
        """The message of the kill, if the child was killed at its memory limit."""
        self._code: int | None = None
        self._ended = threading.Event()
        self._answered = threading.Event()

    def run(self, context: ProcessContext, call: Payload, *, deadline: float) -> tuple[Outcome, Payload]:
        """Return the child's reply, or raise the error that says why there is none."""
        threads = [
            _start(self._wait_for_exit),
            _start(_relay, self._child.stdout, sys.stdout),
            _start(_relay, self._child.stderr, sys.stderr),
        ]
        try:
            threads.append(_start(self._exchange, context, call))
            self._watch_until(deadline)
        except KeyboardInterrupt:
            if sys.platform != "win32":  # there, the console has told the child as well
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._child.pid, signal.SIGINT)
            with contextlib.suppress(MemoryLimitError, ChildTimeoutError):  # let a `fit` save; a second Ctrl-C won't
                self._watch_until(time.monotonic() + _SECONDS_TO_SAVE)
            raise
        finally:
            self._kill_what_is_left()
            for thread in threads:
                thread.join(_SECONDS_TO_EXIT)
            with contextlib.suppress(OSError):
                self._child.channel.shutdown(socket.SHUT_RDWR)
            self._child.channel.close()
        if self._reply is None:
            raise self._failure or self._cause_of_death()
        return self._reply

    def _watch_until(self, deadline: float) -> None:
        while not self._ended.wait(self._monitor.pause):
            breach = self._monitor.breach()
            if self._answered.is_set():
                # Only exit handlers and leftover threads remain, and they may not hold up the answer.
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_EXIT)
                if breach or time.monotonic() > deadline:
                    return
            elif breach:
                self.was_killed, growth = f"{self._name} was killed: {breach}.", self._monitor.growth
                raise MemoryLimitError(f"{self.was_killed} {growth.cause().text or growth.describe()}".rstrip())
            elif time.monotonic() > deadline:
                raise ChildTimeoutError(f"{self._name} was still running at its timeout, and was killed.")

    def _kill_what_is_left(self) -> None:
        self._monitor.tree.kill()
        if sys.platform != "win32":  # what the child started in its last moment is still in its process group
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _wait_for_exit(self) -> None:
        self._code = self._child.wait()
        self._ended.set()

    def _exchange(self, context: ProcessContext, call: Payload) -> None:
        try:
            with self._child.channel.makefile("rwb") as stream:
                pickle.dump(context, stream)
                call.write(stream)
                self._reply = pickle.load(stream), Payload.read(stream)
            self._child.channel.sendall(b".")
        except (EOFError, OSError, pickle.UnpicklingError):
            pass  # the child has died, and its exit code will say why
        except Exception as error:  # such as a result that doesn't fit in this process
            self._failure = error
        finally:
            self._answered.set()

    def _cause_of_death(self) -> Exception:
        name, code = self._name, self._code
        if code is None:
            return ChildKilledError(f"{name} was ended, because something killed the process that started it.")
        if code >= 0:
            return ChildCrashedError(f"{name}'s process exited with code {code} and no result. See its output above.")
        cause = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        if cause in _CRASH_SIGNALS:
            return ChildCrashedError(f"{name} crashed in native code, with {cause}. Its Python stack is printed above.")
        if cause == "SIGKILL" and oom_kills() > self._oom_kills:
            held = format_size(self._monitor.growth.latest.used)
            return MemoryLimitError(f"{name} was killed by the system for lack of memory, when it held {held}.")
        return ChildKilledError(f"{name} was killed by {cause} from outside, as by a user or a job scheduler.")


def _start(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="safetrain-isolated", daemon=True)
    thread.start()
    return thread


def _relay(source: IO[bytes], target: TextIO) -> None:
    """Copy a child's output as it comes. Going through `sys.stdout` makes the output appear in a notebook too."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with source:
        while data := source.read(65536):
            with contextlib.suppress(Exception):  # keep reading, or the child would block on a full pipe
                target.write(decoder.decode(data))
                target.flush()
