"""The models and data on which training speed is compared."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers


@dataclass(frozen=True)
class Workload:
    body: Callable[[keras.KerasTensor], keras.KerasTensor]
    sample_shape: tuple[int, ...]
    classes: int
    rows: int
    batch_size: int
    epochs: int
    dtype: str = "float32"

    @property
    def steps(self) -> int:
        return self.rows // self.batch_size

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Uniform noise, labelled by the largest of each sample's last few values."""
        rng, shape = np.random.default_rng(0), (self.rows, *self.sample_shape)
        x = (
            rng.integers(VOCABULARY, size=shape, dtype=self.dtype)
            if self.dtype == "int32"
            else rng.random(shape, self.dtype)
        )
        labels = np.argmax(x.reshape(self.rows, -1)[:, -self.classes :], axis=1)
        return x, labels.astype("int32")

    def model(self, **compile_args: object) -> keras.Model:
        keras.utils.set_random_seed(0)
        inputs = keras.Input(self.sample_shape, dtype="int32" if self.dtype == "int32" else "float32")
        model = keras.Model(inputs, layers.Dense(self.classes)(self.body(inputs)))
        model.compile(
            "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"], **compile_args
        )
        return model


VOCABULARY = 5000


def mlp(*widths: int) -> Callable[[keras.KerasTensor], keras.KerasTensor]:
    def body(x):
        for width in widths:
            x = layers.Dense(width, "relu")(x)
        return x

    return body


def lstm(x):
    return layers.LSTM(32)(x)


def conv(x):
    for filters in (16, 32):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    return layers.Flatten()(x)


def regularised_mlp(x):
    for _ in range(2):
        x = layers.Dropout(0.2)(layers.BatchNormalization()(layers.Dense(128, "relu")(x)))
    return x


def embedding(x):
    return layers.Dense(32, "relu")(layers.GlobalAveragePooling1D()(layers.Embedding(VOCABULARY, 32)(x)))


def transformer(x):
    x = layers.Dense(32)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, "relu")(x)))
    return layers.GlobalAveragePooling1D()(x)


WORKLOADS = {
    "small_mlp": Workload(mlp(64, 64), (20,), classes=10, rows=64_000, batch_size=32, epochs=10),
    "lstm": Workload(lstm, (40, 8), classes=4, rows=16_000, batch_size=32, epochs=8),
    "conv": Workload(conv, (28, 28, 1), classes=10, rows=12_800, batch_size=64, epochs=5),
    "wide_mlp": Workload(mlp(*[32] * 10), (500,), classes=2, rows=409_600, batch_size=8192, epochs=10, dtype="float64"),
    "regularised_mlp": Workload(regularised_mlp, (50,), classes=10, rows=64_000, batch_size=64, epochs=8),
    "embedding": Workload(embedding, (20,), classes=4, rows=64_000, batch_size=64, epochs=8, dtype="int32"),
    "transformer": Workload(transformer, (16, 8), classes=4, rows=16_000, batch_size=32, epochs=8),
}
