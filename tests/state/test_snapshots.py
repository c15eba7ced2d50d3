import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from examples.ports import stateful_rnn
from safetrain import SafeTrainer, step
from tests.zoo import assert_close, assert_identical, classifier, data, linear, twins

X, Y = data(32)
OPTIMIZERS = {
    "adagrad": lambda: keras.optimizers.Adagrad(0.1),  # its slots don't start at zero
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, momentum=0.5)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_restore_repeats_a_run_exactly_without_a_new_trace(optimizer):
    trainer = SafeTrainer(classifier(layers.Dropout(0.5), optimizer=OPTIMIZERS[optimizer]()), seed=0)

    def train():
        halving = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        return trainer.fit(X, Y, 8, 2, 0, [halving]).history, trainer.model.get_weights()

    fresh = trainer.snapshot()
    first, trained, second = train(), trainer.snapshot(), train()
    for snapshot, expected in [(fresh, first), (trained, second)]:
        trainer.restore(pickle.loads(pickle.dumps(snapshot)))
        assert_identical(train(), expected)
    assert trainer.trace_count == 1 and first[0] != second[0]


def test_it_covers_what_only_the_trace_or_track_knows():
    model, train_step = stateful_rnn.build()
    rng = np.random.default_rng(0)
    trainer = SafeTrainer(train_step=lambda x, y: train_step(x + keras.random.normal(()), y), track=[rng], jit=False)

    def train():
        trainer.fit(*stateful_rnn.data(16), batch_size=8, shuffle=False, verbose=0)
        return model.get_weights(), rng.random()

    start = trainer.snapshot()
    first = train()
    trainer.restore(start)
    assert_identical(train(), first)


def test_a_snapshot_goes_into_a_new_trainer_of_the_same_model():
    trainers = [SafeTrainer(classifier(metrics=None)) for _ in range(2)]
    trainers[0].train_on_batch(X, Y)
    trainers[1].restore(trainers[0].snapshot())
    assert trainers[0].train_on_batch(X, Y) == trainers[1].train_on_batch(X, Y)
    assert_identical(*(trainer.model.get_weights() for trainer in trainers))


def test_an_unbuilt_or_another_model_is_an_error_and_nothing_changes():
    with pytest.raises(ValueError, match="isn't built"):
        SafeTrainer(keras.Sequential([layers.Dense(1)])).snapshot()
    wider = keras.Sequential([keras.Input((5,)), layers.Dense(2)])
    wider.compile("sgd", "mse")
    before = wider.get_weights()
    for other, message in [(linear(), r"float32\[5, 1\]"), (classifier(), "4 variables")]:
        with pytest.raises(ValueError, match=message):
            SafeTrainer(wider).restore(SafeTrainer(other).snapshot())
    with pytest.raises(TypeError, match="snapshot"):
        SafeTrainer(wider).restore(before)
    assert_identical(wider.get_weights(), before)


def test_a_snapshot_pickled_in_format_1_still_restores():
    weight, optimizer = tf.Variable([0.0, 0.0]), keras.optimizers.SGD(momentum=0.5)
    trainer = SafeTrainer(train_step=lambda: None, track=[weight, optimizer])
    trainer.restore(pickle.loads((Path(__file__).parent / "formats" / "snapshot-1.pickle").read_bytes()))
    assert (weight.numpy().tolist(), optimizer.variables[-1].numpy().tolist()) == ([0.5, 1.0], [-0.5, -1.0])


class Anchored(keras.optimizers.SGD):
    """Pulls each weight back towards a copy that `build` takes."""

    def build(self, variables):
        super().build(variables)
        self.anchors = [self.add_variable_from_reference(variable, "anchor") for variable in variables]
        for anchor, variable in zip(self.anchors, variables):
            self.assign(anchor, variable)

    def update_step(self, gradient, variable, learning_rate):
        pull = variable - self.anchors[self._get_variable_index(variable)]
        super().update_step(gradient + 20 * pull, variable, learning_rate)


@pytest.mark.parametrize("way", ["compiled", "train_step", "step"])
def test_an_optimizer_that_copies_the_weights_gets_them_when_traced_and_when_restored(way):
    ours, eager = twins(linear)
    ours.compile(Anchored(), "mse")
    eager.compile(Anchored(), "mse", run_eagerly=True)
    eager.fit(X, Y, batch_size=8, shuffle=False, verbose=0)

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = ours.compute_loss(y=y, y_pred=ours(x))
        ours.optimizer.apply(tape.gradient(loss, ours.trainable_weights), ours.trainable_weights)

    trainer, traced = SafeTrainer(ours, train_step=train_step if way == "train_step" else None), step(train_step)
    start = trainer.snapshot()
    for _ in range(2):
        if way == "step":
            for batch in zip(np.split(X, 4), np.split(Y, 4)):
                traced(*batch)
        else:
            trainer.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
        assert_close(ours.get_weights(), eager.get_weights(), 1e-6)
        trainer.restore(start)


def test_another_optimizers_snapshot_leaves_the_weights_alone():
    models = [classifier(optimizer=optimizer) for optimizer in ("adam", "sgd")]
    theirs, ours = map(SafeTrainer, models)
    theirs.train_on_batch(X, Y)
    before = ours.model.get_weights()
    with pytest.raises(ValueError, match="snapshot's optimizer"):
        ours.restore(theirs.snapshot())
    assert_identical(ours.model.get_weights(), before)
