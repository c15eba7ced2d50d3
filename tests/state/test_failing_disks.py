"""Whatever a file system does, the last good checkpoint survives, and no error is taken for an empty directory."""

import builtins
import contextlib
import errno
import io
import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain import Checkpoint, CheckpointError, SafeTrainer
from safetrain.state.locks import DirectoryLock
from tests.zoo import assert_identical, data, linear, unseen

pytestmark = pytest.mark.filterwarnings("ignore:This loop can be resumed")  # a test's record of the rounds isn't

ROOT = Path(__file__).parents[2]
OPERATIONS = ("open", "listdir", "scandir", "stat", "lstat", "replace", "rename", "unlink", "mkdir", "fsync", "utime")


class Disk:
    """Counts the operations on the folder "run", and fails the one with a given number."""

    def __init__(self, patch, number):
        self.left, self.failed, self.folder = number, None, f"{os.getcwd()}/run/"
        for name in OPERATIONS:
            patch.setattr(os, name, self._failing(name, getattr(os, name)))
        plain, disk = builtins.open, self

        class File(io.FileIO):
            def write(self, piece):
                disk.count("write")
                return super().write(piece)

            def readinto(self, buffer):
                disk.count("read")
                return super().readinto(buffer)

        def opening(file, mode="r", *args, **kwargs):
            if "/run/" in str(file):
                self.count("open")
                if mode in ("rb", "wb"):
                    return (io.BufferedReader if mode == "rb" else io.BufferedWriter)(File(file, mode[0]))
            return plain(file, mode, *args, **kwargs)

        for module in (builtins, io):
            patch.setattr(module, "open", opening)

    def count(self, name):
        self.left -= 1
        if self.left == -1:
            self.failed = name
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def _failing(self, name, function):
        def call(path, *args, **kwargs):
            if name == "fsync" or f"{path}/".startswith(self.folder):
                self.count(name)
            return function(path, *args, **kwargs)

        return call


def count_to(stop):
    """Return the rounds that ran, and the count that they reached."""
    frozen, count, rounds = tf.Variable(tf.ones(1 << 18), trainable=False), tf.Variable(0.0), []
    for number in Checkpoint("run", track=[frozen, count]).range(stop):
        rounds.append(number)
        count.assign_add(frozen[0])
    return rounds, float(count)


def fit_to(stop):
    keras.utils.set_random_seed(0)
    model, rounds = linear(), []
    hook = keras.callbacks.LambdaCallback(on_epoch_begin=unseen(lambda epoch, _: rounds.append(epoch)))
    SafeTrainer(model, checkpoint_dir="run", run_eagerly=True).fit(*data(4), epochs=stop, verbose=0, callbacks=[hook])
    return rounds, int(model.optimizer.iterations)


@pytest.mark.parametrize("train", [count_to, fit_to])
@pytest.mark.slow
def test_an_error_in_any_one_operation_of_a_resume_and_a_save_loses_nothing(train):
    train(3)
    shutil.move("run", "kept")
    failed = set()
    for number in itertools.count():
        shutil.copytree("kept", "run")
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(CheckpointError):
            disk = Disk(patch, number)
            assert train(4) == ([3], 4), disk.failed
        assert train(4) in (([3], 4), ([], 4)), disk.failed
        shutil.rmtree("run")
        if disk.failed is None:
            break
        failed.add(disk.failed)
    assert failed >= {"open", "listdir", "read", "write", "fsync", "replace", "unlink"}


FULL = """
import os, sys, tensorflow as tf
from safetrain import Checkpoint, CheckpointError

def train():
    weights = tf.Variable(tf.zeros(50_000))
    for number in Checkpoint("small/run", track=[weights]).range(4):
        weights.assign_add(tf.ones(50_000))
        if number == 2 and not os.path.exists("filled"):
            open("filled", "w").close()
            os.system("cat /dev/zero > small/filler")
    return float(weights[0])

try:
    train()
except CheckpointError as error:
    print(error)
os.remove("small/filler")
print(train())
"""


@pytest.mark.slow
def test_a_file_system_that_is_really_full_keeps_the_last_checkpoint():
    Path("small").mkdir()
    Path("train.py").write_text(FULL)
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none small && "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("This system lets no user mount a small file system.")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    ran = subprocess.run([*mounted, sys.executable, "train.py"], capture_output=True, text=True, env=environment)
    error, result = ran.stdout.splitlines()
    assert "No space left on device. The last good one is" in error and "00000002" in error
    assert (result, "resuming after round 2" in ran.stderr) == ("4.0", True)


