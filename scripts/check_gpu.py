"""Checks safetrain beside `model.fit` on your GPU, in a few minutes. Paste the block that it prints into a report.

    python scripts/check_gpu.py

Without a GPU, it makes the same checks on the CPU.
"""

import contextlib
import io
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
from checks import main, training_is_flat
from keras import layers

from safetrain import SafeTrainer

X = np.random.default_rng(0).normal(size=(4096, 16, 8)).astype("float32")
Y = X[:, :, 0].sum(axis=1)
FAMILIES = {
    "dense": lambda: [layers.Flatten(), layers.Dense(64, "tanh")],
    "convolutional": lambda: [layers.Conv1D(16, 3), layers.BatchNormalization(), layers.GlobalAveragePooling1D()],
    "recurrent": lambda: [layers.LSTM(16)],
}


def model_of(family, dropout=0.0):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), *FAMILIES[family](), layers.Dropout(dropout), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def gap(first, second):
    return max(np.abs(a - b).max() for a, b in zip(first.get_weights(), second.get_weights(), strict=True))


def there_is_a_gpu():
    names = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
    return True if names else None, ", ".join(names) or "none, so the rest runs on the CPU"


def the_weights_are_those_of_fit():
    gaps = {}
    for family in FAMILIES:
        ours, theirs = model_of(family), model_of(family)
        for owner in (SafeTrainer(ours), theirs):
            owner.fit(X[:512], Y[:512], 32, shuffle=False, verbose=0)
        gaps[family] = gap(ours, theirs)
    # A GPU's products keep fewer digits than float32 has.
    return max(gaps.values()) < 5e-3, ", ".join(f"{family} within {each:.0e}" for family, each in gaps.items())


def it_is_no_slower_than_fit():
    def seconds_an_epoch(owner):
        times = []
        clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.perf_counter()))
        owner.fit(X, Y, 16, epochs=5, verbose=0, callbacks=[clock])
        return np.diff(times).min()

    speeds = {
        name: seconds_an_epoch(model_of(name)) / seconds_an_epoch(SafeTrainer(model_of(name))) for name in FAMILIES
    }
    return min(speeds.values()) > 0.9, ", ".join(f"{family} {speed:.1f}x" for family, speed in speeds.items())


def a_split_batch_trains_as_a_whole_one():
    split, whole = model_of("dense"), model_of("dense")
    for trainer in (SafeTrainer(split, micro_batch_size=100), SafeTrainer(whole)):
        trainer.fit(X, Y, 512, shuffle=False, verbose=0)
    return gap(split, whole) < 5e-3, f"within {gap(split, whole):.0e}"


def a_resumed_run_ends_where_an_undisturbed_one_does():
    def train(folder, epochs):
        model = model_of("dense", dropout=0.2)
        with contextlib.redirect_stderr(io.StringIO()):
            SafeTrainer(model, checkpoint_dir=folder).fit(X, Y, 64, epochs=epochs, verbose=0)
        return model

    with tempfile.TemporaryDirectory() as folder:
        train(f"{folder}/stopped", 1)
        found = gap(train(f"{folder}/stopped", 3), train(f"{folder}/undisturbed", 3))
    return found < 1e-4, f"within {found:.0e}" if found else "bit for bit"


CHECKS = [
    there_is_a_gpu,
    the_weights_are_those_of_fit,
    it_is_no_slower_than_fit,
    a_split_batch_trains_as_a_whole_one,
    a_resumed_run_ends_where_an_undisturbed_one_does,
    training_is_flat,
]

if __name__ == "__main__":
    main(CHECKS)
