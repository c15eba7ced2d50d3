import signal

import pytest

from tests.memory.processes import MIB, ends_soon, run_python, start_python

PRELUDE = """
import os, subprocess, sys, time, psutil
from safetrain.memory import MemoryGuard, memory_usage

def show_children():
    print(*(child.pid for child in psutil.Process().children()), flush=True)
"""


def test_one_native_allocation_is_killed_midway_with_every_descendant():
    program = """
with MemoryGuard("200MiB", kill=True):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    show_children()
    b"x" * 2**31  # holds the GIL, so no thread of this process could act
    print("survived")
"""
    result = run_python("-c", PRELUDE + program)
    assert result.returncode == -signal.SIGKILL
    assert "over its limit of 200 MiB" in result.stderr
    pids = list(map(int, result.stdout.split()))
    assert len(pids) == 2
    assert all(map(ends_soon, pids))


def test_check_stops_a_leak_before_the_watchdog_would():
    program = """
kept = []
with MemoryGuard("200MiB", kill=True) as guard:
    try:
        while True:
            guard.check()
            kept.append(b"x" * 2**21)
            time.sleep(0.005)
    except MemoryError:
        print(memory_usage())
show_children()
"""
    result = run_python("-c", PRELUDE + program)
    usage, children = result.stdout.splitlines()
    assert 160 * MIB < int(usage) < 200 * MIB
    assert (result.returncode, children) == (0, "")


def test_the_watchdog_dies_with_its_owner():
    program = "with MemoryGuard(kill=True):\n    show_children()\n    sys.stdin.read()"
    with start_python("-c", PRELUDE + program) as owner:
        watchdog = int(owner.stdout.readline())
        assert not ends_soon(watchdog, seconds=0.2)
        owner.kill()
    assert ends_soon(watchdog)


@pytest.mark.parametrize(("work", "code"), [("pass", 0), ("data[::4096] = bytes(len(data) // 4096)", -signal.SIGKILL)])
def test_pages_that_forks_share_count_once_until_they_are_copied(work, code):
    program = f"""
data = bytearray(b"x") * (80 * 2**20)
with MemoryGuard("220MiB", kill=True) as guard:
    guard.check()
    for _ in range(3):
        if os.fork() == 0:
            {work}
            time.sleep(2 if {code} == 0 else 20)
            os._exit(0)
    for _ in range(3):
        os.wait()
"""
    assert run_python("-c", PRELUDE + program).returncode == code
