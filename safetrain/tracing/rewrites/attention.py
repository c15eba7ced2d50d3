"""Attention, with any dropout inside it, with one XLA cluster between its two matrix products.

On the graph, scaling, masking, the softmax, dropout and their gradients each pass over a score for every pair of
positions. Without oneDNN, its many small products take over twice as long as XLA's, so the cluster takes those in too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from safetrain._private import layers
from safetrain._private.counters import onednn_is_on
from safetrain.tracing.rewrites import dropout, xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, is_large, is_plain, is_stock, vjp

_NAME, _WITH_DROPOUT = "attention", "attention with dropout"


class Settings(NamedTuple):
    scale: float
    is_causal: bool = False
    zeroes_the_masked: bool = False
    """Whether a position that may see nothing gets zeros, and not the mean of all."""
    rate: float = 0.0
    gives_totals: bool = False
    """Whether to return the sum of each query's weights too, which dropout moves away from 1."""
    is_compiled_whole: bool = False
    """Whether the cluster takes in the matrix products too."""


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
        _suits(context, query, key, value, mask)
        and bias is None
        and attn_logits_soft_cap is None
        and not flash_attention
        and isinstance(scale, float | None)
        and isinstance(is_causal, bool)
        and layers.attention_masking()
    ):
        return NotImplemented
    settings = Settings(key.shape[-1] ** -0.5 if scale is None else scale, is_causal)
    return attend(context, _NAME, settings, [query, key, value, mask, None])[0]


def _apply_to_a_layer(
    context: RewriteContext,
    _: Any,
    layer: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    training: Any = None,
    return_attention_scores: Any = False,
    use_causal_mask: Any = False,
) -> Any:
    """Stand in for the attention of a MultiHeadAttention that has dropout, which Keras spells out op by op."""
    mask = by_head(attention_mask)
    if not (
        (inside := stock_parts(layer))
        and inside.dropout.rate
        and _suits(context, query, key, value, mask)
        and return_attention_scores is False
        and isinstance(use_causal_mask, bool)
        and isinstance(training, bool | None)
    ):
        return NotImplemented
    rate, kept = draw_dropout(inside.dropout, _shape_of_scores(query, key), training)
    settings = Settings(inside.scale, use_causal_mask, zeroes_the_masked=True, rate=rate)
    return attend(context, _WITH_DROPOUT, settings, [query, key, value, mask, kept])[0], None


def stock_parts(layer: Any) -> layers.InsideAttention | None:
    """Return the parts of a MultiHeadAttention, if `attend` can stand in for them."""
    is_known = (
        is_stock(layer, [keras.layers.MultiHeadAttention], "call", "_masked_softmax")
        and (inside := layers.inside_attention(layer))
        and is_stock(inside.softmax, [keras.layers.Softmax], "call")
        and is_stock(inside.dropout, [keras.layers.Dropout], "call")
        and inside.dropout.noise_shape is None
        and (inside.dropout.rate == 0 or dropout.takes(inside.dropout.rate))
        and layers.attention_masking()
    )
    return inside if is_known else None


def draw_dropout(layer: Any, scores: tf.TensorShape, training: bool | None) -> tuple[float, tf.Tensor | None]:
    """Return the rate that a Dropout layer applies in this call, and which of the scores it keeps."""
    rate = layer.rate if training else 0.0
    return rate, dropout.draw_mask(scores, rate, layers.next_seed(layer)) if rate else None


def by_head(mask: Any) -> Any:
    """Return a layer's mask with an axis for the heads, where it has one for the rows."""
    return mask[:, None] if isinstance(mask, tf.Tensor) and mask.shape.rank == 3 else mask


def _suits(context: RewriteContext, query: Any, key: Any, value: Any, mask: Any) -> bool:
    return (
        is_plain(query, key, value)
        and query.shape.rank == key.shape.rank == value.shape.rank == 4
        and (mask is None or (isinstance(mask, tf.Tensor) and mask.dtype == tf.bool))
        and context.can_compile(query, key, value, mask)
        and query.shape[::2] == key.shape[::2] == value.shape[::2]  # rows and heads
        and (mask is None or broadcasts_to(mask.shape, _shape_of_scores(query, key)))
        and is_large(_shape_of_scores(query, key).num_elements(), 4)
    )


