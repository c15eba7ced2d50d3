"""Models of the size that people really train, where a step's arithmetic costs more than the loop around it.

work = LARGE["gpt"].at_batch_size(64).without_dropout()
model, (x, y) = work.model(), work.data()
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

VOCABULARY = 2000


@dataclass(frozen=True)
class LargeWorkload:
    build: Callable[[], keras.Model]
    sample_shape: tuple[int, ...]
    dtype: str
    classes: int
    batch_size: int
    steps: int
    """Enough for an epoch of about a second."""
    label_shape: tuple[int, ...] = ()

    def at_batch_size(self, batch_size: int, steps: int | None = None) -> "LargeWorkload":
        return dataclasses.replace(self, batch_size=batch_size, steps=steps or self.steps)

    def without_dropout(self) -> "LargeWorkload":
        """Return this workload with no dropout, which gpt and text_cnn offer."""
        return dataclasses.replace(self, build=functools.partial(self.build, dropout=0))

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Noise with random labels. Every other text ends in a quarter of padding."""
        rng, rows = np.random.default_rng(0), self.batch_size * self.steps
        shape = (rows, *self.sample_shape)
        if self.dtype == "int32":
            x = rng.integers(1, VOCABULARY, shape, dtype="int32")
            x[::2, -shape[1] // 4 :] = 0
        else:
            x = rng.random(shape, dtype="float32")
        return x, rng.integers(self.classes, size=(rows, *self.label_shape), dtype="int32")

    def model(self, **compile_args: object) -> keras.Model:
        keras.utils.set_random_seed(0)
        model = self.build()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **compile_args)
        return model


def normed_conv(x, width, stride=1, size=3):
    return layers.BatchNormalization()(layers.Conv2D(width, size, stride, "same", use_bias=False)(x))


def dropped(x, rate):
    return layers.Dropout(rate)(x) if rate else x


def resnet20():
    images = keras.Input((32, 32, 3))
    x = layers.ReLU()(normed_conv(images, 16))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // x.shape[-1]
        branch = normed_conv(layers.ReLU()(normed_conv(x, width, stride)), width)
        x = layers.ReLU()(branch + (x if stride == 1 else normed_conv(x, width, stride, 1)))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def mobilenet():
    return keras.applications.MobileNetV2((64, 64, 3), weights=None, classes=10, classifier_activation=None)


def gpt(dropout=0.1):
    tokens = keras.Input((128,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 128)(tokens)
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x += dropped(layers.MultiHeadAttention(4, 32)(normed, normed, use_causal_mask=True), dropout)
        x += dropped(layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization()(x))), dropout)
    return keras.Model(tokens, layers.Dense(VOCABULARY)(layers.LayerNormalization()(x)))


def bilstm():
    stack = [layers.Embedding(20_000, 128, mask_zero=True), layers.Bidirectional(layers.LSTM(64))]
    return keras.Sequential([keras.Input((100,), dtype="int32"), *stack, layers.Dense(2)])


def text_cnn(dropout=0.3):
    stack = [layers.Embedding(20_000, 128), *([layers.Dropout(dropout)] if dropout else [])]
    stack += [layers.Conv1D(128, 5, 2, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input((400,), dtype="int32"), *stack, layers.GlobalMaxPooling1D(), layers.Dense(2)])


LARGE = {
    "resnet20": LargeWorkload(resnet20, (32, 32, 3), "float32", classes=10, batch_size=64, steps=6),
    "mobilenet": LargeWorkload(mobilenet, (64, 64, 3), "float32", classes=10, batch_size=32, steps=6),
    "gpt": LargeWorkload(gpt, (128,), "int32", classes=VOCABULARY, batch_size=16, steps=6, label_shape=(128,)),
    "bilstm": LargeWorkload(bilstm, (100,), "int32", classes=2, batch_size=32, steps=20),
    "text_cnn": LargeWorkload(text_cnn, (400,), "int32", classes=2, batch_size=32, steps=20),
}


