"""LayerNormalization as one XLA cluster, which keeps only its input and statistics for the gradient."""

import functools
from typing import Any

import keras
import tensorflow as tf

from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, elements, is_large, is_plain, is_stock

_NAME = "LayerNormalization"


def _apply(context: RewriteContext, _: Any, layer: Any, inputs: Any) -> Any:
    if not (
        is_stock(layer, [keras.layers.LayerNormalization])
        and is_plain(inputs)
        and layer.compute_dtype == layer.variable_dtype == "float32"
        and tf.nest.flatten(layer.axis) in ([-1], [inputs.shape.rank - 1])
        and not layer.rms_scaling
        and isinstance(layer.epsilon, float)
        and context.can_compile(inputs)
        and is_large(elements(inputs))
    ):
        return NotImplemented
    weights = [None if each is None else tf.convert_to_tensor(each) for each in (layer.gamma, layer.beta)]
    return context.with_gradient(_NAME, functools.partial(_forward, layer.epsilon), _backward, [inputs, *weights])[0]


def _forward(epsilon: float, *inputs: Any) -> tuple[Tensors, Tensors]:
    outputs, *statistics = xla_clusters.call(_normalise, epsilon, inputs)
    return [outputs], statistics


def _backward(inputs: Tensors, statistics: Tensors, upstream: Tensors) -> Tensors:
    return xla_clusters.call(_gradients, None, [*upstream, *inputs[:2], *statistics])


def _normalise(epsilon: float, x: tf.Tensor, gamma: tf.Tensor | None, beta: tf.Tensor | None) -> Tensors:
    """Return the output, and each row's mean and inverse deviation."""
    rows = tf.reshape(x, [-1, x.shape[-1]])
    mean = tf.reduce_mean(rows, -1, keepdims=True)
    inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(rows - mean), -1, keepdims=True) + epsilon)
    outputs = (rows - mean) * inverse * (1.0 if gamma is None else gamma) + (0.0 if beta is None else beta)
    return tf.reshape(outputs, x.shape), mean, inverse


def _gradients(_: None, upstream: Any, x: tf.Tensor, gamma: Any, mean: tf.Tensor, inverse: tf.Tensor) -> Tensors:
    """Return the gradients for `x`, `gamma` and `beta`."""
    width = x.shape[-1]
    gamma = tf.ones([width]) if gamma is None else gamma
    upstream, normed = tf.reshape(upstream, [-1, width]), (tf.reshape(x, [-1, width]) - mean) * inverse
    of_gamma = upstream * normed
    averaging = gamma[:, None] / width  # as a product, since XLA would write out what a sum reads
    of_x = inverse * (upstream * gamma - upstream @ averaging - normed * (of_gamma @ averaging))
    return tf.reshape(of_x, x.shape), tf.reduce_sum(of_gamma, 0), tf.reduce_sum(upstream, 0)


REWRITE = Rewrite(_NAME, lambda: [(keras.layers.LayerNormalization, "call")], _apply, suits_xla=True)
