"""Attention with one XLA cluster between its two matrix products.

On the graph, scaling, masking, the softmax and their gradients each pass over a score for every pair of positions.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, is_large, is_plain, vjp

_NAME = "attention"

Settings = tuple[Callable[..., tf.Tensor], float, bool]
"""Keras's function that masks scores, their scale, and whether the mask is causal."""


def _apply(
    context: RewriteContext,
    _: Any,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: Any = False,
    flash_attention: Any = None,
    attn_logits_soft_cap: Any = None,
) -> Any:
    if not (
        is_plain(query, key, value)
        and query.shape.rank == key.shape.rank == value.shape.rank == 4
        and (mask is None or (isinstance(mask, tf.Tensor) and mask.dtype == tf.bool))
        and context.can_compile(query, key, value, mask)
        and query.shape[::2] == key.shape[::2] == value.shape[::2]  # rows and heads
        and (mask is None or _broadcasts_to(mask.shape, [*query.shape[::2], query.shape[1], key.shape[1]]))
        and bias is None
        and attn_logits_soft_cap is None
        and not flash_attention
        and isinstance(scale, float | None)
        and isinstance(is_causal, bool)
        and is_large(query.shape[:3].num_elements() * key.shape[1], 4)
        and (masking := layers.attention_masking())
    ):
        return NotImplemented
    settings = (masking, key.shape[-1] ** -0.5 if scale is None else scale, is_causal)
    forward, backward = functools.partial(_forward, settings), functools.partial(_backward, settings)
    scores = tf.matmul(_swapped(query), _swapped(key), transpose_b=True)
    return _swapped(context.with_gradient(_NAME, forward, backward, [scores, mask])[0] @ _swapped(value))


def _broadcasts_to(shape: tf.TensorShape, scores: list[int]) -> bool:
    """Tell whether a mask broadcasts to the scores' shape, and no further."""
    return len(shape) <= 4 and all(size in (1, full) for size, full in zip(shape[::-1], scores[::-1], strict=False))


def _swapped(x: tf.Tensor) -> tf.Tensor:
    """Swap the axes of positions and of heads."""
    return tf.transpose(x, [0, 2, 1, 3])


def _forward(settings: Settings, scores: tf.Tensor, mask: tf.Tensor | None) -> tuple[Tensors, Tensors]:
    probabilities = xla_clusters.call(_probabilities, settings, [scores, mask])
    return [probabilities], [probabilities]


def _backward(settings: Settings, inputs: Tensors, saved: Tensors, upstream: Tensors) -> Tensors:
    return [xla_clusters.call(_gradient, settings, [*saved, *upstream, inputs[1]]), None]


def _masked(settings: Settings, scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    masking, scale, is_causal = settings
    return masking(scores * scale, mask, is_causal)


def _probabilities(settings: Settings, scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return tf.nn.softmax(_masked(settings, scores, mask))


def _gradient(settings: Settings, probabilities: tf.Tensor, upstream: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    before_softmax = probabilities * (upstream - tf.reduce_sum(upstream * probabilities, -1, keepdims=True))
    # The gradient of scaling and masking is the same at any scores, so those needn't be kept.
    return vjp((_masked, settings), before_softmax, tf.zeros_like(probabilities), mask)[0]


REWRITE = Rewrite(_NAME, lambda: layers.in_the_back_end("dot_product_attention"), _apply)
