"""What other systems and allocators do differently."""

import ctypes.util
import os
import subprocess
import sys
import time

import psutil
import pytest
import tensorflow as tf

from safetrain._private import graphs
from safetrain.memory.tree import ProcessTree
from safetrain.state.store import Store


def test_an_older_stranger_that_names_the_job_as_its_parent_is_left_alone(monkeypatch):
    sleep = [sys.executable, "-c", "import time; time.sleep(60)"]
    with subprocess.Popen(sleep) as stranger:
        time.sleep(0.05)
        with subprocess.Popen(sleep) as job:
            real = psutil.Process.ppid
            monkeypatch.setattr(
                psutil.Process, "ppid", lambda each: job.pid if each.pid == stranger.pid else real(each)
            )
            ProcessTree(job.pid).kill()
        is_alive = stranger.poll() is None
        stranger.kill()
    assert is_alive


@pytest.mark.parametrize("name", ["tcmalloc_minimal", "jemalloc"])
def test_a_leak_is_seen_under_another_allocator(name):
    library = ctypes.util.find_library(name) or pytest.skip(f"{name} isn't installed")
    code = (
        "import numpy, safetrain; freed = [numpy.ones(1 << 17) for _ in range(100)]; del freed; held = []\n"
        "print(safetrain.diagnose(lambda: held.append(numpy.ones(1 << 17))).leaking)\n"
        "print(safetrain.diagnose(lambda: numpy.ones(1 << 17).sum()).leaking)"
    )
    ran = subprocess.run([sys.executable, "-c", code], env={**os.environ, "LD_PRELOAD": library}, capture_output=True)
    assert ran.stdout.split() == [b"True", b"False"]


@pytest.mark.parametrize(("folder", "size_in_the_trash"), [("MyDrive", 0), ("disk", None)])
def test_an_old_checkpoint_is_emptied_on_drive_and_one_that_is_held_ends_no_fit(
    tmp_path, monkeypatch, folder, size_in_the_trash
):
    def refuse(path, **_):
        raise PermissionError

    (tmp_path / folder).mkdir()
    store = Store(tmp_path / folder, "loop")
    size = (first := store.write({}, {})).stat().st_size
    monkeypatch.setattr("pathlib.Path.unlink", refuse)
    for _ in range(2):
        store.write({}, {})
    assert first.stat().st_size == (size if size_in_the_trash is None else size_in_the_trash)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_draws_only_for_its_own_dropout(dropout):
    with tf.Graph().as_default():
        state, parameters = tf.zeros((1, 1, 1)), tf.zeros(16)
        outputs = tf.raw_ops.CudnnRNN(input=state, input_h=state, input_c=state, params=parameters, dropout=dropout)
    assert graphs.draws_statefully(outputs[0].op) == bool(dropout)
