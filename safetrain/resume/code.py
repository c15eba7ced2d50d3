"""The entries for the user's code that a run may call, and for the values which that code reads."""

import collections
import datetime
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.fingerprints.files import thorough_files_digest
from safetrain.fingerprints.values import SAMPLE_BYTES, checksum, sample_rows, unordered_digest
from safetrain.introspection.bytecode import listing
from safetrain.introspection.uses import Uses, is_array_like
from safetrain.introspection.walk import VARIABLES
from safetrain.resume.entries import A_NAME, Entries, add, spelled
from safetrain.resume.texts import WAYS_TO_WRITE, Texts
from safetrain.variables import raw, view

CODE = "code in "
PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"
"""Code can be compared only within one release of Python."""

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "default_timer")
_YEAR, _READ_WHOLE, _MOST_SHOWN = 365 * 86400, 256 << 20, 8


def describe(uses: Uses, tracked: Collection[int]) -> Entries:
    """Describe what was followed. The variables whose ids are `tracked` are described elsewhere."""
    entries = _of_functions(uses)
    for name, value in uses.values:
        if (text := _of_value(value, uses, tracked)) is not None:
            add(entries, f"`{name}`", text)
    return entries


def first_values(uses: Uses, tracked: Collection[int]) -> Entries:
    """Describe the variables that hold settings, such as a loss's weight. No trace shows their values."""
    variables = [(name, each) for name, each in uses.values if isinstance(each, VARIABLES)]
    return {f"`{name}`": text for name, each in variables if (text := _of_value(each, uses, tracked))}


def describe_data(uses: Uses) -> tuple[Entries, int | None]:
    """Describe code that makes batches. Many shuffle their rows at once, so the order of those comes apart."""
    entries, tables, order = _of_functions(uses), collections.defaultdict(list), []
    folders = [os.fsencode(each) for _, each in uses.values if isinstance(each, (str, os.PathLike))]
    folders = [each for each in [*folders, *map(os.fsencode, sorted(uses.texts))] if _is_a_folder(each)]
    for name, value in uses.values:
        if isinstance(value, dict) and id(value) in uses.filled:  # a cache, which holds whatever has been read
            continue
        if (rows := _rows(value)) is not None:
            order.append(checksum(rows))
            if not _is_a_permutation(rows):
                tables[len(rows)].append(rows)
            text = f"{len(rows):,} rows with checksum {unordered_digest([rows])}, {_files(rows, folders)}"
        elif isinstance(value, (str, os.PathLike)) and uses.texts.isdisjoint(WAYS_TO_WRITE) and os.path.isfile(value):
            text = thorough_files_digest([os.fsencode(value)])
        else:
            text = _of_value(value, uses, ()) or ""
        if text:
            add(entries, f"`{name}`", text)
    for count, together in tables.items():
        if len(together) > 1:
            entries[f"pairing of {count:,} rows"] = f"checksum {unordered_digest(together)}"
    return entries | Texts(uses, with_rows=False).computed_with(), checksum(order)


def _of_functions(uses: Uses) -> Entries:
    entries: Entries = {}
    for name, code in uses.functions:
        add(entries, f"{CODE}`{name}`", f"checksum {_of_code(code)}")
    return entries


def _of_code(code: CodeType) -> int | None:
    def constant(value: Any) -> Any:
        if isinstance(value, (tuple, list, frozenset)):
            return (sorted if isinstance(value, frozenset) else list)(str(constant(each)) for each in value)
        if isinstance(value, CodeType):
            return _of_code(value)
        return spelled(value) or repr(value)

    return checksum([[name, constant(argument)] for name, argument in listing(code)])


def _of_value(value: Any, uses: Uses, tracked: Collection[int]) -> str | None:
    if isinstance(value, VARIABLES):
        is_a_setting = id(raw(value)) not in tracked and tuple(value.shape) == () and _is_round(view(value).item())
        return spelled(view(value).item()) if is_a_setting else None
    if isinstance(value, datetime.date) or _is_a_time(value, uses):
        return "a time"
    if (text := spelled(value)) is not None:
        return text if len(text) <= 64 else f"a text with checksum {checksum(text)}"
    if (
        isinstance(value, (list, tuple))
        and len(value) <= _MOST_SHOWN
        and None not in (items := list(map(spelled, value)))
    ):
        return f"[{', '.join(map(str, items))}]"
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = {
            key: A_NAME if isinstance(each, (str, os.PathLike)) and spelled(each) == A_NAME else each
            for key, each in sorted(value.items())
        }
    if is_array_like(value) or isinstance(value, np.memmap):
        value = _in_memory(value)
    return f"values with checksum {checksum(value)}" if checksum(value, 0) is not None else type(value).__name__


def _is_round(number: Any) -> bool:
    """Tell whether a number looks typed, and not drawn."""
    return not isinstance(number, float) or abs(float(f"{number:.4g}") - number) <= 1e-7 * abs(number)


def _is_a_time(value: Any, uses: Uses) -> bool:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return False
    reads_a_clock = not uses.names.isdisjoint(_CLOCKS)
    return abs(value - time.time()) < _YEAR or (reads_a_clock and value > 1 and value != round(value, 4))


def _rows(value: Any) -> np.ndarray | None:
    """Return a collection as an array with a row for each item, or None for anything else."""
    if isinstance(value, (list, tuple, set, Mapping)) and len(value) > 1:
        items = list(value.items() if isinstance(value, Mapping) else value)
        return np.fromiter(items, object, len(items))
    if is_array_like(value) or isinstance(value, np.ndarray) or (isinstance(value, tf.Tensor) and checksum(value, 0)):
        rows = _in_memory(value)
        return rows if rows.ndim and rows.size else None
    return None


def _in_memory(value: Any) -> np.ndarray:
    """Return an array as NumPy's; of a large one on disk, evenly spread rows."""
    if type(value) is np.ndarray or isinstance(value, tf.Tensor) or hasattr(value, "to_numpy") or not value.shape:
        return np.asarray(value)
    row_bytes = np.asarray(value[:1]).nbytes
    if row_bytes * value.shape[0] <= _READ_WHOLE:
        return np.asarray(value)
    rows = sample_rows(range(value.shape[0]), max(SAMPLE_BYTES // 64, row_bytes))
    return np.array([np.asarray(value[int(row)]) for row in rows])


def _is_a_permutation(rows: np.ndarray) -> bool:
    is_whole = rows.ndim == 1 and (rows.dtype.kind in "iu" or all(type(each) is int for each in rows[:8]))
    return is_whole and checksum(rows, 0) is not None and set(rows.tolist()) == set(range(len(rows)))


def _is_a_folder(text: bytes) -> bool:
    return b"\0" not in text and len(text) < 4096 and os.path.isdir(os.path.dirname(text) or text)


def _files(rows: np.ndarray, folders: list[bytes]) -> str:
    return thorough_files_digest(list(_texts(rows.tolist())) if rows.dtype.kind in "OSU" else [], folders)


def _texts(items: Any) -> Iterator[bytes]:
    for item in items:
        if isinstance(item, (str, bytes, os.PathLike)):
            yield os.fsencode(item)
        elif isinstance(item, (list, tuple)):
            yield from _texts(item)
