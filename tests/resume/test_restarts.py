"""Real processes: a job that leaks finishes through restarts, and one that is killed resumes."""

import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import keras
import pytest

import safetrain
from examples import survive_a_leak
from safetrain.runs.errors import ChildKilledError
from tests.zoo import assert_identical


@pytest.fixture(scope="module")
def undisturbed():
    return survive_a_leak.train(None)


@pytest.mark.slow
def test_the_leaking_example_finishes_bit_identically_through_restarts(undisturbed):
    run = [sys.executable, "-m", "safetrain", "run", "--memory-limit", "1000MiB", "--restarts", "3"]
    ran = subprocess.run([*run, survive_a_leak.__file__, "run", "800"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "MemoryLimitError: Training stopped" in ran.stderr and "resuming" in ran.stderr
    assert_identical(survive_a_leak.train("run"), undisturbed)


def killed_job(folder, epoch, delay, in_mid_write):
    from safetrain.state import checkpoints

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(now, logs):
        if now == epoch and in_mid_write:
            checkpoints.view = lambda variable: die()
        elif now == epoch:
            threading.Timer(delay, die).start()

    survive_a_leak.train(folder, [keras.callbacks.LambdaCallback(on_epoch_end=arm)], checkpoint_every=7)


def test_sigkill_at_any_moment_resumes_bit_identically(undisturbed, tmp_path):
    moments = random.Random(0)
    for epoch, in_mid_write in [(1, False), (6, True)]:
        with pytest.raises(ChildKilledError, match="SIGKILL"):
            safetrain.isolated(killed_job)(tmp_path, epoch, moments.uniform(0, 0.02), in_mid_write)
    assert Path("safetrain-fit1-unfinished").exists()
    assert_identical(survive_a_leak.train(tmp_path), undisturbed)
    assert not Path("safetrain-fit1-unfinished").exists()
