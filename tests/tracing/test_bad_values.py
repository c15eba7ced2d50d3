"""Whole runs under jit="auto" that meet NaN, infinities and bad indices."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import safetrain
from safetrain import SafeTrainer
from safetrain.data.layout import Layout, LeafSpec
from safetrain.steps.runner import Runner
from safetrain.tracing import planner
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.programs import Program, Undone
from safetrain.tracing.trace import Trace
from tests.zoo import FEATURES, assert_close, assert_identical, data, linear, twins

pytestmark = pytest.mark.usefixtures("long_runs")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Every call of a program, as "xla", "graph" or "undone", with its steps."""
    made, call = [], Program.__call__

    def spy(program, chunk):
        outputs = call(program, chunk)
        made.append(("undone" if isinstance(outputs, Undone) else "xla" if program.xla else "graph", chunk.steps))
        return outputs

    monkeypatch.setattr(Program, "__call__", spy)
    monkeypatch.setattr(planner.Budget, "spent", 0)
    return made


def places(calls):
    """Return where each step ran."""
    return [place for place, steps in calls if place != "undone" for _ in range(steps)]


def model_of(*stack):
    return keras.Sequential([keras.Input((FEATURES,)), *stack])


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of(layers.Dense(16, "relu"), layers.Dense(1)),
        lambda: model_of(layers.Reshape((FEATURES, 1)), layers.GlobalMaxPooling1D()),
        lambda: model_of(layers.Lambda(lambda x: tf.cast(tf.abs(x), "uint8"))),
    ],
    ids=["relu", "max", "cast"],
)
def test_predictions_on_bad_rows_are_keras_own_and_the_rest_stay_under_xla(make, calls):
    model, x = make(), data(400)[0]
    x[[0, 101, 399], [0, 2, 4]] = np.nan, np.inf, np.nan
    assert_close(SafeTrainer(model).predict(x, batch_size=2, verbose=0), model.predict(x, batch_size=2, verbose=0))
    assert [step for step, place in enumerate(places(calls)) if place == "graph"] == [0, 50, 199]


@pytest.mark.parametrize("jit", ["auto", True])
@pytest.mark.parametrize(
    "body",
    [
        lambda i: tf.TensorArray("float32", 2).unstack(tf.ones(2)).read(i),
        lambda i: tf.pow(2, 1 - i),
        lambda i: tf.cond(i > 0, lambda: tf.gather(tf.ones(2), i), lambda: 0.0),
    ],
    ids=["list", "power", "branch"],
)
def test_the_graphs_error_is_raised_at_its_step(body, jit, calls):
    trainer = SafeTrainer(train_step=lambda rows: {"loss": body(rows[0])}, jit=jit)
    with pytest.raises(tf.errors.InvalidArgumentError):
        trainer.fit(np.int32([1] * 30 + [2, 1]), batch_size=1, shuffle=False, verbose=0)
    assert places(calls)[:30] == ["xla"] * 30 and len(places(calls)) <= 31


def test_an_infinite_mask_trains_as_in_keras_and_stays_under_xla(calls):
    def make():
        masked = layers.Lambda(lambda x: tf.nn.softmax(tf.where([True, False, True], x, -math.inf)))
        model = model_of(layers.Dense(3), masked, layers.Dense(1))
        model.compile("sgd", "mse")
        return model

    ours, theirs = twins(make)
    for owner in (SafeTrainer(ours), theirs):
        owner.fit(*data(40), batch_size=4, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert {place for place, _ in calls} == {"xla"}


def test_a_run_that_is_nan_for_good_seldom_tries_xla_and_its_plan_says_so(calls):
    (x, y), trainer = data(6000), SafeTrainer(linear())
    x[100] = np.nan
    history = trainer.fit(x, y, batch_size=1, shuffle=False, verbose=0).history
    assert np.isnan(history["loss"][0]) and places(calls).count("xla") == 100
    assert sum(place == "undone" for place, _ in calls) < 20
    assert trainer.plan.mode == "graph" and "NaN" in trainer.plan.reason


class Keeper(tf.Module):
    """A step whose three columns reach a guarded op, a variable that is overwritten, and one that is added to."""

    def __init__(self):
        self.weight, self.latest, self.total = tf.Variable(tf.ones(8)), tf.Variable(0.0), tf.Variable(0.0)

    def step(self, rows):
        guarded, overwritten, added = tf.unstack(rows[0])
        noise = tf.cast(guarded > 0, "float32") + tf.range(8.0)
        self.weight.assign_add(tf.sin(self.weight * 1.7 + noise) / 3)
        self.latest.assign(overwritten)
        self.total.assign_add(added)
        return {"loss": tf.reduce_sum(self.weight)}


def spoiled_rows():
    rows = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
    rows[[5, 6, 60], 0] = np.nan
    rows[110, 1] = np.inf
    rows[[140, 141, 180], 2] = 1e36, -1e36, np.inf
    return rows


def test_where_blocks_end_never_changes_which_steps_run_under_xla(calls, monkeypatch):
    keeper = Keeper()
    trainer = SafeTrainer(keeper, train_step=keeper.step)
    start = trainer.snapshot()

    def train(sizes):
        trainer.restore(start)
        calls.clear()
        turns = iter(sizes * 400)
        monkeypatch.setattr(Runner, "pace", property(lambda _: next(turns)))
        trainer.fit(spoiled_rows(), batch_size=1, shuffle=False, verbose=0)
        return places(calls), [variable.numpy() for variable in keeper.variables]

    expected = train([1])
    assert [expected[0][step] for step in (4, 5, 109, 110, 179, 180)] == ["xla", "graph"] * 3

    @settings(max_examples=15)
    @given(st.lists(st.integers(1, 200), min_size=1, max_size=4))
    def check(sizes):
        assert_identical(train(sizes), expected)

    check()


def test_a_run_that_is_resumed_during_a_fallback_goes_on_as_the_whole_one_did(calls):
    def fit(epochs, folder):
        keeper = Keeper()
        trainer = SafeTrainer(keeper, train_step=keeper.step, checkpoint_dir=folder)
        trainer.fit(spoiled_rows(), batch_size=1, steps_per_epoch=10, epochs=epochs, shuffle=False, verbose=0)
        return keeper.weight.numpy()

    whole = fit(8, "whole"), places(calls)
    assert whole[1][9:11] == ["graph", "graph"]
    calls.clear()
    fit(1, "parts")
    assert_identical((fit(8, "parts"), places(calls)), whole)


def test_a_trace_holds_the_same_ops_whatever_the_plan():
    def ops(jit):
        def body(x):
            return tf.gather(x, tf.cast(tf.random.stateless_uniform([], [1, 2]), "int32"))

        graph = Trace(body, Layout(None, (LeafSpec(tf.float32, (4,)),)), jit, Device()).function.graph
        return [op.node_def for op in graph.get_operations()]

    assert ops(Jit.AUTO) == ops(Jit.ON) == ops(Jit.OFF)


def test_a_compiled_step_keeps_its_custom_gradient_and_its_ragged_output():
    @tf.custom_gradient
    def reversing(x):
        return x * 2, lambda upstream: -upstream * x

    @safetrain.step(jit=True)
    def step(x):
        return reversing(x), tf.RaggedTensor.from_row_splits(x, [0, 1, 3], validate=False)

    x = tf.constant([1.0, 2.0, 3.0])
    assert step(x)[1].to_list() == [[1], [2, 3]]
    with tf.GradientTape() as tape:
        tape.watch(x)
        doubled, _ = step(x)
    assert_identical(tape.gradient(doubled, x).numpy(), -x.numpy())
