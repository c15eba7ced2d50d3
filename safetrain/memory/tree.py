"""A process and its descendants: what they cost together, and how to end them."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection

import psutil

from safetrain.memory.usage import share_of, usage_of
from safetrain.memory.work import CpuSample

_GONE = (OSError, psutil.Error)


class ProcessTree:
    """The process `root` and all that it starts. A member stays one after its parent has ended.

    Processes in `spare` are neither counted nor killed.
    """

    def __init__(self, root: int, *, spare: Collection[int] = ()) -> None:
        self._members: dict[int, psutil.Process] = {}
        with contextlib.suppress(*_GONE):
            self._members[root] = psutil.Process(root)
        self._spare = frozenset(spare)
        self._seen = {root}
        self._overlap = 0
        self._overlap_of: set[int] = set()
        self._overlap_expires = 0.0
        self._cpu_times: dict[int, tuple[float, float]] = {}
        self._user = self._system = 0.0
        self._refresh()

    def usage(self, *, exact: bool = False) -> int:
        """Return the bytes that the members hold, counting once the pages that forks share.

        Finding those pages is slow, so unless `exact`, an earlier count of them may be reused.
        """
        # Between vfork and exec a child shows all its parent's memory as its own, so a newcomer waits a reading.
        newcomers = self._refresh()
        pids = self._members.keys() - self._spare - newcomers
        total = _add_up(usage_of, pids)
        if len(pids) < 2:
            return total
        start = time.monotonic()
        if exact or pids != self._overlap_of or start > self._overlap_expires:
            self._overlap, self._overlap_of = max(0, total - _add_up(share_of, pids)), pids
            self._overlap_expires = start + max(1.0, 100 * (time.monotonic() - start))
        return max(0, total - self._overlap)

    def cpu_sample(self) -> CpuSample:
        """Return the CPU times of the members, past ones included, and on Linux whether all are asleep."""
        pids = self._members.keys() - self._spare
        before, self._cpu_times = self._cpu_times, {}
        for pid in pids:
            with contextlib.suppress(*_GONE):
                times, (user, system) = self._members[pid].cpu_times(), before.get(pid, (0.0, 0.0))
                self._cpu_times[pid] = times.user, times.system
                self._user += times.user - user
                self._system += times.system - system
        return CpuSample(self._user, self._system, all(map(_is_asleep, pids)) if sys.platform == "linux" else None)

    def freeze(self) -> None:
        """Suspend every member, so that none allocates more or starts another."""
        frozen = set(self._spare)
        while running := self._members.keys() - frozen:
            for pid in running:
                with contextlib.suppress(*_GONE):
                    self._members[pid].suspend()
            frozen |= running
            self._refresh()

    def kill(self) -> None:
        """End every member, and wait until their memory is free."""
        self.freeze()
        doomed = [process for pid, process in self._members.items() if pid not in self._spare]
        for process in reversed(doomed):  # the root last: whoever waits for it finds the rest gone
            with contextlib.suppress(*_GONE):
                process.kill()
        deadline = time.monotonic() + 10
        while any(map(is_alive, doomed)) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _refresh(self) -> set[int]:
        """Update the members and return the new ones. Only unseen processes are examined, which keeps it cheap."""
        pids = set(psutil.pids())
        unseen, self._seen = pids - self._seen, pids
        self._members = {pid: process for pid, process in self._members.items() if pid in pids}
        parents = {}
        for pid in unseen:
            with contextlib.suppress(*_GONE):
                process = psutil.Process(pid)
                parents[process] = process.ppid()
        before = set(self._members)
        while children := [process for process, parent in parents.items() if self._is_member(parent, of=process)]:
            for process in children:
                self._members[process.pid] = process
                del parents[process]
        return self._members.keys() - before

    def _is_member(self, parent: int, *, of: psutil.Process) -> bool:
        """Tell whether `parent` is a member and older than the process `of`.

        Windows keeps an orphan's parent id and reuses ids, so an unrelated process may name a younger member.
        """
        try:
            return parent in self._members and of.create_time() >= self._members[parent].create_time()
        except _GONE:
            return False


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process still runs. Unlike `wait`, this leaves its exit status to its parent."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except _GONE:
        return False


def _is_asleep(pid: int) -> bool:
    """Return whether no thread of a Linux process is runnable (state R) or waits for a disk or a page (state D)."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as stat:
                if stat.read().rpartition(b") ")[2].startswith((b"R", b"D")):
                    return False
    return True


def _add_up(measure: Callable[[int], int], pids: Collection[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(*_GONE):
            total += measure(pid)
    return total
