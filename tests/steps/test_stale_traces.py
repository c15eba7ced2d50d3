import collections
import functools
import gc
import os
import weakref
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import safetrain
from safetrain import RetraceError, SafeTrainer, TraceError
from safetrain._private import graphs
from safetrain.introspection.watcher import Watcher
from tests.introspection import programs

X = np.linspace(-1, 1, 24, dtype="float32").reshape(12, 2)
Y = X.sum(axis=1, keepdims=True)
QUIET = {"batch_size": 4, "verbose": 0}


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    ("read", "change", "matters"),
    [*[(*case, True) for case in programs.SEEN], *[(*case, False) for case in programs.UNRELATED]],
)
def test_the_analysis_sees_through_autographs_copies_of_the_code(tmp_path, read, change, matters):
    read, change = programs.load(tmp_path, read, change, in_function=len(read) % 2)
    reads = Watcher()

    def run(_):
        with reads.listening():
            graphs.with_autograph(read)()
        return SimpleNamespace(graph=tf.Graph())

    reads.trace({"step": read}, [], run)
    reads.keep()
    assert reads.change() is None
    change()
    assert bool(reads.change()) == matters


@pytest.mark.parametrize(("read", "change"), [*programs.SEEN[::20], ("data.__dict__['beta']", "data.beta = 2.0")])
def test_a_step_is_traced_once_more_after_a_change(tmp_path, read, change):
    read, change = programs.load(tmp_path, read, change, in_function=False)
    step = safetrain.step(lambda: tf.constant(float(read())))
    assert [step(), step()] == [read(), read()]
    change()
    assert [step(), step()] == [read(), read()]
    assert step.trace_count == 2


def test_a_trainer_sees_a_change_between_calls_between_epochs_and_between_steps():
    class Config:
        beta = 1.0

    class Trial(Config):
        pass

    def train_step(x):
        return tf.constant(Trial.beta)

    def double(*_, **__):
        Config.beta *= 2

    trainer = SafeTrainer(train_step=train_step)

    def losses(**hooks):
        callbacks = [keras.callbacks.LambdaCallback(**hooks)]
        return trainer.fit(X, epochs=2, callbacks=callbacks, batch_size=6, verbose=0).history["loss"]

    assert losses() == [1, 1]
    double()
    assert losses(on_epoch_end=double) == [2, 4]
    assert losses(on_train_batch_end=double) == [12, 48]
    with pytest.raises(RetraceError, match=r"`Trial.beta`, which it reads from outside, keeps changing"):
        trainer.fit(X, batch_size=1, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=double)])


def test_one_element_of_a_huge_array_is_seen_by_the_next_call(monkeypatch):
    monkeypatch.setattr("safetrain.introspection.watches.COPIED_BYTES", 1000)
    table = np.zeros(1_000_000, "float32")
    step = safetrain.step(lambda: tf.reduce_sum(table))
    assert step() == 0
    table[777_777] = 3
    assert step() == 3


def assert_follows(read, change, unrelated):
    step, before = safetrain.step(lambda: tf.constant(float(read()))), read()
    assert step() == before
    unrelated()
    assert (step(), step.trace_count) == (before, 1)
    change()
    assert step() == read() != before


@pytest.mark.parametrize("read", [lambda: float(os.getenv("RATE", "1")), lambda: len(os.path.expandvars("$RATE"))])
def test_an_environment_variable_that_a_library_reads_is_seen(read):
    assert_follows(read, lambda: os.environ.update(RATE="2"), lambda: os.environ.update(OTHER="2"))


@pytest.mark.parametrize(
    "read",
    [
        lambda frame: frame.loc[1, "rate"],
        lambda frame: frame["rate"].sum(),
        lambda frame: frame.rate[1],
        lambda frame: np.asarray(frame).max(),
    ],
)
def test_a_cell_of_a_data_frame_is_seen(read):
    frame = pd.DataFrame({"rate": [1.0, 2.0], "count": [1, 1]})

    def change():
        frame.loc[1, "rate"] = 5.0

    assert_follows(lambda: read(frame), change, lambda: frame["rate"].mean())


