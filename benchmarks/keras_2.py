"""Keras 2 models, beside `tf_keras`'s own `fit`.

python benchmarks/keras_2.py speed    a whole run of small_mlp and of lstm
python benchmarks/keras_2.py flat     the feedback buffer and the NumPy loop of docs/leaks.md, in Keras 2's style
python benchmarks/keras_2.py kills    20 SIGKILLs of a model with dropout
"""

import sys
import time

import harness
import numpy as np
import resume
import tensorflow as tf
import tf_keras as keras
import workloads
from tf_keras import layers

import safetrain


def whole_run(name, is_ours):
    vars(workloads).update(keras=keras, layers=layers)  # the same definitions, from the other Keras
    work = workloads.WORKLOADS[name]
    (x, y), model = work.data(), work.model()
    started = time.perf_counter()
    (safetrain.SafeTrainer(model) if is_ours else model).fit(x, y, work.batch_size, work.epochs, verbose=0)
    return time.perf_counter() - started


def speed(rounds=3, *names):
    harness.heading("Seconds", "workload", "SafeTrainer", "its own `fit`", "speed")
    for name in names or ("small_mlp", "lstm"):
        ways = {is_ours: (whole_run, name, is_ours) for is_ours in (True, False)}
        results = [harness.one_round(ways, number) for number in range(int(rounds))]
        ours, theirs = ([each[way] for each in results] for way in ways)
        harness.row(name, harness.spread(ours), harness.spread(theirs), f"**{harness.ratio(theirs, ours):.1f}×**")


class Feedback(keras.Model):
    """An autoencoder whose last outputs feed its next input."""

    def __init__(self):
        super().__init__()
        self.past = safetrain.StateBuffer((1, 64), length=4)
        self.encoder, self.decoder = layers.Dense(16, "tanh"), layers.Dense(64)

    @tf.function(jit_compile=True)
    def call(self, x):
        output = self.decoder(self.encoder(tf.concat([x, tf.reshape(self.past.read(), (1, -1))], 1)))
        self.past.push(output)
        return output

    @tf.function(jit_compile=True)
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = self.compiled_loss(y, self(x))
        self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
        return {"loss": loss}


def feedback_buffer():
    x, model = np.random.default_rng(0).normal(size=(1000, 64)), Feedback()
    model.compile("adam", "mse")
    trainer = safetrain.SafeTrainer(model)
    return lambda: trainer.fit(x, x, 1, shuffle=False, verbose=0)


def numpy_loop():
    x = np.random.default_rng(0).normal(size=(32_000, 100))
    model = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(2)])
    model.compile(keras.optimizers.legacy.Adam(), "mse")
    trainer = safetrain.SafeTrainer(model)
    return lambda: [trainer.train_on_batch(batch, batch[:, :2]) for batch in np.split(x, 1000)]


def growth(case, leaks):
    thousand_steps, levels, kept = case(), [], []
    for _ in range(12):
        thousand_steps()
        kept += [np.ones(1024, "uint8") for _ in range(1000 * leaks)]
        levels.append(harness.heap_mib())
    return harness.slope(levels[4:])


def flat():
    harness.heading("MiB of live heap per 1,000 steps", "case", "SafeTrainer", "the same, keeping 1 KiB a step")
    for case in (feedback_buffer, numpy_loop):
        harness.row(case.__name__.replace("_", " "), *(f"{harness.fresh(growth, case, leaks):.3f}" for leaks in (0, 1)))


def train(directory, callbacks=(), **options):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(650, 8))
    model = keras.Sequential(
        [layers.Dense(16, "relu"), layers.Dropout(0.2), layers.BatchNormalization(), layers.Dense(1)]
    )
    model.compile("adam", "mse")
    # The harness's callbacks are of Keras 3.
    listed = [keras.callbacks.LambdaCallback(on_epoch_end=each.on_epoch_end) for each in callbacks]
    listed.append(keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=0.01))
    history = safetrain.SafeTrainer(model, checkpoint_dir=directory, **options).fit(x, x[:, 0], 32, 30, 0, listed)
    return model.get_weights(), history.history


resume.JOBS["Keras 2"] = train


def kills():
    resume.kills(runs=4, kinds=[("Keras 2", False), ("Keras 2", True)])


if __name__ == "__main__":
    {"speed": speed, "flat": flat, "kills": kills}[sys.argv[1]](*sys.argv[2:])
