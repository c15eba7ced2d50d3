"""Short fingerprints of data, so that a checkpoint never resumes on another run's."""

import collections
import datetime
import itertools
import marshal
import math
import os
import pathlib
import sys
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

SAMPLE_BYTES, PIECE_BYTES = 8 << 20, 4 << 20
_SCALARS = {type(None), bool, int, float, str, bytes}
_CONTAINERS = {list, tuple, dict, set, collections.deque}
_SPELLED_OUT = {datetime.datetime, datetime.timedelta, type(pathlib.Path())}
_HANDLES = (tf.resource, tf.variant)
_MOST_DEPTH, _PIECES, _LEAST_SHARE, _THREADS = 16, 64, 1 << 16, 2
_ROUNDING = 1e-5


def sample_rows(rows: range, row_bytes: int) -> np.ndarray:
    """Return evenly spread rows that hold about `SAMPLE_BYTES`; all of them, if they are few."""
    count = min(len(rows), max(2, SAMPLE_BYTES // max(1, row_bytes)))
    return rows.start + np.arange(count) * (len(rows) - 1) // max(1, count - 1)


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Return a checksum of a few small arrays."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(_bytes_of(array), checksum)
    return f"{checksum:08x}"


def digest_in_threads(pieces: Iterable[np.ndarray]) -> str:
    """Return a checksum of any number of arrays. Other threads take it while this one fetches the next."""
    sums: list[int] = []
    pending: collections.deque[Future[int]] = collections.deque()
    with ThreadPoolExecutor(_THREADS, "safetrain-checksum") as pool:
        for piece in pieces:
            pending.append(pool.submit(zlib.crc32, _bytes_of(piece)))
            if len(pending) > _THREADS:
                sums.append(pending.popleft().result())
    return digest([np.array([*sums, *(each.result() for each in pending)], "uint32")])


def checksum(value: Any, most_bytes: float = math.inf, depth: int = 0) -> int | None:
    """Return a checksum of a plain value, or None for any other. Of arrays beyond `most_bytes`, it covers a sample.

    Plain values are numbers, text, None, arrays, tensors, and built-in containers of these.
    """
    if type(value) is bytes and len(value) > PIECE_BYTES:
        return zlib.crc32(value)
    if type(value) in _SCALARS or isinstance(value, np.generic) or type(value) in _SPELLED_OUT:
        return zlib.crc32(ascii(value).encode())
    if isinstance(value, tf.Tensor):
        has_a_value = not tf.is_symbolic_tensor(value) and value.dtype not in _HANDLES
        return checksum(np.asarray(value), most_bytes, depth) if has_a_value else None
    if type(value) in (np.ndarray, np.memmap):
        return _of_array(value, most_bytes, depth)
    if not (type(value) in _CONTAINERS or is_named_tuple(value)) or depth > _MOST_DEPTH:
        return None
    items = [*value, *value.values()] if isinstance(value, dict) else value if type(value) is list else list(value)
    rows = items if set(map(type, items)) <= {list, tuple} else [items]
    if set(map(type, itertools.chain.from_iterable(rows))) <= _SCALARS and not isinstance(value, set):
        return _of_flat(items, sum(map(sys.getsizeof, itertools.chain.from_iterable(rows))))
    share, sums = max(_LEAST_SHARE, most_bytes / max(1, len(items))), []
    for item in items:
        if (each := checksum(item, share, depth + 1)) is None:
            return None
        sums.append(each)
    return checksum(sorted(sums) if isinstance(value, set) else sums)


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_fields")


def unordered_digest(tables: Sequence[np.ndarray]) -> str:
    """Return a checksum of arrays of one length that the order of their rows leaves alone, if all share that order.

    A text that has a folder counts by its last name, since a job's files may move.
    """
    step = max(1, PIECE_BYTES // max(8, *(each[:1].nbytes for each in tables)))
    total = 0
    with tf.device("CPU:0"):
        for start in range(0, len(tables[0]), step):
            rows = np.hstack([_row_hashes(each[start : start + step]) for each in tables])
            total += int(_row_hashes(rows).view("uint64").sum())
    return f"{total % 2**64:016x}"


def sketch(array: np.ndarray) -> list[float]:
    """Return a few numbers that rounding in the array hardly moves, and any other change does. See `is_near`."""
    flat = np.nan_to_num(array.reshape(-1).astype("float64"), posinf=1e30, neginf=-1e30)
    weights = np.cos(np.outer([1.0, 2.3, 5.9], np.arange(1, len(flat) + 1) ** 1.5))
    return [float(np.linalg.norm(flat) + math.sqrt(len(flat)) / 10), *(weights @ flat).tolist()]


def is_near(first: Sequence[float], second: Sequence[float]) -> bool:
    """Tell whether two sketches are of one array, as when statistics were summed in another order."""
    return all(abs(one - other) <= _ROUNDING * first[0] for one, other in zip(first, second, strict=True))


def _of_flat(items: list[Any], size: int) -> int:
    """Return a checksum of a list that marshal can write. It may be a large leak, so it is never copied whole."""
    step = max(1, len(items) * PIECE_BYTES // max(1, size))
    total = zlib.crc32(header := b"[" + len(items).to_bytes(4, "little"))
    for start in range(0, len(items), step):
        # A version that writes no references, and so equal values alike.
        total = zlib.crc32(memoryview(marshal.dumps(items[start : start + step], 2))[len(header) :], total)
    return total


def _of_array(array: np.ndarray, most_bytes: float, depth: int) -> int | None:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    if array.nbytes <= most_bytes:
        piece = step = max(1, PIECE_BYTES // (array.itemsize or 1))
    else:
        piece = max(1, int(min(most_bytes, SAMPLE_BYTES)) // _PIECES // (array.itemsize or 1))
        step = max(piece, array.size // _PIECES)
    pieces = (flat[start : start + piece] for start in range(0, array.size, step))
    if array.dtype.hasobject:
        return checksum([item for each in pieces for item in each], most_bytes, depth + 1)
    total = zlib.crc32(str(array.shape).encode())
    for each in pieces:
        total = zlib.crc32(_bytes_of(each), total)
    return total


def _bytes_of(array: np.ndarray) -> Any:
    if array.dtype.hasobject:
        return repr(array.tolist()).encode()
    return np.ascontiguousarray(array).reshape(-1).view("uint8") if array.nbytes else b""


def _row_hashes(rows: np.ndarray) -> np.ndarray:
    """Return eight bytes for each row."""
    if rows.dtype.kind in "OSU":
        sums = [checksum(_without_folders(row)) or 0 for row in rows.tolist()]
        return np.array(sums, "uint64")[:, None].view("uint8")
    return tf.fingerprint(np.frombuffer(_bytes_of(rows), "uint8").reshape(len(rows), -1)).numpy()


def _without_folders(item: Any) -> Any:
    if isinstance(item, (list, tuple)):
        return [_without_folders(each) for each in item]
    if isinstance(item, os.PathLike) or (isinstance(item, (str, bytes)) and _is_a_file_name(os.fsdecode(item))):
        return os.path.basename(item)
    return item


def _is_a_file_name(text: str) -> bool:
    return os.sep in text and (" " not in text or os.path.exists(text))
