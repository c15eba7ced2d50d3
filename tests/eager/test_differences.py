"""Nothing but the clock tells a traced call from an eager one."""

import copy
import gc
import pickle
import random
import sys
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain.eager import log
from tests.eager.loops import dense, descend, rows
from tests.eager.twins import same_with_the_patch
from tests.zoo import heap_mib

X = tf.constant([[1.0, -2.0, 0.5], [0.25, 3.0, -1.0]])
SETTINGS = {"late": False, "scale": 1.0}


def subclassed(keras, act):
    class Net(keras.Model):
        def __init__(self):
            super().__init__(name="net")
            self.layer, self.seen, self.count = keras.layers.Dense(3), [], 0

        def call(self, x):
            return act(self, self.layer(x))

    return Net()


def gradients_of(model, x=X, **kwargs):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.nest.flatten(model(x, **kwargs))[0] ** 2)
    return loss, tape.gradient(loss, model.trainable_variables)


def counts(net, y):
    net.count += 1
    return y * net.count


def keeps(net, y):
    net.activation = y
    return y


def says_so(y):
    print("late")
    return y


def guarded(net, y):
    try:
        return y * float(y[0, 0])
    except TypeError:
        return y


@tf.custom_gradient
def reversed_gradient(y):
    return tf.identity(y), lambda upstream: -upstream


TRACED_HELPER = tf.function(lambda y: y * SETTINGS["scale"])
STAYS_EAGER = {
    "counts": (counts, "count"),
    "keeps an activation": (keeps, "activation"),
    "appends": (lambda net, y: net.seen.append(1) or y * len(net.seen), "seen"),
    "prints": (lambda net, y: print(y.shape) or y, "print"),
    "draws from NumPy": (lambda net, y: y * np.random.rand(), "np.random"),
    "draws from Python": (lambda net, y: y * random.random(), "random"),
    "draws under its own seed": (lambda net, y: y * tf.random.normal([3], seed=1), "seed of its own"),
    "shuffles": (lambda net, y: y * tf.random.shuffle([1.0, 2.0, 3.0]), "RandomShuffle"),
    "branches on a value": (lambda net, y: y if tf.random.normal([]) > 0 else -y, "values"),
    "branches on a count": (lambda net, y: 2 * y if tf.where(y > 99).shape[0] == 1 else y, "shape that depends"),
    "hides a need for values": (guarded, "catches errors"),
    "asks for the mode": (lambda net, y: y * (2 if tf.executing_eagerly() else 3), "executing_eagerly"),
    "tells by the type": (lambda net, y: y * (2 if "Eager" in type(y).__name__ else 3), "other numbers"),
    "makes a variable": (lambda net, y: y * tf.Variable(2.0), "makes variables"),
    "calls Python": (lambda net, y: y * tf.numpy_function(np.sum, [X], tf.float32), "PyFunc"),
    "has a custom gradient": (lambda net, y: reversed_gradient(y), "custom gradient"),
    "calls a tf.function": (lambda net, y: TRACED_HELPER(y), "tf.function"),
    "clips a cross-entropy": (
        lambda net, y: tf.keras.losses.sparse_categorical_crossentropy(tf.constant([0, 1]), tf.nn.softmax(y)),
        "cross-entropy",
    ),
}


def check_stays_eager(name, keras):
    act, words = STAYS_EAGER[name]

    def program(keras):
        net = subclassed(keras, act)
        return [gradients_of(net) for _ in range(8)], net.count, list(net.seen), np.random.rand(), tf.random.normal([])

    row = same_with_the_patch(program, keras, 0)["net"]
    assert (row.traced, words in row.reason) == (0, True), row.reason


@pytest.mark.parametrize("name", STAYS_EAGER)
def test_a_call_that_does_more_than_run_ops_stays_eager(name):
    check_stays_eager(name, keras)


