"""Folds a frozen normalisation, a bias and any padding into the convolution that they surround.

In a frozen backbone, each of those is a pass over the images that costs about as much as a cheap convolution.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from safetrain._private import graphs
from safetrain._private.counters import onednn_is_on
from safetrain.tracing.rewrites.context import RewriteContext, elements
from safetrain.tracing.rewrites.depthwise import same_margins

_DENSE, _DEPTHWISE = "Conv2D", "DepthwiseConv2dNative"


class Statistics(NamedTuple):
    """The arguments of a normalisation by fixed statistics."""

    scale: tf.Tensor
    offset: tf.Tensor
    mean: tf.Tensor
    variance: tf.Tensor
    epsilon: float

    def normalise(self, images: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.FusedBatchNormV3(x=images, is_training=False, **self._asdict()).y

    def as_a_line(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the slope and the intercept for each channel."""
        slope = self.scale * tf.math.rsqrt(self.variance + self.epsilon)
        return slope, self.offset - self.mean * slope


def folded(context: RewriteContext, images: tf.Tensor, statistics: Statistics) -> tf.Tensor | None:
    """Return the normalised output of a convolution, computed from that one's input; or None if nothing is gained."""
    biasing = _made_by(images, "BiasAdd")
    convolution = _made_by(biasing.inputs[0] if biasing else images, _DENSE, _DEPTHWISE)
    if convolution is None or set(convolution.get_attr("dilations")) != {1}:
        return None
    padding = _padding_before(convolution)
    filters = convolution.inputs[1]
    # Otherwise scaling the filters would cost more than scaling the output does.
    scales_the_filters = elements(filters) < elements(images)
    if not (scales_the_filters or biasing or padding):
        return None
    context.absorbed += filter(None, (padding, convolution, biasing))
    with graphs.untaped():
        slope, intercept = statistics.as_a_line()
        intercept = intercept + biasing.inputs[1] * slope if biasing else intercept
        if scales_the_filters:
            by_channel = slope if convolution.type == _DENSE else tf.reshape(slope, filters.shape[2:])
            scaled = _convolve(convolution, padding, filters * by_channel)
        else:
            scaled = _convolve(convolution, padding, filters) * slope
        outputs = tf.nn.bias_add(scaled, intercept)
    # A tape may be asked about any tensor, so it sees the ops apart. TensorFlow prunes those that nothing needs.
    if graphs.is_taping():
        slope, intercept = statistics.as_a_line()
        graphs.tape_as(outputs, images * slope + intercept)
    return outputs


def _made_by(tensor: tf.Tensor, *types: str) -> tf.Operation | None:
    """Return the op that makes a tensor, if it is of one of these types and has its channels last."""
    if not (tf.is_symbolic_tensor(tensor) and tensor.op.type in types and tensor.shape.is_fully_defined()):
        return None
    return tensor.op if tensor.op.type == "Pad" or tensor.op.get_attr("data_format") == b"NHWC" else None


def _padding_before(convolution: tf.Operation) -> tf.Operation | None:
    padding = _made_by(convolution.inputs[0], "Pad") if convolution.get_attr("padding") == b"VALID" else None
    margins = padding and tf.get_static_value(padding.inputs[1])
    if margins is None or margins[[0, 3]].any():
        return None
    if onednn_is_on() and not _is_same(convolution, padding):  # its fused kernels take no other, and one aborts
        return None
    # TensorFlow's kernels take no margin as wide as the filter.
    return padding if (margins[1:3].max(1) < convolution.inputs[1].shape[:2]).all() else None


def _is_same(convolution: tf.Operation, padding: Any) -> bool:
    """Tell whether some padding is just what "same" would add."""
    images, filters, strides = padding.inputs[0], convolution.inputs[1], convolution.get_attr("strides")
    same = [list(same_margins(images.shape[axis], filters.shape[axis - 1], strides[axis])) for axis in (1, 2)]
    return tf.get_static_value(padding.inputs[1]).tolist()[1:3] == same


def _convolve(convolution: tf.Operation, padding: tf.Operation | None, filters: tf.Tensor) -> tf.Tensor:
    if padding is None:
        return graphs.copy_op(convolution, [convolution.inputs[0], filters])[0]
    margins = "SAME" if _is_same(convolution, padding) else tf.get_static_value(padding.inputs[1]).tolist()
    convolve = tf.nn.conv2d if convolution.type == _DENSE else tf.nn.depthwise_conv2d
    return convolve(padding.inputs[0], filters, convolution.get_attr("strides"), margins)
