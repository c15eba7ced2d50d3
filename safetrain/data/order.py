"""The order in which a pass visits the rows."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from safetrain.data.column import Rows


class RunShuffle(Protocol):
    """A shuffle that keeps neighbouring rows near each other in time."""

    def order(self, rows: range, random: np.random.RandomState) -> np.ndarray: ...


class Shuffle(NamedTuple):
    """The way in which a pass is shuffled."""

    kind: bool | str = False
    """True for all rows, or "batch" for the rows within each batch."""
    seed: int = 0
    by_runs: RunShuffle | None = None
    moves_batches: bool = False
    """Whether "batch" also shuffles the order of the full batches."""


class Order:
    """The rows of each pass: a pure function of the seed and the pass, so that a resumed run finds its place."""

    def __init__(self, rows: range, batch_size: int, shuffle: Shuffle) -> None:
        self.rows, self.batch_size, self.shuffle = rows, batch_size, shuffle
        self._latest: tuple[int, np.ndarray] | None = None

    def between(self, data_pass: int, start: int, stop: int) -> Rows:
        """Return the rows at these positions of a pass. Under "batch", those must be the edges of batches."""
        if not self.shuffle.kind:
            rows = self.rows[start:stop]
            return slice(rows.start, rows.stop)
        if self.shuffle.kind == "batch":
            starts = range(start, min(stop, len(self.rows)), self.batch_size)
            return np.concatenate([self._batch(data_pass, at) for at in starts])
        return self._of_pass(data_pass, self.rows)[start:stop]

    def _batch(self, data_pass: int, at: int) -> np.ndarray:
        size, full = self.batch_size, range(len(self.rows) // self.batch_size)
        if self.shuffle.moves_batches and at // size in full:
            at = int(self._of_pass(data_pass, full)[at // size]) * size
        return self._permute(self.rows[at : at + size], data_pass, at)

    def _of_pass(self, data_pass: int, items: range) -> np.ndarray:
        latest: Any = self._latest
        if latest is None or latest[0] != data_pass:
            latest = self._latest = None  # never hold two passes' indices
            latest = self._latest = data_pass, self._permute(items, data_pass)
        return latest[1]

    def _permute(self, rows: range, *key: int) -> np.ndarray:
        # RandomState, because NumPy promises never to change its stream, and checkpoints outlive upgrades.
        random = np.random.RandomState(np.random.PCG64([self.shuffle.seed, *key]))
        if self.shuffle.by_runs:
            return self.shuffle.by_runs.order(rows, random)
        order = np.arange(rows.start, rows.stop, dtype=np.int32 if rows.stop < 2**31 else np.int64)
        random.shuffle(order)
        return order