def replace_the_call(model):
    plain = model.layers[0].call
    model.layers[0].call = lambda x, **kwargs: says_so(plain(x, **kwargs))


CHANGES = {
    "a global": lambda model: SETTINGS.update(scale=3.0),
    "a late print": lambda model: SETTINGS.update(late=True),
    "a rate": lambda model: setattr(model.layers[1], "rate", 0.6),
    "an activation": lambda model: setattr(model.layers[0], "activation", tf.sin),
    "a frozen layer": lambda model: setattr(model.layers[2], "trainable", False),
    "a replaced call": replace_the_call,
    "a new regularizer": lambda model: setattr(model.layers[0], "activity_regularizer", lambda y: tf.reduce_sum(y)),
    "one more layer": lambda model: model.add(type(model.layers[0])(2)),
    "new weights": lambda model: model.set_weights([each + 1 for each in model.get_weights()]),
    "a new seed": lambda model: tf.random.set_seed(5),
}


def check_change(name, keras):
    def program(keras):
        SETTINGS.update(late=False, scale=1.0)
        scaled = keras.layers.Lambda(lambda y: (says_so(y) if SETTINGS["late"] else y) * SETTINGS["scale"])
        layers = [keras.layers.Dense(3), keras.layers.Dropout(0.2), keras.layers.BatchNormalization(), scaled]
        model, found = keras.Sequential([keras.Input((3,)), *layers], name="net"), []
        for step in range(14):
            CHANGES[name](model) if step == 7 else None
            found += [gradients_of(model, training=True), model.losses]
        return found, model.get_weights()

    assert same_with_the_patch(program, keras, 1e-3)["net"].traced >= 2


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_once(name):
    check_change(name, keras)


@pytest.mark.parametrize("how", ["the method", "its code, as autoreload does", "a method of Keras's"])
def test_a_changed_class_takes_effect_at_once(how):
    def program(keras):
        class Double(keras.layers.Layer):
            def call(self, x):
                return 2 * x

        def triple(self, x):
            return 3 * x

        model = keras.Sequential([keras.layers.Dense(2), Double(), keras.layers.ReLU()], name="net")
        found = [model(X) for _ in range(8)]
        with pytest.MonkeyPatch.context() as patch:
            if "code" in how:
                Double.call.__code__ = triple.__code__
            else:
                patch.setattr(keras.layers.ReLU if "Keras" in how else Double, "call", triple)
            return found, model(X), model(-X)

    assert same_with_the_patch(program, keras, 0)["net"].traced >= 2


def test_an_optimizers_settings_take_effect_at_once():
    def program(keras):
        rate = [0.1]
        model, optimizer = dense(keras, 3, 2), keras.optimizers.SGD(lambda: rate[0], name="sgd")
        changes = {6: lambda: rate.__setitem__(0, 0.01), 13: lambda: setattr(optimizer, "clipvalue", 0.1)}
        for step in range(20):
            changes.get(step, list)()
            count = optimizer.apply_gradients(zip(gradients_of(model)[1], model.trainable_variables))
        return model.get_weights(), int(count.numpy())

    assert same_with_the_patch(program, keras, 0)["sgd"].traced >= 3


def test_an_unused_heads_weights_get_no_gradient():
    def program(keras):
        hidden = keras.layers.Dense(3)(given := keras.Input((3,)))
        ends = [keras.layers.Dense(1)(hidden), keras.layers.Dense(1, lambda y: y / 0)(hidden)]
        model = keras.Model(given, ends, name="net")
        return [gradients_of(model) for _ in range(7)]

    assert same_with_the_patch(program, keras, 0)["net"].traced == 2


def test_a_surprising_second_derivative_is_of_the_weights_that_the_call_used():
    def program(keras):
        model = dense(keras, 3, 4, 1)
        for _ in range(6):
            gradients_of(model)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(X)
                y = model(X)
            model.set_weights([each * 2 for each in model.get_weights()])
            loss = tf.reduce_sum(inner.gradient(y, X) ** 2)
        return outer.gradient(loss, model.trainable_variables[:-1]), model.get_weights()

    assert same_with_the_patch(program, keras)["sequential"].traced == 2


