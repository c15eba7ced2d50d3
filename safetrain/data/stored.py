"""A column whose rows stay in their storage. They are read in runs of neighbouring rows, through a small cache."""

import copy
import math

import numpy as np
import tensorflow as tf

from safetrain.data.block_shuffle import WINDOW_BYTES, BlockShuffle
from safetrain.data.buffers import Buffers
from safetrain.data.column import Column, Rows
from safetrain.data.dtypes import batch_dtype
from safetrain.data.layout import STACK_BYTES, LeafSpec
from safetrain.data.storage import Storage

_SMALL_BYTES = 16 << 20
_PIECE_BYTES = 256 << 10


class StoredColumn(Column):
    """A column that reads from another library's array. Only the copy that `prepared` returns caches rows."""

    def __init__(self, storage: Storage, cast: bool) -> None:
        self._storage, self._buffers = storage, Buffers()
        self._dtype = batch_dtype(storage.sample, storage.name, cast)
        self.spec = LeafSpec.of(np.empty(0, self._dtype))._replace(shape=storage.shape)
        self._row_bytes = max(1, self.batch_spec(1).nbytes)
        self._cache: _RunCache | None = None

    @property
    def chunking(self) -> tuple[int, int] | None:
        return None if self._storage.reads_any_row else (self._row_bytes, self._storage.chunk_rows)

    @property
    def held_bytes(self) -> int:
        return self._cache.rows * self._row_bytes if self._cache else 0

    def prepared(self, rows: range, order: BlockShuffle | bool) -> Column:
        if self._storage.reads_any_row:
            return self
        chunk, nbytes = self._storage.chunk_rows, len(rows) * self._row_bytes
        run = min(chunk * -(-STACK_BYTES // (chunk * self._row_bytes)), max(1, WINDOW_BYTES // self._row_bytes))
        if order is False:
            count = 2 if run * self._row_bytes <= _SMALL_BYTES else 1
        elif nbytes <= (WINDOW_BYTES if order is True else _SMALL_BYTES):
            count = len(self)
        elif order is True:
            return self
        else:
            run, count = order.run_rows, order.runs_held
        prepared = copy.copy(self)
        prepared._buffers = Buffers()
        prepared._cache = _RunCache(self._storage, self._dtype, rows, run, count)
        return prepared

    def gather(self, rows: Rows) -> list[np.ndarray]:
        wanted = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        shape = (len(wanted), *self._storage.shape[1:])
        batch = np.empty(shape, object) if self.spec.dtype == tf.string else self._buffers.empty(shape, self._dtype)
        if self._cache:
            self._cache.copy_to(batch, wanted)
        elif self._storage.reads_any_row:
            piece = max(1, STACK_BYTES // self._row_bytes)
            for start in range(0, len(wanted), piece):
                batch[start : start + piece] = self._storage.read(wanted[start : start + piece])
        else:
            self._read_scattered(batch, wanted)
        return [batch]

    def _read_scattered(self, batch: np.ndarray, rows: np.ndarray) -> None:
        """Read `rows` into `batch` without the cache: no chunk twice, and little beside those rows."""
        run = min(max(self._storage.chunk_rows, _PIECE_BYTES // self._row_bytes), WINDOW_BYTES // self._row_bytes)
        places = np.argsort(rows, kind="stable")
        for group in np.split(places, np.flatnonzero(np.diff(rows[places] // max(1, run))) + 1) if len(rows) else ():
            first, last = int(rows[group[0]]), int(rows[group[-1]])
            batch[group] = self._storage.read(slice(first, last + 1))[rows[group] - first]


class _RunCache:
    """An LRU cache of `count` runs of rows. If rows are asked for in the planned order, each run is read once."""

    def __init__(self, storage: Storage, dtype: np.dtype, rows: range, run_rows: int, count: int) -> None:
        self._storage, self._dtype, self._range = storage, dtype, rows
        self._run_rows = run_rows = max(1, min(run_rows, rows.stop))
        runs = math.ceil(rows.stop / run_rows) - rows.start // run_rows
        count, self._is_crowded = min(count, runs), 2 < count < runs
        self.rows = count * run_rows
        self._values: np.ndarray | None = None
        self._slot_of = np.full(math.ceil(rows.stop / run_rows), -1, np.int32)
        self._run_in, self._last_used = np.full(count, -1), np.full(count, -1)
        self._clock = 0

    def copy_to(self, batch: np.ndarray, rows: np.ndarray) -> None:
        if self._values is None:
            self._values = np.empty((self.rows, *self._storage.shape[1:]), self._dtype)
        # A piece this short needs few runs beyond the lanes' own, so that no run still in use is evicted.
        piece = max(1, self.rows // 40) if self._is_crowded else max(1, len(rows))
        for start in range(0, len(rows), piece):
            self._copy_piece(self._values, batch[start : start + piece], rows[start : start + piece])

    def _copy_piece(self, values: np.ndarray, batch: np.ndarray, rows: np.ndarray) -> None:
        runs, offsets = np.divmod(rows, self._run_rows)
        slots = self._slot_of[runs].astype(np.int64)
        self._clock += 1
        self._last_used[slots[slots >= 0]] = self._clock
        values.take(np.maximum(slots, 0) * self._run_rows + offsets, axis=0, out=batch, mode="clip")
        for run in np.unique(runs[slots < 0]).tolist():
            places = np.flatnonzero(runs == run)
            batch[places] = values[self._load(values, run) * self._run_rows + offsets[places]]

    def _load(self, values: np.ndarray, run: int) -> int:
        slot, origin = int(self._last_used.argmin()), run * self._run_rows
        start, stop = max(origin, self._range.start), min(origin + self._run_rows, self._range.stop)
        at = slot * self._run_rows - origin
        values[at + start : at + stop] = self._storage.read(slice(start, stop))
        if self._run_in[slot] >= 0:
            self._slot_of[self._run_in[slot]] = -1
        self._slot_of[run], self._run_in[slot], self._last_used[slot] = slot, run, self._clock
        return slot
