"""The order of a fit's hooks, saves and restores. Other people's callbacks, and other workers, depend on it."""

import json
import os
import signal
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from safetrain import SafeTrainer
from tests.zoo import unseen

HOOKS = "train_begin epoch_begin train_batch_begin train_batch_end test_begin test_end epoch_end train_end"


def transcript(stop_at=None, **options):
    """Fit two epochs of three steps. Return a line for each hook and save; `@n` is the optimizer's step count."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    lines, seen = [], set(Path("run").glob("*.npz"))

    def note_saves():
        for path in sorted(set(Path("run").glob("*.npz")) - seen):
            seen.add(path)
            with zipfile.ZipFile(path) as archive:
                at = json.loads(archive.read("manifest.json"))["state"]["position"]
            places = " ".join(f"{feed['lap']}:{feed['index']}" for feed in at["feeds"])
            lines.append(f"SAVE {int(path.stem[-8:])}: epoch {at['epoch']}, step {at['step']}, data at {places}")

    def record(name, *args, **_):
        note_saves()
        numbers = [str(each) for each in args if isinstance(each, int)]
        lines.append(" ".join([name, *numbers, f"@{int(model.optimizer.iterations)}"]))
        if lines[-1] == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    listener = keras.callbacks.LambdaCallback(**{f"on_{name}": unseen(record, name) for name in HOOKS.split()})
    x = np.ones((3, 1))
    try:
        trainer = SafeTrainer(model, checkpoint_dir="run", **options)
        trainer.fit(x, x, batch_size=1, epochs=2, validation_data=(x, x), callbacks=[listener], verbose=0)
    except SystemExit:
        note_saves()
        lines.append("EXIT")
    return lines


def steps(epoch, numbers=range(3)):
    return [
        line
        for step in numbers
        for line in (f"train_batch_begin {step} @{3 * epoch + step}", f"train_batch_end {step} @{3 * epoch + step + 1}")
    ]


def ending(epoch):
    return [f"{name} @{3 * epoch + 3}" for name in ("test_begin", "test_end", f"epoch_end {epoch}")]


def test_a_fresh_fit_saves_after_each_epochs_last_hook_and_a_finished_one_only_restores():
    assert transcript() == [
        "train_begin @0",
        "epoch_begin 0 @0",
        *steps(0),
        *ending(0),
        "SAVE 1: epoch 1, step None, data at 1:0 1:0",
        "epoch_begin 1 @3",
        *steps(1),
        *ending(1),
        "SAVE 2: epoch 2, step None, data at 2:0 2:0",
        "train_end @6",
    ]
    assert transcript() == ["train_begin @0", "train_end @6"]


def test_saves_by_steps_come_after_the_batch_hook_and_before_validation():
    assert transcript(checkpoint_every=2) == [
        "train_begin @0",
        "epoch_begin 0 @0",
        *steps(0, [0, 1]),
        "SAVE 1: epoch 0, step 2, data at 0:2 0:0",
        *steps(0, [2]),
        *ending(0),
        "epoch_begin 1 @3",
        *steps(1, [0]),
        "SAVE 2: epoch 1, step 1, data at 1:1 1:0",
        *steps(1, [1, 2]),
        "SAVE 3: epoch 1, step 3, data at 1:3 1:0",
        *ending(1),
        "SAVE 4: epoch 2, step None, data at 2:0 2:0",
        "train_end @6",
    ]


def test_a_stop_after_a_block_comes_before_the_save_that_is_due_and_the_resume_repeats_epoch_begin():
    assert transcript("train_batch_end 1 @2", checkpoint_every=2) == [
        "train_begin @0",
        "epoch_begin 0 @0",
        *steps(0, [0, 1]),
        "SAVE 1: epoch 0, step 2, data at 0:2 0:0",
        "EXIT",
    ]
    assert transcript()[:8] == [
        "train_begin @0",
        "epoch_begin 0 @2",
        *steps(0, [2]),
        *ending(0),
        "SAVE 2: epoch 1, step None, data at 1:0 1:0",
    ]


def test_a_stop_after_an_epoch_comes_after_its_save():
    assert transcript("epoch_end 0 @3")[-4:] == [
        "epoch_end 0 @3",
        "SAVE 1: epoch 1, step None, data at 1:0 1:0",
        "SAVE 2: epoch 1, step None, data at 1:0 1:0",
        "EXIT",
    ]
    assert transcript()[:4] == ["train_begin @0", "epoch_begin 1 @3", *steps(1, [0])]


def test_a_stop_in_validation_saves_the_state_before_it_and_the_resume_validates_again():
    assert transcript("test_begin @3")[-4:] == [
        "test_begin @3",
        "test_end @3",
        "SAVE 1: epoch 0, step 3, data at 0:3 0:0",
        "EXIT",
    ]
    assert transcript()[:5] == ["train_begin @0", "epoch_begin 0 @3", *ending(0)]


@pytest.mark.parametrize("stop_at", ["epoch_end 1 @6", "train_end @6"])
def test_a_signal_after_the_last_block_lets_the_fit_end_first(stop_at):
    assert transcript(stop_at)[-3:] == ["SAVE 2: epoch 2, step None, data at 2:0 2:0", "train_end @6", "EXIT"]
