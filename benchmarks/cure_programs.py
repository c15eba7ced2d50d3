"""The scripts that `cures.py` times. None of them mentions safetrain."""

import json
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def mlp(width=64):
    return keras.Sequential(
        [keras.Input((32,)), *(keras.layers.Dense(width, "relu") for _ in range(3)), keras.layers.Dense(1)]
    )


def traced_step(model):
    optimizer = keras.optimizers.Adam()

    @tf.function
    def step(x, penalty=0.0):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_mean((y - 1) ** 2) + penalty * tf.reduce_mean(tf.abs(y))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return step


@program
def thirty_trials_under_xla():
    x = np.random.normal(size=(512, 32))
    for rate in np.geomspace(1e-4, 1e-1, 30):
        model = mlp()
        model.compile(keras.optimizers.Adam(rate), "mse", jit_compile=True)
        model.fit(x, x[:, 0], verbose=0)


@program
def a_new_float_in_each_of_100_steps():
    step, x = traced_step(mlp()), tf.random.normal((64, 32))
    for number in range(100):
        step(x, 0.99**number)


@program
def a_new_length_in_each_of_100_steps():
    layers = [keras.layers.Embedding(500, 32), keras.layers.Dense(64, "relu"), keras.layers.GlobalAveragePooling1D()]
    step = traced_step(keras.Sequential([keras.Input((None,), dtype="int32"), *layers, keras.layers.Dense(1)]))
    for length in np.random.permutation(100) + 10:
        step(np.random.randint(500, size=(8, length)))


@program
def seeded_noise():
    tf.random.set_seed(0)
    for _ in range(20_000):
        tf.random.normal((64, 100))


def tasks(count):
    for _ in range(count):
        with tf.Graph().as_default(), tf.compat.v1.Session():
            tf.constant(np.random.random((1000, 1000, 25)))


@program
def one_graph_of_200_mb():
    tasks(1)


@program
def ten_such_graphs():
    tasks(10)


@program
def healthy_small_steps():
    step = traced_step(mlp())
    for x in tf.data.Dataset.from_tensor_slices(tf.random.normal((1024, 32))).repeat(400).batch(32):
        step(x)


@program
def healthy_large_steps():
    step, x = traced_step(mlp(1024)), tf.random.normal((256, 32))
    for _ in range(200):
        step(x)


@program
def healthy_eager_ops():
    weights, x = tf.Variable(tf.zeros((32, 1))), tf.random.normal((64, 32))
    for _ in range(6000):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ weights - 1) ** 2)
        weights.assign_sub(0.01 * tape.gradient(loss, weights))


@program
def healthy_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, weights = tf.compat.v1.placeholder(tf.float32, (None, 32)), tf.Variable(tf.zeros((32, 64)))
        step = tf.compat.v1.train.AdamOptimizer().minimize(tf.reduce_mean((x @ weights - 1) ** 2))
        session.run(tf.compat.v1.global_variables_initializer())
        rows = np.random.normal(size=(64, 32))
        for _ in range(25_000):
            session.run(step, {x: rows})


if __name__ == "__main__":
    started = time.perf_counter()
    PROGRAMS[sys.argv[1]]()
    seconds = time.perf_counter() - started
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    peak = (int(status["VmHWM"].split()[0]) - int(status["RssFile"].split()[0])) / 1024
    print(json.dumps({"seconds": seconds, "peak": peak}))
