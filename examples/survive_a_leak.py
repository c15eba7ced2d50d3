"""A job that leaks 3 GiB and finishes all the same, with the weights that it would have had without the leak.

    safetrain run --memory-limit 1500MiB --restarts 9 examples/survive_a_leak.py checkpoints

Near the limit the trainer saves and stops, and `safetrain run` starts a fresh process, which resumes. The callback
stands in for a leak that you can't mend, such as one in a driver.
"""

import sys

import keras
import numpy as np

import safetrain

EPOCHS, STEPS = 12, 64


class Leak(keras.callbacks.Callback):
    def __init__(self, total_mib):
        super().__init__()
        self.step_bytes, self.kept = total_mib * 2**20 // (EPOCHS * STEPS), []

    def on_train_batch_end(self, batch, logs=None):
        self.kept.append(np.ones(self.step_bytes, "uint8"))

    def get_state(self):
        """Save nothing. A checkpoint would otherwise try to hold `kept`, as it does all that a callback changes."""

    def set_state(self, state):
        pass


def train(directory, callbacks=(), **options):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(32 * STEPS, 20))
    y = x[:, :4].argmax(axis=1)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input((20,)), *layers])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    callbacks = [keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=0.01), *callbacks]

    trainer = safetrain.SafeTrainer(model, checkpoint_dir=directory, **options)
    history = trainer.fit(x, y, epochs=EPOCHS, validation_data=(x[:256], y[:256]), callbacks=callbacks, verbose=2)
    return model.get_weights(), history.history


if __name__ == "__main__":
    leak_mib = int(sys.argv[2]) if len(sys.argv) > 2 else 3072
    _, history = train(sys.argv[1], [Leak(leak_mib)])
    print("Finished, with the loss", history["loss"][-1])
