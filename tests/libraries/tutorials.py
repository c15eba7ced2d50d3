"""Twelve short programs in the styles of common tutorials. None knows of safetrain; each returns its results.

Each fixes its order of rows, so that a patched run can be compared with a plain one.
"""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

FIXED = {"shuffle": False, "verbose": 0}


def table(rows, columns=16):
    x = np.random.default_rng(0).normal(size=(rows, columns)).astype("float32")
    return x, (x[:, 0] + x[:, 1] > 0).astype("float32")


def images(rows):
    x = np.random.default_rng(0).integers(256, size=(rows, 16, 16, 3)).astype("float32")
    return x, (x[:, :8].mean(axis=(1, 2, 3)) > 127.5).astype("int32")


def mlp(width=32, inputs=16, outputs=1, activation="sigmoid"):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(width, "relu"), layers.Dense(outputs, activation)])


def compiled(model, loss="binary_crossentropy", rate=1e-3):
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["mae"])
    return model


def convolutions():
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([keras.Input((16, 16, 3)), *stack, layers.GlobalAveragePooling2D()])


def vision_with_augmentation(scale):
    augment = keras.Sequential([layers.RandomFlip("horizontal", seed=1), layers.RandomZoom(0.1, seed=2)])
    model = compiled(keras.Sequential([augment, convolutions(), layers.Dense(1, "sigmoid")]))
    batches = tf.data.Dataset.from_tensor_slices(images(64 * scale)).batch(32).prefetch(tf.data.AUTOTUNE)
    return model.fit(batches, validation_data=batches.take(2), epochs=3, **FIXED).history


def text(scale):
    words = np.random.default_rng(0).choice("good bad film plot dull fine actor long".split(), (128 * scale, 12))  # noqa: SIM905
    sentences, labels = [" ".join(row) for row in words], (words == "good").any(axis=1).astype("float32")
    (vectorize := layers.TextVectorization(output_sequence_length=12)).adapt(sentences)
    stack = [layers.Embedding(16, 8), layers.Dropout(0.2), layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")]
    model = compiled(keras.Sequential([keras.Input((1,), dtype="string"), vectorize, *stack]))
    batches = tf.data.Dataset.from_tensor_slices((sentences, labels)).batch(32).cache()
    return model.fit(batches, epochs=3, **FIXED).history


def tabular_lookups(scale):
    x, y = table(128 * scale, 4)
    columns = {"numbers": x, "city": np.array(["Oslo", "Lima", "Pune"])[np.arange(len(x)) % 3, None]}
    inputs = {"numbers": keras.Input((4,), name="numbers"), "city": keras.Input((1,), dtype="string", name="city")}
    (normalize := layers.Normalization()).adapt(x)
    city = layers.StringLookup(vocabulary=["Oslo", "Lima", "Pune"], output_mode="one_hot")(inputs["city"])
    features = layers.concatenate([normalize(inputs["numbers"]), city])
    model = compiled(keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(features))))
    return model.fit(tf.data.Dataset.from_tensor_slices((columns, y)).batch(32), epochs=3, **FIXED).history


def time_series(scale):
    wave = np.sin(np.arange(64 * scale + 24) / 7).astype("float32")[:, None]
    windows = keras.utils.timeseries_dataset_from_array(wave[:-1], wave[24:], 24, batch_size=32)
    model = compiled(keras.Sequential([keras.Input((24, 1)), layers.LSTM(16), layers.Dense(1)]), "mse")
    stop = keras.callbacks.EarlyStopping("loss", patience=5, restore_best_weights=True)
    return model.fit(windows, epochs=3, callbacks=[stop], **FIXED).history, model.predict(windows.take(1), verbose=0)


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(outputs=4, activation=None), mlp(inputs=2, outputs=16, activation=None)
        self.seeds, self.total = keras.random.SeedGenerator(1), keras.metrics.Mean(name="total")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            z = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
            divergence = ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1) / 2
            loss = ops.mean((self.decoder(z) - x) ** 2) + divergence
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.total.update_state(loss)
        return {"total": self.total.result()}


def vae(scale):
    (model := VAE()).compile("adam")
    return model.fit(table(128 * scale)[0], epochs=3, **FIXED).history


def gan_by_train_on_batch(scale):
    generator, critic = mlp(inputs=4, outputs=16, activation=None), compiled(mlp())
    critic.train_on_batch(*table(32))
    critic.trainable = False
    both, rng = compiled(keras.Sequential([keras.Input((4,)), generator, critic])), np.random.default_rng(0)
    real, labels = table(16)[0], np.repeat([1.0, 0.0], 16)
    for _ in range(2 * scale):
        noise = rng.normal(size=(16, 4))
        critic.trainable = True
        critic.train_on_batch(np.concatenate([real, generator.predict(noise, verbose=0)]), labels)
        critic.trainable = False
        both.train_on_batch(noise, np.ones(16))
    return generator.get_weights()


def predict_loop(scale):
    policy, state = mlp(outputs=16, activation="tanh"), table(1)[0]
    for _ in range(6 * scale):
        state = 0.5 * state + policy.predict(state, verbose=0) * 0.1
    return state


def fine_tuning(scale):
    (x, y), base = images(64 * scale), convolutions()
    base.trainable = False
    model = compiled(keras.Sequential([keras.Input((16, 16, 3)), base, layers.Dense(1, "sigmoid")]))
    first = model.fit(x, y, epochs=2, validation_split=0.25, **FIXED).history
    base.trainable = True
    second = compiled(model, rate=1e-4).fit(x, y, epochs=3, initial_epoch=2, validation_split=0.25, **FIXED).history
    return first, second, model.evaluate(x, y, verbose=0)


def k_fold(scale):
    (x, y), scores = table(96 * scale), []
    for fold in range(3):
        held, model = np.arange(len(x)) % 3 == fold, compiled(mlp())
        model.fit(x[~held], y[~held], epochs=2, **FIXED)
        scores.append(model.evaluate(x[held], y[held], verbose=0))
    return scores


def tuner(scale, trials=3, callbacks=()):
    import keras_tuner

    def build(hp):
        keras.utils.set_random_seed(0)
        return compiled(mlp(hp.Int("width", 4, 200)))

    with tempfile.TemporaryDirectory() as folder:
        search = keras_tuner.RandomSearch(build, "val_loss", max_trials=trials, seed=1, directory=folder)
        search.search(*table(128 * scale), epochs=3, validation_split=0.25, callbacks=list(callbacks), **FIXED)
        return [trial.score for trial in search.oracle.trials.values()]


def class_weights_and_callbacks(scale):
    (x, y), model = table(128 * scale), compiled(mlp())
    callbacks = [keras.callbacks.TerminateOnNaN(), keras.callbacks.LearningRateScheduler(lambda _, rate: 0.8 * rate)]
    return model.fit(x, y, epochs=3, class_weight={0: 1, 1: 3}, callbacks=callbacks, **FIXED).history


def generator_of_batches(scale):
    (x, y), model = table(128), compiled(mlp())

    def batches():
        while True:
            for start in range(0, len(x), 32):
                yield x[start : start + 32], y[start : start + 32]

    return model.fit(batches(), steps_per_epoch=4 * scale, epochs=3, **FIXED).history


PROGRAMS = [
    vision_with_augmentation,
    text,
    tabular_lookups,
    time_series,
    vae,
    gan_by_train_on_batch,
    predict_loop,
    fine_tuning,
    k_fold,
    tuner,
    class_weights_and_callbacks,
    generator_of_batches,
]
