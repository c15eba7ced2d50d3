"""What is proven gives the whole batch's result in parts, and what links rows is never proven."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from safetrain.data import nests
from safetrain.data.layout import Layout
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.splitting.rows import UnsplittableError, with_open_rows
from safetrain.tracing.splitting.splitter import Splitter
from safetrain.tracing.trace import Trace

ROWS, PART = 21, 4
RNG = np.random.default_rng(0)
X, Y = tf.constant(RNG.normal(size=(ROWS, 4, 6)), "float32"), tf.constant(RNG.normal(size=(ROWS, 4)), "float32")
LAYOUT = Layout.of(nests.flatten((X, Y))[1], [X, Y])


def rows_of(x):
    return tf.shape(x)[0]


def labels(y):
    return tf.cast(y > 0, "int32") + tf.cast(y > 1, "int32")


def as_images(*stack):
    return keras.Sequential([layers.Reshape((4, 3, 2)), *stack])


def attended(layer):
    return lambda h, y: layer(h, h, attention_mask=(y > -1)[:, None], use_causal_mask=True)


def applied(layer, **options):
    return lambda h, y: layer(h, **options)


def stepping(h, y):
    return tf.while_loop(lambda i, _: i < 4, lambda i, total: (i + 1, tf.tanh(total + h[:, i])), (0, h[:, 0]))[1]


def tied(table):
    return lambda h, y: tf.matmul(h + table(labels(y)), table.embeddings, transpose_b=True)


# Each is made anew, and takes activations of the shape (rows, 4, 6), and labels of the shape (rows, 4).
APART = {
    "attention": lambda: attended(layers.MultiHeadAttention(2, 3)),
    "grouped attention": lambda: attended(layers.GroupQueryAttention(3, 4, 2)),
    "norms": lambda: applied(keras.Sequential([layers.LayerNormalization(), layers.GroupNormalization(2)])),
    "a two-way GRU": lambda: applied(layers.Bidirectional(layers.GRU(3, return_sequences=True))),
    "a masked LSTM": lambda: (lambda layer: lambda h, y: layer(h, mask=y > 0))(layers.LSTM(3)),
    "a dilated convolution": lambda: applied(layers.Conv1D(3, 2, dilation_rate=2, padding="causal")),
    "images": lambda: applied(
        as_images(
            layers.SeparableConv2D(2, 2),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.Conv2DTranspose(2, 2),
            layers.AveragePooling2D(2),
            layers.ZeroPadding2D(),
            layers.GlobalMaxPooling2D(),
        )
    ),
    "a layer for each time": lambda: applied(layers.TimeDistributed(layers.Dense(2, "softmax"))),
    "a tied embedding": lambda: tied(layers.Embedding(3, 6)),
    "rows behind time": lambda: lambda h, y: tf.nn.softmax(tf.reshape(tf.transpose(h, [1, 0, 2]), [-1, 6])),
    "slices": lambda: lambda h, y: tf.concat([h[:, None, ::-1, 0], h[..., None, 1:3, :4][:, 0]], 1),
    "stacks": lambda: lambda h, y: tf.cumsum(tf.stack(tf.split(h, 2, -1), 0), 2) * tf.gather(h, [0, 2, 2], axis=2),
    "a loop": lambda: stepping,
    "a branch": lambda: (lambda on: lambda h, y: tf.cond(on, lambda: tf.sin(h) * h, lambda: h))(tf.Variable(True)),
    "a call": lambda: tf.function(lambda h, y: tf.sin(h) * y[..., None], autograph=False),
    "cross-entropy": lambda: lambda h, y: keras.losses.sparse_categorical_crossentropy(labels(y), h, True, 2),
    "focal": lambda: lambda h, y: keras.losses.categorical_focal_crossentropy(tf.one_hot(labels(y), 6), ops.softmax(h)),
    "a selection": lambda: lambda h, y: (lambda mask: h[mask] - y[mask][:, None])(y > 0),
    "a gather by a mask": lambda: lambda h, y: tf.gather_nd(h, tf.where(y > 0)),
    "labels scaled by the batch's": lambda: lambda h, y: h[..., 0] - y / tf.math.reduce_std(y),
}
QUICK = ("rows behind time", "slices", "a branch", "a selection")
LINKED = {
    "the hardest rows": lambda h, y: tf.sort(h[:, 0, 0])[:8],
    "more hardest rows than there are": lambda h, y: tf.sort(h[:, 0, 0])[:256],
    "a share of the rows": lambda h, y: tf.math.top_k(h[:, 0, 0], rows_of(h) // 2).values,
    "the first rows": lambda h, y: h[:16],
    "every eighth row": lambda h, y: h[::8],
    "a Cox loss": lambda h, y: h - tf.math.log(tf.cumsum(tf.exp(h))),
    "neighbours": lambda h, y: tf.nn.relu(h[1:] - h[:-1]),
    "a roll": lambda h, y: h * tf.roll(h, 1, 0),
    "rolled labels": lambda h, y: h[..., 0] - tf.roll(y, 1, 0),
    "reversed rows": lambda h, y: h[::-1, :, 0] - y,
    "a softmax over rows": lambda h, y: tf.nn.softmax(h, 0),
    "a reshape for a transpose": lambda h, y: tf.transpose(tf.reshape(h[..., 0], [4, -1])) - y,
    "two layouts": lambda h, y: tf.reshape(tf.transpose(h[..., 0]), [-1]) - tf.reshape(y, [-1]),
    "tiled rows": lambda h, y: tf.tile(h[:, 0, 0], [4]) - tf.reshape(y, [-1]),
    "weights by place": lambda h, y: h[:, 0, 0] * tf.cast(tf.range(rows_of(h)), "float32"),
    "weights by the classes' counts": lambda h, y: (
        lambda _, index, counts: h[:, 0, 0] / tf.gather(tf.cast(counts, "float32"), index)
    )(*tf.unique_with_counts(labels(y)[:, 0])),
    "a shuffle": lambda h, y: h * tf.gather(h, tf.argsort(y[:, 0])),
    "the largest row": lambda h, y: h / tf.stop_gradient(tf.reduce_max(h)),
    "a branch on the size": lambda h, y: tf.cond(rows_of(h) > 16, lambda: h, lambda: 2 * h),
    "a loop as long as the batch": lambda h, y: tf.scan(lambda a, b: a / 2 + b, h),
    "pairs of what is selected": lambda h, y: tf.reduce_prod(tf.reshape(h[..., :2][y > 0], [-1, 4]), 1),
    "a mask by the batch's mean": lambda h, y: h[y > tf.reduce_mean(y)],
    "two masks": lambda h, y: h[..., 0][y > 0] - y[y < 0],
    "an unknown op": lambda h, y: tf.linalg.svd(h, compute_uv=False),
    "a gradient that links them": lambda h, y: tf.custom_gradient(lambda h: (h, lambda up: tf.cumsum(up)))(h),
}


def step_of(middle):
    first = layers.Dense(6, "tanh")
    first(X)

    def body(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(middle(first(batch[0]), batch[1]) + 1))
        weights = [each for each in tape.watched_variables() if each.dtype.is_floating]
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, weights, unconnected_gradients="zero"))]

    return lambda layout: Trace(body, layout, Jit.OFF, Device())


def splitter_of(make_trace):
    return Splitter(with_open_rows(LAYOUT, LAYOUT), LAYOUT, make_trace)


@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")
@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in APART]
)
def test_what_keeps_rows_apart_is_proven_and_gives_the_whole_batchs_result(name):
    (middle := APART[name]())(X, Y)
    splitter = splitter_of(make_trace := step_of(middle))
    assert splitter.dependence(LAYOUT, PART) is None
    for ours, theirs in zip(splitter.trace(LAYOUT, PART, Jit.OFF)([X, Y]), make_trace(LAYOUT)([X, Y]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Converting sparse IndexedSlices")
@pytest.mark.parametrize("name", LINKED)
def test_what_links_rows_or_is_unknown_is_never_proven(name):
    try:
        reason = splitter_of(step_of(LINKED[name])).dependence(LAYOUT, PART)
    except UnsplittableError as error:
        reason = str(error)
    assert reason and "can't be rearranged" not in reason


def test_the_users_python_sees_real_rows_alone_and_each_once():
    seen = []

    def middle(h, y):
        noted = tf.numpy_function(lambda rows: seen.append(rows.copy()) or rows, [y], "float32")
        return h[..., 0] - tf.ensure_shape(noted, [None, 4])

    splitter = splitter_of(step_of(middle))
    assert "PyFunc" in splitter.dependence(LAYOUT, PART) and not seen
    splitter.trace(LAYOUT, PART, Jit.OFF)([X, Y])
    np.testing.assert_array_equal(np.concatenate(seen), Y)
