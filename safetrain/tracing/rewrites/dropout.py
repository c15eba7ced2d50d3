"""Dropout by XLA clusters: one draws the mask, one applies it. TensorFlow draws each float with no vector code."""

import math
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.tracing import philox
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, elements, is_large, is_plain

_NAME = "Dropout"
# A uniform float32 is the low 23 bits of a word, as a fraction of this.
_ONE = 1 << 23


def _apply(context: RewriteContext, _: Any, x: Any, rate: Any, seed: Any, noise_shape: Any = None) -> Any:
    if not (
        is_plain(x)
        and context.can_compile(x)
        and is_large(elements(x), 2)
        and takes(rate)
        and (noise_shape is None or (tf.is_tensor(noise_shape) and _is_the_shape_of(noise_shape, x)))
    ):
        return NotImplemented

    def forward(flat: tf.Tensor, kept: tf.Tensor) -> tuple[Tensors, Tensors]:
        return [xla_clusters.call(dropped, rate, [flat, kept])], []

    def backward(inputs: Tensors, _: Tensors, upstream: Tensors) -> Tensors:
        return [xla_clusters.call(dropped, rate, [*upstream, inputs[1]]), None]

    inputs = [flat := tf.reshape(x, [-1]), draw_mask(flat.shape, rate, seed)]
    return tf.reshape(context.with_gradient(_NAME, forward, backward, inputs)[0], x.shape)


def takes(rate: Any) -> bool:
    """Tell whether `draw_mask` can draw for a rate."""
    return isinstance(rate, float) and 0 < rate < 1 and sys.byteorder == "little"


def draw_mask(shape: tf.TensorShape, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Return a byte for each element, which is 1 where TensorFlow's own dropout would keep it."""
    count = shape.num_elements()
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    least = tf.constant(math.ceil(float(np.float32(rate)) * _ONE), tf.int64)
    packed = xla_clusters.call(_kept, math.ceil(count / 4), [key, counter, least])
    return tf.reshape(tf.reshape(tf.bitcast(packed, tf.uint8), [-1])[:count], shape)


def dropped(rate: float, x: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.cast(kept, tf.bool), x * (1 / (1 - rate)), 0.0)


def _is_the_shape_of(shape: tf.Tensor, x: tf.Tensor) -> bool:
    return np.array_equal(tf.get_static_value(shape), x.shape)


def _kept(groups: int, key: tf.Tensor, counter: tf.Tensor, least: tf.Tensor) -> tf.Tensor:
    """Return the keep mask, with four elements packed in each int32. XLA would compute four outputs one by one."""
    words = philox.words(tf.range(groups), key, counter)
    flags = [(tf.cast(word, tf.int64) & (_ONE - 1)) >= least for word in words]
    return tf.cast(sum(tf.cast(flag, tf.int64) * 256**place for place, flag in enumerate(flags)), tf.int32)


REWRITE = Rewrite(_NAME, lambda: [(tf.nn.experimental, "stateless_dropout")], _apply)
