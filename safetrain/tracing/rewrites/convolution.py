"""A convolution's gradients as convolutions themselves, for a CPU on which TensorFlow doesn't use oneDNN.

TensorFlow's gradient kernels unfold each image in memory and multiply it alone, and take two to four times as long as
the convolution does.
"""

import math
from typing import Any

import tensorflow as tf

from safetrain._private import layers
from safetrain._private.counters import onednn_is_on
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_large, is_plain

# The kernel is vectorised across the channels. For the filter's gradient, the batch's rows play that part.
_LEAST_CHANNELS = 8

Margins = list[tuple[int, int]]


def _apply(
    context: RewriteContext,
    _: Any,
    images: Any,
    filters: Any,
    upstream: Any,
    *,
    dilations: Any,
    strides: Any,
    padding: Any,
    explicit_paddings: Any,
    use_cudnn_on_gpu: Any,
    data_format: Any,
) -> Any:
    """Return the gradient for `images` or for `filters`. The one whose gradient is wanted is passed as its shape."""
    if onednn_is_on() or not (is_plain(upstream) and elements(upstream)):
        return NotImplemented
    is_for_images = is_plain(filters)
    sizes = images if is_for_images else filters
    if not (tf.is_symbolic_tensor(sizes) and sizes.op.type == "ShapeN" and len(sizes.op.inputs) == 2):
        return NotImplemented
    images, filters = sizes.op.inputs
    if not (
        elements(images)
        and elements(filters)
        and tf.compat.as_str(data_format) == "NHWC"
        and not explicit_paddings
        and {*strides, *dilations} == {1}
        and images.shape[3] == filters.shape[2]
        and is_large(elements(upstream) * math.prod(filters.shape[:3]), 64)
    ):
        return NotImplemented
    if filters.shape[:2] == (1, 1):
        return _pointwise(images, filters, upstream, is_for_images)
    if images.shape[3 if is_for_images else 0] < _LEAST_CHANNELS:
        return NotImplemented
    is_padded = tf.compat.as_str(padding) == "SAME"
    margins = [((size - 1) // 2, size // 2) if is_padded else (0, 0) for size in filters.shape[:2]]
    return _for_images(filters, upstream, margins) if is_for_images else _for_filters(images, upstream, margins)


def _pointwise(images: tf.Tensor, filters: tf.Tensor, upstream: tf.Tensor, is_for_images: bool) -> tf.Tensor:
    x, kernel, rows = (tf.reshape(each, [-1, each.shape[3]]) for each in (images, filters, upstream))
    if is_for_images:
        return tf.reshape(tf.matmul(rows, kernel, transpose_b=True), images.shape)
    return tf.reshape(tf.matmul(x, rows, transpose_a=True), filters.shape)


def _for_images(filters: tf.Tensor, upstream: tf.Tensor, margins: Margins) -> tf.Tensor:
    rest = [(size - 1 - start, size - 1 - end) for size, (start, end) in zip(filters.shape[:2], margins, strict=True)]
    return _convolve(upstream, tf.transpose(tf.reverse(filters, [0, 1]), [0, 1, 3, 2]), rest)


def _for_filters(images: tf.Tensor, upstream: tf.Tensor, margins: Margins) -> tf.Tensor:
    by_channel = _convolve(tf.transpose(images, [3, 1, 2, 0]), tf.transpose(upstream, [1, 2, 0, 3]), margins)
    return tf.transpose(by_channel, [1, 2, 0, 3])


def _convolve(images: tf.Tensor, filters: tf.Tensor, margins: Margins) -> tf.Tensor:
    return tf.nn.conv2d(images, filters, 1, [(0, 0), *margins, (0, 0)])


REWRITE = Rewrite("convolutions", layers.convolution_gradients, _apply)
