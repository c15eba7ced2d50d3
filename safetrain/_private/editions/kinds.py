"""Keras's classes for `isinstance`, each of which stands for that class in either edition."""

import abc
import functools
from typing import Any

import tensorflow as tf

from safetrain._private import editions


@functools.cache
def _kind(path: str, *, but: Any = ()) -> Any:
    class Kind(abc.ABC):  # noqa: B024
        @classmethod
        def __subclasshook__(cls, kind: type) -> bool:
            return issubclass(kind, editions.of(kind).classes(path)) and not issubclass(kind, but)

    Kind.__name__ = Kind.__qualname__ = path
    return Kind


def callback(*names: str) -> tuple[Any, ...]:
    return tuple(_kind(f"callbacks.{name}") for name in names)


Metric = _kind("metrics.Metric")
Layer = _kind("layers.Layer", but=Metric)  # in Keras 2 a metric is a layer, and a layer is a tf.Module
Model = _kind("Model")
Optimizer = _kind("optimizers.Optimizer")
Loss = _kind("losses.Loss")
Schedule = _kind("optimizers.schedules.LearningRateSchedule")
Regularizer = _kind("regularizers.Regularizer")
Initializer = _kind("initializers.Initializer")
Constraint = _kind("constraints.Constraint")
InputLayer = _kind("layers.InputLayer")
Normalization = _kind("layers.Normalization")
Callback = _kind("callbacks.Callback")
Sequence = _kind("utils.Sequence")
"""A Python class that gives batches by their index. Keras 3 calls it PyDataset."""


def is_module(value: Any) -> bool:
    """Tell whether something is a `tf.Module` and no part of Keras."""
    return isinstance(value, tf.Module) and not isinstance(value, (Layer, Metric))
