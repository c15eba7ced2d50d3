"""Keeps a fit's arrays as they were at its start, whatever its callbacks do to them. Keras does so by copying all."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from safetrain.data import frames
from safetrain.data.column import Column
from safetrain.data.table import Table
from safetrain.fingerprints.values import checksum
from safetrain.introspection.authorship import is_users
from safetrain.introspection.bytecode import instructions, names_in, with_inner_code
from safetrain.introspection.walk import Walk

_ALWAYS_COPIED = 16 << 20
_SAMPLE_BYTES = 256 << 10
_WRITERS = frozenset("copyto fill out inplace place put put_along_axis putmask shuffle sort update".split())  # noqa: SIM905


def shielded(data: Any, callbacks: Any, require: Callable[[int, str], None]) -> Any:
    """Return a table with copies of the small arrays, and of those that a callback may write to.

    A large array that no callback seems to write to stays where it is, and a sample of it is watched.

    Args:
        require: Raises if there is no room for so many bytes of the thing that it is told.
    """
    if not (isinstance(data, Table) and callbacks):
        return data
    written = functools.cache(lambda: list(_arrays_written_by(getattr(callbacks, "callbacks", callbacks))))
    samples = []

    def shield(column: Column | None) -> Column | None:
        if column is None or (array := column.writable) is None:
            return column
        if (nbytes := len(column) * column.row_bytes) > _ALWAYS_COPIED:
            if not any(_may_overlap(array, each) for each in written()):
                samples.append((array, _sample(array)))
                return column
            require(nbytes, "a copy of an array that a callback may change")
        return column.copied()

    leaves = list(map(shield, data.leaves))
    return dataclasses.replace(data, leaves=leaves, require_unchanged=functools.partial(_require_unchanged, samples))


def _require_unchanged(samples: list[tuple[Any, int | None]]) -> None:
    for array, then in samples:
        if _sample(array) != then:
            raise ValueError(
                f"The array of shape {array.shape} has changed during the fit, which reads it in place. Keras would "
                "go on with the values that it had at the start: for that, pass a copy. To train on changing values, "
                "use a PyDataset."
            )


def _sample(array: Any) -> int | None:
    rows = array.iloc[:: max(1, len(array) // 64)].to_numpy() if frames.is_pandas(array) else array
    return checksum(rows, most_bytes=_SAMPLE_BYTES)


def _may_overlap(array: Any, other: Any) -> bool:
    return frames.is_pandas(other) or (not frames.is_pandas(array) and np.may_share_memory(array, other))


def _arrays_written_by(callbacks: Any) -> Iterator[Any]:
    """Yield the arrays and frames within reach of each callback whose code writes into anything."""
    for callback in callbacks if isinstance(callbacks, (list, tuple)) else [callbacks]:
        values = [slot.value for slot in Walk(callback).slots.values()]
        if any(isinstance(each, types.FunctionType) and is_users(each) and _writes(each.__code__) for each in values):
            yield from (each for each in values if isinstance(each, np.ndarray) or hasattr(type(each), "iloc"))


def _writes(code: types.CodeType) -> bool:
    for each in with_inner_code(code):
        ops = list(instructions(each))
        keywords = [name for constant in each.co_consts if type(constant) is tuple for name in constant]
        if _WRITERS.intersection([*names_in(each), *keywords]) or any(op.name == "IN_PLACE" for op in ops):
            return True
        # In `holder[key] = value`, the holder is loaded two instructions before the store.
        holders = (ops[at - 2].argument for at, op in enumerate(ops) if op.name in ("STORE_SUBSCR", "STORE_SLICE"))
        if any(holder != "logs" for holder in holders):
            return True
    return False
