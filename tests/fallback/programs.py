"""Fits that our loop can't serve, and the three ways to run one: plainly, patched, and patched with a kill."""

import contextlib
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain.errors import SafeTrainWarning, TraceError
from tests.zoo import assert_identical, data, reseed, unseen

X, Y = (each.astype("float32") for each in data(24))


class Killed(BaseException):
    pass


def untraceable(error=TraceError("It counts.\nIn Python.")):  # noqa: B008
    """Return a scope in which our loop reads the first batches, calls the first hooks, and then fails to trace."""
    return mock.patch("safetrain.steps.keras_steps.KerasStep.trace", side_effect=error)


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24, seed=1).batch(4)


def program(keras, make_input, kill_at=None, *, dropout=0.25, built=True, scope=contextlib.nullcontext, **arguments):
    """Train with callbacks that steer, record and write. Return all that a script could see, and the epochs begun."""
    reseed()
    keras.utils.set_random_seed(0)
    begun, seen = [], []

    def begin(epoch, logs):
        if epoch == kill_at:
            raise Killed
        begun.append(epoch)

    with scope():
        layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(dropout), keras.layers.Dense(1)]
        model = keras.Sequential([*[keras.Input((5,))] * built, *layers])
        model.compile("adam", "mse")
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append(logs["loss"])),
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.LambdaCallback(on_epoch_begin=unseen(begin)),
    ]
    history = model.fit(*make_input(), epochs=4, callbacks=callbacks, verbose=0, **arguments).history
    return (model.get_weights(), history, seen, Path("log.csv").read_text(), np.random.random()), begun


def check_kill_and_resume(keras, make_input, **arguments):
    expected, _ = program(keras, make_input, **arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SafeTrainWarning)
        with safetrain.patch(checkpoint_dir="run"), pytest.raises(Killed):
            program(keras, make_input, kill_at=2, **arguments)
        for epochs in ([2, 3], []):
            with safetrain.patch(checkpoint_dir="run"):
                found, begun = program(keras, make_input, **arguments)
            assert begun == epochs
            assert_identical(found, expected)
