"""Short fingerprints of data, so that a checkpoint never resumes on another run's."""

import collections
import itertools
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

SAMPLE_BYTES = 8 << 20
_SCALARS = {type(None), bool, int, float, str, bytes}
_CONTAINERS = {list, tuple, dict, set, collections.deque}
_HANDLES = (tf.resource, tf.variant)
_MOST_DEPTH, _PIECES, _LEAST_SHARE = 16, 64, 1 << 16


def sample_rows(rows: range, row_bytes: int) -> np.ndarray:
    """Return evenly spread rows that hold about `SAMPLE_BYTES`; all of them, if they are few."""
    count = min(len(rows), max(2, SAMPLE_BYTES // max(1, row_bytes)))
    return rows.start + np.arange(count) * (len(rows) - 1) // max(1, count - 1)


def digest(arrays: Iterable[np.ndarray]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes(), checksum)
    return f"{checksum:08x}"


def checksum(value: Any, depth: int = 0, most_bytes: int = SAMPLE_BYTES) -> int | None:
    """Return a checksum of a plain value, or None for any other. Of large arrays, it covers a sample.

    Plain values are numbers, text, None, arrays, tensors, and built-in containers of these.
    """
    if type(value) in _SCALARS or isinstance(value, np.generic):
        return zlib.crc32(ascii(value).encode())
    if isinstance(value, tf.Tensor):
        return (
            None
            if tf.is_symbolic_tensor(value) or value.dtype in _HANDLES
            else checksum(np.asarray(value), depth, most_bytes)
        )
    if type(value) in (np.ndarray, np.memmap):
        flat = value.reshape(-1) if value.flags.c_contiguous else value.flat
        piece = max(1, most_bytes // _PIECES // (value.itemsize or 1))
        step = max(piece, value.size // _PIECES)
        pieces = [flat[start : start + piece] for start in range(0, value.size, step)]
        if value.dtype.hasobject:
            return checksum([item for each in pieces for item in each], depth + 1)
        return zlib.crc32(b"".join([str(value.shape).encode(), *(each.tobytes() for each in pieces)]))
    if type(value) not in _CONTAINERS or depth > _MOST_DEPTH:
        return None
    items = [*value, *value.values()] if isinstance(value, dict) else list(value)
    if set(map(type, items)) <= _SCALARS:
        return zlib.crc32(ascii(items).encode())
    share = max(_LEAST_SHARE, most_bytes // len(items))
    sums = list(
        itertools.takewhile(lambda each: each is not None, (checksum(item, depth + 1, share) for item in items))
    )
    return checksum(sums) if len(sums) == len(items) else None


def rounded_digest(array: np.ndarray) -> str:
    """Describe an array in a way that the rounding of another run, which summed in another order, leaves alone."""
    if array.dtype.kind not in "fV":  # bfloat16 is of kind V
        return f"{list(array.shape)} {checksum(array)}"
    flat = array.reshape(-1)
    sample = np.nan_to_num(flat[sample_rows(range(len(flat)), 8)].astype("float64"), posinf=1e30, neginf=-1e30)
    if array.size == 1:
        return f"{sample[0]:.6g}"
    weights = 1 + np.arange(len(sample)) * 0.618 % 1  # so that the order counts
    return f"{list(array.shape)} {weights @ np.maximum(sample, 0):.4g} {weights @ np.minimum(sample, 0):.4g}"
