"""MultiHeadAttention with wide heads, by weight absorption: its four projections become two.

A score is `(x Q)(y K)ᵀ`, which is `(x QKᵀ) yᵀ`, and the value's kernel joins the output's likewise. So every head
attends to the inputs themselves, which also makes one large product of the heads' small ones. That saves work where a
head is about as wide as the model.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites import attention, xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, is_large, is_plain, is_stock

_NAME = "absorbed attention"
_MOST_OF_THE_WORK = 0.9


def _apply(
    context: RewriteContext,
    original: Callable[..., Any],
    layer: Any,
    query: Any,
    value: Any,
    key: Any = None,
    query_mask: Any = None,
    value_mask: Any = None,
    key_mask: Any = None,
    attention_mask: Any = None,
    return_attention_scores: Any = False,
    training: Any = None,
    use_causal_mask: Any = False,
) -> Any:
    key = value if key is None else key
    masks = query_mask, value_mask, key_mask, attention_mask
    if not (
        is_plain(query, key, value)
        and query.shape.rank == key.shape.rank == value.shape.rank == 3
        and all(mask is None or isinstance(mask, tf.Tensor) for mask in masks)
        and context.can_compile(query, key, value, *masks)
        and return_attention_scores is False
        and isinstance(training, bool | None)
        and (inside := attention.stock_parts(layer))
        and is_stock(layer, [keras.layers.MultiHeadAttention], "_compute_attention")
        and inside.is_complete
        and all(map(_only_projects, _projections(layer)))
        and _fit_together(layer, query, key, value, masks)
        and is_large(_shape_of_scores(layer, query, key).num_elements(), 4)
        and _saves_work(layer, query, key)
    ):
        return NotImplemented
    # Keras's own `call` still joins the masks, and passes them on.
    stand_in = layers.AttentionAround(layer, functools.partial(_attend, context, layer, inside, bool(training)))
    return original(stand_in, query, value, key, *masks, False, training, use_causal_mask)


def _projections(layer: Any) -> list[keras.layers.EinsumDense]:
    return [layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense]


def _only_projects(dense: Any) -> bool:
    return (
        is_stock(dense, [keras.layers.EinsumDense], "call")
        and dense.compute_dtype == dense.variable_dtype == "float32"
        and dense.activation is keras.activations.linear
        and dense.activity_regularizer is None
        and not (dense.lora_enabled or dense.quantization_mode)
        and len(dense.kernel.shape) == 3
    )


def _shape_of_scores(layer: Any, query: tf.Tensor, key: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape([query.shape[0], layer.num_heads, query.shape[1], key.shape[1]])


def _fit_together(layer: Any, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, masks: Any) -> bool:
    """Tell whether the shapes agree with no broadcasting among the inputs. Keras names what is wrong with others."""
    inputs = query, value, key
    return (
        query.shape[0] == key.shape[0]
        and key.shape[:2] == value.shape[:2]
        and all(
            x.shape[2] == dense.kernel.shape[0]
            for x, dense in zip((query, key, value), _projections(layer)[:3], strict=True)
        )
        and all(mask is None or mask.shape == x.shape[:2] for mask, x in zip(masks[:3], inputs, strict=True))
        and (
            masks[3] is None
            or attention.broadcasts_to(attention.by_head(masks[3]).shape, _shape_of_scores(layer, query, key))
        )
    )


def _saves_work(layer: Any, query: tf.Tensor, key: tf.Tensor) -> bool:
    """Compare the multiplications of one head in the two forms."""
    (rows, asked, _), known = query.shape, key.shape[1]
    of_query, of_key, of_value, of_output = (dense.kernel.shape for dense in _projections(layer))
    plain = absorbed = 0
    for outer, head, inner in ((of_query[0], of_key[2], of_key[0]), (of_output[2], of_value[2], of_value[0])):
        plain += rows * head * (asked * outer + known * inner + asked * known)
        absorbed += rows * asked * inner * (outer + known) + outer * head * inner
    return absorbed <= _MOST_OF_THE_WORK * plain


def _attend(
    context: RewriteContext, layer: Any, inside: layers.InsideAttention, training: bool, *inputs: Any
) -> tf.Tensor:
    """Return the layer's output for its inputs before any projection, and their joined mask."""
    query, key, value, mask = inputs
    rows, heads, asked, _ = scores = _shape_of_scores(layer, query, key)
    to_query, to_key, to_value, to_output = (tf.convert_to_tensor(each.kernel) for each in _projections(layer))
    query_bias, key_bias, value_bias, output_bias = (each.bias for each in _projections(layer))

    joined = _swapped(tf.matmul(_swapped(to_query), _swapped(to_key), transpose_b=True))
    asking = tf.reshape(query, [rows * asked, -1]) @ tf.reshape(joined, [query.shape[2], -1])
    if query_bias is not None:
        # The key's bias shifts all of a query's scores alike. Its gradient is zero, which an optimizer must still get.
        shift = tf.reduce_sum(query_bias * to_key, -1) + 0 * tf.reduce_sum(key_bias, -1)
        asking = tf.nn.bias_add(asking, tf.reshape(tf.transpose(shift), [-1]))

    rate, kept = attention.draw_dropout(inside.dropout, scores, training)
    flags = [_for_one_head(each, scores) for each in (attention.by_head(mask), kept)]
    has_dropout = inside.dropout.rate > 0
    settings = attention.Settings(inside.scale, zeroes_the_masked=has_dropout, rate=rate, gives_totals=True)
    one_head = [tf.reshape(asking, [rows, asked * heads, 1, -1]), tf.expand_dims(key, 2), tf.expand_dims(value, 2)]
    mixed, totals = attention.attend(context, _NAME, settings, [*one_head, *flags])

    joined = _swapped(to_value) @ to_output
    outputs = tf.reshape(mixed, [rows * asked, -1]) @ tf.reshape(joined, [-1, to_output.shape[2]])
    if value_bias is not None:
        outputs = tf.nn.bias_add(outputs, output_bias)
        outputs += tf.reshape(totals, [-1, heads]) @ tf.reduce_sum(tf.expand_dims(value_bias, 2) * to_output, 1)
    return tf.reshape(outputs, [rows, asked, -1])


def _swapped(kernel: tf.Tensor) -> tf.Tensor:
    """Swap a kernel's axes of inputs and of heads."""
    return tf.transpose(kernel, [1, 0, 2])


def _for_one_head(flags: tf.Tensor | None, scores: tf.TensorShape) -> tf.Tensor | None:
    """Rearrange a flag for each score, as if each position asked once for each head, all within one."""
    return None if flags is None else xla_clusters.call(_rearranged, tuple(scores), [flags])


def _rearranged(scores: tuple[int, ...], flags: tf.Tensor) -> tf.Tensor:
    by_position = tf.transpose(tf.broadcast_to(flags, scores), [0, 2, 1, 3])
    return tf.reshape(by_position, [scores[0], 1, -1, scores[3]])


REWRITE = Rewrite(_NAME, layers.call_of_attention, _apply)
