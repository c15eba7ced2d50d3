"""Describes what a `PyDataset` holds, so that a checkpoint can tell it from another run's."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from safetrain.fingerprints.files import files_digest
from safetrain.fingerprints.values import SAMPLE_BYTES, checksum, sample_rows
from safetrain.introspection.keras_settings import of_constructor
from safetrain.introspection.reach import Reach
from safetrain.introspection.walk import spelled

_MOST_SUMMED = 1 << 30
_HOW_IT_IS_READ = ("workers", "use_multiprocessing", "max_queue_size")


def describe(dataset: Any) -> Iterator[tuple[str, str]]:
    """Yield its settings, arrays and files. No entry depends on the order of rows, which many shuffle at once."""
    for key, value in of_constructor(dataset).items():
        if isinstance(value, (bool, int, float)) and key not in _HOW_IT_IS_READ:
            yield spelled("", (key,)), str(value)
    for path, slot in Reach(dataset, (), into_code=True).slots.items():
        value = slot.value
        if isinstance(value, np.ndarray) or (not slot.is_outer and (slot.checksum is not None or _is_lazy(value))):
            if (described := _contents(value)) is not None:
                yield spelled("", path), described
        elif not slot.is_outer and isinstance(value, os.PathLike):
            yield spelled("", path), files_digest([os.fsencode(value)])


def _is_lazy(value: Any) -> bool:
    """Tell whether a value is a data frame, or an array on disk."""
    return hasattr(type(value), "shape") and hasattr(type(value), "__getitem__") and hasattr(type(value), "__array__")


def _contents(value: Any) -> str | None:
    if isinstance(value, str):
        return files_digest([os.fsencode(value)]) if os.path.isfile(value) else None
    if hasattr(value, "iloc"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.reshape(-1).tolist()
    if isinstance(value, (list, tuple, set, dict)):
        items = list(value.items() if isinstance(value, dict) else value)
        texts = [os.fsencode(item) for item in items if isinstance(item, (str, bytes))]
        total = sum(checksum(_without_folders(item)) or 0 for item in items)
        return f"{len(items)} items with checksum {total % 2**32:08x}, {files_digest(texts)}"
    if not getattr(value, "shape", None):
        return None
    if type(value) is np.ndarray and value.nbytes <= _MOST_SUMMED and value.flags.c_contiguous:
        words = value.reshape(-1).view(f"u{value.itemsize}" if value.itemsize <= 8 else "u1")
        return f"{list(value.shape)} with sum {words.sum(dtype='uint64'):x}"
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        return str(list(value.shape))
    rows = sample_rows(range(value.shape[0]), max(SAMPLE_BYTES // 64, np.asarray(value[:1]).nbytes))
    return f"{list(value.shape)} with checksum {checksum([np.asarray(value[int(row)]) for row in rows])}"


def _without_folders(item: Any) -> Any:
    if isinstance(item, (list, tuple)):
        return [_without_folders(each) for each in item]
    return os.path.basename(item) if isinstance(item, (str, bytes)) else item
