import types

import psutil
import pytest

from safetrain.memory import room as room_module
from safetrain.memory.room import Room, capacity, room
from tests.memory.processes import MIB

V2_MOUNT = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNT = "40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
MACHINE = Room("the machine", 16384 * MIB, 10000 * MIB)


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Return a function that lays out /proc and /sys on a 16 GiB Linux machine. Numbers are MiB."""
    monkeypatch.setattr(room_module, "ROOT", tmp_path)
    monkeypatch.setattr(room_module.platform, "system", lambda: "Linux")
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: types.SimpleNamespace(total=MACHINE.total, available=MACHINE.left)
    )

    def lay_out(cgroup, mounts, files, swap=0):
        files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
        files |= {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts}
        files["proc/meminfo"] = f"SwapTotal: 99999999 kB\nSwapFree: {swap * 1024} kB"
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value * MIB if isinstance(value, int) else value}\n")

    return lay_out


def container(total, left):
    return Room("the container", total * MIB, left * MIB)


def test_without_control_groups_the_machine_sets_the_room(system):
    assert room() == MACHINE


def test_the_tightest_ancestor_sets_the_room_and_the_smallest_the_capacity(system):
    files = {"job/memory.max": 4096, "job/memory.current": 3900}
    files |= {"job/step/memory.max": 2048, "job/step/memory.current": 1000}
    files |= {"job/step/task_0/memory.max": "max", "job/step/task_0/memory.current": 1000}
    system("0::/job/step/task_0", V2_MOUNT, files)
    assert room() == container(4096, 196)
    assert capacity() == 2048 * MIB


def test_file_cache_counts_as_room_even_when_active(system):
    stat = f"anon {100 * MIB}\nactive_file {700 * MIB}\ninactive_file {200 * MIB}"
    system("0::/", V2_MOUNT, {"memory.max": 1024, "memory.current": 1000, "memory.stat": stat})
    assert room() == container(1024, 924)


@pytest.mark.parametrize(
    ("path", "mounted", "folder"),
    [("/docker/abc", "/", "docker/abc/"), ("/docker/abc", "/docker/abc", ""), ("/../abc", "/", ""), ("/a", "/b", "")],
)
def test_version_1_is_found_wherever_it_is_mounted(system, path, mounted, folder):
    files = {"limit_in_bytes": 1024, "usage_in_bytes": 600, "stat": f"total_inactive_file {100 * MIB}"}
    files = {f"memory/{folder}memory.{name}": value for name, value in files.items()}
    system(f"5:cpu,cpuacct:/other\n4:memory:{path}\n0::/", f"{V1_MOUNT.format(mounted)}\n{V2_MOUNT}", files)
    assert room() == container(1024, 524)


@pytest.mark.parametrize("no_limit", ["9223372036854771712", "9223372036854710272"])
def test_version_1s_huge_number_is_no_limit(system, no_limit):
    system("4:memory:/", V1_MOUNT.format("/"), {"memory/memory.limit_in_bytes": no_limit})
    assert (room(), capacity()) == (MACHINE, MACHINE.total)


@pytest.mark.parametrize(("allowed", "left"), [(0, 24), (300, 224), ("max", 1024)])
def test_swap_counts_as_far_as_version_2_allows(system, allowed, left):
    files = {"memory.max": 1024, "memory.current": 1000, "memory.swap.max": allowed, "memory.swap.current": 100}
    system("0::/", V2_MOUNT, files, swap=1000)
    assert room() == container(1024, left)


def test_swap_counts_as_far_as_version_1_allows(system):
    files = {"limit_in_bytes": 1024, "usage_in_bytes": 1000, "memsw.limit_in_bytes": 1324, "memsw.usage_in_bytes": 1100}
    system("4:memory:/", V1_MOUNT.format("/"), {f"memory/memory.{k}": v for k, v in files.items()}, swap=1000)
    assert room() == container(1024, 224)


def test_a_mac_may_swap_as_much_as_it_has_ram(mac):
    mac.available, mac.swapped = 1024 * MIB, 30720 * MIB
    assert room(used=40960 * MIB).left == 3072 * MIB


def test_a_footprint_that_compresses_well_still_ends_at_twice_a_macs_ram(mac):
    assert room(used=65000 * MIB).left == 536 * MIB


def test_this_machines_room_is_readable():
    assert 0 < room().left <= psutil.virtual_memory().total + psutil.swap_memory().total + capacity()


@pytest.mark.parametrize(
    ("cgroup", "mounts", "files", "expected"),
    [
        ("0::/", V2_MOUNT, {"memory.max": 2048, "memory.high": 1024, "memory.current": 1000}, (1024, 24)),
        (
            "0::/",
            V2_MOUNT,
            {"memory.max": 2048, "memory.current": 2000, "memory.stat": f"slab_reclaimable {1000 * MIB}"},
            (2048, 1048),
        ),
        (
            "4:memory:/",
            V1_MOUNT.format("/"),
            {"memory/memory.limit_in_bytes": 2**40, "memory/memory.stat": f"hierarchical_memory_limit {1024 * MIB}"},
            (1024, 1024),
        ),
    ],
    ids=["memory.high", "reclaimable slab", "an unseen ancestor"],
)
def test_limits_and_cache_that_are_written_elsewhere(system, cgroup, mounts, files, expected):
    system(cgroup, mounts, files)
    assert room() == container(*expected)


@pytest.mark.parametrize("variables", [{"MEM_PER_NODE": "4096"}, {"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "4"}])
def test_slurms_allocation_counts_without_a_control_group(system, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (capacity(), room(used=96 * MIB)) == (4096 * MIB, Room("the SLURM job", 4096 * MIB, 4000 * MIB))


def test_windows_needs_no_performance_counters(system, monkeypatch):
    def fill(reference):
        assert reference._obj.length == 64
        reference._obj.commit_left, reference._obj.commit_limit = 7 * MIB, 9 * MIB

    kernel = types.SimpleNamespace(kernel32=types.SimpleNamespace(GlobalMemoryStatusEx=fill))
    monkeypatch.setattr("ctypes.windll", kernel, raising=False)
    monkeypatch.setattr(room_module.platform, "system", lambda: "Windows")
    monkeypatch.delattr(psutil, "swap_memory")
    assert (room().left, room_module.swap_total()) == (7 * MIB, 9 * MIB)
