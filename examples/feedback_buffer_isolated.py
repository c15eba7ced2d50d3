"""An autoencoder that feeds on its own last outputs, trained in a process of its own and handed back.

    python examples/feedback_buffer_isolated.py

Whatever XLA or a driver keeps for this model ends with that process. The caller gets the trained model, as an
instance of its own class, and the History.
"""

import keras
import numpy as np
import tensorflow as tf

import safetrain
from safetrain.memory import format_size


class FeedbackAutoencoder(keras.Model):
    """Rebuilds one sequence frame by frame. Each frame is encoded together with the last `depth` outputs."""

    def __init__(self, features, depth, **kwargs):
        super().__init__(**kwargs)
        self.features, self.depth = features, depth
        self.feedback = safetrain.StateBuffer((features,), length=depth)
        self.encoder = keras.layers.Dense(8, "tanh")
        self.decoder = keras.layers.Dense(features)

    def build(self, input_shape):
        self.encoder.build((1, self.features * (1 + self.depth)))
        self.decoder.build((1, self.encoder.units))

    def call(self, sequence):
        def rebuild(frame):
            inputs = tf.concat([frame, tf.reshape(self.feedback.read(), [-1])], axis=0)
            output = self.decoder(self.encoder(inputs[None]))[0]
            self.feedback.push(output)
            return output

        return tf.map_fn(rebuild, sequence[0], parallel_iterations=1)[None]

    def get_config(self):  # what makes a model saveable also lets it travel
        return super().get_config() | {"features": self.features, "depth": self.depth}


class ResetFeedback(keras.callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        self.model.feedback.reset()


class StopOnBadLoss(keras.callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        if not logs["loss"] < 100:  # true for NaN too
            self.model.stop_training = True


@safetrain.isolated(memory_limit="2GiB", timeout=600)
def train(sequences, epochs):
    keras.utils.set_random_seed(0)
    model = FeedbackAutoencoder(features=sequences.shape[-1], depth=3)
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=True)
    callbacks = [ResetFeedback(), StopOnBadLoss()]
    history = safetrain.SafeTrainer(model).fit(
        sequences, sequences, batch_size=1, epochs=epochs, callbacks=callbacks, verbose=2
    )
    return model, history


def waves(count, length=20):
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (count, 1, 4))
    return np.sin(phases + 0.3 * np.arange(length)[:, None]).astype("float32")


if __name__ == "__main__":
    sequences = waves(100)
    model, history = train(sequences, epochs=5)
    error = np.mean((model(sequences[:1]) - sequences[:1]) ** 2)
    print(f"Got back a {type(model).__name__}: last loss {history.history['loss'][-1]:.4f}, error here {error:.4f}.")
    print(f"This process holds {format_size(safetrain.memory_usage())}.")
