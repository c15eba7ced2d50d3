"""A physics-informed network for u'' = -u with u(0) = 0 and u'(0) = 1: nested tapes, and no data at all."""

import keras
import numpy as np
import tensorflow as tf

import safetrain


def build():
    model = keras.Sequential([keras.layers.Dense(24, "tanh"), keras.layers.Dense(24, "tanh"), keras.layers.Dense(1)])
    optimizer, times = keras.optimizers.Adam(3e-3), tf.linspace([0.0], [np.pi], 64)

    def train_step():
        with tf.GradientTape() as tape:
            with tf.GradientTape() as second:
                second.watch(times)
                with tf.GradientTape() as first:
                    first.watch(times)
                    u = model(times)
                speed = first.gradient(u, times)
            residual = second.gradient(speed, times) + u
            loss = tf.reduce_mean(residual**2) + u[0, 0] ** 2 + (speed[0, 0] - 1) ** 2
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return model, train_step


def main(steps=1000, epochs=5):
    model, train_step = build()
    safetrain.SafeTrainer(model, train_step=train_step).fit(steps_per_epoch=steps, epochs=epochs)
    return model


if __name__ == "__main__":
    print("u(pi / 2), aiming for 1:", float(main()(np.array([[np.pi / 2]]))[0, 0]))
