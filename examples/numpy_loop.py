"""A GradientTape loop over an array too large for memory: the step stays as it was, and the array stays on disk."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import safetrain


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = [keras.layers.Dense(32, "relu") for _ in range(10)]
        self.logits = keras.layers.Dense(2)

    def call(self, x):
        for layer in self.hidden:
            x = layer(x)
        return self.logits(x)


def build():
    model, optimizer = Network(), keras.optimizers.Adam(0.01)

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=model(x)))
        variables = tape.watched_variables()
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    return model, train_step


def write_data(path, rows, features=500):
    """Return a float64 memory map, and one-hot labels."""
    x, rng = np.lib.format.open_memmap(path, "w+", "float64", (rows, features)), np.random.default_rng(0)
    for start in range(0, rows, 8192):
        rng.standard_normal(out=x[start : start + 8192])
    return np.load(path, mmap_mode="r"), np.eye(2, dtype="float32")[(x[:, 0] > 0).astype(int)]


def main(rows=100_000, epochs=8, batch_size=8192):
    with tempfile.TemporaryDirectory() as folder:
        x, y = write_data(Path(folder, "x.npy"), rows)
        model, train_step = build()
        # The bar's memory is Activity Monitor's figure. At the limit, this program stops, and not the computer.
        with safetrain.SafeTrainer(model, train_step=train_step) as trainer:
            trainer.fit(x, y, epochs=epochs, batch_size=batch_size)
            accuracy = np.mean(trainer.predict(x, batch_size=batch_size, verbose=0).argmax(1) == y.argmax(1))
    print(f"Accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
