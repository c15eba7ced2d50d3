"""A Keras 2 model gets the results, the History and the hooks of its own methods."""

import itertools
import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from tf_keras import callbacks, layers, optimizers

from safetrain import SafeTrainer
from safetrain.data.inputs import open_feed
from safetrain.errors import SafeTrainWarning
from tests.data.test_data import epoch_rows
from tests.keras_2.zoo import Rows, X, Y, batches, classifier, custom, seeded
from tests.zoo import FEATURES, assert_close, no_keras_loop, numbered

TOKENS = np.random.default_rng(0).integers(9, size=(48, 6))
WEIGHTS = np.linspace(0.5, 1.5, 48)


def recurrent():
    stack = [layers.Bidirectional(layers.LSTM(3, return_sequences=True, dropout=0.2)), layers.GRU(3), layers.Dense(1)]
    model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), *stack])
    model.compile("adam", "mse")
    return model


def two_heads():
    first, second = keras.Input((FEATURES,), name="a"), keras.Input((FEATURES,), name="b")
    both = layers.Dense(4, "tanh")(first + second)
    model = keras.Model([first, second], [layers.Dense(1, name="z")(both), layers.Dense(1, name="y")(both)])
    model.add_loss(tf.reduce_mean(both**2))
    model.compile("sgd", "mse", loss_weights=[1, 0.5], weighted_metrics=["mae"])
    return model


def frozen_after_compile():
    model = classifier()
    model.layers[0].trainable = False
    return model


def mixed(optimizer):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        return classifier(optimizer=optimizer)
    finally:
        keras.mixed_precision.set_global_policy("float32")


def probabilistic():
    import tensorflow_probability as tfp

    normal = tfp.layers.DistributionLambda(lambda t: tfp.distributions.Normal(t[..., :1], 1 + tf.square(t[..., 1:])))
    prior = tfp.distributions.Independent(tfp.distributions.Normal(tf.zeros(2), 1.0), 1)
    code = tfp.layers.IndependentNormal(2, activity_regularizer=tfp.layers.KLDivergenceRegularizer(prior, weight=0.1))
    model = keras.Sequential([keras.Input((FEATURES,)), layers.Dense(4), code, layers.Dense(2), normal])
    model.compile("adam", lambda y, distribution: -distribution.log_prob(y))
    return model


def from_the_hub():
    import tensorflow_hub as hub

    kernel = tf.Variable(tf.eye(8))
    call = tf.function(lambda x: tf.tanh(x @ kernel), input_signature=[tf.TensorSpec([None, 8])])
    tf.saved_model.save(tf.train.Checkpoint(__call__=call, trainable_variables=[kernel], variables=[kernel]), "module")
    return classifier(hub.KerasLayer("module", trainable=True))


class Branching(layers.Layer):
    def call(self, x):
        if tf.reduce_mean(x) > 0.3:
            x = x / len(tf.shape(x))
        return x


def endless():
    return ([X[at : at + 8], Y[at : at + 8]] for at in itertools.cycle(range(0, 48, 8)))


def on_arrays(**arguments):
    return lambda: {"x": X, "y": Y, "batch_size": 10, **arguments}


