"""The sizes from which the rewrites act, as the manual lists them. The other tests here set those sizes to 0."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

from safetrain.data import nests
from safetrain.data.layout import Layout, LeafSpec
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.rewrites import convolution, transpose, xla_clusters
from safetrain.tracing.rewrites.catalogue import NAMES, Choice
from safetrain.tracing.trace import Trace
from tests.tracing.rewrites.oracle import with_gradients


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    """Replace the folder's fixture with one that leaves the thresholds alone."""
    monkeypatch.setattr(xla_clusters, "_clusters", {})
    for module in (convolution, transpose):
        monkeypatch.setattr(module, "onednn_is_on", lambda: False)


def training(layer, *shape):
    layer.build(shape)
    return with_gradients(lambda x: layer(x, training=True), layer.trainable_weights), shape


def adam_update(size):
    weight, optimizer = keras.Variable(tf.zeros(size)), keras.optimizers.Adam()
    optimizer.build([weight])

    def body(gradient):
        optimizer.apply([gradient], [weight])
        return [gradient]

    return body, (size,)


def cross_entropy(logits):
    return [ops.sparse_categorical_crossentropy(tf.zeros(1, "int32"), logits, from_logits=True)]


def attention(keys):
    return [ops.dot_product_attention(keys[:, :1], keys, keys)]


def attention_with_dropout(size, head=1, width=2):
    """Four queries, so that the projections and the dropout stay below their own thresholds."""
    layer = layers.MultiHeadAttention(4, head, dropout=0.5)
    layer.build((1, 4, width), shape := (1, size // 16, width))
    return lambda keys: [layer(keys[:, :4], keys, training=False)], shape


def grouped(size):
    layer = layers.Conv1D(2, 1, groups=2)
    layer.build(shape := (1, size // 2, 2))
    return lambda x: [layer(x)], shape


# Each rewrite's threshold, and a function from a size in the threshold's unit to a step's body and its input's shape.
THRESHOLDS = {
    "BatchNormalization": (262_144, lambda size: training(layers.BatchNormalization(), size // 2, 2)),
    "convolutions": (8_388_608, lambda size: training(layers.Conv2D(1, 1), 1, size, 1, 1)),
    "depthwise convolutions": (32, lambda size: training(layers.DepthwiseConv2D(5), 1, 5, 5, size)),
    "grouped convolutions": (16_384, grouped),
    "absorbed attention": (524_288, lambda size: attention_with_dropout(size, 2, 1)),
    "transposes": (262_144, lambda size: training(layers.Permute((2, 1)), 1, size, 1)),
    "recurrent layers": (131_072, lambda size: training(layers.SimpleRNN(1), 1, size, 1)),
    "LayerNormalization": (131_072, lambda size: training(layers.LayerNormalization(), size, 1)),
    "EinsumDense": (131_072, lambda size: training(layers.EinsumDense("ab,bc->ac", 1), size, 1)),
    "attention": (524_288, lambda size: (attention, (1, size, 1, 1))),
    "GELU": (262_144, lambda size: training(layers.Activation("gelu"), size, 1)),
    "attention with dropout": (524_288, attention_with_dropout),
    "Dropout": (262_144, lambda size: training(layers.Dropout(0.5), size, 1)),
    "cross-entropy": (1_048_576, lambda size: (cross_entropy, (1, size))),
    "Adam": (1_048_576, adam_update),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_rewrite_acts_from_its_documented_size_and_not_below(name):
    threshold, make = THRESHOLDS[name]

    def rewrites_at(size):
        body, shape = make(size)
        layout = Layout(nests.flatten(0)[1], (LeafSpec(tf.float32, shape),))
        return tuple(Trace(body, layout, Jit.OFF, Device(), rewrites=Choice(NAMES, compiles=True)).rewrites)

    assert (rewrites_at(threshold - 1), rewrites_at(threshold)) == ((), (name,))
