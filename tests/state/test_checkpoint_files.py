"""The store: atomic, durable, versioned, and careful with what isn't its own."""

import collections
import errno
import json
import os
import random
import shutil
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import Checkpoint, CheckpointError, SafeTrainer
from safetrain.errors import SafeTrainWarning
from safetrain.state.store import Store
from tests.zoo import assert_close, assert_identical, classifier, data, linear

FORMATS = Path(__file__).parent / "formats"
X, Y = data(16)


class Box:
    def __init__(self, state=None):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_a_loop_of_the_users_resumes_exactly_with_an_unbuilt_optimizer():
    def loop(stop, directory):
        keras.utils.set_random_seed(0)
        model, rng, noise = (
            classifier(keras.layers.Dropout(0.5), metrics=None),
            np.random.default_rng(0),
            tf.random.Generator.from_seed(0),
        )
        checkpoint = Checkpoint(directory, [model, {"rng": rng, "noise": noise}, random])
        for step in range(checkpoint.restore(), stop):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(X, training=True)) * rng.random() * random.random() * noise.normal([])
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            checkpoint.save(step + 1)
        return model.get_weights()

    loop(2, "stopped")
    assert_identical(loop(4, "stopped"), loop(4, "undisturbed"))


def test_models_and_optimizers_that_a_tracked_object_holds_are_saved():
    def make():
        module = tf.Module()
        module.net = linear()
        module.net.extra = {"critic": keras.optimizers.SGD()}
        return module, [module.net.weights[0], module.net.extra["critic"].iterations]

    (module, variables), (other, restored) = make(), make()
    for variable in variables:
        variable.assign(variable + 3)
    Checkpoint("run", module).save(1)
    Checkpoint("run", other).restore()
    assert_identical([each.numpy() for each in restored], [each.numpy() for each in variables])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text("a$") | st.integers(), inner),
    max_leaves=8,
)


@settings(max_examples=25)
@given(VALUES)
def test_plain_state_comes_back_as_it_was(state):
    Checkpoint("run", Box(state)).save(1)
    assert Checkpoint("run", box := Box()).restore() == 1
    assert repr(box.state) == repr(state)


def test_every_dtype_is_stored_and_the_file_opens_without_pickle():
    values = [
        tf.constant([1.5], tf.bfloat16),
        tf.constant([b"\xff", b""]),
        tf.constant(True),
        tf.zeros((0, 2), tf.int8),
    ]
    state = [np.arange(3), np.float32(2), collections.deque([1], 4), {3}]
    path = Checkpoint("run", [Box(state), *map(tf.Variable, values)]).save(np.int64(7))
    box, variables = Box(), [tf.Variable(tf.zeros_like(value)) for value in values]
    assert Checkpoint("run", [box, *variables]).restore() == 7
    assert repr(box.state) == repr(state)
    assert_identical([variable.numpy() for variable in variables], [value.numpy() for value in values])
    with np.load(path, allow_pickle=False) as stored:
        assert json.loads(stored["manifest.json"])["format"] == 3 and all(stored[name] is not None for name in stored)


def saved_twice():
    weight = tf.Variable(tf.zeros(300))
    checkpoint, paths = Checkpoint("run", weight), []
    for step in (1, 2):
        weight.assign(tf.fill([300], float(step)))
        paths.append(checkpoint.save(step))
    return weight, checkpoint, paths


@settings(max_examples=30)
@given(st.floats(0, 0.999), st.booleans())
def test_a_damaged_checkpoint_falls_back_to_the_one_before_or_is_whole(place, truncate):
    shutil.rmtree("run", ignore_errors=True)
    weight, checkpoint, (older, newer) = saved_twice()
    content = bytearray(newer.read_bytes())
    content[at := int(place * len(content))] ^= 0xFF
    newer.write_bytes(content[:at] if truncate else content)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", SafeTrainWarning)
        step = checkpoint.restore()
    assert step == 1 or not truncate  # a zip has bytes that mean nothing
    assert (weight.numpy() == step).all() and any("Falling back" in str(each.message) for each in warned) == (step == 1)
    checkpoint.save(3)
    assert older.exists() == (step == 1) and len(list(Path("run").glob("*.npz"))) == 2


