"""A steady step of eager GradientTape loops under the patch, beside plain Python, in turns.

python benchmarks/eager_loops.py [--rounds 3] [LOOP...]

Each turn is a process of its own. It takes the median step after a warm-up, and the live heap's slope meanwhile.
"""

import argparse
import contextlib
import itertools
import statistics
import time

import harness
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import safetrain
from examples import numpy_loop as numpy_example

WARM_UP, SECONDS = 12, 1.5


def classifier(shape, rows, *hidden, batches=None):
    model, optimizer = keras.Sequential([keras.Input(shape), *hidden, layers.Dense(4)]), keras.optimizers.Adam()
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    inputs = itertools.cycle(batches or [np.random.random((rows, *shape)).astype("float32")])
    y = np.random.randint(4, size=rows)

    def step():
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(next(inputs), training=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

    return step


def numpy_loop():
    x, y = np.random.normal(size=(4, 8192, 500)), np.eye(2, dtype="float32")[np.random.randint(2, size=(4, 8192))]
    train_step, batches = numpy_example.build()[1], itertools.cycle(zip(x, y))
    return lambda: train_step(*next(batches))


def single_rows():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(2)])
    return lambda: model(np.random.random((1, 4))).numpy().argmax()


class Counting(layers.Layer):
    calls = 0

    def call(self, x):
        self.calls += 1
        return x


def conv_block(width):
    return layers.Conv2D(width, 3, padding="same"), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()


LOOPS = {
    "mlp": lambda: classifier((20,), 32, layers.Dense(64, "relu"), layers.Dropout(0.1), layers.Dense(64, "relu")),
    "deep_mlp": lambda: classifier((500,), 8192, *(layers.Dense(32, "relu") for _ in range(10))),
    "conv": lambda: classifier(
        (28, 28, 1), 64, layers.Conv2D(16, 3), layers.BatchNormalization(), layers.MaxPooling2D(), layers.Flatten()
    ),
    "lstm": lambda: classifier((40, 8), 32, layers.LSTM(32)),
    "numpy_loop": numpy_loop,
    "single_rows": single_rows,
    "large_conv": lambda: classifier((32, 32, 3), 64, *conv_block(64), *conv_block(128), layers.Flatten()),
    "wide_mlp": lambda: classifier((1024,), 256, *(layers.Dense(2048, "relu") for _ in range(3))),
    "counting_layer": lambda: classifier((20,), 32, layers.Dense(64, "relu"), Counting()),
    "ever_new_lengths": lambda: classifier(
        (None, 8),
        32,
        layers.Dense(64, "relu"),
        layers.GlobalAveragePooling1D(),
        batches=[np.ones((32, length, 8), "float32") for length in np.random.permutation(300) + 1],
    ),
}


def turn(name, patched):
    """Return the milliseconds of a step, and the KiB that it keeps."""
    keras.utils.set_random_seed(0)
    with safetrain.patch() if patched else contextlib.nullcontext():
        step, times, heaps = LOOPS[name](), [], []
        while len(times) < 2 * WARM_UP or sum(times[WARM_UP:]) < SECONDS:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
            heaps.append(harness.heap_mib())
    return 1000 * statistics.median(times[WARM_UP:]), 1024 * harness.slope(heaps[WARM_UP:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("loops", nargs="*", default=list(LOOPS))
    args = parser.parse_args()
    harness.heading("A step in ms", "loop", "patched", "plain", "speed", "KiB kept a patched step")
    for name in args.loops:
        ways = {patched: (turn, name, patched) for patched in (True, False)}
        rounds = [harness.one_round(ways, number) for number in range(args.rounds)]
        ours, theirs = ([each[patched][0] for each in rounds] for patched in (True, False))
        kept = harness.spread([each[True][1] for each in rounds])
        harness.row(name, harness.spread(ours), harness.spread(theirs), f"**{harness.ratio(theirs, ours):.2f}×**", kept)
