"""Takes a call's arguments, or its result, apart into tensors and a hashable form, and puts them together again."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain.introspection.lookups import Identity

Form = tuple[Any, ...]
"""A kind of value, followed by what else is needed to make it again."""

LOGITS, MASK = "_keras_logits", "_keras_mask"
"""The tensors that Keras hangs on a tensor. A cross-entropy reads the first, and the next layer the second."""

_CONSTANTS = (type(None), bool, int, float, str)


class Unsupported(Exception):
    """The sign of a value that a trace can't stand for."""


class Parts:
    """The tensors and the variables of some values. A tensor that comes twice stands once."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.variables: list[Any] = []
        self.visible: set[int] = set()
        """The positions of the tensors that don't merely hang on another."""
        self._positions: dict[int, int] = {}

    def form_of(self, value: Any, *, takes_arrays: bool = False) -> Form:
        """Add a value's tensors, and return its form.

        Raises:
            Unsupported: For anything but tensors, variables, constants, and plain lists, tuples and dicts of them.
        """
        kind = type(value)
        if isinstance(value, tf.Tensor) or (takes_arrays and kind is np.ndarray and value.dtype.kind in "biuf"):
            hidden = [(name, getattr(value, name, None)) for name in (LOGITS, MASK)]
            self.visible.add(position := self.position_of(value))
            named = tuple((name, self.position_of(each)) for name, each in hidden if each is not None)
            return tf.Tensor, position, value.dtype, value.shape, named
        if kind in (list, tuple):
            return kind, *[self.form_of(each, takes_arrays=takes_arrays) for each in value]
        if kind is dict:
            return kind, *[(key, self.form_of(each, takes_arrays=takes_arrays)) for key, each in value.items()]
        if kind in _CONSTANTS:
            return object, value, repr(value)  # which tells 1 from 1.0 and True
        if isinstance(value, (keras.Variable, tf.Variable)):
            self.variables.append(value)
            return Identity, Identity(value), id(getattr(value, "constraint", None))
        if kind is tf.IndexedSlices:
            return kind, *map(self.form_of, (value.values, value.indices, value.dense_shape))
        raise Unsupported(f"a {kind.__name__}")

    def position_of(self, tensor: Any) -> int:
        if (position := self._positions.setdefault(id(tensor), len(self.tensors))) == len(self.tensors):
            if not isinstance(tensor, (tf.Tensor, np.ndarray)):
                raise Unsupported(f"a {type(tensor).__name__}")
            self.tensors.append(tensor)
        return position


def assemble(form: Form, tensors: Sequence[tf.Tensor]) -> Any:
    """Return the value that has this form, and these tensors."""
    kind, *parts = form
    if kind is tf.Tensor:
        tensor = tensors[parts[0]]
        for name, position in parts[-1]:
            setattr(tensor, name, tensors[position])
        return tensor
    if kind is dict:
        return {key: assemble(each, tensors) for key, each in parts}
    if kind in (object, Identity):
        return parts[0] if kind is object else parts[0].value
    values = [assemble(each, tensors) for each in parts]
    return kind(*values) if kind is tf.IndexedSlices else kind(values)
