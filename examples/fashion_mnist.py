"""Train a 256-128-100 MLP on Fashion-MNIST, and time model.fit on the same work.

    python examples/fashion_mnist.py [FOLDER]

FOLDER holds the data set's four original .gz files; without it, keras.datasets downloads them. Fashion-MNIST is by
Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, whose table gives this MLP 0.8833.
"""

import gzip
import sys
import time
from pathlib import Path

import keras
import numpy as np

import safetrain


def load(folder=None):
    if folder is None:
        return keras.datasets.fashion_mnist.load_data()

    def read(name, header_bytes):
        return np.frombuffer(
            gzip.decompress(Path(folder, f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header_bytes
        )

    return [
        (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28), read(f"{part}-labels-idx1", 8))
        for part in ("train", "t10k")
    ]


def build(steps):
    keras.utils.set_random_seed(0)
    # The images stay uint8, a quarter of their size as floats; the model scales each batch.
    model = keras.Sequential([keras.Input((28, 28)), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()])
    for width in (256, 128, 100):
        model.add(keras.layers.Dense(width, "relu"))
        model.add(keras.layers.Dropout(0.1))
    model.add(keras.layers.Dense(10, "softmax"))
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, steps))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(folder=None, epochs=15, batch_size=128):
    train, test = load(folder)
    results = {}
    for name, wrap in {"SafeTrainer": safetrain.SafeTrainer, "model.fit": lambda model: model}.items():
        trainer = wrap(build(epochs * len(train[0]) // batch_size))
        start = time.perf_counter()
        trainer.fit(*train, batch_size=batch_size, epochs=epochs, verbose=2)
        results[name] = time.perf_counter() - start, trainer.evaluate(*test, batch_size=1000, verbose=0)[1]
    for name, (seconds, accuracy) in results.items():
        print(f"{name}: test accuracy {accuracy:.4f} in {seconds:.1f} s")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:2])
