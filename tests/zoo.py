"""Small models and data that many tests share."""

import functools
import inspect
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from safetrain._private.counters import tensor_pool
from safetrain.memory import live_heap
from safetrain.variables import global_seed_state

ROWS, FEATURES, CLASSES = 44, 5, 3


def data(rows=ROWS, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, FEATURES)), rng.integers(CLASSES, size=rows)


def classifier(*middle, optimizer="adam", **compile_args):
    model = keras.Sequential([keras.Input((FEATURES,)), layers.Dense(8, "relu"), *middle, layers.Dense(CLASSES)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, **{"metrics": ["accuracy"], **compile_args})
    return model


def linear(**compile_args):
    """The model that is quickest to trace."""
    model = keras.Sequential([keras.Input((FEATURES,)), layers.Dense(1)])
    model.compile("sgd", "mse", **compile_args)
    return model


class Recorder(keras.Model):
    """Writes down the first feature of every row that it trains on."""

    def __init__(self, room=4096):
        super().__init__()
        self.rows = tf.Variable(tf.zeros(room))
        self.count = tf.Variable(0)
        self.compile()

    def call(self, x):
        return x

    def train_step(self, batch):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        self.rows.scatter_nd_update((self.count + tf.range(tf.shape(x)[0]))[:, None], tf.cast(x[:, 0], tf.float32))
        self.count.assign_add(tf.shape(x)[0])
        return {}

    def take(self):
        seen = self.rows.numpy()[: int(self.count)].astype(int).tolist()
        self.count.assign(0)
        return seen


def unseen(function, *first):
    """Return a hook that no checkpoint sees into, so that what a test notes with it is never restored."""
    return mock.Mock(side_effect=functools.partial(function, *first))


def heap_mib():
    """The live heap, and the large tensors in oneDNN's pool, whose growth malloc may not see."""
    return (live_heap() + tensor_pool()[0]) / 2**20


def numbered(rows):
    return np.arange(rows, dtype="float32")[:, None]


def reseed():
    """In Keras 3.12, set_random_seed leaves the global generator where it was."""
    keras.utils.set_random_seed(0)
    global_seed_state().assign([1, 0])


def twins(make):
    """Return two results of `make()` from the same seed."""
    made = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        made.append(make())
    return made


def assert_close(ours, theirs, tolerance=1e-4):
    tf.nest.map_structure(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), ours, theirs)


def assert_identical(ours, theirs):
    tf.nest.map_structure(np.testing.assert_array_equal, ours, theirs)


def no_keras_loop(model):
    """Tell whether none of the `tf.function`s behind Keras's own loops has been traced."""
    waiting, seen = [model.train_function, model.test_function, model.predict_function], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if hasattr(each, "experimental_get_tracing_count"):
            if each.experimental_get_tracing_count():
                return False
        elif inspect.isfunction(each):
            waiting += [cell.cell_contents for cell in each.__closure__ or ()]
    return True
