"""Reads a table's batches in an order. Chunked columns are read ahead, a window of the order at a time."""

import math

import numpy as np

from safetrain.data.buffers import Buffers
from safetrain.data.column import Column, Rows, as_indices
from safetrain.data.layout import STACK_BYTES
from safetrain.data.order import Order
from safetrain.data.shares import Sharing
from safetrain.data.table import Table

# Data up to this size is one window. Of larger data two windows are held, each of half to all of this size.
HELD_BYTES = 64 << 20
_RUNS_IN_A_WINDOW = 32
_LEAST_RUN_BYTES = 256 << 10
_SMALL_COLUMN_BYTES = 16 << 20


def run_rows(column: Column) -> int:
    """Return how many neighbouring rows of a chunked column are worth a read: whole chunks, and enough of them."""
    chunk = column.chunk_rows or 1
    return chunk * math.ceil(_LEAST_RUN_BYTES / (chunk * column.row_bytes))


def window_rows(table: Table) -> int:
    """Return the rows in a window of a shuffled table."""
    chunked = [column for column in table.columns if column.chunk_rows]
    row_bytes, run = sum(each.row_bytes for each in chunked), run_rows(max(chunked, key=lambda each: each.row_bytes))
    if len(table.rows) * row_bytes <= HELD_BYTES:
        return len(table.rows)
    most = max(1, min(max(HELD_BYTES // 2 // row_bytes, _RUNS_IN_A_WINDOW * run), HELD_BYTES // row_bytes))
    return math.ceil(len(table.rows) / math.ceil(len(table.rows) / most))  # a short last one would mix few runs


class Reader:
    """One thread's reader of a table's batches."""

    def __init__(self, table: Table, order: Order, sharing: Sharing | None = None) -> None:
        self._table, self._order, self._sharing = table, order, sharing
        self._windows = [_Windows(column, table, order) if column.chunk_rows else None for column in table.columns]

    @property
    def held_bytes(self) -> int:
        return sum(each.held_bytes for each in self._windows if each)

    def read(self, data_pass: int, first: int, count: int) -> list[np.ndarray]:
        """Return the components of `count` batches, each joined along its rows."""
        if count > 1 and any(column.is_read_by_batch for column in self._table.columns):
            batches = [self.read(data_pass, number, 1) for number in range(first, first + count)]
            return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
        size = self._order.batch_size
        span = slice(first * size, min((first + count) * size, len(self._table.rows)))
        rows, positions = (
            self._own(each, count) for each in (self._order.between(data_pass, span.start, span.stop), span)
        )
        parts = []
        for column, windows in zip(self._table.columns, self._windows, strict=True):
            parts += [windows.gather(data_pass, positions, rows)] if windows else column.gather(rows)
        return parts

    def _own(self, rows: Rows, batches: int) -> Rows:
        return self._sharing.own_rows(rows, batches) if self._sharing else rows


class _Windows:
    """The present window of one column, and the next, which is filled as the present one is used up."""

    def __init__(self, column: Column, table: Table, order: Order) -> None:
        self._column, self._order, self._offset = column, order, 0
        rows, kind, chunk = len(table.rows), order.shuffle.kind, column.chunk_rows or 1
        if kind is True or order.shuffle.moves_batches:
            self._size = rows if rows * column.row_bytes <= _SMALL_COLUMN_BYTES else window_rows(table)
        else:
            whole_chunks = chunk * math.ceil(STACK_BYTES / (chunk * column.row_bytes))
            self._size = min(whole_chunks, max(1, HELD_BYTES // column.row_bytes))
        if kind == "batch":
            self._size = math.ceil(self._size / order.batch_size) * order.batch_size
        elif not kind:
            self._offset = table.rows.start % self._size
        self._count = math.ceil((rows + self._offset) / self._size)
        self.held_bytes = min(rows, 2 * self._size) * column.row_bytes
        self._held: dict[tuple[int, int], _Window] = {}
        self._for_windows, self._for_batches = Buffers(), Buffers()

    def gather(self, data_pass: int, positions: Rows, rows: Rows) -> np.ndarray:
        """Return the rows that stand at these rising positions of a pass."""
        if self._count == 1 and self._column.is_fixed:
            data_pass = 0  # every pass has the same rows, and they stay as they are
        numbers, offsets = np.divmod(as_indices(positions) + self._offset, self._size)
        wanted, batch = as_indices(rows), self._column.empty(len(numbers), self._for_batches)
        for number in range(numbers[0], numbers[-1] + 1):
            self._held = {
                key: each for key, each in self._held.items() if key[0] == data_pass and 0 <= key[1] - number <= 1
            }
            some = slice(*np.searchsorted(numbers, [number, number + 1]))
            self._window(data_pass, number).take(wanted[some], batch[some])
        if (following := int(numbers[-1]) + 1) < self._count:
            self._window(data_pass, following).fill((offsets[-1] + 1) / self._size)
        return batch

    def _window(self, data_pass: int, number: int) -> "_Window":
        if (data_pass, number) not in self._held:
            start, stop = max(0, number * self._size - self._offset), (number + 1) * self._size - self._offset
            rows = self._order.between(data_pass, start, stop) if self._count > 1 else self._order.rows
            self._held[data_pass, number] = _Window(self._column, np.sort(as_indices(rows)), self._for_windows)
        return self._held[data_pass, number]


class _Window:
    """Some rows of a column, which are read in their own order, so that no chunk is read twice."""

    def __init__(self, column: Column, rows: np.ndarray, buffers: Buffers) -> None:
        self._column, self._rows, self._values = column, rows, column.empty(len(rows), buffers)
        self._ends = np.append(np.flatnonzero(np.diff(rows // run_rows(column))) + 1, len(rows))
        self._filled = self._runs_read = 0

    def fill(self, share: float) -> None:
        """Read on, until this share of the rows is there."""
        while self._filled < share * len(self._rows):
            some = slice(self._filled, int(self._ends[self._runs_read]))
            self._column.gather_into(self._values[some], self._rows[some])
            self._filled, self._runs_read = some.stop, self._runs_read + 1

    def take(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.fill(1)
        self._values.take(np.searchsorted(self._rows, rows.astype(self._rows.dtype)), axis=0, out=out, mode="clip")