DECAY = optimizers.schedules.ExponentialDecay(0.05, 4, 0.5)
TABLE = {
    "validation": (lambda: classifier(layers.BatchNormalization()), on_arrays(validation_split=0.25)),
    "dropout and noise": (lambda: classifier(layers.Dropout(0.3), layers.GaussianNoise(0.1)), on_arrays()),
    "dropout with a seed": (lambda: classifier(layers.Dropout(0.3, seed=3)), on_arrays()),
    "a legacy optimizer": (lambda: classifier(optimizer=optimizers.legacy.Adam(DECAY, clipnorm=1)), on_arrays()),
    "moving averages": (lambda: classifier(optimizer=optimizers.Nadam(DECAY, use_ema=True)), on_arrays()),
    "mixed precision": (lambda: mixed(optimizers.legacy.SGD(0.1, 0.9)), on_arrays()),
    "compiled by XLA": (lambda: classifier(jit_compile=True), on_arrays(batch_size=8)),
    "eager": (lambda: classifier(run_eagerly=True), on_arrays(batch_size=24)),
    "frozen after compile": (frozen_after_compile, on_arrays()),
    "both kinds of weights": (
        classifier,
        on_arrays(batch_size=8, sample_weight=WEIGHTS, class_weight={0: 1, 1: 3, 2: 0.5}),
    ),
    "epochs that cut across passes": (classifier, on_arrays(steps_per_epoch=4)),
    "arrays that run out": (classifier, on_arrays(steps_per_epoch=8, epochs=4)),
    "a data set that runs out": (classifier, lambda: {"x": batches(), "steps_per_epoch": 4}),
    "a generator of lists": (
        classifier,
        lambda: {"x": endless(), "steps_per_epoch": 4, "class_weight": {0: 1, 1: 2, 2: 3}},
    ),
    "a sequence": (classifier, lambda: {"x": Rows(), "validation_data": Rows(), "steps_per_epoch": 4}),
    "a custom step": (custom, lambda: {"x": X, "y": X[:, :1], "validation_data": (X, X[:, 1:2])}),
    "recurrent layers": (recurrent, lambda: {"x": TOKENS, "y": X[:, 0], "batch_size": 16}),
    "two heads": (two_heads, lambda: {"x": [X, X], "y": {"z": X[:, 0], "y": X[:, 1]}, "sample_weight": {"y": WEIGHTS}}),
    "TensorFlow Probability": (probabilistic, lambda: {"x": X, "y": X[:, :1], "batch_size": 16}),
    "Python that needs AutoGraph": (lambda: classifier(Branching()), on_arrays()),
    "plain lists": (
        classifier,
        lambda: {"x": X.tolist(), "y": Y.tolist(), "validation_data": (X.tolist(), Y.tolist())},
    ),
    "a fraction of steps": (classifier, lambda: {"x": batches().repeat(), "steps_per_epoch": 48 / 10}),
    "a fraction of steps on arrays": (classifier, on_arrays(batch_size=None, steps_per_epoch=48 / 14)),
    "TensorFlow Hub": (from_the_hub, on_arrays()),
}


@pytest.mark.parametrize("name", TABLE)
def test_fit_gives_the_models_own_result(name):
    (make, arguments), results = TABLE[name], []
    for wrap in (SafeTrainer, lambda model: model):
        model = seeded(make)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your input ran out", SafeTrainWarning)
            history = wrap(model).fit(**{"epochs": 3, "shuffle": False, "verbose": 0, **arguments()})
        assert no_keras_loop(model) == (wrap is SafeTrainer) or model.run_eagerly
        assert isinstance(history, callbacks.History) and model.history is history
        results.append((list(history.history), history.history, model.get_weights()))
    assert results[0][0] == results[1][0]
    assert_close(results[0][1:], results[1][1:], 3e-3 if name == "mixed precision" else 1e-4)


