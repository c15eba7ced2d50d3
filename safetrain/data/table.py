"""The user's arrays as one table of rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private.editions.behaviour import KerasBehaviour
from safetrain.data import nests
from safetrain.data.column import Column, Rows
from safetrain.data.columns import column_of, is_array
from safetrain.data.layout import NOTHING, Layout
from safetrain.data.storage import BYTES_OF_A_STRING, RAGGED_ADVICE
from safetrain.data.weights import ClassWeightColumn, ClassWeights, one_for_each_output
from safetrain.fingerprints.values import PIECE_BYTES, SAMPLE_BYTES, digest, digest_in_threads, sample_rows

_READ_WHOLE, _READ_WHOLE_IF_MAPPED = 256 << 20, 2 << 30


@dataclass(frozen=True)
class Table:
    """A range of the rows of some arrays. Splitting it copies nothing."""

    tree: nests.Tree
    leaves: Sequence[Column | None]
    rows: range
    require_unchanged: Callable[[], None] = lambda: None
    """Raises ValueError if an array is seen to have been written to."""

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        for_function: bool = False,
        behaviour: KerasBehaviour = KerasBehaviour(),
    ) -> "Table":
        """Check the arrays, and pack them as a step receives them.

        For a step function, a lone tuple is the whole batch, and tensors keep their dtype.
        """
        _refuse_sequences(x, y)
        if behaviour.takes_lists:
            x, y, sample_weight = (np.asarray(each) if _holds_values(each) else each for each in (x, y, sample_weight))
        if y is None and sample_weight is not None:
            parts = {"x": x, "y": None, "sample_weight": sample_weight}
        else:
            spread = sample_weight if behaviour.combines_weights else one_for_each_output(sample_weight, y)
            parts = {"x": x, "y": y, "sample_weight": spread}
            parts = {name: part for name, part in parts.items() if part is not None}
        columns = {
            name: column for root, part in parts.items() for name, column in _columns(part, root, for_function).items()
        }
        batch = x if len(parts) == 1 and (for_function or not isinstance(x, (tuple, list))) else tuple(parts.values())
        return cls(nests.flatten(batch, sequence=tuple)[1], list(columns.values()), range(_count_rows(columns)))

    @property
    def columns(self) -> list[Column]:
        return [leaf for leaf in self.leaves if leaf is not None]

    def layout(self, rows: int | None) -> Layout:
        return Layout(self.tree, tuple(NOTHING if leaf is None else leaf.batch_spec(rows) for leaf in self.leaves))

    def weighted(self, weights: ClassWeights) -> "Table":
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(nests.unflatten(self.tree, self.leaves))
        weights.check(y, sample_weight)
        leaves, tree = nests.flatten((x, y, ClassWeightColumn(y, sample_weight, weights)))
        return replace(self, tree=tree, leaves=leaves)

    @property
    def is_fixed(self) -> bool:
        """Whether each row is known to be the same each time that it is read."""
        return all(column.is_fixed for column in self.columns)

    def first(self, count: int) -> "Table":
        return replace(self, rows=self.rows[:count])

    def split(self, validation_split: float) -> tuple["Table", "Table"]:
        at = math.floor(len(self.rows) * (1.0 - validation_split))
        if not 0 < at < len(self.rows):
            raise ValueError(
                f"`validation_split={validation_split}` leaves no rows to {'validate' if at > 0 else 'train'} on, "
                f"out of {len(self.rows)}. Pass more data, or another share between 0 and 1."
            )
        return self.first(at), replace(self, rows=self.rows[at:])

    def fingerprint(self) -> str:
        row_bytes = sum(column.batch_spec(1).nbytes if column.spec.dense else 1024 for column in self.columns)
        specs = ", ".join(str(column.batch_spec(len(self.rows))) for column in self.columns)
        rows = sample_rows(self.rows, row_bytes)
        return f"{specs} with checksum {digest(part for column in self.columns for part in _sample(column, rows))}"

    def checksums(self) -> dict[str, str]:
        """Return a checksum of every row of each array, by name. Large ones on disk are left to `fingerprint`."""
        parts = nests.unflatten(self.tree, self.leaves)
        is_packed = isinstance(parts, tuple) and len(parts) <= 3
        found = {}
        for root, part in zip(("x", "y", "sample_weight"), parts if is_packed else [parts], strict=False):
            leaves, tree = nests.flatten(part)
            for name, column in zip(nests.leaf_names(tree, root), leaves, strict=True):
                if column is not None and (total := _checksum_of_all(column, self.rows)):
                    found[f"`{name}`"] = f"checksum {total}"
        return found

    def text_bytes(self, batch_size: int) -> int:
        """Return the total length of a batch's strings, as a sample of the rows has it."""
        texts = [each for each in self.columns if each.spec.dense and each.spec.dtype == tf.string]
        strings = sum(math.prod(size or 0 for size in each.spec.shape[1:]) for each in texts)
        return batch_size * max(0, sum(each.row_bytes for each in texts) - strings * BYTES_OF_A_STRING)

    def gather(self, rows: Rows) -> list[np.ndarray]:
        return [part for column in self.columns for part in column.gather(rows)]

    def assemble(self, parts: Sequence[Any], rows: int | None) -> list[Any]:
        """Make one batch's tensors from the parts that `gather` gave."""
        remaining = iter(parts)
        return [column.assemble([next(remaining) for _ in column.part_dtypes], rows) for column in self.columns]


