"""EinsumDense, as in attention's projections, as one matrix product. Keras makes it a small product for each row."""

import math
from typing import Any

import keras
import tensorflow as tf

from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_large, is_plain, is_stock


def _apply(context: RewriteContext, _: Any, layer: Any, inputs: Any, training: Any = None) -> Any:
    if not (
        is_stock(layer, [keras.layers.EinsumDense])
        and is_plain(inputs)
        and layer.compute_dtype == layer.variable_dtype == "float32"
        and not layer.lora_enabled
        and is_large(elements(inputs))
        and elements(inputs)
        and (shared := _shared_axes(layer.equation))
        and inputs.shape.rank == layer.equation.index(",")
        and inputs.shape[-shared:] == layer.kernel.shape[:shared]
    ):
        return NotImplemented
    kernel = tf.convert_to_tensor(layer.kernel)
    depth, made = math.prod(kernel.shape[:shared]), kernel.shape[shared:]
    outputs = tf.reshape(inputs, [-1, depth]) @ tf.reshape(kernel, [depth, -1])
    if is_flat := layer.bias is not None and layer.bias.shape == made:  # which TensorFlow fuses with the product
        outputs = tf.nn.bias_add(outputs, tf.reshape(layer.bias, [-1]))
    outputs = tf.reshape(outputs, inputs.shape[:-shared] + made)
    if layer.bias is not None and not is_flat:
        outputs = keras.ops.add(outputs, layer.bias)
    return outputs if layer.activation is None else layer.activation(outputs)


def _shared_axes(equation: str) -> int:
    """Return how many of the input's last axes meet the kernel's first, or 0 if the equation does anything else."""
    given, kernel, result = equation.replace("->", ",").split(",")
    shared = len(set(given) & set(kernel))
    is_simple = (given + kernel).isalpha() and len(set(given + kernel)) == len(given + kernel) - shared
    return (
        shared if is_simple and given.endswith(kernel[:shared]) and result == given[:-shared] + kernel[shared:] else 0
    )


REWRITE = Rewrite("EinsumDense", lambda: [(keras.layers.EinsumDense, "call")], _apply, suits_xla=True)
