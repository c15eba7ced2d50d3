"""Starting an isolated call's process: forked from the preloaded server where that is safe, else spawned."""

import atexit
import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

import psutil

from safetrain.children import python_command
from safetrain.errors import MemoryLimitError
from safetrain.memory import format_size
from safetrain.memory.usage import usage_of
from safetrain.runs.server import READY

# Variables that libraries read as they load, so that a server which was started under other values won't do.
_READ_AT_IMPORT = ("TF_", "KERAS_", "XLA_", "ONEDNN_", "DNNL_", "OMP_", "OPENBLAS_", "MALLOC_", "LD_", "PYTHON")
_HARMLESS = ("TF_CONFIG", "TF_CPP_MIN_LOG_LEVEL")  # read later; set by importing TensorFlow


@dataclasses.dataclass(frozen=True)
class Child:
    """The parent's handle to a child process that waits for its call."""

    pid: int
    channel: socket.socket
    stdout: IO[bytes]
    stderr: IO[bytes]
    wait: Callable[[], int | None]  # call once; returns the exit code as subprocess does, or None if it is lost


def start_child(limit: int | None) -> Child:
    """Start a child process. Raise MemoryLimitError if it is known that one would start above `limit`."""
    return (_servers.fork(limit) if sys.platform == "linux" else None) or _spawn()


def _blocking_pair() -> tuple[socket.socket, socket.socket]:
    """Return connected sockets that ignore `socket.setdefaulttimeout`, since a call may take days."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


def _start(module: str, output: int) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Run a module's `main` in a new process, out of Ctrl-C's reach. Return the process and a socket to it."""
    ours, theirs = _blocking_pair()
    options: dict[str, Any]
    if sys.platform == "win32":
        theirs.set_inheritable(True)
        options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]})}
    else:
        options = {"pass_fds": [theirs.fileno()], "start_new_session": True}
    with theirs:
        command = [*python_command(module, "main()"), str(theirs.fileno())]
        process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    return process, ours


def _spawn() -> Child:
    process, ours = _start("safetrain.runs.child", subprocess.PIPE)
    assert process.stdout is not None and process.stderr is not None
    return Child(process.pid, ours, process.stdout, process.stderr, process.wait)


class _Server:
    """The parent's end of `runs.server`."""

    def __init__(self) -> None:
        # If TensorFlow fails to load here, it does so again in a spawned child, whose output is shown.
        self._process, self._control = _start("safetrain.runs.server", subprocess.DEVNULL)
        try:
            self.usable = self._control.recv(len(READY)) == READY
            self._size = usage_of(self._process.pid)
        except BaseException:
            self._process.kill()
            self.close()
            raise

    def fork(self, limit: int | None) -> Child | None:
        """Return a new child, or None if the server has died."""
        if limit is not None and limit < self._size:
            raise MemoryLimitError(
                f"The memory limit of {format_size(limit)} is below the {format_size(self._size)} that a process "
                "holds before the call begins, with TensorFlow loaded. The limit is for the whole process: raise it."
            )
        ours, theirs = _blocking_pair()
        readers, writers = zip(os.pipe(), os.pipe(), os.pipe(), strict=True)
        stdout, stderr, report = (os.fdopen(reader, "rb", buffering=0) for reader in readers)
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"f"], [theirs.fileno(), *writers])
        for writer in writers:
            os.close(writer)

        def wait() -> int | None:
            with report:
                return int(code) if (code := report.readline()) else None

        if pid := report.readline():
            return Child(int(pid), ours, stdout, stderr, wait)
        for end in (ours, stdout, stderr, report):
            end.close()
        return None

    def is_busy(self) -> bool:
        return self._process.poll() is None and bool(psutil.Process(self._process.pid).children())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        self._process.wait()


class _Servers:
    """The fork servers: one for the present environment variables, and earlier ones until their children end."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._servers: dict[frozenset[tuple[str, str]], _Server] = {}

    def fork(self, limit: int | None) -> Child | None:
        settings = frozenset(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(_READ_AT_IMPORT) and name not in _HARMLESS
        )
        with self._lock:
            for stale in [key for key, server in self._servers.items() if key != settings and not server.is_busy()]:
                self._servers.pop(stale).close()
            if settings not in self._servers:
                self._servers[settings] = _Server()
            if not self._servers[settings].usable:
                return None
            child = self._servers[settings].fork(limit)
            if child is None:
                self._servers.pop(settings).close()
            return child

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()


_servers = _Servers()
atexit.register(_servers.close)
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_servers.forget)
