"""Lookups and augmentation at a step's front run on the graph, and the rest under XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer
from safetrain._private import graphs
from safetrain.data.inputs import Batching, data_of, open_feed
from safetrain.data.layout import STACK_BYTES
from tests.zoo import assert_close, assert_identical

RANDOM = np.random.default_rng(0)
WORDS = RANDOM.choice(["a", "b", "c", "d"], (48, 1)).astype(object)
Y = RANDOM.normal(size=(48, 1)).astype("float32")
LETTERS = ["a", "b", "c"]
PROLOGUES = {
    "a lookup": (lambda: [layers.StringLookup(vocabulary=LETTERS), layers.Embedding(4, 3)], WORDS),
    "hashing": (lambda: [layers.Hashing(5, output_mode="one_hot")], WORDS),
    "vectorised text": (
        lambda: [layers.TextVectorization(vocabulary=LETTERS, output_sequence_length=3), layers.Embedding(5, 3)],
        WORDS + " b",
    ),
    "augmentation": (
        lambda: [layers.RandomRotation(0.2), layers.RandomTranslation(0.2, 0.2)],
        RANDOM.random((48, 4, 4, 1), "float32"),
    ),
}


def model_behind(prologue, x):
    keras.utils.set_random_seed(0)
    given = keras.Input(x.shape[1:], dtype="string" if x.dtype == object else "float32")
    rest = [layers.Flatten(), *(layers.Dense(4, "tanh") for _ in range(4)), layers.Dropout(0.2), layers.Dense(1)]
    model = keras.Sequential([given, *prologue(), *rest])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("name", PROLOGUES)
def test_the_rest_is_compiled_and_gives_the_result_of_keras(name, long_runs):
    results, (prologue, x) = [], PROLOGUES[name]
    for wrap in (lambda model: model, SafeTrainer):
        owner = wrap(model := model_behind(prologue, x))
        history = owner.fit(tf.constant(x), Y, 8, epochs=2, shuffle=False, verbose=0)
        results.append((history.history, model.get_weights(), owner.predict(tf.constant(x), 8, verbose=0)))
    assert owner.plan.mode == "xla", owner.plan
    assert_close(*results)


def test_a_bad_value_behind_the_front_undoes_the_fronts_draws_too(long_runs):
    (prologue, x), y, seeds = PROLOGUES["augmentation"], Y.copy(), []
    y[20] = np.inf
    for jit in ("auto", False):
        SafeTrainer(model := model_behind(prologue, x), jit=jit).fit(x, y, 8, shuffle=False, verbose=0)
        seeds.append([each.numpy() for each in model.variables if "seed" in each.path])
    assert_identical(*seeds)


def test_a_front_whose_rows_vary_sends_those_steps_to_the_graph(long_runs):
    def tokens():
        kept = layers.Lambda(lambda x: tf.strings.length(x[x[:, 0] != "a"]), output_shape=(1,))
        return [kept, layers.Embedding(2, 1), layers.Lambda(lambda x: tf.ones((8, 1)) * tf.reduce_sum(x))]

    weights = []
    for jit in ("auto", False):
        SafeTrainer(model := model_behind(tokens, WORDS), jit=jit).fit(WORDS, Y, 8, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights)


PYTHON_CALLS = {
    "py_function": lambda scale, x: tf.py_function(scale, [x], tf.float32),
    "a stateless one": lambda scale, x: tf.numpy_function(scale, [x], tf.float32, stateful=False),
    "in a branch": lambda scale, x: tf.cond(x[0, 0] < 9, lambda: tf.numpy_function(scale, [x], tf.float32), lambda: x),
}


@pytest.mark.parametrize("name", PYTHON_CALLS)
def test_python_that_reads_the_model_never_runs_ahead_of_its_step(name, long_runs):
    def scale(x):
        return x * (1 + 500 * model.layers[-1].bias.numpy())

    def curriculum():
        return [layers.Lambda(lambda x: tf.ensure_shape(PYTHON_CALLS[name](scale, x), x.shape), output_shape=(1,))]

    weights = []
    for wrap in (lambda model: model, SafeTrainer):
        wrap(model := model_behind(curriculum, Y)).fit(Y, Y, 8, epochs=2, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights)


def test_an_error_in_the_front_is_raised(long_runs):
    strict = model_behind(
        lambda: [layers.StringLookup(vocabulary=LETTERS, num_oov_indices=0, output_mode="one_hot")], WORDS
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="OOV"):
        SafeTrainer(strict).fit(WORDS, Y, 8, verbose=0)


def test_captured():
    outside = tf.constant(np.ones(200))
    inside = []
    tf.function(lambda: inside.append(graphs.captured(outside)), autograph=False).get_concrete_function()
    assert inside[0].op.type == "Placeholder"


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(("length", "most"), [(4, 20), (STACK_BYTES // (256 * 20 * 3), 2)])
def test_strings_are_stacked_by_their_true_size(length, most, as_dataset, monkeypatch):
    monkeypatch.setattr("safetrain.data.streams._COLLECT_SECONDS", 60)
    x = np.full((256 * 20, 20), "x" * length, object)
    given = tf.data.Dataset.from_tensor_slices(x).batch(256) if as_dataset else x
    with open_feed(data_of(given), Batching(256)) as feed:
        feed.begin_epoch()
        assert feed.take(1000).steps == most