@pytest.mark.parametrize("kind", ["jacobian", "forward mode", "recompute_grad"])
def test_other_ways_to_differentiate(kind):
    def program(keras):
        model, x = keras.Sequential([keras.Input((3, 1)), keras.layers.GRU(2)]), X[..., None]
        for _ in range(6):
            gradients_of(model, x)
        if kind == "forward mode":
            with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
                y = model(x)
            return accumulator.jvp(y)
        with tf.GradientTape() as tape:
            y = tf.recompute_grad(model)(x) if kind == "recompute_grad" else model(x)
        return (tape.jacobian if kind == "jacobian" else tape.gradient)(y, model.trainable_variables)

    same_with_the_patch(program, keras)


def test_an_error_is_the_eager_calls_and_leaves_what_that_leaves():
    def program(keras):
        layers = [keras.layers.Embedding(4, 2), keras.layers.BatchNormalization()]
        inputs = [keras.Input((2,), dtype="int32"), keras.Input((3,))]
        model = keras.Model(inputs, [layers[0](inputs[0]), layers[1](inputs[1])], name="net")
        found = []
        for index in [1] * 6 + [9, 1]:
            try:
                found.append(model([tf.constant([[0, index]]), X], training=True))
            except tf.errors.InvalidArgumentError as error:
                found.append(str(error))
        return found, model.get_weights()

    assert same_with_the_patch(program, keras)["net"].traced >= 2


@pytest.mark.parametrize("switch", ["run_eagerly", "run_functions_eagerly", "a debugger"])
def test_eager_mode_can_be_asked_for(switch):
    model, earlier = dense(keras, 3, 2), sys.gettrace()
    model.compile("sgd", run_eagerly=switch == "run_eagerly")
    tf.config.run_functions_eagerly(switch == "run_functions_eagerly")
    sys.settrace((lambda *_: None) if switch == "a debugger" else None)
    try:
        with safetrain.patch():
            for _ in range(7):
                model.optimizer.apply(gradients_of(model)[1], model.trainable_variables)
    finally:
        sys.settrace(earlier)
        tf.config.run_functions_eagerly(False)
    assert [(row.traced, switch in row.reason) for row in log.rows.values()] == [(0, True)] * 2


def test_a_traced_model_is_saved_copied_and_freed_as_ever():
    with safetrain.patch():
        model, optimizer = dense(keras, 3, 2), keras.optimizers.Adam()
        for _ in range(7):
            optimizer.apply(gradients_of(model)[1], model.trainable_variables)
        assert all(row.traced for row in log.rows.values())
        model.save("model.keras")
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), keras.saving.load_model("model.keras")):
            np.testing.assert_array_equal(twin(X), model(X))
        gone = [weakref.ref(each) for each in (model, optimizer, model.weights[0].value.handle)]
        del model, optimizer
        for _ in range(3):
            gc.collect()
        assert [each() for each in gone] == [None] * 3


@pytest.mark.slow
def test_a_loop_stays_flat_whatever_its_shapes():
    model, optimizer = dense(keras, 256, 256, 1), keras.optimizers.SGD(0.001)

    def mib_a_step(is_leaking):
        kept, readings = [], []
        for _ in range(2):
            for step in range(300):
                with tf.GradientTape(persistent=is_leaking) as tape:
                    loss = tf.reduce_mean(model(rows(64 + step % 20, 256)) ** 2)
                kept += [descend(optimizer, tape, loss, model.trainable_variables), tape] * is_leaking
            gc.collect()
            readings.append(heap_mib())
        return (readings[1] - readings[0]) / 300

    with safetrain.patch():
        assert mib_a_step(False) < 0.01 < mib_a_step(True)
