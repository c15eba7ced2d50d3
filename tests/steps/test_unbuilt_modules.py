"""A `tf.Module` that makes its variables in its first call."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain import SafeTrainer

X = np.linspace(-1, 1, 24, dtype="float32").reshape(12, 2)
Y = X.sum(axis=1, keepdims=True)


class Lazy(tf.Module):
    """Like Sonnet's modules, it refuses to list its variables before its first call."""

    weight = None

    def __call__(self, x):
        if self.weight is None:
            self.weight = tf.Variable(tf.zeros((2, 1)))
        return x @ self.weight

    @property
    def variables(self):
        if self.weight is None:
            raise ValueError("no variables yet")
        return [self.weight]

    trainable_variables = variables


def assert_trains_and_resumes(make, *, is_passed):
    """Compare a fit that is resumed after one epoch with eager steps. `make` returns a module and its optimizer."""

    def program():
        net, optimizer = make()

        def train_step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((net(x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
            return loss

        return net, train_step

    expected, step = program()
    for start in [0, 4, 8] * 2:
        step(tf.constant(X[start : start + 4]), tf.constant(Y[start : start + 4]))
    for epochs in (1, 2):
        net, step = program()
        trainer = SafeTrainer(net if is_passed else None, train_step=step, checkpoint_dir="run")
        trainer.fit(X, Y, epochs=epochs, shuffle=False, batch_size=4, verbose=0)
    for got, want in zip(net.variables, expected.variables, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4)


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_module_that_is_not_yet_built_trains_and_resumes(is_passed):
    assert_trains_and_resumes(lambda: (Lazy(), keras.optimizers.Adam(0.1)), is_passed=is_passed)
