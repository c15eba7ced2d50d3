"""Sparse cross-entropy over many classes as one XLA cluster. TensorFlow's kernel isn't vectorised."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, elements, is_large, is_plain

_NAME = "cross-entropy"


def _apply(
    context: RewriteContext,
    original: Callable[..., Any],
    target: Any,
    output: Any,
    from_logits: Any = False,
    axis: Any = -1,
) -> Any:
    behind = layers.logits_behind(output)
    logits = output if behind is None else behind
    if not (
        from_logits is (behind is None)  # Keras warns of logits that come from a softmax
        and is_plain(logits)
        and isinstance(target, tf.Tensor)
        and axis == -1
        and context.can_compile(target, logits)
        and target.shape == logits.shape[:-1]
        and is_large(elements(logits), 8)
    ):
        return NotImplemented
    inputs = [tf.cast(target, tf.int64), logits]
    return context.with_gradient(_NAME, functools.partial(_forward, original), _backward, inputs)[0]


def _forward(original: Callable[..., Any], labels: tf.Tensor, logits: tf.Tensor) -> tuple[Tensors, Tensors]:
    losses, top, total = xla_clusters.call(_losses, None, [labels, logits])
    # For a label out of range, TensorFlow's kernel raises its own error.
    is_sound = tf.reduce_all((labels >= 0) & (labels < logits.shape[-1]))
    return [tf.cond(is_sound, lambda: losses, lambda: original(labels, logits, from_logits=True))], [top, total]


def _backward(inputs: Tensors, saved: Tensors, upstream: Tensors) -> Tensors:
    return [None, xla_clusters.call(_gradient, None, [*inputs, *saved, *upstream])]


def _losses(_: None, labels: tf.Tensor, logits: tf.Tensor) -> Tensors:
    top = tf.reduce_max(logits, -1)
    total = tf.reduce_sum(tf.exp(logits - top[..., None]), -1)
    return tf.math.log(total) - (tf.gather(logits, labels, batch_dims=labels.shape.rank) - top), top, total


def _gradient(
    _: None, labels: tf.Tensor, logits: tf.Tensor, top: tf.Tensor, total: tf.Tensor, upstream: tf.Tensor
) -> tf.Tensor:
    probabilities = tf.exp(logits - top[..., None]) / total[..., None]
    return (probabilities - tf.one_hot(labels, logits.shape[-1])) * upstream[..., None]


REWRITE = Rewrite(_NAME, lambda: layers.in_the_back_end("sparse_categorical_crossentropy"), _apply, suits_xla=True)