def test_with_no_whole_checkpoint_the_run_does_not_silently_start_again():
    _, checkpoint, paths = saved_twice()
    for path in paths:
        path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="no earlier checkpoint"):
        checkpoint.restore()


def test_a_newer_format_or_other_variables_are_refused_and_never_overwritten():
    weight, _, (_, newer) = saved_twice()
    for action in (Checkpoint.restore, lambda checkpoint: checkpoint.save(9)):
        with pytest.raises(CheckpointError, match=r"float32\[300\].*float32\[4\]"):
            action(Checkpoint("run", tf.Variable(tf.zeros(4))))
    with zipfile.ZipFile(newer, "w") as archive:
        archive.writestr("manifest.json", '{"format": 4}')
    for action in (Checkpoint.restore, lambda checkpoint: checkpoint.save(9)):
        with pytest.raises(CheckpointError, match=r"format 4.*Upgrade"):
            action(Checkpoint("run", weight))
    assert len(list(Path("run").glob("*.npz"))) == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_keeps_the_last_good_checkpoint():
    weight, checkpoint, _ = saved_twice()
    Path("run/safetrain-loop-unfinished").symlink_to("/dev/full")
    weight.assign_add(weight)
    with pytest.raises(CheckpointError, match=f"{os.strerror(errno.ENOSPC)}.*last good one"):
        checkpoint.save(3)
    assert checkpoint.restore() == 2 and weight[0] == 2 and len(os.listdir("run")) == 3


def test_a_failed_write_never_calls_a_damaged_checkpoint_the_last_good_one():
    _, checkpoint, _ = saved_twice()
    Path("run/safetrain-loop-00000002.npz").write_bytes(b"cut short")
    with pytest.warns(SafeTrainWarning, match="Falling back"):
        checkpoint.restore()
    Path("run/safetrain-loop-unfinished").symlink_to("/dev/full")
    with pytest.raises(CheckpointError, match=r"last good one is \S+00000001.npz"):
        checkpoint.save(3)


@pytest.mark.parametrize("reader", ["ZipFile.testzip", "_EndRecData"])
def test_a_read_that_fails_once_does_not_cost_the_newest_checkpoint(reader):
    _, checkpoint, _ = saved_twice()
    failing = mock.patch(f"zipfile.{reader}", side_effect=OSError(errno.EIO, os.strerror(errno.EIO)))
    with failing, pytest.raises(CheckpointError, match=r"00000002.npz can't be read.*Run again"):
        checkpoint.restore()
    assert checkpoint.restore() == 2


def test_the_file_is_synced_before_it_is_renamed_and_the_directory_after(monkeypatch):
    _, checkpoint, _ = saved_twice()
    listings = []
    monkeypatch.setattr(os, "fsync", lambda _: listings.append({name.split("-")[-1] for name in os.listdir("run")}))
    checkpoint.save(3)
    both_old = {"safetrain.lock", "00000001.npz", "00000002.npz"}
    assert listings == [both_old | {"unfinished"}, both_old | {"00000003.npz"}]


def test_another_process_cant_lock_the_directory_until_this_one_lets_go():
    code = "from safetrain.state.locks import *; DirectoryLock.acquire(Path('run'), shared_here=True)"

    def attempt():
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    _, checkpoint, _ = saved_twice()
    assert "Another run is writing" in attempt().stderr
    del checkpoint
    assert attempt().returncode == 0


def test_what_cant_be_stored_fails_at_once():
    with pytest.raises(CheckpointError, match="can't hold a function"):
        Checkpoint("run", Box(lambda: 0))
    with pytest.raises(ValueError, match="nothing to save"):
        Checkpoint("run", [])


