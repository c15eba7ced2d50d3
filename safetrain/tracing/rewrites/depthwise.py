"""The gradient of a depthwise filter from TensorFlow's own kernel, for the shapes at which oneDNN's is slow.

oneDNN has a fast path only for filters up to three wide that fit in their image. Elsewhere it takes two to nine times
as long. TensorFlow keeps an op with explicit padding away from oneDNN, so this rewrite only makes the padding explicit.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_plain

_WIDEST_FAST_FILTER = 3
# TensorFlow's kernel is vectorised across the channels.
_LEAST_CHANNELS = 32


def _apply(
    context: RewriteContext,
    original: Callable[..., Any],
    images: Any,
    filter_shape: Any,
    upstream: Any,
    *,
    strides: Any,
    padding: Any,
    explicit_paddings: Any,
    data_format: Any,
    dilations: Any,
) -> Any:
    sizes = tf.get_static_value(filter_shape)
    if not (
        is_plain(images, upstream)
        and elements(images)
        and sizes is not None
        and tf.compat.as_str(data_format) == "NHWC"
        and not explicit_paddings
        and set(dilations) == {1}
    ):
        return NotImplemented
    height, width, channels, multiplier = map(int, sizes)
    is_slow = width > _WIDEST_FAST_FILTER or images.shape[1] < height or images.shape[2] < width
    if not (is_slow and channels >= _LEAST_CHANNELS and multiplier == 1):
        return NotImplemented
    margins = [0, 0, 0, 0]
    if tf.compat.as_str(padding) == "SAME":
        margins = [
            *same_margins(images.shape[1], height, strides[1]),
            *same_margins(images.shape[2], width, strides[2]),
        ]
    return original(images, filter_shape, upstream, strides, "EXPLICIT", [0, 0, *margins, 0, 0])


def same_margins(size: int, window: int, stride: int) -> tuple[int, int]:
    """Return the zeros that "same" padding puts before an axis, and after it."""
    total = max(0, window - (size % stride or stride))
    return total // 2, total - total // 2


REWRITE = Rewrite("depthwise convolutions", layers.depthwise_filter_gradient, _apply)
