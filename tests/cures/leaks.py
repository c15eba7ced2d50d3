"""Programs that leak inside TensorFlow. Run as a script, this prints how many MiB each one's peak gains a round."""

import gc
import json
import sys

import keras
import numpy as np
import tensorflow as tf

from safetrain._private.counters import tensor_pool
from safetrain.memory import live_heap

PROGRAMS = {}


def leaks(warm_up, rounds):
    """Register a function that sets a program up, and returns its round."""

    def register(function):
        PROGRAMS[function.__name__] = function, warm_up, rounds
        return function

    return register


def step_of_a_small_model(**options):
    layers = [keras.layers.Conv1D(4, 1), keras.layers.GlobalMaxPooling1D()]
    model, optimizer = keras.Sequential([keras.Input((None, 2)), *layers]), keras.optimizers.SGD()

    @tf.function(**options)
    def step(x, weight, name=""):
        with tf.GradientTape() as tape:
            loss = weight * tf.reduce_mean(model(x) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return step


@leaks(2, 6)
def seeded_draws():
    tf.random.set_seed(0)
    return lambda n: [(tf.random.normal([2]), tf.random.shuffle([1, 2])) for _ in range(100)]


@leaks(2, 6)
def py_functions_under_a_tape():
    weight = tf.Variable(tf.ones(4096))

    def round_(n):
        for _ in range(50):
            with tf.GradientTape() as tape:
                loss = tf.py_function(tf.square, [weight * 2], tf.float32)
            tape.gradient(loss, weight)
            tf.numpy_function(np.sum, [weight], tf.float32)

    return round_


@leaks(6, 10)
def a_new_float():
    step = step_of_a_small_model()
    return lambda n: step(tf.ones((2, 3, 2)), 0.9**n)


@leaks(6, 10)
def a_new_length():
    step = step_of_a_small_model()
    return lambda n: step(tf.ones((2, n + 2, 2)), 1.0)


@leaks(20, 30)
def a_new_text():
    table = np.ones(2**16, "float32")
    step = tf.function(lambda x, name: x * table, autograph=False)
    return lambda n: [step(tf.ones(()), f"{n}/{k}") for k in range(3)]


@leaks(10, 6)
def a_new_length_under_xla():
    step = step_of_a_small_model(jit_compile=True, input_signature=[tf.TensorSpec((2, None, 2)), tf.TensorSpec(())])
    return lambda n: step(tf.ones((2, n + 2, 2)), 1.0)


@leaks(4, 10)
def a_custom_gradient_for_each_run():
    def round_(n):
        factors = np.ones(2**20)

        @tf.custom_gradient
        def scaled(x):
            return tf.identity(x), lambda upstream: upstream * factors[0]

        tf.function(scaled, autograph=False)(tf.ones(()))

    return round_


@leaks(4, 10)
def a_generator_for_each_epoch():
    def round_(n):
        rows = np.ones((2, 2**20), "float32")
        spec = tf.TensorSpec((2**20,))
        for _ in tf.data.Dataset.from_generator(lambda: iter(rows), output_signature=spec):
            pass

    return round_


@leaks(4, 10)
def a_graph_and_a_session_for_each_task():
    def round_(n):
        with tf.Graph().as_default():
            total = tf.reduce_sum(tf.constant(np.ones(2**20)))
            tf.compat.v1.Session().run(total)

    return round_


@leaks(3, 6)
def a_compiled_model_for_each_trial():
    def round_(n):
        model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(1024), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.1**n), "mse", jit_compile=True)
        model.fit(np.ones((8, 1024)), np.ones(8), verbose=0)

    return round_


def rise(make, warm_up, rounds):
    """Compare the peaks of two halves, so that garbage which is freed now and then counts as flat."""
    round_, readings = make(), []
    for n in range(warm_up + rounds):
        round_(n)
        readings.append((live_heap() + tensor_pool()[0]) / 2**20)
    half = rounds // 2
    return (max(readings[-half:]) - max(readings[warm_up - 1 : -half])) / half


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    gc.set_threshold(gc.get_threshold()[0], 10**6, 10**6)  # as in a program with many objects, where Python waits long
    print(json.dumps({name: rise(*PROGRAMS[name]) for name in sys.argv[1:] or PROGRAMS}))
