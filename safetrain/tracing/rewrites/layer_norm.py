"""LayerNormalization as one XLA cluster, which keeps only its input for the gradient."""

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
    forward, backward = functools.partial(_forward, layer.epsilon), functools.partial(_backward, layer.epsilon)
    return context.with_gradient(_NAME, forward, backward, [inputs, *weights])[0]


def _forward(epsilon: float, *inputs: Any) -> tuple[Tensors, Tensors]:
    return [xla_clusters.call(_normalise, epsilon, inputs)], []


def _backward(epsilon: float, inputs: Tensors, _: Tensors, upstream: Tensors) -> Tensors:
    of_x, of_gamma = xla_clusters.call(_gradients, epsilon, [*upstream, *inputs[:2]])
    # XLA's sums over the rows take longer than all the rest.
    rows = (tf.reshape(each, [-1, each.shape[-1]]) for each in (of_gamma, *upstream))
    return [of_x, *(tf.raw_ops.BiasAddGrad(out_backprop=each) for each in rows)]


def _gradients(epsilon: float, upstream: tf.Tensor, x: tf.Tensor, gamma: tf.Tensor | None) -> Tensors:
    """Return the gradient for `x`, and each row's for `gamma`."""
    mean = functools.partial(tf.reduce_mean, axis=-1, keepdims=True)
    centred = x - mean(x)
    inverse = tf.math.rsqrt(mean(tf.square(centred)) + epsilon)
    normed, scaled = centred * inverse, upstream if gamma is None else upstream * gamma
    return inverse * (scaled - mean(scaled) - normed * mean(scaled * normed)), upstream * normed


def _normalise(epsilon: float, x: tf.Tensor, gamma: tf.Tensor | None, beta: tf.Tensor | None) -> tf.Tensor:
    return keras.ops.layer_normalization(x, gamma, beta, -1, epsilon)


REWRITE = Rewrite(_NAME, lambda: [(keras.layers.LayerNormalization, "call")], _apply, suits_xla=True)
