"""Where steps run."""

from typing import Any

import tensorflow as tf

from safetrain._private import graphs


def has_gpu() -> bool:
    """Tell whether ops go to a GPU: there is one, and no `tf.device` around this call says otherwise."""
    return bool(tf.config.list_logical_devices("GPU")) and "CPU" not in graphs.requested_device()


def moved(stack: tf.Tensor, capacity: int | None = None) -> Any:
    """Return a stack on the device, where later calls find it. Any padding is added there, and so never crosses."""
    if capacity and len(stack) < capacity:
        return tf.pad(stack, [[0, capacity - len(stack)], *[[0, 0]] * (stack.shape.rank - 1)])
    return stack if "GPU" in stack.device else tf.identity(stack)
