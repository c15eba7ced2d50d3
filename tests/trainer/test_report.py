"""`trainer.report` says where a call's time went. The clock here moves only when a test moves it."""

import types

import keras
import numpy as np
import pytest

from safetrain import SafeTrainer, costs, memory_usage
from safetrain.state import checkpoints
from tests.zoo import data, linear

X, Y = (each.astype("float32") for each in data(8))


@pytest.fixture
def wait(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(costs, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(costs.Meter, "_reading", (0.0, 0))
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


def test_each_second_goes_to_its_part(wait, monkeypatch):
    class Slow(keras.Sequential):
        def train_step(self, batch):
            wait(1)
            return super().train_step(batch)

    class Pages(keras.utils.PyDataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            wait(10)
            return X, Y

    save = checkpoints.save
    monkeypatch.setattr(checkpoints, "save", lambda *args, **more: (wait(1000), save(*args, **more))[1])
    (model := Slow([keras.Input((5,)), keras.layers.Dense(1)])).compile("sgd", "mse")
    trainer, hook = (
        SafeTrainer(model, checkpoint_dir="run"),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: wait(100)),
    )
    assert trainer.report is None
    trainer.fit(Pages(), epochs=2, validation_data=Pages(), callbacks=[hook], verbose=0)
    expected = {"tracing": 1, "input": 40, "steps": 0, "validation": 20, "callbacks": 200, "saving": 2000}
    assert (trainer.report.seconds, trainer.report.steps) == (expected, 2)
    assert 'checkpoint_every="10min"' in str(trainer.report).splitlines()[-1]
    trainer.evaluate(Pages(), verbose=0)
    assert "waiting for input" in trainer.report.advice


def test_a_batch_hook_is_named_as_text(wait):
    hook = type("<b>", (keras.callbacks.Callback,), {"on_train_batch_end": lambda *_, **__: wait(1)})()
    (trainer := SafeTrainer(linear())).fit(X, Y, callbacks=[hook], verbose=0)
    assert "the batch hook of <b>" in trainer.report.advice
    assert "the batch hook of &lt;b&gt;" in trainer.report._repr_html_()


def test_the_peak_counts_memory_that_is_gone_again(wait):
    kept = []
    hooks = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: (kept.append(np.ones(200 << 20, "uint8")), wait(1)),
        on_epoch_end=lambda *_: kept.clear(),
    )
    (trainer := SafeTrainer(linear())).fit(X, Y, callbacks=[hooks], verbose=0)
    assert trainer.report.peak_memory > memory_usage() + (150 << 20)