def _shape_of_scores(query: tf.Tensor, key: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape([*query.shape[::2], query.shape[1], key.shape[1]])


def broadcasts_to(shape: tf.TensorShape, scores: tf.TensorShape) -> bool:
    """Tell whether a mask broadcasts to the scores' shape, and no further."""
    return len(shape) <= 4 and all(size in (1, full) for size, full in zip(shape[::-1], scores[::-1], strict=False))


def attend(context: RewriteContext, name: str, settings: Settings, inputs: Tensors) -> Tensors:
    """Return the mixed values, and any totals, for a query, a key, a value, a mask and what dropout keeps."""
    settings = settings._replace(is_compiled_whole=not onednn_is_on())
    whole = xla_clusters.call if settings.is_compiled_whole else _call

    def forward(*tensors: Any) -> tuple[Tensors, Tensors]:
        output, totals, *saved = whole(_forward, settings, tensors)
        return [output] if totals is None else [output, totals], saved

    def backward(tensors: Tensors, saved: Tensors, upstream: Tensors) -> Tensors:
        of_totals = upstream[1] if settings.gives_totals else None
        return [*whole(_backward, settings, [*saved, upstream[0], of_totals, *tensors]), None, None]

    return context.with_gradient(name, forward, backward, inputs)


def _call(function: Callable[..., Any], settings: Any, tensors: Tensors) -> Any:
    return function(settings, *tensors)


def _between_products(function: Callable[..., Any], settings: Settings, tensors: Tensors) -> Any:
    return (_call if settings.is_compiled_whole else xla_clusters.call)(function, settings, tensors)


def _forward(settings: Settings, query: Any, key: Any, value: Any, mask: Any, kept: Any) -> Tensors:
    scores = tf.matmul(_swapped(query), _swapped(key), transpose_b=True)
    probabilities, dropped, totals = _between_products(_probabilities, settings, [scores, mask, kept])
    return _swapped((probabilities if dropped is None else dropped) @ _swapped(value)), totals, probabilities, dropped


def _backward(
    settings: Settings, probabilities: Any, dropped: Any, upstream: Any, of_totals: Any, *inputs: Any
) -> Tensors:
    query, key, value, mask, kept = inputs
    of_dropped = tf.matmul(_swapped(upstream), _swapped(value), transpose_b=True)
    of_scores = _between_products(_gradient, settings, [probabilities, of_dropped, of_totals, mask, kept])
    for_keys = _summed_over_queries if settings.is_compiled_whole else _summed_over_queries_on_the_graph
    of_value = for_keys(probabilities if dropped is None else dropped, upstream)
    return _swapped(of_scores @ _swapped(key)), for_keys(of_scores, query), of_value


def _swapped(x: tf.Tensor) -> tf.Tensor:
    """Swap the axes of positions and of heads."""
    return tf.transpose(x, [0, 2, 1, 3])


def _summed_over_queries_on_the_graph(scores: tf.Tensor, of_queries: tf.Tensor) -> tf.Tensor:
    return _swapped(tf.matmul(scores, _swapped(of_queries), transpose_a=True))


def _summed_over_queries(scores: tf.Tensor, of_queries: tf.Tensor) -> tf.Tensor:
    """Return the same under XLA, which would copy the scores to transpose them. So the smaller operand is turned."""
    return tf.transpose(tf.transpose(of_queries, [0, 2, 3, 1]) @ scores, [0, 3, 1, 2])


def _masked(settings: Settings, scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return layers.attention_masking()(scores * settings.scale, mask, settings.is_causal)


def _probabilities(settings: Settings, scores: tf.Tensor, mask: tf.Tensor | None, kept: tf.Tensor | None) -> Tensors:
    probabilities = tf.nn.softmax(_masked(settings, scores, mask))
    if settings.zeroes_the_masked and mask is not None:
        probabilities = tf.where(_masked(settings, tf.zeros_like(scores), mask) < 0, 0.0, probabilities)
    dropped = None if kept is None else dropout.dropped(settings.rate, probabilities, kept)
    totals = tf.reduce_sum(probabilities if kept is None else dropped, -1, keepdims=True)
    return probabilities, dropped, totals if settings.gives_totals else None


def _gradient(settings: Settings, probabilities: Any, upstream: Any, of_totals: Any, mask: Any, kept: Any) -> tf.Tensor:
    """Return the gradient of the scores."""
    upstream = upstream if of_totals is None else upstream + of_totals
    upstream = upstream if kept is None else dropout.dropped(settings.rate, upstream, kept)
    # The shorter sum over the output's width is equal, but wouldn't cancel exactly where one key takes all.
    before_softmax = probabilities * (upstream - tf.reduce_sum(upstream * probabilities, -1, keepdims=True))
    # The gradient of scaling and masking is the same at any scores, so those needn't be kept.
    return vjp((_masked, settings), before_softmax, tf.zeros_like(probabilities), mask)[0]


REWRITE = Rewrite(_NAME, lambda: layers.in_the_back_end("dot_product_attention"), _apply)
WITH_DROPOUT = Rewrite(_WITH_DROPOUT, layers.attention_of_a_layer, _apply_to_a_layer)