def format_job(directory, callbacks=()):
    keras.utils.set_random_seed(0)
    model = classifier(keras.layers.Dropout(0.3))
    listed = [keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True), *callbacks]
    trainer = SafeTrainer(model, checkpoint_dir=directory, checkpoint_every=3, track=np.random.default_rng(0), seed=0)
    return trainer.fit(X, Y, 4, 3, 0, listed, validation_split=0.25).history, model.get_weights()


def test_checkpoints_in_format_1_still_resume(capsys):
    shutil.copytree(FORMATS / "checkpoints-1", "run")
    expected = json.loads(Path("run/result.json").read_text())
    history, weights = format_job("run")
    assert "resuming at step 3 of epoch 2" in capsys.readouterr().err
    assert_close([history, [weight.tolist() for weight in weights]], expected)
    assert Checkpoint("run", [weight := tf.Variable(0.0), box := Box()]).restore() == 5
    assert (float(weight), box.state) == (1.5, {"seen": (1, b"2")})


class Decay(keras.callbacks.Callback):
    epochs = 0

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1
        logs["rate"] = self.model.optimizer.learning_rate = np.float32(0.1 * np.random.uniform() / self.epochs)


def rich_job(directory, callbacks=()):
    """One whose checkpoints use what format 2 has added."""
    keras.utils.set_random_seed(0)
    model, noise = classifier(keras.layers.Dropout(0.3)), keras.layers.GaussianNoise(0.1, seed=1)
    rows = tf.data.Dataset.from_tensor_slices((X.astype("float32"), Y)).shuffle(9, seed=1).batch(4)
    trainer = SafeTrainer(model, checkpoint_dir=directory, checkpoint_every=3)
    batches = rows.map(lambda x, y: (noise(x, training=True), y))
    history = trainer.fit(batches, epochs=3, shuffle=False, callbacks=[Decay(), *callbacks], verbose=0)
    return {name: list(map(float, values)) for name, values in history.history.items()}, model.get_weights()


def test_checkpoints_in_format_2_still_resume(capsys):
    shutil.copytree(FORMATS / "checkpoints-2", "run")
    history, weights = rich_job("run")
    assert "resuming at step 2 of epoch 2" in capsys.readouterr().err
    assert_close([history, [weight.tolist() for weight in weights]], json.loads(Path("run/result.json").read_text()))


def job_with_files(directory, callbacks=()):
    """One whose checkpoints use what format 3 has added."""
    keras.utils.set_random_seed(0)
    model, scores = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    listed = [
        keras.callbacks.ModelCheckpoint(
            "best.weights.h5", "loss", save_best_only=True, mode="max", save_weights_only=True
        ),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: scores.append(logs["loss"])),
    ]
    SafeTrainer(model, checkpoint_dir=directory).fit(X, Y, 4, 4, 0, [*listed, *callbacks])
    model.load_weights("best.weights.h5")
    return scores, [weight.tolist() for weight in model.get_weights()]


def test_checkpoints_in_format_3_still_resume(capsys):
    shutil.copytree(FORMATS / "checkpoints-3", "run")
    assert_close(list(job_with_files("run")), json.loads(Path("run/result.json").read_text()))
    assert "resuming after epoch 2" in capsys.readouterr().err


@pytest.mark.parametrize(("folder", "size_in_the_trash"), [("MyDrive", 0), ("disk", None)])
def test_an_old_checkpoint_is_emptied_on_drive_and_one_that_is_held_ends_no_fit(
    tmp_path, monkeypatch, folder, size_in_the_trash
):
    def refuse(path, **_):
        raise PermissionError

    (tmp_path / folder).mkdir()
    store = Store(tmp_path / folder, "loop")
    store.write({}, {})  # which Drive keeps for longer
    size = (second := store.write({}, {})).stat().st_size
    monkeypatch.setattr("pathlib.Path.unlink", refuse)
    for _ in range(2):
        store.write({}, {})
    assert second.stat().st_size == (size if size_in_the_trash is None else size_in_the_trash)
