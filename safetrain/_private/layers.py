"""The private names that the rewrites stand in for, or read."""

from typing import Any

import keras
import tensorflow as tf

from safetrain._private.access import Module, needed, optional

backend = Module("keras.src.backend")
network_ops = Module("tensorflow.python.ops.gen_nn_ops")

PatchTarget = tuple[Any, str]
"""A class or a module, and the name of a function in it."""


@optional(())
def in_the_back_end(name: str) -> tuple[PatchTarget, ...]:
    """Return where the layers find one of the back end's network functions, such as `gelu`."""
    module = getattr(backend.imported, "ops", backend.imported).nn  # Keras 3.12 has no `ops` there
    getattr(module, name)
    return ((module, name),)


@optional(())
def convolution_gradients() -> tuple[PatchTarget, ...]:
    """Return where the gradient of a convolution finds the ops for its images and for its filter."""
    names = "conv2d_backprop_input", "conv2d_backprop_filter"
    return tuple((network_ops.imported, name) for name in names if getattr(network_ops.imported, name))


@optional(())
def depthwise_filter_gradient() -> tuple[PatchTarget, ...]:
    """Return where the gradient of a depthwise convolution finds the op for its filter."""
    getattr(network_ops.imported, name := "depthwise_conv2d_native_backprop_filter")
    return ((network_ops.imported, name),)


def attention_masking() -> Any:
    """Return the function with which Keras's attention masks its scores, or None."""
    return next((getattr(*place) for place in in_the_back_end("_apply_masks")), None)


def logits_behind(probabilities: Any) -> Any:
    """Return what a softmax was applied to, which Keras's losses use in place of its result; or None."""
    is_softmax = tf.is_symbolic_tensor(probabilities) and probabilities.op.type == "Softmax"
    return getattr(probabilities, "_keras_logits", probabilities.op.inputs[0] if is_softmax else None)


@needed
def adam_moments(optimizer: keras.Optimizer, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index], optimizer._velocities[index]
