"""Dropout whose mask comes from one XLA cluster. TensorFlow draws a float for each element, with no vector code."""

import math
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.tracing import philox
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_large, is_plain

# A uniform float32 is the low 23 bits of a word, as a fraction of this.
_ONE = 1 << 23


def _apply(context: RewriteContext, _: Any, x: Any, rate: Any, seed: Any, noise_shape: Any = None) -> Any:
    if not (
        is_plain(x)
        and context.can_compile(x)
        and is_large(count := elements(x), 4)
        and isinstance(rate, float)
        and 0 < rate < 1
        and (noise_shape is None or (tf.is_tensor(noise_shape) and _is_the_shape_of(noise_shape, x)))
        and sys.byteorder == "little"
    ):
        return NotImplemented
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    least = tf.constant(math.ceil(float(np.float32(rate)) * _ONE))
    packed = xla_clusters.call(_kept, math.ceil(count / 4), [key, counter, least])
    kept = tf.reshape(tf.bitcast(packed, tf.uint8), [-1])[:count]
    return tf.where(tf.reshape(tf.cast(kept, tf.bool), x.shape), x * (1 / (1 - rate)), 0.0)


def _is_the_shape_of(shape: tf.Tensor, x: tf.Tensor) -> bool:
    return np.array_equal(tf.get_static_value(shape), x.shape)


def _kept(groups: int, key: tf.Tensor, counter: tf.Tensor, least: tf.Tensor) -> tf.Tensor:
    """Return the keep mask, with four elements packed in each int32. XLA would compute four outputs one by one."""
    words = philox.words(tf.range(groups), key, counter)
    flags = [tf.cast((tf.cast(word, tf.int32) & (_ONE - 1)) >= least, tf.int32) for word in words]
    return sum(flag * 256**place for place, flag in enumerate(flags))


REWRITE = Rewrite("Dropout", lambda: [(tf.nn.experimental, "stateless_dropout")], _apply)
