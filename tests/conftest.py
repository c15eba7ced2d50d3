import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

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
        from safetrain.tracing.planner import Budget

        caches._fused_shapes.clear()
        Budget.spent, Budget.announced = 0, False
