import platform
import types

import psutil
import pytest

from safetrain.memory import guard, limits, macos, room
from tests.memory.processes import MIB


class Container:
    """A made-up cgroup v2 file system, whose usage is this process's and a neighbour's."""

    def __init__(self, root):
        (root / "proc/self").mkdir(parents=True)
        (root / "proc/self/cgroup").write_text("0::/\n")
        (root / "proc/self/mountinfo").write_text("30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
        self.folder = root / "sys/fs/cgroup"
        self.folder.mkdir(parents=True)
        self.seconds = 100.0
        self.set(limit=2048, ours=300)

    def set(self, **mib):
        """Change `limit`, `ours`, `neighbour` or `cache`, and let a second pass."""
        self.mib = {"neighbour": 0, "cache": 0, **getattr(self, "mib", {}), **mib}
        limit, ours, neighbour, cache = (self.mib[name] * MIB for name in ("limit", "ours", "neighbour", "cache"))
        (self.folder / "memory.max").write_text(f"{limit}\n")
        (self.folder / "memory.current").write_text(f"{ours + neighbour + cache}\n")
        (self.folder / "memory.stat").write_text(f"anon {ours + neighbour}\nactive_file {cache}\ninactive_file 0\n")
        self.seconds += 1


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A 2 GiB container around this process, with the real readings of this process."""
    if platform.system() != "Linux":
        pytest.skip("control groups are Linux's")
    monkeypatch.setattr(room, "ROOT", tmp_path / "root")
    return Container(tmp_path / "root")


@pytest.fixture
def simulation(container, monkeypatch):
    """The same, with the clock and this process's usage under the test's control."""
    clock = types.SimpleNamespace(monotonic=lambda: container.seconds)
    monkeypatch.setattr(guard, "time", clock)
    monkeypatch.setattr(limits, "time", clock)
    for name in ("memory_usage", "_after_collecting"):
        monkeypatch.setattr(guard, name, lambda: container.mib["ours"] * MIB)
    return container


@pytest.fixture
def mac(monkeypatch):
    """macOS at the level of its system calls: a 32 GiB Mac, on which this process's footprint is 5 GiB."""
    state = types.SimpleNamespace(footprint=5120 * MIB, available=8192 * MIB, swapped=0, status=0, calls=[])

    def proc_pid_rusage(pid, flavor, buffer):
        state.calls.append((pid, flavor))
        raw = memoryview(buffer._obj).cast("B")
        raw[64:72] = (1 * MIB).to_bytes(8, "little")  # the resident size, which misses Metal's buffers
        raw[72:80] = state.footprint.to_bytes(8, "little")
        return state.status

    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(macos, "_libproc", lambda: types.SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: types.SimpleNamespace(total=32768 * MIB, available=state.available)
    )
    monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(total=state.swapped, used=state.swapped))
    monkeypatch.setattr(room.shutil, "disk_usage", lambda path: types.SimpleNamespace(free=500_000 * MIB))
    return state
