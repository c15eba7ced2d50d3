"""A block shuffle, for data that is cheap to read only in runs of neighbouring rows, as chunked files are.

The rows are cut into equal ranges, the lanes, and the shuffle interleaves them evenly. So a file that is sorted by
class gives each batch the mix of the whole. A lane visits its runs in a random order, and one at a time is in memory.
"""

import itertools
from typing import NamedTuple

import numpy as np

_MIB = 1 << 20
# Data up to this size is cached whole and shuffled row by row. Of larger data, one to two times this much is cached.
WINDOW_BYTES = 64 * _MIB
_LEAST_LANES, _MOST_LANES = 16, 1024
_ENOUGH_LANES = 32
_LEAST_RUN_BYTES = _MIB // 4
# Rows change places within stretches of this share of a run, so few lanes need two runs at once.
_STRETCHES_A_RUN = 32
# A run that is used up shows as such only when its lane has moved on by some rows.
_SPARE_ROWS = 3


class BlockShuffle(NamedTuple):
    """A block shuffle's number of lanes and rows in a run. Checkpoints store both, so `order` must never change."""

    lanes: int
    run_rows: int

    @classmethod
    def of(cls, rows: int, row_bytes: int, chunk_rows: int) -> "BlockShuffle | None":
        """Plan the shuffle. Return None if all rows fit in the cache, or if each is large enough to be read alone."""
        if rows * row_bytes <= WINDOW_BYTES:
            return None
        run = chunk_rows * -(-_LEAST_RUN_BYTES // (chunk_rows * row_bytes))
        # Mixing comes before speed: a chunk that is too large is read once for each of its runs.
        run = -(-run // -(-run * row_bytes * _LEAST_LANES // (2 * WINDOW_BYTES)))
        fitting = WINDOW_BYTES // ((run + _SPARE_ROWS) * row_bytes)
        lanes = max(_LEAST_LANES, min(max(fitting, min(2 * fitting, _ENOUGH_LANES)), _MOST_LANES))
        return cls(min(lanes, rows), run) if run > 1 else None

    @property
    def runs_held(self) -> int:
        """How many runs a reader must cache so as to read each only once."""
        return self.lanes + max(self.lanes // 8, self.lanes * _SPARE_ROWS // self.run_rows) + 2

    def order(self, rows: range, random: np.random.RandomState) -> np.ndarray:
        """Return the shuffled row numbers for one pass over the data, allocating little beside the result."""
        order = np.empty(len(rows), np.int32 if rows.stop < 2**31 else np.int64)
        start = rows.start
        for place in random.permutation(self.lanes):  # the first places have a row more, which ends the lap
            lane = order[place :: self.lanes]
            lane[:] = self._lane(start, start + len(lane), order.dtype, random)
            start += len(lane)
        stretch = self.lanes * max(1, self.run_rows // _STRETCHES_A_RUN)
        for start in range(0, len(order), stretch):
            random.shuffle(order[start : start + stretch])
        return order

    def _lane(self, start: int, stop: int, dtype: np.dtype, random: np.random.RandomState) -> np.ndarray:
        edges = [start, *range(start - start % self.run_rows + self.run_rows, stop, self.run_rows), stop]
        runs = [np.arange(*pair, dtype=dtype) for pair in itertools.pairwise(edges)]
        for run in runs:
            random.shuffle(run)
        lane = np.concatenate([runs[number] for number in random.permutation(len(runs))])
        return np.roll(lane, random.randint(self.run_rows))  # or all lanes would move on to a new run at once
