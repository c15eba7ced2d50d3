"""An autoencoder that walks a sequence and feeds on its own last outputs, at compiled speed and in flat memory.

Under model.fit, XLA compiles this model anew on every step and keeps each program, because of the gradient through
the nested `tf.function`. SafeTrainer traces `train_step` and `call` as one graph, which compiles once.
"""

import keras
import numpy as np
import tensorflow as tf

import safetrain


class FeedbackAutoencoder(keras.Model):
    """Rebuilds one sequence frame by frame. Each frame is encoded together with the last `depth` outputs."""

    def __init__(self, features, depth, **kwargs):
        super().__init__(**kwargs)
        self.features, self.depth = features, depth
        self.feedback = safetrain.StateBuffer((1, features), length=depth)
        self.encoder = keras.layers.Dense(8, "tanh")
        self.decoder = keras.layers.Dense(features)
        self.mean_loss = keras.metrics.Mean(name="loss")

    def build(self, input_shape):
        self.encoder.build((1, self.features * (1 + self.depth)))
        self.decoder.build((1, self.encoder.units))

    @tf.function(jit_compile=True)
    def call(self, sequence):
        outputs = tf.TensorArray(tf.float32, size=sequence.shape[1])
        for time in tf.range(sequence.shape[1]):
            inputs = tf.concat([sequence[:, time], tf.reshape(self.feedback.read(), (1, -1))], axis=1)
            output = self.decoder(self.encoder(inputs))
            self.feedback.push(output)
            outputs = outputs.write(time, output)
        return tf.transpose(outputs.stack(), (1, 0, 2))

    @tf.function(jit_compile=True)
    def train_step(self, sequence):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(sequence) - sequence))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.mean_loss.update_state(loss)
        return {"loss": self.mean_loss.result()}

    @property
    def metrics(self):
        return [self.mean_loss]

    def get_config(self):
        return super().get_config() | {"features": self.features, "depth": self.depth}


class ResetFeedback(keras.callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        self.model.feedback.reset()


class StopOnBadLoss(keras.callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        if not logs["loss"] < 100:  # true for NaN too
            self.model.stop_training = True


def waves(count, length=100):
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (count, 1, 4))
    return np.sin(phases + 0.3 * np.arange(length)[:, None]).astype("float32")


def build(kind=FeedbackAutoencoder):
    keras.utils.set_random_seed(0)
    model = kind(features=4, depth=3)
    model.build(None)
    model.compile(keras.optimizers.Adam(0.01))
    return model


def main(sequences=200, epochs=3):
    model = build()
    callbacks = [ResetFeedback(), StopOnBadLoss()]
    history = safetrain.SafeTrainer(model).fit(waves(sequences), batch_size=1, epochs=epochs, callbacks=callbacks)
    return model, history


if __name__ == "__main__":
    main()
