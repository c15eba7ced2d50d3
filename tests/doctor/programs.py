"""Small programs that leak, each with its cure. A program sets itself up and returns its round.

`# leak` marks the line that the doctor should name. Run one for ever with `python programs.py NAME`.
"""

import collections
import ctypes
import functools
import gc
import inspect
import io
import itertools
import sys
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf


class Leak(NamedTuple):
    program: object
    cause: str
    subject: str | None

    @property
    def where(self):
        lines, first = inspect.getsourcelines(self.program)
        return next(f"{__file__}:{first + index}" for index, line in enumerate(lines) if line.endswith("# leak\n"))


LEAKS = {}
HEALTHY = {}
NEW_NUMBERS = itertools.count(1)  # TensorFlow's caches outlive a test


def leaks(cause, subject=None):
    def register(program):
        LEAKS[program.__name__] = Leak(program, cause, subject)
        HEALTHY[f"{program.__name__}_cured"] = functools.partial(program, cured=True)
        return program

    return register


def healthy(program):
    HEALTHY[program.__name__] = program
    return program


def megabyte():
    return np.ones(2**18, "float32")


def small_model(**options):
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **{"jit_compile": False} | options)
    return model


@leaks("retracing", "epsilon")
def decay_epsilon(cured=False):
    table, episodes = tf.Variable(tf.ones((8, 4))), itertools.count()

    @tf.function
    def explore(states, epsilon):
        return tf.nn.softmax(tf.gather(table, states) * epsilon)

    def round_():
        epsilon = 0.99 ** next(episodes)
        explore(tf.range(4), tf.constant(epsilon) if cured else epsilon)  # leak

    return round_


@leaks("retracing", "batch['audio']")
def score_clips_of_any_length(cured=False):
    lengths = itertools.count(100)

    @tf.function(reduce_retracing=cured)
    def loudness(batch):
        return tf.math.reduce_std(batch["audio"] * batch["gain"], axis=1)

    def round_():
        loudness({"gain": tf.ones(()), "audio": tf.ones((2, next(lengths)))})  # leak

    return round_


@leaks("xla-recompiling")
def compile_for_each_length(cured=False):
    lengths = itertools.count(10)

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec((4, None))])
    def normalize(x):
        return tf.nn.softmax(tf.tanh(x)) / tf.math.reduce_std(x)

    def round_():
        length = next(lengths)
        normalize(tf.ones((4, 4096 if cured else length)))  # leak

    return round_


@leaks("graph-growth")
def build_ops_between_session_runs(cured=False):
    with tf.Graph().as_default() as graph:
        weights = tf.Variable(tf.zeros(2**18))
        fed = tf.compat.v1.placeholder(tf.float32)
        update = weights.assign_add(fed)
        session = tf.compat.v1.Session()
        session.run(weights.initializer)

    def round_():
        with graph.as_default():
            session.run(update if cured else weights.assign_add(megabyte()), {fed: megabyte()})  # leak

    return round_


@leaks("gradient-registry")
def redefine_a_custom_gradient(cured=False):
    def make_step():
        scale = tf.constant(megabyte())

        @tf.custom_gradient  # leak
        def rounded(x):
            return tf.round(x), lambda upstream: upstream * scale

        return tf.function(lambda x: rounded(x), autograph=False)

    kept = make_step()

    def round_():
        (kept if cured else make_step())(tf.ones(2**18))

    return round_


@leaks("kernel-cache")
def draw_eagerly_with_a_new_seed(cured=False):
    generator = tf.random.Generator.from_seed(1)

    def round_():
        for _ in range(20):
            generator.uniform([4]) if cured else tf.random.uniform([4], seed=next(NEW_NUMBERS))  # leak

    return round_


@leaks("py-function")
def call_numpy_under_a_tape(cured=False):
    weight = tf.Variable(1.0)

    def flip(x):
        return x.numpy()[::-1].copy()

    def round_():
        for _ in range(4):
            x = tf.ones(2**15)
            with tf.GradientTape() as tape:
                flipped = tf.constant(flip(x)) if cured else tf.py_function(flip, [x], tf.float32)  # leak
                loss = tf.reduce_sum(flipped * weight)
            tape.gradient(loss, weight)

    return round_


