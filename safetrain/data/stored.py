"""A column whose rows stay in their storage, and are read in runs of neighbouring rows."""

import functools

import numpy as np

from safetrain.data.buffers import Buffers
from safetrain.data.column import Column, Rows, as_indices
from safetrain.data.dtypes import batch_dtype
from safetrain.data.layout import STACK_BYTES, LeafSpec
from safetrain.data.storage import Storage

_PIECE_BYTES = 256 << 10
_WORTH_SKIPPING = 32 << 10
_MOST_IN_A_READ = 64 << 20


class StoredColumn(Column):
    """A column that reads from another library's array."""

    def __init__(self, storage: Storage, cast: bool) -> None:
        self._storage, self._buffers = storage, Buffers()
        self._dtype = batch_dtype(storage.sample, storage.name, cast)
        self.spec = LeafSpec.of(np.empty(0, self._dtype))._replace(shape=storage.shape)
        self.chunk_rows = None if storage.reads_any_row else storage.chunk_rows
        self.is_fixed, self.is_read_by_batch = storage.is_fixed, storage.is_read_by_batch

    @property
    def row_bytes(self) -> int:
        return self._storage.row_bytes if self._dtype.hasobject else super().row_bytes

    def gather(self, rows: Rows) -> list[np.ndarray]:
        if self.is_read_by_batch:  # these very `rows`, by which the other columns find the same reading
            return [self._storage.read(rows).astype(self._dtype)]
        wanted = as_indices(rows)
        self.gather_into(batch := self.empty(len(wanted), self._buffers), wanted)
        return [batch]

    def gather_into(self, out: np.ndarray, rows: np.ndarray) -> None:
        """Read no chunk twice, and little beside these rows."""
        if self._storage.reads_any_row:
            piece = max(1, STACK_BYTES // self.row_bytes)
            for start in range(0, len(rows), piece):
                out[start : start + piece] = self._storage.read(rows[start : start + piece])
            return
        chunk, most = self._storage.chunk_rows, max(1, _MOST_IN_A_READ // self.row_bytes)
        if 0 < len(rows) <= most and (np.diff(rows) == 1).all():
            out[...] = self._storage.read(slice(int(rows[0]), int(rows[-1]) + 1))
            return
        places = np.argsort(rows, kind="stable")
        rising, run = rows[places], min(chunk * max(1, _PIECE_BYTES // (chunk * self.row_bytes)), most)
        is_far = (np.diff(rising // chunk) > 0) & (np.diff(rising) > 1 + _WORTH_SKIPPING // self.row_bytes)
        for group in np.split(places, np.flatnonzero(is_far | (np.diff(rising // run) > 0)) + 1) if len(rows) else ():
            first, last = int(rows[group[0]]), int(rows[group[-1]])
            out[group] = self._storage.read(slice(first, last + 1))[rows[group] - first]

    def sample(self, rows: Rows) -> list[np.ndarray]:
        return self._storage.before_draws(as_indices(rows)) if self.draws_at_random else self.gather(rows)

    @functools.cached_property
    def draws_at_random(self) -> bool:
        if self.is_fixed:
            return False
        some = slice(0, min(len(self), max(2, STACK_BYTES // self.row_bytes)))
        first, second = (self.gather(as_indices(some))[0] for _ in range(2))
        return not np.array_equal(first, second, equal_nan=not self._dtype.hasobject)
