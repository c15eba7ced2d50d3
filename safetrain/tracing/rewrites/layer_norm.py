"""LayerNormalization as one XLA cluster, which keeps only its input for the gradient."""

from typing import Any

import keras
import tensorflow as tf

from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_large, is_plain, is_stock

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
    return context.fused(_NAME, _normalise, layer.epsilon, [inputs, *weights])


def _normalise(epsilon: float, x: tf.Tensor, gamma: tf.Tensor | None, beta: tf.Tensor | None) -> tf.Tensor:
    return keras.ops.layer_normalization(x, gamma, beta, -1, epsilon)


REWRITE = Rewrite(_NAME, lambda: [(keras.layers.LayerNormalization, "call")], _apply, suits_xla=True)
