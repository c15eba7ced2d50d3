"""python -m tests.distribute.scenarios NAME ...: runs them in one process, since starting TensorFlow is slow.

Each result, or error, goes into a file in the working directory.
"""

import os
import pickle
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from safetrain import SafeTrainer, memory_usage
from tests.distribute import jobs
from tests.distribute.jobs import X, Y

WORKER = tf.distribute.cluster_resolver.TFConfigClusterResolver().task_id or 0
compiled_model, step_function = jobs.compiled_model, jobs.step_function


def error_of(call):
    try:
        call()
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


def refusals(strategy):
    outside, inside = jobs.compiled(None), jobs.compiled(strategy)
    inside.compile("sgd", "mse")
    with strategy.scope():
        errors = [error_of(lambda: SafeTrainer(outside).fit(X, Y))]
    with tf.distribute.experimental.CentralStorageStrategy().scope():
        errors.append(error_of(lambda: SafeTrainer(train_step=lambda: None).fit(steps_per_epoch=1)))
    return [*errors, error_of(lambda: SafeTrainer(inside).fit(X, Y))]


def disagreements(strategy):
    trainer = SafeTrainer(model := jobs.compiled(strategy))
    calls = [
        lambda: trainer.fit(X[WORKER:], Y[WORKER:]),
        lambda: trainer.fit(X, Y, batch_size=4 + WORKER),
        lambda: trainer.fit(X, Y, epochs=1 + WORKER),
        lambda: trainer.predict(X[WORKER:]),
    ]
    return [error_of(call) for call in calls], model.optimizer.iterations.numpy()


def orders(strategy):
    def rows(seed):
        return tf.data.Dataset.from_tensor_slices((X[:18], Y[:18])).shuffle(18, seed).batch(6)

    def drawn(seed, noise):
        order = np.random.default_rng(seed).permutation(18)
        yield X[order] + noise, Y[order]

    model = jobs.compiled(strategy)
    tf.random.set_seed(None)
    given = rows(None), rows(WORKER + 1), drawn(WORKER, 0), rows(1), drawn(0, WORKER)
    errors = [error_of(lambda: SafeTrainer(model).fit(each, shuffle=False, verbose=0)) for each in given]  # noqa: B023
    return errors, int(model.optimizer.iterations.numpy())


def resumable(strategy, at_step_5=None, **options):
    """Worker 1 calls `at_step_5` in the second epoch."""
    model = jobs.compiled(strategy, lambda: keras.layers.Dropout(0.2))
    callbacks = [
        keras.callbacks.CSVLogger(f"log-{WORKER}.csv"),
        keras.callbacks.ModelCheckpoint(f"model-{WORKER}.keras"),
    ]
    if at_step_5 and WORKER == 1:
        callbacks.append(
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda *_, **__: model.optimizer.iterations.numpy() == 5 and at_step_5()
            )
        )
    history = SafeTrainer(model, **options).fit(X[:18], Y[:18], 6, 3, callbacks=callbacks)
    return history.history, model.get_weights()


def stops(strategy):
    kept = []

    def leak():
        kept.append(np.ones(500 << 20, "uint8"))

    limit = memory_usage() + (400 << 20)
    errors = [error_of(lambda: resumable(strategy, leak, checkpoint_dir="memory", memory_limit=limit))]
    kept.clear()
    errors.append(
        error_of(lambda: resumable(strategy, lambda: os.kill(os.getpid(), signal.SIGTERM), checkpoint_dir="signal"))
    )
    return errors, resumable(strategy, checkpoint_dir="memory"), resumable(strategy)


def death(strategy):
    return error_of(
        lambda: resumable(
            strategy, lambda: os.kill(os.getpid(), signal.SIGKILL), checkpoint_dir="death", checkpoint_every=2
        )
    )


def after_death(strategy):
    return resumable(strategy, checkpoint_dir="death")


if __name__ == "__main__":
    strategy = jobs.strategy_here()
    for name in sys.argv[1:]:
        result = globals()[name](strategy)
        Path(f"{name}-{WORKER}.pickle").write_bytes(pickle.dumps(result))
