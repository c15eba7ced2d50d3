import ctypes
import os
import platform
import sys
import types

import numpy as np
import psutil
import pytest

from safetrain.memory import gpu_memory, live_heap, macos, memory_usage
from tests.memory.processes import MIB, run_python

REUSING = """
import os, resource, sys
from safetrain.memory.usage import keep_for_reuse, memory_usage, trim
keep_for_reuse(int(sys.argv[1]) * os.cpu_count())
before = memory_usage()
for _ in range(5):
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**20 for _ in range(24)]
    del blocks
faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
kept = memory_usage() - before
trim()
print(faults, kept, memory_usage() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it leans on glibc's thresholds")
@pytest.mark.parametrize("wish", [0, 32 * MIB])
def test_memory_that_is_kept_for_reuse_is_not_faulted_in_again_and_can_still_be_trimmed(wish):
    faults, kept, after_a_trim = map(int, run_python("-c", REUSING, str(wish)).stdout.split())
    assert (kept > 16 * MIB) == bool(wish) and after_a_trim < 4 * MIB
    assert faults < 100 or not wish


def test_usage_and_the_live_heap_follow_an_allocation():
    before = np.array([memory_usage(), live_heap()])
    array = np.ones(128 * MIB, "uint8")
    assert np.array([memory_usage(), live_heap()]) - before == pytest.approx(array.nbytes, rel=0.2)


@pytest.mark.parametrize("status_has_only_rss", [False, True], ids=["Linux", "gVisor"])
def test_reading_a_memory_map_costs_nothing_though_rss_counts_it(tmp_path, monkeypatch, status_has_only_rss):
    if status_has_only_rss:
        expected = memory_usage()
        monkeypatch.setattr("safetrain.memory.usage._sum_fields", lambda *_: None)
        assert memory_usage() == pytest.approx(expected, abs=16 * MIB)
    with open(tmp_path / "data", "wb") as file:
        file.truncate(128 * MIB)
    usage, rss = memory_usage(), psutil.Process().memory_info().rss
    mapped = np.memmap(tmp_path / "data", mode="r")
    mapped[::4096].sum()
    assert psutil.Process().memory_info().rss - rss > 100 * MIB
    assert memory_usage() - usage < 16 * MIB


def test_trim_returns_freed_blocks_to_the_system():
    program = """
from safetrain.memory import memory_usage, trim
blocks = [b"x" * 50_000 for _ in range(2000)]
del blocks[:-1]  # the last one keeps malloc from shrinking its heap
before = memory_usage()
trim()
print(before - memory_usage())
"""
    assert int(run_python("-c", program).stdout) > 80 * MIB


def test_the_rusage_struct_has_the_layout_of_macos():
    assert ctypes.sizeof(macos.RusageInfoV0) == 96
    assert macos.RusageInfoV0.ri_phys_footprint.offset == 72


def test_macos_reports_the_footprint_and_not_the_resident_size(mac):
    assert memory_usage() == mac.footprint
    assert mac.calls == [(os.getpid(), 0)]


def test_a_failed_macos_call_is_an_error_and_not_a_zero(mac):
    mac.status = -1
    with pytest.raises(OSError, match="proc_pid_rusage"):
        memory_usage()


def test_windows_reports_the_commit_charge(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: types.SimpleNamespace(rss=1, vms=2))
    assert memory_usage() == 2


def test_the_guard_and_the_command_line_load_neither_tensorflow_nor_numpy():
    program = """
import sys, safetrain.cli, safetrain.memory, safetrain.metal
safetrain.memory.MemoryGuard().check()
safetrain.metal.refuse_broken_install()
print(safetrain.memory.gpu_memory(), {"tensorflow", "keras", "numpy"} & set(sys.modules))
"""
    assert run_python("-c", program).stdout == "None set()\n"


@pytest.mark.parametrize(("readings", "total"), [([], None), ([0], None), ([3, 4], 7)])
def test_gpu_memory_adds_up_the_devices_that_report_it(monkeypatch, readings, total):
    import tensorflow as tf

    gpus = [tf.config.LogicalDevice(f"/device:GPU:{i}", "GPU") for i in range(len(readings))]
    for name in ("get_visible_devices", "list_logical_devices"):
        monkeypatch.setattr(tf.config, name, lambda kind: gpus)
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda name: {"current": readings[int(name[-1])]})
    assert "tensorflow" in sys.modules
    assert gpu_memory() == total