@leaks("onednn-cache")
def multiply_batches_of_new_sizes(cured=False):
    @tf.function(input_signature=[tf.TensorSpec((None, 16))])
    def dense(x):
        return tf.nn.relu(tf.nn.bias_add(x @ tf.ones((16, 24)), tf.ones(24)))

    def round_():
        for _ in range(6):
            dense(tf.ones((32 if cured else 32 + next(NEW_NUMBERS), 16)))  # leak

    return round_


@leaks("dataset-cache")
def cache_after_repeat(cured=False):
    frames = tf.data.Dataset.range(4).map(lambda i: tf.fill([2**16], i))
    frames = frames.cache().repeat() if cured else frames.repeat().filter(lambda x: x[0] > 0).cache()  # leak
    stream = iter(frames)

    def round_():
        for _ in range(4):
            next(stream)

    return round_


@leaks("retained-objects", "agent.memory['states']")
def remember_every_state(cured=False):
    class Agent:
        def __init__(self):
            self.memory = {"states": collections.deque(maxlen=2) if cured else [], "rewards": []}

        def act(self):
            state = tf.ones(2**18) * 2
            self.memory["rewards"].append(float(state[0]))
            self.memory["states"].append(state)  # leak

    agent = Agent()
    return lambda: agent.act()


@leaks("retained-objects", "predictions")
def concatenate_predictions(cured=False):
    predictions = np.zeros(0, "float32")

    def round_():
        nonlocal predictions
        predictions = megabyte() if cured else np.concatenate([predictions, megabyte()])  # leak

    return round_


@leaks("retained-objects", "tape")
def record_on_one_tape(cured=False):
    weights, tape = tf.Variable(tf.ones(2**17)), tf.GradientTape(persistent=True)

    def round_():
        with tf.GradientTape(persistent=True) if cured else tape as recording:  # leak
            loss = tf.reduce_sum(tf.tanh(weights * weights))
        recording.gradient(loss, weights)

    return round_


@leaks("retained-objects", "pyplot's figures")
def leave_figures_open(cured=False):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")

    def round_():
        figure = plt.figure(figsize=(5, 5))  # leak
        figure.savefig(io.BytesIO(), format="raw")
        if cured:
            figure.canvas.renderer = None  # first, since closing gives the figure another canvas
            plt.close(figure)

    return round_


@leaks("uncollected-cycles")
def drop_objects_in_cycles(cured=False):
    class Episode:
        def __init__(self):
            self.frames = np.ones(2**20, "float32")  # leak
            self.on_end = None if cured else self.close

        def close(self):
            pass

    gc.collect()
    return Episode


@leaks("native")
def forget_to_free(cured=False):
    libc, losses = ctypes.CDLL(None), []
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

    def round_():
        scratch = np.ones(2**20)
        address = libc.malloc(2**20)  # leak
        ctypes.memset(address, 1, 2**20)
        losses.append(tf.reduce_sum(scratch))
        if cured:
            libc.free(address)

    return round_


@healthy
def fit_one_model():
    model, x = small_model(), np.ones((256, 16), "float32")
    return lambda: model.fit(x, x[:, :1], validation_split=0.25, verbose=0)


@healthy
def warm_up_for_eight_rounds():
    tables = []
    return lambda: len(tables) < 8 and tables.append(megabyte())


@healthy
def fill_a_bounded_replay_buffer():
    replay = collections.deque(maxlen=100)
    return lambda: replay.append(megabyte())


@healthy
def fill_an_lru_cache():
    load, keys = functools.lru_cache(maxsize=64)(lambda key: megabyte()), itertools.count()
    return lambda: load(next(keys))


@healthy
def fill_a_preallocated_buffer():
    buffer, rows = np.zeros((64, 2**20), "float32"), itertools.cycle(range(64))
    return lambda: buffer[next(rows)].fill(1)


@healthy
def fill_the_cache_of_a_finite_dataset():
    stream = iter(tf.data.Dataset.range(100).map(lambda i: tf.fill([2**17], i)).cache().repeat())
    return lambda: next(stream)


@healthy
def hold_a_batch_of_varying_size():
    sizes, held = np.random.default_rng(0), {}
    return lambda: held.update(batch=np.ones(sizes.integers(2**20)))


if __name__ == "__main__":
    round_ = (HEALTHY.get(sys.argv[1]) or LEAKS[sys.argv[1]].program)()
    while True:
        round_()
