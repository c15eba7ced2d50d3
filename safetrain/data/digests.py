"""Short fingerprints of data, so that a checkpoint never resumes on another run's."""

import zlib
from collections.abc import Iterable

import numpy as np

SAMPLE_BYTES = 8 << 20


def sample_rows(rows: range, row_bytes: int) -> np.ndarray:
    """Return evenly spread rows that hold about `SAMPLE_BYTES`; all of them, if they are few."""
    count = min(len(rows), max(2, SAMPLE_BYTES // max(1, row_bytes)))
    return rows.start + np.arange(count) * (len(rows) - 1) // max(1, count - 1)


def digest(arrays: Iterable[np.ndarray]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes(), checksum)
    return f"{checksum:08x}"
