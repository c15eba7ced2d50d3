"""A failed attempt in our loop leaves no mark, is told in time, and isn't made up for where Keras would fail too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain._private import datasets
from tests.fallback.programs import X, Y, program, shuffled, untraceable
from tests.zoo import assert_identical, linear


class Noisy(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X + self.rng.normal() + np.random.normal(), Y


def augmented():
    noise = keras.layers.GaussianNoise(1.0, seed=3)
    return shuffled().map(lambda x, y: (noise(x, training=True), y)).shuffle(3, seed=2)


INPUTS = {
    "arrays": lambda: (X, Y),
    "two shuffles, and a layer that augments": lambda: [augmented()],
    "a PyDataset that draws": lambda: [Noisy()],
}


@pytest.mark.filterwarnings("ignore:`shuffle=True` is ignored")
@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * ("two" not in each)) for each in INPUTS]
)
def test_keras_gets_the_seeds_the_data_and_the_callbacks_as_they_were(name):
    expected = program(keras, INPUTS[name])
    with safetrain.patch(), untraceable():
        assert_identical(program(keras, INPUTS[name]), expected)


def test_a_shuffles_pass_can_be_taken_back():
    rows = tf.data.Dataset.range(20).shuffle(20, seed=1)
    first, second = list(rows.as_numpy_iterator()), list(rows.as_numpy_iterator())
    datasets.take_back_a_pass(rows)
    assert first != second == list(rows.as_numpy_iterator())


@pytest.mark.parametrize("is_certain", [True, False])
def test_the_whole_cause_is_told_before_the_first_step(capsys, is_certain):
    model, said = linear(), []
    hook = "on_train_begin" if is_certain else "on_train_batch_end"
    look = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: said.append(capsys.readouterr().err)})
    if is_certain:
        with tf.distribute.experimental.CentralStorageStrategy().scope():
            model = linear()
    with safetrain.patch(checkpoint_dir="run"), untraceable(KeyError("one\ntwo")):
        model.fit(X, Y, verbose=0, callbacks=[look])
    assert "runs in Keras's own loop, with the memory limit and a checkpoint after each epoch" in said[0]
    assert ("CentralStorageStrategy" if is_certain else "two") in said[0]


def broken():
    yield from ()
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (lambda: (X[:, :3], Y), ValueError),
        (lambda: [broken()], KeyError),
        (lambda: [tf.data.TFRecordDataset("none").map(lambda _: (X, Y))], tf.errors.NotFoundError),
    ],
)
def test_an_error_that_keras_would_raise_too_is_no_reason(capsys, given, error):
    with safetrain.patch(), pytest.raises(error):
        linear().fit(*given(), verbose=0, shuffle=False)
    assert "own loop" not in capsys.readouterr().err
