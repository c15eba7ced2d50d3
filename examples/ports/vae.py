"""A variational autoencoder: one loss function for both steps, and a Keras metric beside the returned values."""

import keras
import numpy as np
import tensorflow as tf

import safetrain


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(4)])
        self.decoder = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(8)])
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        mean, log_variance = tf.split(self.encoder(x), 2, axis=1)
        noise = keras.random.normal(tf.shape(mean), seed=self.seeds) if training else 0.0
        divergence = 0.5 * tf.reduce_sum(tf.exp(log_variance) + mean**2 - 1 - log_variance, axis=1)
        return self.decoder(mean + noise * tf.exp(log_variance / 2)), tf.reduce_mean(divergence)


def build():
    model, optimizer, error = VAE(), keras.optimizers.Adam(3e-3), keras.metrics.MeanAbsoluteError("mae")

    def losses(x, training=False):
        rebuilt, divergence = model(x, training=training)
        error.update_state(x, rebuilt)
        return {"loss": tf.reduce_mean(tf.reduce_sum((rebuilt - x) ** 2, axis=1)) + divergence, "kl": divergence}

    def train_step(x):
        with tf.GradientTape() as tape:
            logs = losses(x, training=True)
        optimizer.apply(tape.gradient(logs["loss"], model.trainable_weights), model.trainable_weights)
        return logs

    return model, train_step, losses


def data(rows):
    rng = np.random.default_rng(0)
    return ((rng.normal(size=(rows, 2)) @ rng.normal(size=(2, 8))).astype("float32"),)


def main(rows=4096, epochs=10, **options):
    model, train_step, losses = build()
    trainer = safetrain.SafeTrainer(model, train_step=train_step, eval_step=losses)
    trainer.fit(*data(rows), epochs=epochs, validation_data=data(256), **options)
    return model


if __name__ == "__main__":
    main()
