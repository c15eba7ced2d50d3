"""The hard memory limit. Another process enforces it, since only that can act in the middle of a native call."""

import os
import subprocess
import sys
import threading
import time

import psutil

from safetrain.children import python_command
from safetrain.errors import SafeTrainError
from safetrain.memory.growth import Growth
from safetrain.memory.limits import Limit, MachineLimit, StatedLimit
from safetrain.memory.sizes import GIB
from safetrain.memory.supervision import request_restart
from safetrain.memory.tree import ProcessTree, is_alive
from safetrain.memory.work import WorkClock
from safetrain.messages import tell

_FASTEST_FILL = 32 * GIB  # bytes a second; with huge pages, one thread alone passes 10 GiB


class TreeMonitor:
    """Reads a process tree's memory from outside, and checks it against the machine's and against `limit`."""

    def __init__(self, tree: ProcessTree, limit: int | None) -> None:
        self.tree = tree
        self.growth = Growth(WorkClock(tree.cpu_sample))
        self.pause = 0.0  # seconds for which the tree can safely go unwatched
        self._limits: list[Limit] = [MachineLimit(last_resort=True)]
        if limit is not None:
            self._limits.insert(0, StatedLimit(limit, "the job"))

    def breach(self) -> str | None:
        """Take a reading, and say why the tree must be killed, if it must."""
        used = self.tree.usage()
        self.growth.add(time.monotonic(), used)
        self.pause = min(max(min(limit.left(used) for limit in self._limits) / _FASTEST_FILL, 0.01), 0.1)
        for limit in self._limits:
            if limit.breach(used) and (reason := limit.breach(self.tree.usage(exact=True), again=True)):
                return reason
        return None


class Watchdog:
    """A small process that kills this one and its descendants at `limit`, and ends when this one does."""

    def __init__(self, limit: int | None) -> None:
        self._process = subprocess.Popen(
            python_command(__name__, f"keep_watch({os.getpid()}, {limit})"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # out of Ctrl-C's reach, which on Windows takes the flag
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pid = self._process.pid
        assert self._process.stdout is not None
        if not self._process.stdout.readline():
            self.stop()
            raise SafeTrainError(f"kill=True needs a second process, and {sys.executable} failed to run it.")

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


def keep_watch(pid: int, limit: int | None) -> None:
    """Watch the process `pid` until it ends, and kill its tree at a breach. This is the watchdog's main function."""
    owner = psutil.Process(pid)
    ourselves = {os.getpid(), os.getppid()} - {pid}  # on Windows, a virtual environment's Python has a launcher
    monitor = TreeMonitor(ProcessTree(pid, spare=ourselves), limit)
    orphaned = threading.Event()

    def wait_for_end_of_input() -> None:
        os.read(0, 1)
        orphaned.set()

    threading.Thread(target=wait_for_end_of_input, daemon=True).start()
    print("watching", flush=True)
    while (reason := monitor.breach()) is None:
        if orphaned.wait(monitor.pause) or not is_alive(owner):  # a fork of the owner can hold the pipe open
            return
    monitor.tree.freeze()
    request_restart(f"its own guard killed it: {reason}")
    sudden = monitor.growth.cause().text
    advice = "Raise the limit." if sudden else "Raise the limit, or look for a leak with `safetrain doctor`."
    tell(f"killing process {pid}: {reason}. {sudden or monitor.growth.describe()}\n{advice}")
    monitor.tree.kill()
