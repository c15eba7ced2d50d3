"""BatchNormalization as one fused kernel. Keras uses a dozen ops, and keeps most results for the gradient."""

import functools
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, elements, is_large, is_plain, is_stock
from safetrain.tracing.rewrites.folding import Statistics, folded

_NAME = "BatchNormalization"
# The kernel's sums drift with the rows. So do Keras's, except over a single channel.
_MOST_ROWS = 1 << 19
# These add no offset, so what has been normalised stays near zero through them.
_KEEPING_THE_SCALE = ("AddV2", "ExpandDims", "Identity", "MaxPool", "Pad", "Relu", "Relu6", "Reshape", "Squeeze")
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


def _apply(context: RewriteContext, _: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    if not (
        is_stock(layer, [keras.layers.BatchNormalization], "_moments")
        and is_plain(inputs)
        and layer.compute_dtype == layer.variable_dtype == "float32"
        and layer.axis in (-1, inputs.shape.rank - 1)
        and mask is None
        and not tf.is_tensor(training)
        and not getattr(layer, "renorm", False)
        and isinstance(layer.epsilon, float)
        and elements(inputs) > inputs.shape[-1]
        and (is_large(elements(inputs), 2) or context.stays_on_graph())
    ):
        return NotImplemented
    width = inputs.shape[-1]
    rows = elements(inputs) // width
    if training and layer.trainable and (width == 1 or rows > _MOST_ROWS):
        return NotImplemented
    images = inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [inputs.shape[0], 1, -1, width])
    scale = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones([width])
    offset = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros([width])
    mean, variance = tf.convert_to_tensor(layer.moving_mean), tf.convert_to_tensor(layer.moving_variance)
    if training and layer.trainable:
        # The kernel adds up row after row, and its gradient trusts that mean. Near zero, the sum keeps its digits.
        centre, centred = 0.0, images
        if not _comes_from_normalisation(inputs):
            centre = tf.reduce_mean(tf.stop_gradient(images)[0], [0, 1])
            centred = tf.nn.bias_add(images, -centre)
        forward, backward = functools.partial(_forward, layer.epsilon), functools.partial(_backward, layer.epsilon)
        outputs, batch_mean, unbiased = context.with_gradient(_NAME, forward, backward, [centred, scale, offset])
        layer.moving_mean.assign(mean * layer.momentum + (centre + batch_mean) * (1.0 - layer.momentum))
        layer.moving_variance.assign(variance * layer.momentum + unbiased * ((1.0 - layer.momentum) * (1 - 1 / rows)))
    else:
        statistics = Statistics(scale, offset, mean, variance, layer.epsilon)
        if layer.trainable and graphs.is_taping():  # its gradient would need the convolution's own output
            outputs = statistics.normalise(images)
        elif (outputs := folded(context, images, statistics)) is None:
            return NotImplemented  # by itself, the fused kernel is slower than Keras's product and sum
    return outputs if images is inputs else tf.reshape(outputs, inputs.shape)


def _comes_from_normalisation(tensor: tf.Tensor) -> bool:
    """Tell whether every path to a tensor starts at a batch's normalisation, and only filters, clips and adds it."""
    pending, seen = [tensor], set()
    while pending:
        each = pending.pop()
        if not tf.is_symbolic_tensor(each):
            return False
        if each.name in seen or (each.op.type == "FusedBatchNormV3" and each.op.get_attr("is_training")):
            continue
        seen.add(each.name)
        if each.op.type == "IdentityN":
            pending.append(each.op.inputs[each.value_index])
        elif each.op.type in (*_KEEPING_THE_SCALE, *_CONVOLUTIONS):
            pending += each.op.inputs[: 2 if each.op.type == "AddV2" else 1]
        else:
            return False
    return True


def _forward(epsilon: float, x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tuple[Tensors, Tensors]:
    results = tf.raw_ops.FusedBatchNormV3(x=x, scale=scale, offset=offset, mean=[], variance=[], epsilon=epsilon)
    return results[:3], results[3:]


def _backward(epsilon: float, inputs: Tensors, saved: Tensors, upstream: Tensors) -> Tensors:
    """Return the fused kernel's gradients.

    TensorFlow's registered gradient isn't used, as its second derivative differs from that of Keras's ops.
    """
    reserved = {f"reserve_space_{number}": tensor for number, tensor in enumerate(saved, 1)}
    x, scale, _ = inputs
    return tf.raw_ops.FusedBatchNormGradV3(y_backprop=upstream[0], x=x, scale=scale, epsilon=epsilon, **reserved)[:3]


REWRITE = Rewrite(_NAME, lambda: [(keras.layers.BatchNormalization, "call")], _apply)
