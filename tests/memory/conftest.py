import platform
import types

import pytest

from safetrain.memory import guard, limits, room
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
