"""Weights that don't change are stored once, and go when the last checkpoint that needs them does."""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from safetrain import Checkpoint, CheckpointError, SafeTrainer, load_weights
from tests.zoo import assert_identical, reseed

X = np.random.default_rng(0).normal(size=(8, 600)).astype("float32")


def adapted():
    reseed()
    model = keras.Sequential([keras.Input((600,)), keras.layers.Dense(600), keras.layers.Dense(1)])
    model.layers[0].enable_lora(2)
    model.compile("adam", "mse")
    return model


def fit(epochs, directory="run"):
    best = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    SafeTrainer(model := adapted(), checkpoint_dir=directory).fit(
        X, X[:, 0], epochs=epochs, callbacks=[best], verbose=0
    )
    return model.get_weights()


def size():
    return sum(path.stat().st_size for path in Path("run").rglob("*") if path.is_file())


def test_a_second_lora_checkpoint_adds_under_a_tenth_and_resumes_exactly():
    fit(1)
    first = size()
    weights = fit(3)
    assert 600 * 600 * 4 < first < size() < 1.1 * first
    assert_identical(weights, fit(3, None))
    load_weights(model := adapted(), "run")
    assert_identical(model.get_weights(), weights)


def test_a_file_on_its_own_or_a_damaged_share_is_named_and_a_new_run_mends_that():
    path = Checkpoint("run", model := adapted()).save(1)
    with pytest.raises(CheckpointError, match=r"it needs \S+safetrain-shared.*Copy the whole directory"):
        load_weights(model, shutil.copy(path, "."))
    (share,) = Path("run/safetrain-shared").iterdir()
    share.write_bytes(share.read_bytes().replace(np.asarray(model.layers[0].weights[-1]).tobytes()[:8], bytes(8))[:-9])
    with pytest.raises(CheckpointError, match="is damaged"):
        load_weights(model, "run")
    path.unlink()
    load_weights(model, Checkpoint("run", model).save(1))


def test_a_share_goes_with_the_last_checkpoint_that_needs_it():
    frozen = keras.Variable(np.zeros(1 << 19, "float32"), trainable=False)
    checkpoint, counts = Checkpoint("run", frozen), []
    for step, value in enumerate([0, 0, 1, 1, 1]):
        frozen.assign(np.full(1 << 19, value))
        checkpoint.save(step)
        counts.append(len(os.listdir("run/safetrain-shared")))
    assert counts == [1, 1, 2, 1, 1]
