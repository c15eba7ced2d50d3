"""The rewrites through SafeTrainer: results, the plan, XLA, and checkpoints."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer
from safetrain._private import graphs
from safetrain.steps import base
from safetrain.tracing import xla_ops
from safetrain.tracing.plans import Plan
from safetrain.tracing.rewrites import dropout, recurrent, xla_clusters
from tests.zoo import assert_close, assert_identical, classifier, data, twins

X, Y = data(24)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def normed():
    return classifier(layers.BatchNormalization(), layers.LayerNormalization(), layers.Dropout(0.2))


def test_fit_evaluate_and_predict_give_keras_results_and_the_model_saves_as_before():
    ours, theirs = twins(normed)
    trainer = SafeTrainer(ours)
    assert_close(trainer.fit(X, Y, epochs=2, **FIT).history, theirs.fit(X, Y, epochs=2, **FIT).history)
    assert str(trainer.plan).endswith(
        "Rewritten: BatchNormalization, LayerNormalization, Dropout, cross-entropy, Adam."
    )
    assert_close(trainer.evaluate(X, Y, verbose=0), theirs.evaluate(X, Y, verbose=0))
    assert_close(trainer.predict(X, verbose=0), theirs.predict(X, verbose=0))
    ours.save("model.keras")
    assert_close(keras.saving.load_model("model.keras").get_weights(), theirs.get_weights())


def test_without_rewrites_or_xla_the_weights_are_keras_own_bit_for_bit():
    ours, theirs = twins(normed)
    for owner in (SafeTrainer(ours, rewrite=False, jit=False), theirs):
        owner.fit(X, Y, **FIT)
    assert_identical(ours.get_weights(), theirs.get_weights())


def test_a_step_function_is_rewritten_and_its_trace_is_kept():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.dense = layers.BatchNormalization(), layers.Dense(3)

        def call(self, x):
            return keras.activations.gelu(self.dense(self.norm(x, training=True)))

    def train(rewrite):
        keras.utils.set_random_seed(0)
        model, optimizer = Net(), keras.optimizers.Adam()

        def train_step(x, _):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        trainer = SafeTrainer(model, train_step=train_step, rewrite=rewrite)
        trainer.fit(X, Y, epochs=3, **FIT)
        return model.get_weights(), trainer.plan.rewrites, trainer.trace_count

    ours, theirs = train(True), train(False)
    assert_close(ours[0], theirs[0])
    assert ours[1:] == (("BatchNormalization", "GELU", "Adam"), theirs[2])


@pytest.mark.parametrize("jit", [True, "auto", False])
def test_a_recurrent_layer_is_rewritten_under_each_plan(jit, long_runs, monkeypatch):
    monkeypatch.setattr(dropout, "is_large", lambda *_: False)  # a cell's mask is small
    ours, theirs = twins(
        lambda: classifier(layers.Reshape((4, 2)), layers.LSTM(3, dropout=0.3), optimizer="sgd", metrics=[])
    )
    for model in (ours, theirs):
        model.compile("sgd", "mse")
    trainer = SafeTrainer(ours, jit=jit)
    for owner in (trainer, theirs):
        owner.fit(X, X[:, :3], **FIT)
    assert (trainer.plan.mode, trainer.plan.rewrites) == ("xla" if jit else "graph", ("recurrent layers",))
    assert bool(xla_clusters._clusters) == (jit == "auto")
    assert_close(ours.get_weights(), theirs.get_weights())


def test_clusters_use_only_ops_that_are_tested_under_xla_and_serve_a_step_compiled_whole(long_runs, monkeypatch):
    monkeypatch.setattr(recurrent, "_WIDE_BATCH", 2)

    def make():
        middle = layers.Activation("gelu"), layers.LayerNormalization(), layers.Reshape((4, 2)), layers.GRU(3)
        return classifier(*middle, optimizer="sgd")

    ours, theirs = twins(make)
    trainer = SafeTrainer(ours)
    for owner in (trainer, theirs):
        owner.fit(X, Y, **FIT)
    assert (trainer.plan.mode, len(trainer.plan.rewrites)) == ("xla", 4)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert {op.type for each in xla_clusters._clusters.values() for op in graphs.all_ops(each.graph)} <= set(
        xla_ops.ALLOWED
    )


def test_a_gpu_gets_no_rewrites(monkeypatch):
    monkeypatch.setattr(base.Device, "current", lambda: base.Device(is_gpu=True))
    (trainer := SafeTrainer(normed())).fit(X, Y, **FIT)
    assert trainer.plan.rewrites == ()


def test_past_the_process_budget_nothing_more_is_compiled(monkeypatch):
    monkeypatch.setattr(xla_clusters, "_MOST_CLUSTERS", 0)
    (trainer := SafeTrainer(normed())).fit(X, Y, **FIT)
    assert trainer.plan.rewrites == ("BatchNormalization", "Adam") and not xla_clusters._clusters


@pytest.mark.parametrize("saved_with", ["rewrites", "none", "no word of them"])
def test_a_checkpoint_pins_the_rewrites(saved_with, monkeypatch):
    def train(epochs, **options):
        keras.utils.set_random_seed(0)
        trainer = SafeTrainer(normed(), **options)
        trainer.fit(X, Y, epochs=epochs, **FIT)
        return trainer.model.get_weights(), trainer.plan.rewrites

    rewrite = saved_with == "rewrites"
    with monkeypatch.context() as older:
        if saved_with == "no word of them":
            stored = Plan.to_stored
            older.setattr(
                Plan, "to_stored", lambda plan: {k: v for k, v in stored(plan).items() if "rewrites" not in k}
            )
        train(1, rewrite=rewrite, checkpoint_dir="run")
    (weights, used), (expected, _) = train(2, checkpoint_dir="run"), train(2, rewrite=rewrite)
    assert bool(used) == rewrite
    assert_identical(weights, expected)


def test_turning_the_rewrites_off_outranks_the_checkpoint():
    for epochs, rewrite in ((1, True), (2, False)):
        keras.utils.set_random_seed(0)
        (trainer := SafeTrainer(normed(), rewrite=rewrite, checkpoint_dir="run")).fit(X, Y, epochs=epochs, **FIT)
        assert bool(trainer.plan.rewrites) == rewrite
    assert int(trainer.model.optimizer.iterations) == 6


def test_rewrite_must_be_a_flag():
    with pytest.raises(ValueError, match="`rewrite` must be True or False"):
        SafeTrainer(normed(), rewrite="auto")
