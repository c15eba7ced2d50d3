"""Hand-written loops beside the user's own version: the time a step once warm, and the live heap per 1,000 steps.

    python benchmarks/steps.py [CASE ...]

A case is a function below that returns a round of our way or of the user's, and the steps in it; or `decorator`.
"""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import keras
import tensorflow as tf
from harness import fresh, heading, heap_mib, row, slope
from workloads import WORKLOADS

import safetrain
from examples import feedback_buffer as feedback
from examples import numpy_loop as numpy_example
from examples import sparse_records as sparse


def eager_epoch(train_step, x, y, batch_size):
    for start in range(0, len(x), batch_size):
        train_step(x[start : start + batch_size], y[start : start + batch_size])


def small_mlp(ours, folder):
    work = WORKLOADS["small_mlp"]
    (x, y), model, optimizer = work.data(), work.model(), keras.optimizers.Adam()
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        return {"loss": loss}

    if not ours:
        return lambda: eager_epoch(train_step, x[:960], y[:960], 32), 30
    trainer = safetrain.SafeTrainer(model, train_step=train_step)
    return lambda: trainer.fit(x, y, epochs=5), 5 * work.steps


def numpy_loop(ours, folder, shuffle=False):
    x, y = numpy_example.write_data(folder / "x.npy", 8192 * (30 if ours else 8))
    model, train_step = numpy_example.build()
    if not ours:
        return lambda: eager_epoch(train_step, x, y, 8192), 8
    trainer = safetrain.SafeTrainer(model, train_step=train_step)
    return lambda: trainer.fit(x, y, batch_size=8192, epochs=4, shuffle=shuffle), 120


def numpy_loop_shuffled(ours, folder):
    """Run the NumPy loop through SafeTrainer with shuffling, which the user's slices lack."""
    return numpy_loop(ours, folder, shuffle=True)


class Uncompiled(feedback.FeedbackAutoencoder):
    call = tf.function(feedback.FeedbackAutoencoder.call.python_function)
    train_step = tf.function(feedback.FeedbackAutoencoder.train_step.python_function)


def feedback_buffer(ours, folder, theirs=Uncompiled, their_steps=50):
    x = feedback.waves(1000 if ours else their_steps)
    owner = safetrain.SafeTrainer(feedback.build()) if ours else feedback.build(theirs)
    callbacks = [feedback.ResetFeedback(), feedback.StopOnBadLoss()]
    return lambda: owner.fit(x, batch_size=1, callbacks=callbacks, verbose=0), len(x)


def feedback_buffer_compiled(ours, folder):
    return feedback_buffer(ours, folder, feedback.FeedbackAutoencoder, their_steps=1)


def sparse_records(ours, folder):
    def parse_one(record):
        specs = {name: tf.io.FixedLenSequenceFeature([], tf.int64) for name in [*sparse.WIDTHS, *sparse.SCALARS]}
        _, lists = tf.io.parse_single_sequence_example(record, sequence_features=specs)
        rows = [
            tf.SparseTensor(tf.stack([tf.zeros_like(lists[name]), lists[name]], 1), tf.ones(6), [1, width])
            for name, width in sparse.WIDTHS.items()
        ]
        return tf.sparse.reshape(tf.sparse.concat(1, rows), [sum(sparse.WIDTHS.values())]), lists["scalar_a"]

    sparse.write_records(path := folder / "records", 256 * 40)
    laps = 25 if ours else 1
    dataset = sparse.batches(path, 256) if ours else tf.data.TFRecordDataset(path).map(parse_one).batch(256).prefetch(2)
    repeated = dataset.repeat(laps)
    return lambda: sum(1 for _ in repeated), 40 * laps


def measure(case, ours, rounds=7):
    with tempfile.TemporaryDirectory() as folder:
        run, steps = case(ours, Path(folder))
        seconds, heap = [], []
        for _ in range(2 + rounds):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
            gc.collect()
            heap.append(heap_mib())
    return statistics.median(seconds[2:]) / steps, slope(heap[2:]) / steps * 1000


def cases(names):
    columns = ["user's µs a step", "ours", "ratio", "user's MiB per 1,000 steps", "ours"]
    heading("Median of 7 rounds after 2", "case", *columns)
    for name in names:
        (slow, leaky), (fast, flat) = (fresh(measure, globals()[name], ours) for ours in (False, True))
        row(
            name, f"{slow * 1e6:,.0f}", f"{fast * 1e6:,.0f}", f"**{slow / fast:,.1f}×**", f"{leaky:,.3f}", f"{flat:.3f}"
        )


VARYING = {
    "a Python float": (False, lambda round_: (tf.ones((8, 10, 16)), 0.99**round_)),
    "a length": (False, lambda round_: (tf.ones((8, 10 + round_, 16)), 1.0)),
    "a length, under XLA": (True, lambda round_: (tf.ones((8, 10 + round_, 16)), 1.0)),
}


def decorated(name, ours):
    """Return the MiB a round after 10 rounds, and the µs a call when nothing varies."""
    jit, arguments = VARYING[name]
    model = keras.Sequential(
        [keras.layers.Dense(64, "relu"), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    )
    optimizer = keras.optimizers.Adam()

    @(safetrain.step(jit=jit) if ours else tf.function(jit_compile=jit))
    def train_step(x, scale):
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_mean((model(x) - 1) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    heap = []
    for round_ in range(22):
        train_step(*arguments(round_))
        heap.append(heap_mib())
    same, seconds = arguments(1), []
    for _ in range(2000):
        start = time.perf_counter()
        train_step(*same)
        seconds.append(time.perf_counter() - start)
    return slope(heap[10:]), statistics.median(seconds) * 1e6


def decorator():
    heading(
        "Rounds 11 to 22", "what varies", "`tf.function`, MiB a round", "`step`", "`tf.function`, µs a call", "`step`"
    )
    for name in VARYING:
        (leaky, bare), (flat, safe) = (fresh(decorated, name, ours) for ours in (False, True))
        row(name, f"{leaky:.3f}", f"{flat:.3f}", f"{bare:.0f}", f"{safe:.0f}")


if __name__ == "__main__":
    chosen = sys.argv[1:] or [
        "small_mlp",
        "numpy_loop",
        "numpy_loop_shuffled",
        "feedback_buffer",
        "feedback_buffer_compiled",
        "sparse_records",
        "decorator",
    ]
    if listed := [name for name in chosen if name != "decorator"]:
        cases(listed)
    if "decorator" in chosen:
        decorator()
