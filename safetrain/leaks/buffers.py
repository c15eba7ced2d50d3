"""Sizes of, and messages on, the buffers of a `tf.data` pipeline. A buffer stops growing when full, so is no leak."""

import math
from typing import Any

from safetrain._private.counters import Buffer
from safetrain.memory import format_size


def element_bytes(spec: Any) -> float:
    """Return the size of a data set's element; infinite if its spec leaves that open."""
    if isinstance(spec, tuple | dict):
        return sum(map(element_bytes, spec.values() if isinstance(spec, dict) else spec))
    count = spec.shape.num_elements() if type(spec).__name__ == "TensorSpec" and spec.dtype.is_numeric else None
    return math.inf if count is None else count * spec.dtype.size + 512


def bytes_when_full(buffer: Buffer) -> float:
    """Return a full buffer's size; infinite if that is unknown."""
    return math.inf if buffer.length is None else buffer.length and buffer.length * element_bytes(buffer.element_spec)


def filling(buffer: Buffer) -> str:
    """Say that a buffer is filling, and where that will stop."""
    size = f" ({format_size(int(nbytes))})" if (nbytes := bytes_when_full(buffer)) < math.inf else ""
    end = "when its input does" if buffer.length is None else f"at {buffer.length:,} elements{size}"
    return f"A dataset's `{buffer.kind}` buffer is filling, and stops {end}"


def advice(buffer: Buffer) -> str:
    """Say that a buffer is filling, and how to make it fit."""
    if buffer.kind == "cache":
        return f"{filling(buffer)}. Cache to a file, `cache(filename)`, or before the map that makes elements large."
    return f"{filling(buffer)}. Make it smaller, or shuffle file names or indices before the map that loads them."
