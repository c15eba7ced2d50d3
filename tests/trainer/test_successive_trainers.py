"""A model's first, second and later trainers behave alike, and keep no model alive."""

import gc
import weakref

import keras
import numpy as np
import pytest

from safetrain import SafeTrainer
from tests.zoo import FEATURES, assert_close, data, linear

X, Y = (each.astype("float32") for each in data(8))
settings = {"shift": 0.0}


class Shifted(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self._scale = keras.layers.Dense(1), 1.0
        self.dense.build((None, FEATURES))

    def call(self, x):
        return self._scale * self.dense(x) + settings["shift"]


def test_each_trainer_traces_anew_and_the_model_still_dies():
    model, counts = linear(), []
    for _ in range(4):
        trainer = SafeTrainer(model)
        assert (trainer.plan, trainer.trace_count) == (None, 0)
        trainer.fit(X, Y, verbose=0)
        counts.append(trainer.trace_count)
        del trainer
    assert counts == [1, 1, 1, 1]
    (trainer := SafeTrainer(model, jit=False)).fit(X, Y, verbose=0)
    assert "jit=False" in str(trainer.plan)
    alive = weakref.ref(model)
    del model, trainer
    gc.collect()
    assert alive() is None


def test_each_trainer_clips_by_the_present_clipnorm():
    (model := linear()).compile(keras.optimizers.SGD(1.0), "mse")
    start = model.get_weights()
    for norm in [0.1, 0.03, 0.01, 0.003]:
        model.set_weights(start)
        model.optimizer.clipnorm = norm
        SafeTrainer(model).fit(X, Y, verbose=0)
        assert np.linalg.norm(model.get_weights()[0] - start[0]) == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "_scale", 2.0),
        lambda model: setattr(model.dense, "activation", keras.activations.sigmoid),
        lambda model: settings.update(shift=settings["shift"] + 1),
    ],
)
def test_a_new_trainer_sees_what_has_changed(change):
    model = Shifted()
    for _ in range(3):
        before = SafeTrainer(model).predict_on_batch(X)
    change(model)
    assert_close(after := SafeTrainer(model).predict_on_batch(X), model(X))
    assert (after != before).all()
