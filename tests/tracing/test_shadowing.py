"""What is patched while a step is traced acts on that trace alone, and is gone afterwards."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain import SafeTrainer

X = np.ones((4, 1), "float32")


class Gate:
    """Holds up the first trace that reaches it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    @tf.autograph.experimental.do_not_convert
    def wait(self):
        self.reached.set()
        assert self.opened.wait(60)


def model_with(gate=None, function=tf.identity):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, x):
            if gate:
                gate.wait()
            return self.dense(function(x))

    model = Model()
    model.dense.build((None, 1))
    model.built = True
    model.compile(keras.optimizers.SGD(0.1), keras.losses.MeanSquaredError(reduction="sum"))
    return model


def fit(trainer):
    return trainer.fit(X, 0 * X, verbose=0).history["loss"]


@pytest.mark.parametrize("distributed", [False, True])
def test_two_fits_that_trace_in_overlapping_threads_leave_nothing_patched(distributed):
    shared, gates = tf.function(lambda x: 2 * x), [Gate(), Gate()]
    before = type(shared), keras.optimizers.SGD.apply, tf.nn.compute_average_loss

    def train(gate):
        with (tf.distribute.MirroredStrategy(["CPU:0"]) if distributed else tf.distribute.get_strategy()).scope():
            model = model_with(gate, shared)
        return fit(SafeTrainer(model))

    with ThreadPoolExecutor(2) as pool:
        fits = []
        for gate in gates:
            fits.append(pool.submit(train, gate))
            assert gate.reached.wait(60)
        assert type(shared) is not before[0] and (keras.optimizers.SGD.apply is not before[1]) == distributed
        for gate, running in zip(gates, fits):  # the first to start is the first to end
            gate.opened.set()
            assert running.result() == [16]
    assert (type(shared), keras.optimizers.SGD.apply, tf.nn.compute_average_loss) == before


def test_a_patch_does_not_reach_a_keras_fit_in_another_thread():
    class Doubler:
        @tf.function
        def double(self, x):
            return 2 * x

    shared, gate, theirs = tf.function(lambda x: x + 0), Gate(), Doubler()
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        held = model_with(gate, lambda x: Doubler.double(None, shared(x)) + 0 * Doubler().double(x))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(fit, SafeTrainer(held))
        try:
            assert gate.reached.wait(60)
            plain = model_with(function=lambda x: theirs.double(shared(x)))
            assert fit(plain) == [16]
            assert shared.experimental_get_tracing_count() > 0  # it was called, not inlined
        finally:
            gate.opened.set()
        assert running.result() == [16]
    np.testing.assert_allclose(plain.get_weights()[0], held.get_weights()[0])
    assert type(theirs.double) is type(shared) is type(tf.function(abs))