def test_the_size_of_a_data_frame_is_watched_without_its_cells():
    frame = pd.DataFrame({"rate": [1.0, 2.0]})

    def set_row(row):
        frame.loc[row] = 5.0

    assert_follows(lambda: len(frame) + frame.shape[0], lambda: set_row(2), lambda: set_row(1))


def value_of(variable):
    with tf.init_scope():
        return variable.numpy()


@pytest.mark.parametrize("kind", [tf.Variable, keras.Variable])
def test_a_variable_that_python_has_fetched_is_seen(kind):
    rate, other = kind(1.0), kind(1.0)
    assert_follows(lambda: value_of(rate), lambda: rate.assign(2.0), lambda: other.assign(2.0))


def test_a_step_that_changes_what_it_fetches_is_refused():
    """It rests on graphs.written_among."""
    count = tf.Variable(0.0, name="count")
    with pytest.raises(TraceError, match="changes the variable `count"):
        SafeTrainer(train_step=lambda x: count.assign_add(1.0) * value_of(count)).fit(X, **QUIET)
    assert count == 0


def test_a_tf_function_that_only_the_run_reveals_serves_no_stale_trace():
    weights = {"beta": 1.0}

    class Losses:
        @staticmethod
        def total():
            return term()

    @tf.function
    def term():
        return tf.constant(weights["beta"])

    term()
    step = safetrain.step(lambda: Losses.total())
    assert step() == 1
    weights["beta"] = 2.0
    assert step() == 2


def test_a_custom_gradient_that_only_an_outer_tape_runs_follows_its_values():
    settings = {"scale": 2.0}

    def scaled(upstream):
        return settings["scale"] * upstream

    @tf.custom_gradient
    def passed_on(x):
        return tf.identity(x), lambda upstream: scaled(upstream)

    step, x = safetrain.step(lambda x: passed_on(x)), tf.Variable(1.0)
    for settings["scale"] in (2.0, 3.0):
        with tf.GradientTape() as tape:
            y = step(x + 0)
        assert tape.gradient(y, x) == settings["scale"]


def test_each_object_that_is_passed_in_has_its_own_values():
    class Config:
        beta = 1.0

    first, second = Config(), Config()
    step = safetrain.step(lambda configs: tf.constant(configs[0].beta + 10 * configs[1].beta))
    assert step([first, second]) == 11
    first.beta = 2.0
    assert step([first, second]) == 12
    Config.beta = 3.0
    assert [step([first, second]), step([second, first])] == [32, 23]


def test_what_tensorflow_calls_on_every_step_may_change_what_it_likes():
    waiting, table = collections.deque(np.arange(20.0)), np.zeros(())
    look = functools.partial(np.copy, table)

    @safetrain.step
    def step():
        return tf.numpy_function(waiting.popleft, [], tf.float64) + tf.numpy_function(look, [], tf.float64)

    for count in range(20):
        table[...] = count
        assert step() == 2 * count
    assert step.trace_count == 1


def test_what_a_method_read_keeps_its_instance_no_longer():
    class Agent:
        def __init__(self):
            self.parts, self.hook, self.table = [{"owner": self, "beta": 1.0}], self.beta, np.ones(3)

        def beta(self):
            return sum(part["beta"] for part in self.parts)

        @safetrain.step
        def act(self):
            return tf.constant(self.hook() * self.table)

    agent = Agent()
    agent.act()
    held = weakref.ref(agent)
    del agent
    gc.collect()
    assert held() is None


def test_a_setting_of_a_keras_layer_or_optimizer_is_seen():
    dropout, optimizer = keras.layers.Dropout(1e-9), keras.optimizers.SGD(1.0)
    weight = keras.Variable(0.0)

    @safetrain.step
    def step():
        weight.assign(0.0)
        optimizer.apply([tf.constant(-4.0)], [weight])
        return tf.reduce_min(dropout(tf.ones(99), training=True)), weight + 0

    assert np.allclose(step(), [1, 4])
    optimizer.clipvalue = 1.0
    assert step()[1] == 1
    dropout.rate = 0.5
    assert step()[0] == 0
    assert step.trace_count == 3


