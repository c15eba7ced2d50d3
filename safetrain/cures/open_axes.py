"""Shows whether the user's code has looked at an axis that a trace leaves open.

It would have seen None where an exact trace shows a size. Libraries are written to compute the same with either.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from safetrain._private import autograph
from safetrain.introspection.authorship import is_users

_SHOW_NO_SIZE = ("rank", "ndims", "__len__", "__bool__")


class OpenAxisWatch:
    """A watch on what libraries return to the user's code in this thread. It needs Python's profiling hook."""

    def __init__(self, own_packages: frozenset[str]) -> None:
        self._packages = own_packages
        self.was_seen = False
        self.gave_a_tensor = False
        """Whether the user's code got a tensor for a size, where an exact trace gives it an int."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            self.was_seen = True
            yield
            return
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, result: Any) -> None:
        if event != "return":
            return
        if _has_an_open_size(result) or _looks_into_an_open_shape(frame, result):
            self.was_seen |= self._returns_to_the_user(frame)
        elif frame.f_code.co_name == "shape" and type(result) is tuple:  # as `keras.ops.shape` does
            self.gave_a_tensor |= any(map(tf.is_tensor, result)) and self._returns_to_the_user(frame)

    def _returns_to_the_user(self, frame: FrameType) -> bool:
        receiver = frame.f_back
        while receiver is not None and autograph.is_its_own(receiver):
            receiver = receiver.f_back
        return receiver is not None and (autograph.is_generated(receiver.f_code) or is_users(receiver, self._packages))


def _has_an_open_size(result: Any) -> bool:
    """Tell whether a value is a shape as a tuple or a list, with None in it."""
    if type(result) not in (tuple, list) or not any(each is None for each in result):
        return False
    return all(each is None or type(each) is int for each in result)


def _looks_into_an_open_shape(frame: FrameType, result: Any) -> bool:
    code = frame.f_code
    if code.co_filename != tf.TensorShape.__len__.__code__.co_filename or code.co_name in _SHOW_NO_SIZE:
        return False
    shape = frame.f_locals.get("self")
    if not isinstance(shape, tf.TensorShape) or code.co_name == "__init__" or shape.is_fully_defined():
        return False
    return not (code.co_name == "__getitem__" and isinstance(result, (int, tf.TensorShape)))
