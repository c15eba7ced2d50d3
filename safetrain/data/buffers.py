"""Memory for gathered batches, used again once TensorFlow has let go of it."""

import collections
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

# TensorFlow adopts a NumPy buffer with this alignment, and copies any other.
_ALIGNMENT = 64
_WORTH_KEEPING = 1 << 20


class Buffers:
    """A pool of memory for large arrays.

    Left to malloc, large freed batches pile up in the arena of each thread that has gathered.
    """

    def __init__(self) -> None:
        self._free: collections.deque[bytearray] = collections.deque(maxlen=2)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
        """Return an uninitialised array that TensorFlow can adopt without a copy."""
        nbytes = math.prod(shape) * dtype.itemsize
        raw = self._lend(nbytes + _ALIGNMENT) if nbytes >= _WORTH_KEEPING else np.empty(nbytes + _ALIGNMENT, np.uint8)
        return _aligned(raw, shape, dtype)

    def _lend(self, nbytes: int) -> np.ndarray:
        try:
            memory = self._free.pop()
        except IndexError:
            memory = bytearray()
        if len(memory) < nbytes:
            memory = bytearray(nbytes)
        # Every view of this array keeps it alive, so its end means that nothing reads the memory any more.
        array = np.frombuffer(memory, np.uint8)
        weakref.finalize(array, self._free.append, memory).atexit = False
        return array


def padded(stack: np.ndarray, capacity: int) -> np.ndarray:
    """Return a copy of a stack, padded to `capacity` batches. No step reads the padding, so it takes no memory."""
    shape = (capacity, *stack.shape[1:])
    if stack.dtype.hasobject:
        return np.resize(stack, shape)
    longer = _aligned(np.empty(math.prod(shape) * stack.itemsize + _ALIGNMENT, np.uint8), shape, stack.dtype)
    longer[: len(stack)] = stack
    return longer


def _aligned(raw: np.ndarray, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    offset = -raw.ctypes.data % _ALIGNMENT
    return raw[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
