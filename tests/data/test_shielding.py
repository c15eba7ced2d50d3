"""As under Keras, a fit trains on its arrays as they were at its start."""

import keras
import numpy as np
import pandas as pd
import pytest

from safetrain import SafeTrainer
from safetrain.data import shielding
from safetrain.data.table import Table
from tests.zoo import assert_close, linear, twins

ROWS = 2100  # three stacks, so that they are prefetched


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(shielding, "_ALWAYS_COPIED", 0)


class Relabels(keras.callbacks.Callback):
    def __init__(self, labels):
        self.labels = labels

    def on_epoch_end(self, epoch, logs):
        self.labels *= 2


def sets_rows(y):
    def hook(*_):
        getattr(y, "iloc", y)[::2] = 0

    return keras.callbacks.LambdaCallback(on_epoch_begin=hook)


def shuffles(y):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: np.random.shuffle(y))


@pytest.mark.parametrize(
    ("make", "keep", "is_large"),
    [
        (Relabels, np.array, False),
        (Relabels, np.array, True),
        (shuffles, np.array, True),
        (sets_rows, pd.DataFrame, True),
    ],
)
def test_what_a_callback_does_to_an_array_changes_no_fit(make, keep, is_large, request):
    if is_large:
        request.getfixturevalue("all_is_large")
    x, histories = np.random.default_rng(0).normal(size=(ROWS, 5)), []
    for model, wrap in zip(twins(linear), (SafeTrainer, lambda model: model)):
        y = keep(x[:, :1].copy())
        fit = wrap(model).fit(x, y, 1000, 3, 0, [make(y)], validation_split=0.1, shuffle=False)
        histories.append(fit.history)
        assert not np.array_equal(y, x[:, :1])
    assert_close(*histories)


def test_a_large_array_that_a_callback_only_reads_is_not_copied(all_is_large):
    x, y = np.ones((8, 5)), np.ones(8)

    def score(_, logs):
        logs["mean"], logs["most"] = x.mean(), x.max()

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=score), Relabels(y)]
    read, written = shielding.shielded(Table.of(x, y), callbacks, lambda *_: None).columns
    assert read.writable is x and not np.shares_memory(written.writable, y)


def test_a_change_that_no_reading_of_the_code_shows_stops_the_fit(all_is_large):
    x = np.ones((8, 5))
    unseen = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: np.add(x, 1, x))
    with pytest.raises(ValueError, match=r"shape \(8, 5\) has changed during the fit.*pass a copy"):
        SafeTrainer(linear()).fit(x, np.ones(8), epochs=2, callbacks=[unseen], verbose=0)
