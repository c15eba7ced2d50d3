"""Callbacks that only look, or act only on a NaN, leave the steps in blocks."""

import io

import keras
import keras_tuner
import numpy as np
import pytest
from tqdm.keras import TqdmCallback

import safetrain
from safetrain import SafeTrainer
from safetrain.callbacks import per_block
from tests.zoo import assert_close, data, linear, twins

X, Y = data(200)
OPTIONS = {"batch_size": 1, "shuffle": False, "verbose": 0}


class Spans(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.firsts, self.lasts = [], []

    def on_train_batch_begin(self, batch, logs=None):
        self.firsts.append(batch)

    def on_train_batch_end(self, batch, logs=None):
        assert self.model and "loss" in logs
        self.lasts.append(batch)


def test_per_block_hears_of_each_block_and_under_keras_of_each_step():
    (trainer := SafeTrainer(linear())).fit(X, Y, callbacks=[per_block(spans := Spans())], **OPTIONS)
    assert [*spans.firsts, 200] == [0, *(last + 1 for last in spans.lasts)]
    assert len(spans.firsts) < 200
    assert trainer.plan.watcher is None
    linear().fit(X[:3], Y[:3], callbacks=[per_block(spans)], **OPTIONS)
    assert spans.firsts == [0, 1, 2]
    with pytest.raises(TypeError, match="Callback object"):
        per_block(Spans)


@pytest.mark.parametrize("bad_row", [0, 7, 150, None])
@pytest.mark.parametrize("jit", [False, True])
def test_terminate_on_nan_stops_where_keras_does(bad_row, jit):
    y = np.where(np.arange(200) == bad_row, np.nan, Y)
    theirs, ours = twins(linear)
    trainer = SafeTrainer(ours, jit=jit)
    histories = [
        each.fit(X, y, epochs=2, callbacks=[keras.callbacks.TerminateOnNaN()], **OPTIONS) for each in (trainer, theirs)
    ]
    assert_close(*(history.history for history in histories))
    assert (
        int(ours.optimizer.iterations) == int(theirs.optimizer.iterations) == (400 if bad_row is None else bad_row + 1)
    )
    assert trainer.plan.steps_per_call > 1


def test_tqdms_bar_counts_every_step():
    bar = TqdmCallback(file=io.StringIO())
    (trainer := SafeTrainer(linear())).fit(X, Y, callbacks=[bar], **OPTIONS)
    assert (bar.batch_bar.n, trainer.plan.watcher) == (200, None)


@pytest.mark.parametrize("watches", [False, True])
def test_a_tuner_gets_every_step_only_if_it_asks(watches):
    seen = []

    class Tuner(keras_tuner.RandomSearch):
        def on_epoch_end(self, trial, model, epoch, logs=None):
            seen.append(safetrain.patching.router.KeptTrainer.of(model).plan.watcher)

    if watches:
        Tuner.on_batch_end = lambda *_, **__: None
    with safetrain.patch():
        Tuner(lambda _: linear(), "loss", max_trials=1).search(X, Y, verbose=0)
    assert seen == ["TunerCallback" if watches else None]