def stacked_bilstm():
    stack = [layers.Bidirectional(layers.LSTM(64, return_sequences=more)) for more in (True, False)]
    return keras.Sequential(
        [keras.Input((200,), dtype="int32"), layers.Embedding(20_000, 128), *stack, layers.Dense(2)]
    )


def series_lstm():
    return keras.Sequential([keras.Input((120, 14)), layers.LSTM(32), layers.Dense(2)])


RECURRENT = {
    "stacked_bilstm": LargeWorkload(stacked_bilstm, (200,), "int32", classes=2, batch_size=32, steps=8),
    "series_lstm": LargeWorkload(series_lstm, (120, 14), "float32", classes=2, batch_size=256, steps=20),
}


def patches(images, size, width):
    cut = keras.ops.image.extract_patches(images, size)
    return layers.Dense(width)(layers.Reshape((-1, cut.shape[-1]))(cut))


def vit(dropout=0.1, head=64):
    images = keras.Input((72, 72, 3))
    x = patches(images, 6, 64)
    for _ in range(6):
        normed = layers.LayerNormalization(epsilon=1e-6)(x)
        x += layers.MultiHeadAttention(4, head, dropout=dropout)(normed, normed)
        branch = layers.LayerNormalization(epsilon=1e-6)(x)
        for width in (128, 64):
            branch = dropped(layers.Dense(width, "gelu")(branch), dropout)
        x += branch
    pooled = layers.GlobalAveragePooling1D()(layers.LayerNormalization(epsilon=1e-6)(x))
    return keras.Model(images, layers.Dense(100)(pooled))


def mixer(dropout=0.2):
    def mixed(x, width):
        return dropped(layers.Dense(width)(layers.Dense(width, "gelu")(x)), dropout)

    x = images = keras.Input((32, 32, 3))
    for change in (layers.Resizing(64, 64), layers.RandomFlip("horizontal"), layers.RandomZoom(0.2, 0.2)):
        x = change(x)
    x = patches(x, 8, 256)
    for _ in range(4):
        x += layers.Permute((2, 1))(mixed(layers.Permute((2, 1))(layers.LayerNormalization(epsilon=1e-6)(x)), 64))
        x += mixed(layers.LayerNormalization(epsilon=1e-6)(x), 256)
    return keras.Model(images, layers.Dense(100)(layers.GlobalAveragePooling1D()(x)))


def frozen_backbone(backbone=keras.applications.MobileNetV2):
    (base := backbone(input_shape=(128, 128, 3), include_top=False, weights=None)).trainable = False
    images = keras.Input((128, 128, 3))
    features = layers.GlobalAveragePooling2D()(base(layers.Rescaling(2, -1)(images), training=False))
    return keras.Model(images, layers.Dense(10)(layers.Dropout(0.2)(features)))


def plain_conv():
    stack = [
        each for width in (32, 64, 128) for each in (layers.Conv2D(width, 3, activation="relu"), layers.MaxPool2D())
    ]
    return keras.Sequential([keras.Input((64, 64, 3)), *stack, layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)])


VISION = {
    "vit": LargeWorkload(vit, (72, 72, 3), "float32", classes=100, batch_size=32, steps=3),
    "mixer": LargeWorkload(mixer, (32, 32, 3), "float32", classes=100, batch_size=64, steps=5),
    "frozen_backbone": LargeWorkload(frozen_backbone, (128, 128, 3), "float32", classes=10, batch_size=32, steps=8),
    "plain_conv": LargeWorkload(plain_conv, (64, 64, 3), "float32", classes=10, batch_size=64, steps=10),
}
VISION |= {
    "narrow_vit": dataclasses.replace(VISION["vit"], build=functools.partial(vit, head=16)),
    "frozen_convnext": dataclasses.replace(
        VISION["frozen_backbone"],
        build=lambda: frozen_backbone(keras.applications.ConvNeXtTiny),
        batch_size=16,
        steps=2,
    ),
}
WORKLOADS = LARGE | RECURRENT | VISION
