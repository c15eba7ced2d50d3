"""The device on which a step runs."""

from typing import Any, NamedTuple

import tensorflow as tf

from safetrain import metal
from safetrain._private import graphs


class Device(NamedTuple):
    """The kind of device that ops go to. A step reads it once, and the rules that depend on it ask the step."""

    is_gpu: bool = False
    is_metal: bool = False
    """Whether Apple's plugin is in use. It has no XLA, and its GPU shares the host's memory."""

    @classmethod
    def current(cls) -> "Device":
        """Return this thread's device: a GPU if there is one, unless a `tf.device` scope says otherwise."""
        is_gpu = bool(tf.config.list_logical_devices("GPU")) and "CPU" not in graphs.requested_device()
        return cls(is_gpu, metal.active())

    @property
    def has_own_memory(self) -> bool:
        return self.is_gpu and not self.is_metal


def on_the_gpu(stack: tf.Tensor, capacity: int | None = None) -> Any:
    """Return a stack of batches on the GPU. Any padding to `capacity` is added there, and so never crosses."""
    if capacity and len(stack) < capacity:
        return tf.pad(stack, [[0, capacity - len(stack)], *[[0, 0]] * (stack.shape.rank - 1)])
    return stack if "GPU" in stack.device else tf.identity(stack)