def test_a_batch_shuffle_moves_whole_batches_unless_the_checkpoint_did_not():
    def epochs(state):
        rules = SafeTrainer(classifier())._runners.train("`fit`").batch_rules
        with open_feed(
            rules.data(numbered(80)), rules.batching(8, None, training=True, shuffle="batch", epochs=2)
        ) as feed:
            feed.resume(feed.position, feed.state() if state is None else state, lambda: None, is_final=False)
            return [np.reshape(epoch_rows(feed, 99), (10, 8)) // 8 for _ in range(2)]

    first, second = epochs(None)
    assert (first == first[:, :1]).all() and sorted(first[:, 0]) == list(range(10))
    assert list(range(10)) != first[:, 0].tolist() != second[:, 0].tolist()
    assert epochs({})[0][:, 0].tolist() == list(range(10))


def test_xla_draws_the_dropout_of_the_models_own_fit():
    ours, theirs = (seeded(lambda: classifier(layers.Dropout(0.3))) for _ in range(2))
    theirs.fit(X, Y, 8, epochs=2, shuffle=False, verbose=0)
    for _ in range(2):  # and a new trainer goes on in the same streams
        SafeTrainer(ours, jit=True).fit(X, Y, 8, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())


def test_recurrent_layers_are_compiled_in_a_long_run(long_runs):
    def make():
        model = keras.Sequential([keras.Input((6, 1)), layers.Masking(), layers.LSTM(3, dropout=0.2), layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    ours, theirs = seeded(make), seeded(make)
    for owner in (trainer := SafeTrainer(ours), theirs):
        owner.fit(TOKENS[..., None] / 9, X[:, 0], 16, epochs=2, shuffle=False, verbose=0)
    assert trainer.plan.mode == "xla", trainer.plan
    assert_close(ours.get_weights(), theirs.get_weights())


class Log(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls = []
        for name in dir(callbacks.Callback):
            if name.startswith("on_") and not name.startswith("on_batch"):
                setattr(self, name, self.hook(name))

    def hook(self, name):
        return lambda *given: self.calls.append((name, *given[:-1], sorted(given[-1] or ())))  # no `logs=`


@pytest.mark.parametrize(
    ("steps", "data"),
    [
        (1, lambda log: {"x": Rows(log), "validation_data": Rows(log)}),
        (1, lambda log: {"x": batches().filter(lambda *_: True), "validation_data": batches(16)}),
        (4, lambda log: {"x": batches().repeat(), "steps_per_epoch": 6}),
    ],
)
def test_hooks_come_in_the_models_own_order(steps, data):
    logs = Log(), Log()
    for wrap, log in zip((SafeTrainer, lambda model: model), logs):
        wrap(classifier(steps_per_execution=steps)).fit(**data(log.calls), epochs=2, callbacks=[log], verbose=0)
    assert logs[0].calls == logs[1].calls
    assert logs[0].params == logs[1].params


def test_the_other_five_methods():
    results = []
    for wrap in (SafeTrainer, lambda model: model):
        its = wrap(seeded(custom))
        results.append(
            [
                its.train_on_batch(X, X[:, :1]),
                its.train_on_batch(X[:9], X[:9, :1], None, None, False),  # reset_metrics
                its.test_on_batch(X, X[:, :1], reset_metrics=False, return_dict=True),
                its.evaluate(X, X[:, :1], verbose=0, workers=2),
                its.predict((X[at : at + 8] for at in range(0, 48, 8)), verbose=0, max_queue_size=3),
                its.predict_on_batch(X),
            ]
        )
    assert_close(*results)


def test_a_gan_trains_its_discriminator_as_that_was_compiled():
    def gan():
        judge, maker = (keras.Sequential([keras.Input((FEATURES,)), layers.Dense(n)]) for n in (1, FEATURES))
        judge.compile("adam", "mse")
        judge.trainable = False
        both = keras.Sequential([maker, judge])
        both.compile("adam", "mse")
        return judge, both

    weights = []
    for wrap in (SafeTrainer, lambda model: model):
        judge, both = map(wrap, models := seeded(gan))
        for _ in range(3):
            judge.train_on_batch(X, np.zeros(48))
            both.train_on_batch(X, np.ones(48))
        weights.append(models[1].get_weights())
    assert_close(*weights)


def test_its_callbacks_do_what_they_do_in_its_own_fit(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = []
    for name, wrap in {"ours": SafeTrainer, "theirs": lambda model: model}.items():
        listed = [
            callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9),
            callbacks.EarlyStopping("loss", patience=2, min_delta=9, restore_best_weights=True),
            callbacks.ModelCheckpoint(f"{name}.h5"),
            callbacks.CSVLogger(f"{name}.csv"),
            callbacks.TensorBoard(name, update_freq=2),
            callbacks.TerminateOnNaN(),
            callbacks.BackupAndRestore(f"{name} backup"),
        ]
        history = wrap(model := seeded(classifier)).fit(X, Y, 8, epochs=9, shuffle=False, callbacks=listed)
        logged = EventAccumulator(f"{name}/train").Reload().Tensors("batch_loss")
        saved = keras.models.load_model(f"{name}.h5").get_weights()
        table = np.loadtxt(f"{name}.csv", delimiter=",", skiprows=1, usecols=range(4))
        results.append((history.history, model.get_weights(), saved, table, [event.step for event in logged]))
    assert_close(*results)
    assert "memory: " in capsys.readouterr().out


def test_a_sequence_is_read_by_the_workers_that_fit_asks_for():
    import os

    class Whose(Rows):
        def __getitem__(self, index):
            return np.full((2, 1), os.getpid())

    echo = keras.Sequential([keras.Input((1,)), layers.Activation("linear")])
    assert os.getpid() not in SafeTrainer(echo).predict(Whose(), verbose=0, workers=2, use_multiprocessing=True)
    assert os.getpid() in SafeTrainer(echo).predict(Whose(), verbose=0)


def test_a_split_batch_trains_as_the_whole_does():
    ours, theirs = (seeded(lambda: classifier(optimizer=optimizers.legacy.Adam(clipnorm=0.1))) for _ in range(2))
    (trainer := SafeTrainer(ours, micro_batch_size=7)).fit(X, Y, 24, epochs=2, shuffle=False, verbose=0)
    theirs.fit(X, Y, 24, epochs=2, shuffle=False, verbose=0)
    assert_close((ours.get_weights(), ours.history.history), (theirs.get_weights(), theirs.history.history))
    assert (trainer.plan.split.rows, trainer.plan.split.dependence) == (7, None)


def test_a_split_batch_draws_new_dropout_for_each_part():
    class Masks(keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout = layers.Dropout(0.5)

        def call(self, x):
            return self.dropout(x, training=True)

    masks = SafeTrainer(Masks(), micro_batch_size=4).predict(np.ones((24, 40)), 12, verbose=0)
    assert len(np.unique(masks, axis=0)) == 24
