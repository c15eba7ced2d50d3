"""A convolution with a group for each channel, as in ConvNeXt, as the depthwise convolution that it is.

Keras compiles every grouped convolution with XLA, which on a CPU takes many times as long.
"""

from typing import Any

import keras
import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_large, is_plain


def _apply(
    context: RewriteContext,
    _: Any,
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: Any = "valid",
    data_format: Any = None,
    dilation_rate: Any = 1,
) -> Any:
    if not (
        is_plain(inputs)
        and isinstance(kernel, tf.Tensor | tf.Variable | keras.Variable)
        and tf.TensorShape(kernel.shape).is_fully_defined()
        and inputs.shape.rank == len(kernel.shape) in (3, 4)
        and elements(inputs)
        and is_large(elements(inputs), 1 / 8)
        and data_format == "channels_last"
        and tuple(kernel.shape[-2:]) == (1, inputs.shape[-1]) != (1, 1)
        and set(tf.nest.flatten(dilation_rate)) == {1}
        and len(set(tf.nest.flatten(strides))) == 1
        and (
            padding == "same"
            or all(size >= window for size, window in zip(inputs.shape[1:-1], kernel.shape[:-2], strict=True))
        )
    ):
        return NotImplemented
    filters = tf.reshape(kernel, [*kernel.shape[:-2], -1, 1])
    return keras.ops.depthwise_conv(inputs, filters, tf.nest.flatten(strides)[0], padding, data_format)


REWRITE = Rewrite("grouped convolutions", lambda: layers.in_the_back_end("conv"), _apply)
