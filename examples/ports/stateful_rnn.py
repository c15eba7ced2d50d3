"""A stateful RNN on long signals cut into windows: the state runs on from batch to batch, and is reset each epoch."""

import keras
import numpy as np
import tensorflow as tf

import safetrain

STREAMS, WINDOW = 8, 10


def build():
    cell = keras.layers.GRU(16, stateful=True, return_sequences=True)
    model = keras.Sequential([keras.Input((WINDOW, 1), batch_size=STREAMS), cell, keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam(0.01)

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return model, train_step


def data(rows):
    """Row i of each batch continues row i of the batch before."""
    signals = np.sin(np.arange(STREAMS)[:, None] + 0.2 * np.arange(rows // STREAMS * WINDOW + 1)).astype("float32")
    windows = (part.reshape(STREAMS, -1, WINDOW, 1) for part in (signals[:, :-1], signals[:, 1:]))
    return tuple(part.swapaxes(0, 1).reshape(-1, WINDOW, 1) for part in windows)


def main(rows=800, epochs=5):
    model, train_step = build()
    reset = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.layers[0].reset_state())
    trainer = safetrain.SafeTrainer(model, train_step=train_step)
    trainer.fit(*data(rows), batch_size=STREAMS, epochs=epochs, shuffle=False, callbacks=[reset])
    return model


if __name__ == "__main__":
    main()
