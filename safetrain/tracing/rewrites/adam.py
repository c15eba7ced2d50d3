"""Adam's update as one fused kernel. Keras uses twenty ops a variable, each a pass over a whole embedding."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_large, is_stock
from safetrain.variables import raw

_KINDS = (keras.optimizers.Adam, keras.optimizers.AdamW)


def _apply(context: RewriteContext, _: Any, optimizer: Any, gradient: Any, variable: Any, learning_rate: Any) -> Any:
    weights = raw(variable)
    if not (
        is_stock(optimizer, _KINDS, "assign_add", "assign_sub")
        and not optimizer.amsgrad
        and _suits_float32(optimizer.beta_1)
        and _suits_float32(optimizer.beta_2)
        and isinstance(optimizer.epsilon, float)
        and isinstance(gradient, (tf.Tensor, tf.IndexedSlices))
        and weights.dtype == gradient.dtype == tf.float32
        and (is_large(elements(weights), 8) or context.stays_on_graph())
    ):
        return NotImplemented
    first, second = map(raw, layers.adam_moments(optimizer, variable))
    for each in (weights, first, second):  # a bare handle wouldn't count among the trace's variables
        tf.compat.v1.get_default_graph().watch_variable(each)
    beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
    if isinstance(gradient, tf.IndexedSlices):
        # Keras squares the rows before it sums those of one index. The kernel then decays them, so they are scaled up.
        rows, indices = gradient.values, gradient.indices
        first.scatter_add(tf.IndexedSlices(rows * ((1 - beta_1) / beta_1), indices))
        second.scatter_add(tf.IndexedSlices(tf.square(rows) * ((1 - beta_2) / beta_2), indices))
        gradient = tf.zeros(weights.shape)
    step = tf.cast(raw(optimizer.iterations) + 1, tf.float32)
    return tf.raw_ops.ResourceApplyAdam(
        var=weights.handle,
        m=first.handle,
        v=second.handle,
        beta1_power=tf.pow(beta_1, step),
        beta2_power=tf.pow(beta_2, step),
        lr=tf.cast(learning_rate, tf.float32),
        beta1=beta_1,
        beta2=beta_2,
        epsilon=optimizer.epsilon,
        grad=gradient,
    )


def _suits_float32(beta: Any) -> bool:
    """Tell whether `1 - beta` is about the same in float32, as the kernel has it, as in Keras's float64."""
    return isinstance(beta, float) and 0 < beta < 1 and abs((1 - float(np.float32(beta))) / (1 - beta) - 1) < 2e-5


REWRITE = Rewrite("Adam", lambda: [(keras.optimizers.Adam, "update_step")], _apply, is_checked_last=True)
