"""The limit: a bare loop over batches that are already in place, with no gather, no checks and no callbacks."""

import time

import tensorflow as tf
from timing import Timing
from workloads import WORKLOADS

BLOCK_BYTES, BLOCK_STEPS = 4 << 20, 250
SECONDS_A_PLAN = 2


def limit(name):
    """Return the faster step of the plain graph's and XLA's."""
    return Timing(None, min(step_seconds(WORKLOADS[name], xla) for xla in (False, True)))


def step_seconds(work, xla):
    (x, y), model = work.data(), work.model()
    steps = max(1, min(BLOCK_STEPS, BLOCK_BYTES // (4 * x[: work.batch_size].size)))
    xs, ys = (
        tf.constant(part[: steps * work.batch_size].reshape(steps, work.batch_size, *part.shape[1:]), dtype)
        for part, dtype in [(x, model.inputs[0].dtype), (y, "int32")]
    )
    model.optimizer.build(model.trainable_variables)
    model.test_on_batch(xs[0], ys[0])  # builds the metrics

    @tf.function(jit_compile=xla, autograph=False)
    def block(xs, ys, count):
        def one_step(index):
            model.train_step((xs[index], ys[index]))
            return [index + 1]

        return tf.while_loop(lambda index: index < count, one_step, [0], parallel_iterations=1)

    block(xs, ys, tf.constant(1))
    # Timed by the epoch, as every other way is. Only a hopeless plan has its first epoch cut short.
    count, epochs, deadline = tf.constant(steps), [], time.perf_counter() + SECONDS_A_PLAN
    while len(epochs) < work.epochs - 1 and time.perf_counter() < deadline:
        start, done = time.perf_counter(), 0
        while done < work.steps and time.perf_counter() < start + SECONDS_A_PLAN:
            block(xs, ys, count)
            done += steps
        epochs.append((time.perf_counter() - start) / done)
    return min(epochs)