def _sample(column: Column, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield what a fingerprint hashes of a column. Long text comes in pieces, which spell the list of all of it."""
    is_text = column.spec.dense and column.spec.dtype == tf.string and not column.draws_at_random
    if not is_text or (pieces := min(len(rows), len(rows) * column.row_bytes // SAMPLE_BYTES)) < 2:
        yield from column.sample(rows)
        return
    for number, some in enumerate(np.array_split(rows, pieces)):
        spelled = (
            f"{', ' if number else '['}{repr(column.sample(some)[0].tolist())[1:-1]}{']' * (number == pieces - 1)}"
        )
        yield np.frombuffer(spelled.encode(), np.uint8)


def _holds_values(value: Any) -> bool:
    """Tell whether a list holds numbers or text, at any depth, rather than arrays."""
    if not (isinstance(value, (list, tuple)) and value):
        return False
    return isinstance(value[0], (int, float, str, bytes, np.generic)) or _holds_values(value[0])


def _checksum_of_all(column: Column, rows: range) -> str | None:
    row_bytes = column.row_bytes if column.spec.dense else 1024
    most = _READ_WHOLE if column.chunk_rows else _READ_WHOLE_IF_MAPPED
    if column.is_read_by_batch or (column.spec.dense and not column.resident and row_bytes * len(rows) > most):
        return None
    step = max(1, PIECE_BYTES // row_bytes)
    pieces = (slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step))
    return digest_in_threads(part for piece in pieces for part in column.sample(piece))


def _refuse_sequences(x: Any, y: Any) -> None:
    """Raise ValueError for a list of arrays of differing lengths with a label each: those are rows, not inputs."""
    for name, value in {"x": x, "y": y}.items():
        if not isinstance(value, (list, tuple)) or not all(isinstance(row, (list, np.ndarray)) for row in value):
            continue
        if len(lengths := {len(row) for row in value if getattr(row, "ndim", 1)}) < 2:
            continue
        other = y if name == "x" else x
        are_numbers = all(isinstance(row, list) and not (row and is_array(row[0]) and np.ndim(row[0])) for row in value)
        others_rows = len(other) if isinstance(other, (list, tuple, np.ndarray)) and np.iterable(other) else None
        if are_numbers or len(lengths) > 2 or others_rows == len(value) not in lengths:
            raise ValueError(
                f"`{name}` is a list of {len(value):,} sequences of different lengths, from {min(lengths):,} to "
                f"{max(lengths):,}. If they are several inputs, each needs the same number of rows. If they are the "
                f"samples: {RAGGED_ADVICE[0].lower()}{RAGGED_ADVICE[1:]}"
            )


def _columns(nest: Any, root: str, for_function: bool) -> dict[str, Column | None]:
    leaves, tree = nests.flatten(nest)
    if strangers := [leaf for leaf in leaves if leaf is not None and not is_array(leaf)]:
        kind = type(strangers[0]).__name__
        raise ValueError(
            f"`{root}` must be an array, or a tuple, list or dict of arrays, but "
            + (f"is of type {kind}." if tree is None else f"holds a plain {kind}.")
            + f" For a list of numbers, pass np.array({root})."
        )
    names = nests.leaf_names(tree, root)
    return {
        name: None if leaf is None else column_of(leaf, name, cast=not (for_function and tf.is_tensor(leaf)))
        for name, leaf in zip(names, leaves, strict=True)
    }


def _count_rows(columns: dict[str, Column | None]) -> int:
    lengths = {name: len(column) for name, column in columns.items() if column is not None}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"`{name}` has {length:,}" for name, length in lengths.items())
        raise ValueError(
            f"Data cardinality is ambiguous: all arrays need the same number of rows, but {found}. "
            "Axis 0 must count the samples in each."
        )
    if not any(lengths.values()):
        raise ValueError("The data is empty: `x` has zero rows. Check the filter or the split that made it.")
    return max(lengths.values())
