"""An ordinary Keras script that knows nothing of safetrain: a conv net on an augmenting pipeline. `soak.py` runs it."""

import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

folder, minutes, leaks = sys.argv[1], float(sys.argv[2]), sys.argv[3] == "True"
keras.utils.set_random_seed(0)
images = np.random.randint(256, size=(4096, 24, 24, 3), dtype="uint8")
labels = images[:, 12, 12, 0] // 64

augment = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomContrast(0.2)])
training = tf.data.Dataset.from_tensor_slices((images[512:], labels[512:])).shuffle(1024).batch(32)
training = training.map(lambda x, y: (augment(x, training=True), y)).prefetch(tf.data.AUTOTUNE)

model = keras.Sequential([keras.Input((24, 24, 3)), layers.Rescaling(1 / 255)])
for width in (16, 32):
    for layer in (layers.Conv2D(width, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()):
        model.add(layer)
for layer in (layers.Flatten(), layers.Dropout(0.3), layers.Dense(4, "softmax")):
    model.add(layer)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])


class Clock(keras.callbacks.Callback):
    started, kept = time.monotonic(), []

    def on_epoch_end(self, epoch, logs=None):
        print(int(self.model.optimizer.iterations), flush=True)
        self.model.stop_training = time.monotonic() - self.started > 60 * minutes
        self.kept += [np.ones(2**20, "uint8")] if leaks else []


callbacks = [
    keras.callbacks.CSVLogger(f"{folder}/log.csv"),
    keras.callbacks.TensorBoard(f"{folder}/board"),
    keras.callbacks.ModelCheckpoint(f"{folder}/last.keras"),
    keras.callbacks.ReduceLROnPlateau(patience=50, min_lr=1e-5),
    keras.callbacks.EarlyStopping(patience=10**6, restore_best_weights=True),
    Clock(),
]
model.fit(
    training, epochs=10**6, validation_data=(images[:512], labels[:512]), shuffle=False, callbacks=callbacks, verbose=0
)
