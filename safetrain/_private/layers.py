"""The private names that the rewrites stand in for, or read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from safetrain._private.access import Module, needed, optional

backend = Module("keras.src.backend")
random_ops = Module("keras.src.backend.tensorflow.random")
network_ops = Module("tensorflow.python.ops.gen_nn_ops")

PatchTarget = tuple[Any, str]
"""A class or a module, and the name of a function in it."""


@optional(())
def in_the_back_end(name: str, part: str = "nn") -> tuple[PatchTarget, ...]:
    """Return where the layers find one of the back end's functions, such as `gelu`."""
    module = getattr(getattr(backend.imported, "ops", backend.imported), part)  # Keras 3.12 has no `ops` there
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


@optional(())
def attention_of_a_layer() -> tuple[PatchTarget, ...]:
    """Return where MultiHeadAttention finds all that it does between its projections."""
    getattr(keras.layers.MultiHeadAttention, name := "_compute_attention")
    return ((keras.layers.MultiHeadAttention, name),) if random_ops._cast_seed else ()


@optional(())
def call_of_attention() -> tuple[PatchTarget, ...]:
    """Return where MultiHeadAttention's `call` is, if that still has the parts that `AttentionAround` replaces."""
    return ((keras.layers.MultiHeadAttention, "call"),) if attention_of_a_layer() else ()


class InsideAttention(NamedTuple):
    softmax: keras.Layer
    dropout: keras.Layer
    scale: float
    is_complete: bool
    """Whether the layer has no sublayer but those two and its four projections. A gate is one."""


@optional(None)
def inside_attention(layer: Any) -> InsideAttention | None:
    """Return the parts of a MultiHeadAttention that attends along the second axis alone."""
    if tuple(layer._attention_axes) != (1,) or layer._flash_attention or layer._dropout != layer._dropout_layer.rate:
        return None
    return InsideAttention(layer._softmax, layer._dropout_layer, layer._inverse_sqrt_key_dim, len(layer._layers) == 6)


class AttentionAround:
    """A stand-in for a MultiHeadAttention in its own `call`, which leaves all but the masks to a function.

    Args:
        attend: From the query, the key, the value and their joined mask to the layer's output.
    """

    def __init__(self, layer: Any, attend: Callable[..., tf.Tensor]) -> None:
        self._layer, self._attend = layer, attend
        self._query_dense = self._key_dense = self._value_dense = self._output_dense = lambda x: x

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def _compute_attention(self, query: Any, key: Any, value: Any, mask: Any, *_: Any) -> tuple[tf.Tensor, None]:
        return self._attend(query, key, value, mask), None


@needed
def next_seed(dropout: keras.layers.Dropout) -> tf.Tensor:
    """Draw the seed of a Dropout layer's next mask, as its `call` does."""
    return random_ops._cast_seed(dropout.seed_generator.next())


def logits_behind(probabilities: Any) -> Any:
    """Return what a softmax was applied to, which Keras's losses use in place of its result; or None."""
    is_softmax = tf.is_symbolic_tensor(probabilities) and probabilities.op.type == "Softmax"
    return getattr(probabilities, "_keras_logits", probabilities.op.inputs[0] if is_softmax else None)


@needed
def adam_moments(optimizer: keras.Optimizer, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index], optimizer._velocities[index]
