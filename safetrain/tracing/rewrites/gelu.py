"""GELU as one XLA cluster. On the graph, GELU and its gradient make twenty passes over the widest tensor."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, elements, is_large, is_plain, vjp

_NAME = "GELU"
_NEARLY_ZERO = 1e-20


def _apply(context: RewriteContext, original: Callable[..., Any], x: Any, approximate: Any = True) -> Any:
    if not (is_plain(x) and isinstance(approximate, bool) and context.can_compile(x) and is_large(elements(x), 2)):
        return NotImplemented
    function, settings = (_by_tanh, original) if approximate else (_exact, None)

    def forward(tensor: tf.Tensor) -> tuple[Tensors, Tensors]:
        return [output := xla_clusters.call(function, settings, [tensor])], [output]

    def backward(inputs: Tensors, outputs: Tensors, upstream: Tensors) -> Tensors:
        if approximate:
            return xla_clusters.call(vjp, (function, settings), [*upstream, *inputs])
        return [xla_clusters.call(_exact_gradient, None, [*upstream, *inputs, *outputs])]

    return context.with_gradient(_NAME, forward, backward, [x])[0]


def _by_tanh(original: Callable[..., tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    return original(x, True)


def _exact(_: None, x: tf.Tensor) -> tf.Tensor:
    """Return x Φ(x). TensorFlow's form uses erfc, which takes XLA twice as long."""
    return 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))


def _exact_gradient(_: None, upstream: tf.Tensor, x: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    cumulative = tf.where(tf.abs(x) > _NEARLY_ZERO, output / x, 0.5)  # cheaper than erf again
    return upstream * (cumulative + x * tf.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


REWRITE = Rewrite(_NAME, lambda: layers.in_the_back_end("gelu"), _apply, suits_xla=True)
