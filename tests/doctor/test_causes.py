"""Each kind of leak gets its name and its line, and no cure raises an alarm."""

import ctypes
import subprocess
import sys

import pytest

from safetrain._private import counters
from safetrain.doctor.diagnose import diagnose
from safetrain.testing import assert_no_leak
from tests.doctor import programs

pytestmark = pytest.mark.filterwarnings("ignore:More than 20 figures")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if plt := sys.modules.get("matplotlib.pyplot"):
        plt.close("all")


@pytest.mark.parametrize("name", programs.LEAKS)
def test_a_leak_gets_its_cause_and_its_line(name):
    leak = programs.LEAKS[name]
    if leak.cause == "onednn-cache" and not counters.onednn_is_on():
        pytest.skip("this build doesn't use oneDNN")
    found = diagnose(leak.program())
    assert (found.leaking, found.cause, found.where, found.subject) == (True, leak.cause, leak.where, leak.subject), (
        found
    )
    assert len(found.findings) == 1, found
    assert "`" in found.fix


@pytest.mark.parametrize("name", programs.HEALTHY)
def test_a_healthy_program_raises_no_alarm(name):
    assert_no_leak(programs.HEALTHY[name]())


def test_further_causes_follow_the_largest_each_with_its_rate():
    keep, draw = programs.concatenate_predictions(), programs.draw_eagerly_with_a_new_seed()
    found = diagnose(lambda: (keep(), keep(), keep(), draw()))
    assert [finding.cause for finding in found.findings] == ["retained-objects", "kernel-cache"], found
    assert found.findings[0].mib_per_round == pytest.approx(3, rel=0.15)
    assert found.mib_per_round == pytest.approx(3.7, rel=0.15)


def test_tensors_that_fill_memory_freed_earlier_are_still_seen():
    earlier = [programs.tf.ones(2**18) * 2 for _ in range(64)]
    del earlier  # the pool keeps it, so from here on neither malloc nor the system sees growth
    found = diagnose(programs.remember_every_state())
    assert (found.cause, found.mib_per_round) == ("retained-objects", pytest.approx(1, rel=0.2)), found


def test_a_leak_in_bursts_is_a_leak():
    kept, calls = [], iter(range(100))
    found = diagnose(lambda: next(calls) % 6 or kept.append(programs.np.ones(2**20)))
    assert (found.cause, found.subject) == ("retained-objects", "kept"), found


def test_small_objects_are_named_and_never_called_native():
    class Log:
        rows = []  # noqa: RUF012

    found = diagnose(lambda: Log.rows.extend({"step": step} for step in range(5000)))
    assert (found.cause, found.subject) == ("retained-objects", "Log.rows"), found
    found = diagnose(lambda: [ctypes.pythonapi.Py_IncRef(ctypes.py_object(step / 3)) for step in range(10_000)])
    assert (found.cause, found.subject) == ("retained-objects", None), found


SLACK = """
import ctypes
import safetrain.doctor.diagnose as doctor

count, pin = 0, None

def round_():
    global count, pin
    count += 64
    blocks = [bytearray(b"x" * 2**16) for _ in range(count)]
    pin = max(blocks, key=lambda block: ctypes.addressof(ctypes.c_char.from_buffer(block)))  # the heap can't shrink

print(doctor.diagnose(round_).cause)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it provokes glibc's malloc")
def test_memory_that_malloc_holds_back_is_slack():
    assert subprocess.check_output([sys.executable, "-c", SLACK], text=True) == "allocator-slack\n"
