"""The fast path never hides an error, never changes a result, and never grows without bound."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from safetrain import RetraceError, SafeTrainer, metal
from safetrain.data.layout import Layout, LeafSpec
from safetrain.errors import SafeTrainWarning
from safetrain.steps.runner import Runner
from safetrain.tracing import planner, xla_rule
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.trace import Trace
from tests.zoo import CLASSES, assert_close, assert_identical, classifier, data, linear, twins

X, Y = data(100)


@pytest.mark.parametrize("jit", [False, True])
def test_block_size_never_changes_the_weights(jit):
    model = classifier(layers.BatchNormalization(), layers.Dropout(0.3))
    trainer = SafeTrainer(model, jit=jit, seed=1)
    start = trainer.snapshot()

    def train(sizes):
        trainer.restore(start)
        turns = iter(sizes * 100)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Runner, "pace", property(lambda _: next(turns)))
            return trainer.fit(X, Y, batch_size=4, epochs=2, verbose=0).history, model.get_weights()

    expected = train([256])

    @settings(max_examples=10)
    @given(st.lists(st.integers(1, 30), min_size=1, max_size=4))
    def check(sizes):
        assert_identical(train(sizes), expected)

    check()
    assert trainer.trace_count == 1


@pytest.mark.parametrize("jit", ["auto", True, False])
def test_a_label_or_an_id_out_of_range_raises_and_leaves_the_weights_finite(jit, long_runs):
    inputs = keras.Input((2,), dtype="int32")
    model = keras.Model(inputs, layers.Dense(CLASSES)(layers.Flatten()(layers.Embedding(10, 2)(inputs))))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    trainer = SafeTrainer(model, jit=jit)
    for name, bad, message in [("y", CLASSES, "label value"), ("y", np.nan, "label value"), ("x", 10, "is not in")]:
        given = {"x": np.ones((40, 2), int), "y": np.ones(40)}
        given[name][29] = bad
        before = int(model.optimizer.iterations)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            trainer.fit(**given, batch_size=4, shuffle=False, verbose=0)
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
        assert int(model.optimizer.iterations) - before in (7, 8)  # the failed step may have counted itself
    assert trainer.plan.mode == ("xla" if jit else "graph")


def test_without_xla_the_weights_are_keras_own_bit_for_bit():
    ours, theirs = twins(lambda: classifier(layers.Dropout(0.3)))
    for owner in (SafeTrainer(ours, jit=False), theirs):
        owner.fit(X * 255, Y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_identical(ours.get_weights(), theirs.get_weights())


def verdict(body, *shapes):
    forms = tuple(LeafSpec(tf.float32, shape) for shape in shapes or [(4, 3)])
    return Trace(body, Layout(None, forms), Jit.AUTO, Device()).verdict


def index(x):
    return tf.cast(x[0, 0], tf.int32)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x: tf.random.uniform([2]), "random"),
        (lambda x: tf.random.stateless_normal([2], [1, 2]), "random"),
        (lambda x: tf.debugging.check_numerics(x, "x"), "tf.debugging"),
        (lambda x: tf.debugging.assert_positive(x), "tf.debugging"),
        (lambda x: x[index(x)], "slice"),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.gather(x, index(x)), lambda: x[0]), None),
        (lambda x: tf.cast(x, tf.int8) * 2, "Mul on int8"),
        (lambda x: tf.range(index(x)), "depends on the data"),
        (lambda x: tf.math.top_k(x, 2, sorted=False).values, "unsorted"),
        (lambda x: tf.argmax(tf.nn.relu(x)), "ties"),
        (lambda x: tf.while_loop(lambda y: y < 9, lambda y: [y * 2], [x[0, 0]]), "loop"),
        (lambda x: tf.nn.max_pool1d(x[None], 2, 2, "VALID"), "convolutions"),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32), "PyFunc"),
        (lambda x: tf.cast(x, tf.float16) * 2, "half precision"),
        (lambda x: tf.gather(tf.tanh(x), index(x)), None),
    ],
)
def test_auto_compiles_only_what_is_known_to_be_the_same(body, reason):
    obstacle = verdict(body).obstacle
    assert reason in obstacle if reason else obstacle is None


def test_auto_leaves_large_matrix_products_to_the_graph():
    assert "matrix products" in verdict(lambda x: x @ x, (512, 512)).obstacle
    assert verdict(lambda x: x @ x, (16, 16)).obstacle is None


def test_auto_leaves_long_loops_over_large_tensors_to_the_graph():
    def looping(x):
        return tf.while_loop(lambda _: True, lambda y: [tf.tanh(y)], [x], maximum_iterations=200)

    assert "long loops" in verdict(looping, (512, 512)).obstacle
    assert verdict(looping, (16, 16)).obstacle is None


def test_forcing_xla_on_convolutions_warns_once_and_keeps_them_out_of_a_loop():
    ours, theirs = twins(lambda: classifier(layers.Reshape((4, 2)), layers.Conv1D(2, 2), layers.Flatten()))
    trainer = SafeTrainer(ours, jit=True)
    with pytest.warns(SafeTrainWarning, match="several times slower on a CPU.*jit=True"):
        trainer.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    trainer.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    theirs.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert (trainer.plan.mode, trainer.plan.steps_per_call) == ("xla", 1)
    assert_close(ours.get_weights(), theirs.get_weights())


def test_auto_compiles_only_once_the_runs_are_long_enough_and_says_why():
    trainer = SafeTrainer(linear())
    assert trainer.plan is None
    trainer.fit(X, Y, batch_size=4, verbose=0)
    assert str(trainer.plan) == (
        "Steps run on the graph, up to 1,024 a call, because a run of 25 steps is too short to repay compiling."
    )
    trainer.fit(np.zeros((8000, 5)), np.zeros(8000, int), batch_size=4, epochs=4, verbose=0)
    assert str(trainer.plan).startswith("Steps run through XLA")
    assert trainer.trace_count == 1


def test_past_the_process_budget_auto_uses_the_graph_and_says_so_once(long_runs, monkeypatch):
    monkeypatch.setattr(planner.Budget, "PROGRAMS", 1)
    models = [linear() for _ in range(4)]
    for model, loss in zip(models, ["mse", "mae", "huber", "mse"]):
        model.compile("sgd", loss)
    trainers = list(map(SafeTrainer, models))
    with pytest.warns(SafeTrainWarning, match="never frees") as warned:
        for trainer in trainers:
            trainer.fit(X, Y, batch_size=4, verbose=0)
    assert len([warning for warning in warned if warning.category is SafeTrainWarning]) == 1
    assert [trainer.plan.mode for trainer in trainers] == ["xla", "graph", "graph", "xla"]  # the last shares one


def test_a_step_that_xla_cant_compile_falls_back_with_nothing_lost(long_runs, monkeypatch):
    monkeypatch.setattr(xla_rule, "_obstacle", lambda *_: None)

    def train(jit):
        keras.utils.set_random_seed(0)
        model = classifier(
            layers.Lambda(lambda x: x + tf.strings.to_number("0") * tf.strings.to_number(tf.as_string(x)))
        )
        trainer = SafeTrainer(model, jit=jit)
        trainer.fit(X, Y, batch_size=4, verbose=0)
        return model.get_weights(), trainer.plan

    (weights, plan), (expected, _) = train("auto"), train(False)
    assert "couldn't compile" in plan.reason
    assert_identical(weights, expected)


def test_text_that_the_step_never_reads_keeps_auto_on_the_graph_and_fails_a_forced_plan_by_name(long_runs):
    def fit(jit):
        trainer = SafeTrainer(train_step=lambda x, names: tf.reduce_sum(x), jit=jit)
        trainer.fit((X, np.array(["a"] * len(X))), batch_size=4, verbose=0)
        return trainer.plan

    assert fit("auto").reason == "XLA takes no text"
    with pytest.raises(tf.errors.OpError, match=r"(?i)string"):
        fit(True)


def test_metal_gets_no_xla(monkeypatch):
    trainer = SafeTrainer(linear(), jit=True)
    monkeypatch.setattr(metal, "active", lambda: True)
    trainer.fit(X, Y, verbose=0)
    assert (trainer.plan.mode, trainer.plan.reason) == ("graph", "Metal has no XLA")


def test_compile_and_trainable_flags_retrace_outside_the_cap():
    model = classifier(optimizer="sgd")
    trainer = SafeTrainer(model, max_traces=1)

    def changed():
        before = model.get_weights()
        trainer.fit(X, Y, batch_size=4, verbose=0)
        return [not np.array_equal(old, new) for old, new in zip(before, model.get_weights())]

    assert changed() == changed() == [True] * 4 and trainer.trace_count == 1
    model.layers[0].trainable = False
    assert changed() == [False, False, True, True]
    model.compile(keras.optimizers.SGD(0.0), model.loss)
    assert changed() == [False] * 4 and trainer.trace_count == 3


def test_many_row_counts_settle_on_a_few_traces():
    model = linear()
    trainer = SafeTrainer(model)
    for rows in range(1, 30):
        assert_close(trainer.predict(X[:rows], batch_size=16, verbose=0), model(X[:rows]).numpy())
        trainer.train_on_batch(X[:rows], Y[:rows])
    assert trainer.trace_count == 5


def test_past_max_traces_the_error_names_what_changed():
    batches = ((X[:4].astype(dtype), Y[:4]) for dtype in ("float32", "float64", "float16"))
    with pytest.raises(RetraceError, match=r"`data\[0\]`.* was float64\[4, 5\], and is now float16\[4, 5\]"):
        SafeTrainer(linear(), max_traces=2).fit(batches, shuffle=False, verbose=0)
