"""A GAN: two models, two optimizers, no labels, and noise from a tf.random.Generator, which checkpoints can hold."""

import keras
import numpy as np
import tensorflow as tf

import safetrain


def build():
    generator = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(2)])
    critic = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
    generator_optimizer, critic_optimizer = keras.optimizers.Adam(2e-3, 0.5), keras.optimizers.Adam(2e-3, 0.5)
    noise = tf.random.Generator.from_seed(0)

    def train_step(real):
        with tf.GradientTape(persistent=True) as tape:
            fake_score = critic(generator(noise.normal((real.shape[0], 4))))
            critic_loss = tf.reduce_mean(tf.nn.softplus(-critic(real)) + tf.nn.softplus(fake_score))
            generator_loss = tf.reduce_mean(tf.nn.softplus(-fake_score))
        for model, optimizer, loss in [
            (critic, critic_optimizer, critic_loss),
            (generator, generator_optimizer, generator_loss),
        ]:
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"critic": critic_loss, "generator": generator_loss}

    return generator, train_step


def data(rows):
    return (np.random.default_rng(0).normal([2, -1], 0.3, (rows, 2)).astype("float32"),)


def main(rows=4096, epochs=20, **options):
    generator, train_step = build()
    safetrain.SafeTrainer(train_step=train_step).fit(*data(rows), epochs=epochs, **options)
    return generator


if __name__ == "__main__":
    print("The samples' mean, aiming for (2, -1):", np.mean(main()(tf.random.normal((1000, 4))), axis=0))
