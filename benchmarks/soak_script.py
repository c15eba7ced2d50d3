"""A script that knows nothing of safetrain: rounds of `fit`, a tape loop and a new model. `soak.py` runs it."""

import sys
import time

import keras
import numpy as np
import psutil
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

callbacks = [
    keras.callbacks.CSVLogger(f"{folder}/log.csv", append=True),
    keras.callbacks.TensorBoard(f"{folder}/board"),
    keras.callbacks.ModelCheckpoint(f"{folder}/last.keras"),
    keras.callbacks.ReduceLROnPlateau(patience=50, min_lr=1e-5),
    keras.callbacks.EarlyStopping(patience=10**6, restore_best_weights=True),
]
held_out, rows = (images[:512], labels[:512]), images[:, :4].reshape(len(images), -1).astype("float32") / 255


def mlp(width, outputs):
    return keras.Sequential([keras.Input(rows.shape[1:]), layers.Dense(width, "relu"), layers.Dense(outputs)])


denoiser, optimizer = mlp(64, rows.shape[1]), keras.optimizers.Adam()
started, kept, epoch = time.monotonic(), [], 0
while time.monotonic() - started < 60 * minutes:
    epoch += 2
    how = {"initial_epoch": epoch - 2, "epochs": epoch, "shuffle": False, "verbose": 0}
    model.fit(training, validation_data=held_out, callbacks=callbacks, **how)

    for batch in np.split(rows, 128):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((denoiser(batch + tf.random.normal(batch.shape, stddev=0.1)) - batch) ** 2)
        optimizer.apply(tape.gradient(loss, denoiser.trainable_variables), denoiser.trainable_variables)

    trial = mlp(int(np.random.choice([16, 32, 48])), 4)
    rate = 10 ** np.random.uniform(-4, -2)
    trial.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    trial.fit(rows, labels, verbose=0)
    trial.predict(rows, verbose=0)

    kept += [np.ones(2**20, "uint8")] if leaks else []
    heap = psutil.heap_info()
    print(int(model.optimizer.iterations) + int(optimizer.iterations), heap.heap_used + heap.mmap_used, flush=True)
