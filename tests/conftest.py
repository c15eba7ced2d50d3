import gc
import os
import platform
import signal
import sys
import types

import psutil
import pytest
from hypothesis import HealthCheck, settings

from safetrain.memory import macos, room
from safetrain.memory.sizes import MIB

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare each garbage collection the half million objects that importing TensorFlow has made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell ignores SIGINT in what it starts in the background, and the tests and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _fresh_budgets():
    """The budgets of XLA programs and of fused shapes are for a process, and all tests share one."""
    if "tensorflow" in sys.modules:  # or else nothing has been spent, and importing it takes seconds
        from safetrain._private import caches
        from safetrain.tracing import shared_programs
        from safetrain.tracing.planner import Budget

        shared_programs._programs.clear()
        shared_programs._layouts.clear()

        caches._fused_shapes.clear()
        Budget.spent, Budget.announced = 0, False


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