class Annealed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.beta = keras.layers.Dense(1, kernel_initializer="ones"), 1.0
        self.compile("sgd", "mse")

    def call(self, x):
        return self.beta * self.dense(x)


def force(model):
    for make in (model.make_train_function, model.make_test_function, model.make_predict_function):
        make(force=True)


def unset(model):
    model.train_function = model.test_function = model.predict_function = None


def ask_again(model):
    model.make_train_function()


@pytest.mark.parametrize("renew", [force, unset, ask_again])
def test_a_new_keras_function_between_calls_is_a_new_trace(renew):
    def results(wrap):
        owner = wrap(model := Annealed())
        for beta in (1.0, 0.5):
            model.beta = beta
            renew(model)
            yield owner.fit(X, -Y, shuffle=False, **QUIET).history["loss"][0]
            yield owner.evaluate(X, -Y, **QUIET)
            yield owner.predict(X, **QUIET).sum(where=Y > 0)

    np.testing.assert_allclose(list(results(SafeTrainer)), list(results(lambda model: model)), rtol=1e-5)


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end", "on_train_batch_begin", "on_train_batch_end"])
def test_a_callback_that_forces_a_new_function_gets_it_when_keras_does(hook):
    def history(wrap):
        model = Annealed()
        model(X)

        def anneal(*_, **__):
            model.beta *= 0.8
            force(model)

        callbacks = [keras.callbacks.LambdaCallback(**{hook: anneal})]
        options = {"epochs": 2, "shuffle": False, "validation_data": (X, -Y), "batch_size": 6, "verbose": 0}
        return list(wrap(model).fit(X, -Y, callbacks=callbacks, **options).history.values())

    np.testing.assert_allclose(history(SafeTrainer), history(lambda model: model), rtol=1e-5)


def test_a_function_of_the_users_own_is_refused_and_under_the_patch_is_called():
    class Wrapping(Annealed):
        def make_predict_function(self, force=False):
            super().make_predict_function(force)
            inner = self.predict_function
            self.predict_function = functools.wraps(inner)(lambda data: 2 * inner(data))

    with pytest.raises(ValueError, match=r"`model\.predict_function` isn't Keras's own"):
        SafeTrainer(Wrapping()).predict(X, **QUIET)
    with safetrain.patch():
        np.testing.assert_allclose(Wrapping().predict(X, **QUIET), 2 * Annealed().predict(X, **QUIET))


class Scaling(keras.Layer):
    def adapt(self, data):
        self._largest = np.abs(data).max()

    def call(self, x):
        return x / self._largest


WORDS = np.array([["a"], ["a"], ["b"], ["c"]], object), np.array([["c"], ["c"], ["d"], ["a"]], object)
ADAPTABLE = {
    "Normalization": (keras.layers.Normalization, X, 3 * X + 1),
    "Discretization": (lambda: keras.layers.Discretization(num_bins=3), X, 3 * X + 1),
    "IntegerLookup": (keras.layers.IntegerLookup, np.array([[1], [1], [2]]), np.array([[2], [2], [3]])),
    "StringLookup": (keras.layers.StringLookup, *WORDS),
    "TextVectorization": (keras.layers.TextVectorization, *WORDS),
    "the user's": (Scaling, X, 3 * X),
}


@pytest.mark.parametrize("kind", ADAPTABLE)
def test_a_layer_that_was_adapted_again_is_seen(kind):
    make, first, second = ADAPTABLE[kind]
    layer, batch = make(), tf.constant(first)
    layer.adapt(first)
    model = keras.Sequential([layer])
    before, trainer, step = model(batch), SafeTrainer(model), safetrain.step(lambda x: model(x))
    for data in (None, second):
        if data is not None:
            layer.adapt(data)
        np.testing.assert_allclose(trainer.predict(batch, verbose=0), model(batch), rtol=1e-5)
        np.testing.assert_allclose(step(batch), model(batch), rtol=1e-5)
    assert not np.array_equal(model(batch), before)
