"""The fork server: a process that has imported TensorFlow and run nothing, and forks a child for each isolated call.

`multiprocessing` has one too, but its children import the user's `__main__`, and it is a global setting.
"""

import contextlib
import gc
import importlib
import os
import select
import socket
import sys
import time
from pathlib import Path

from safetrain.memory.tree import ProcessTree
from safetrain.runs import child

READY = b"ready"


def main() -> None:
    """Import TensorFlow, and serve requests for children. Exit silently if forking would not be safe."""
    control = socket.socket(fileno=int(sys.argv[1]))
    parent = os.getppid()
    for name in ("tensorflow", "keras"):
        importlib.import_module(name)
    if not _is_single_threaded():
        os._exit(0)
    gc.collect()
    gc.freeze()  # so that a child's collections don't copy these pages
    with contextlib.suppress(OSError):
        control.sendall(READY)
    child.serve(_fork_on_request(control, parent))


def _is_single_threaded() -> bool:
    """Tell whether this process has one thread, as a safe fork needs: a child inherits other threads' locks.

    OpenBLAS stops its threads at a fork, so this forks once before it counts.
    """
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    # pandas loads pyarrow, whose jemalloc has a thread, and fork handlers that make it safe.
    return len([name for name in names if name != "jemalloc_bg_thd"]) == 1


def _fork_on_request(control: socket.socket, parent: int) -> socket.socket:
    """Serve until the parent goes. Only a child returns, with its channel to the parent.

    A request is four descriptors: the channel, the child's stdout and stderr, and a pipe on which to report first
    its process id and then its exit code.
    """
    reports: dict[int, int] = {}
    while os.getppid() == parent:  # a fork of the parent can keep `control` open after it
        if select.select([control], [], [], 0.01 if reports else 1.0)[0]:
            descriptors = []
            with contextlib.suppress(OSError):
                descriptors = socket.recv_fds(control, 1, 4)[1]
            if not descriptors:
                break
            channel, stdout, stderr, report = descriptors
            if (pid := os.fork()) == 0:
                _become_child(stdout, stderr, close=[control.detach(), report, *reports.values()])
                return socket.socket(fileno=channel)
            for descriptor in (channel, stdout, stderr):
                os.close(descriptor)
            reports[pid] = report
            _report(report, pid)
        _report_exits(reports)
    if reports:
        time.sleep(1)  # a child ends by itself and tidies up, unless a native call holds the GIL
        ProcessTree(os.getpid(), spare=[os.getpid()]).kill()
    os._exit(0)


def _become_child(stdout: int, stderr: int, *, close: list[int]) -> None:
    os.setsid()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in (stdout, stderr, *close):
        os.close(descriptor)


def _report_exits(reports: dict[int, int]) -> None:
    for pid in list(reports):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _report(reports[pid], os.waitstatus_to_exitcode(status))
            os.close(reports.pop(pid))


def _report(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, b"%d\n" % number)