def test_files_that_a_mount_lists_late_are_not_superseded():
    count_to(5)
    shutil.move("run", "late")
    with pytest.raises(CheckpointError, match=r"00000005\.npz has appeared"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("safetrain.state.store._last_written", {})
        for _ in Checkpoint("run", track=[tf.Variable(0)]).range(9):
            shutil.copytree("late", "run", dirs_exist_ok=True)
    assert count_to(6) == ([5], 6)


class CloudPath:
    def __str__(self):
        return "s3://bucket/job"

    def __fspath__(self):
        return "cache/bucket/job"


@pytest.mark.parametrize("address", ["gs://bucket/job", Path("gs://bucket") / "job", CloudPath()])
def test_a_buckets_address_is_refused(address):
    with pytest.raises(CheckpointError, match="mounted file system"):
        SafeTrainer(linear(), checkpoint_dir=address)
    assert os.listdir() == []


def test_a_mount_that_cant_rename_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(Path, "replace", lambda *_: os.close(-1))
    with pytest.raises(CheckpointError, match="can't be renamed"):
        SafeTrainer(linear(), checkpoint_dir="run")
    assert os.listdir("run") == []


def test_a_save_never_seeks(monkeypatch):
    class Sequential(io.FileIO):
        def seek(self, *_):
            raise OSError(errno.EOPNOTSUPP, "seek")

    plain = builtins.open
    monkeypatch.setattr(builtins, "open", lambda *a, **k: Sequential(a[0], "w") if "wb" in a else plain(*a, **k))
    count_to(2)
    assert count_to(3) == ([2], 3)
    assert np.load(max(Path("run").glob("*.npz")))["arrays/0.npy"] == 3


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_files_that_are_linked_in_stay_whole_where_they_are(link, monkeypatch):
    for folder in ("MyDrive/kept", "MyDrive/new/run"):
        Path(folder).mkdir(parents=True)
    monkeypatch.chdir("MyDrive/kept")
    count_to(2)
    before = {each: each.read_bytes() for each in Path("run").resolve().rglob("*.npz")}
    for each in Path("run").resolve().glob("*.npz"):
        link(each, f"../new/run/{each.name}")
    os.symlink(Path("run/safetrain-shared").resolve(), "../new/run/safetrain-shared")
    monkeypatch.chdir("../new")
    assert count_to(6) == ([2, 3, 4, 5], 6)
    assert {each: each.read_bytes() for each in before} == before


def test_on_drive_an_old_checkpoint_stays_until_newer_ones_have_had_time_to_upload():
    checkpoint, ages = Checkpoint("MyDrive/run", track=[tf.Variable(0)]), []
    for minute in range(0, 300, 5):
        os.utime(checkpoint.save(minute), (60 * minute, 60 * minute))
        times = [each.stat().st_mtime / 60 for each in Path("MyDrive/run").glob("*.npz")]
        ages.append(minute - min(times))
        assert len(times) <= 5
    assert min(ages[10:]) >= 40


def test_the_lock_outlasts_a_copy_of_the_directory_and_no_fork_holds_it():
    Path("run").mkdir()
    lock = DirectoryLock.acquire(Path("run"), shared_here=False)
    shutil.copytree("run", "copy")
    code = "from safetrain.state.locks import *; DirectoryLock.acquire(Path('run'), shared_here=False)"
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert b"Another run" in subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment).stderr
    lock.release()
    forks = f"import os; lock = None; {code.replace('; D', '; lock = D')}; os._exit(0) if os.fork() else os.read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", forks], stdin=subprocess.PIPE, env=environment) as parent:
        parent.wait()
        time.sleep(0.2)
        DirectoryLock.acquire(Path("run"), shared_here=False)


@pytest.mark.parametrize("name", ["best.weights.h5", "best.keras"])
def test_a_failed_save_of_the_best_model_leaves_the_earlier_file_whole(name, monkeypatch):
    def fail_from_now_on(epoch, logs):
        if epoch == 1:
            kept.extend(model.get_weights())
            monkeypatch.setattr(h5py.Group, "__setitem__", lambda *_: os.close(-1))

    model, kept = linear(), []
    Path("models").mkdir()
    os.symlink(f"models/real-{name}", name)
    saver = keras.callbacks.ModelCheckpoint(name, save_weights_only="weights" in name)
    with pytest.raises(OSError, match="Bad file"):
        hook = keras.callbacks.LambdaCallback(on_epoch_begin=fail_from_now_on)
        SafeTrainer(model).fit(*data(), epochs=2, verbose=0, callbacks=[hook, saver])
    (other := linear()).load_weights(name)
    assert_identical(other.get_weights(), kept)
    assert (os.path.islink(name), os.listdir("models")) == (True, [f"real-{name}"])
