"""Shuffles for data that is cheap to read only in runs of neighbouring rows, as chunked files are.

Such a shuffle is read a window of rows at a time. A window draws its runs evenly from all of the file, so a file that
is sorted into few classes gives each window the mix of the whole. Where that isn't enough, a pass sweeps the file
several times, and takes a share of each run's rows in each sweep.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from safetrain.data.column import Column
from safetrain.data.table import Table
from safetrain.data.windows import HELD_BYTES, run_rows, window_rows

_LEAST_RUNS_IN_A_WINDOW = 16
_MOST_SWEEPS = 16
_PLACES_COMPARED = 64
_STANDARD_ERRORS = 3
_COMPARED_AT_ONCE = 16 << 20


class Sweeps(NamedTuple):
    """A shuffle in sweeps over the file. Checkpoints store its fields, so `order` must never change."""

    sweeps: int
    run_rows: int
    window_rows: int

    @classmethod
    def of(cls, table: Table) -> "Sweeps | None":
        """Return the shuffle with the fewest sweeps that mixes these rows; None if a shuffle by row costs no more."""
        chunked = [column for column in table.columns if column.chunk_rows]
        if len(table.rows) * sum(column.row_bytes for column in chunked) <= HELD_BYTES:
            return None
        run, window = run_rows(max(chunked, key=lambda column: column.row_bytes)), window_rows(table)
        plan = cls(math.ceil(_LEAST_RUNS_IN_A_WINDOW * run / window), run, window)
        while plan.sweeps < min(run, len(table.rows) / window):
            if plan.sweeps >= _MOST_SWEEPS or plan._mixes(table):
                return plan
            plan = plan._replace(sweeps=min(2 * plan.sweeps, _MOST_SWEEPS))
        return None

    def order(self, rows: range, random: np.random.RandomState) -> np.ndarray:
        """Return the shuffled row numbers for one pass over the data, allocating little beside the result."""
        order, filled = np.empty(len(rows), np.int32 if rows.stop < 2**31 else np.int64), 0
        edges, strata = self._runs(rows)
        sizes, phases = np.bincount(strata), random.randint(self.sweeps, size=len(strata))
        # A run's turn is its place in its stratum, once that is shuffled.
        turns = (np.arange(len(strata)) - (np.cumsum(sizes) - sizes)[strata] + 0.5) / sizes[strata]
        for sweep in range(self.sweeps):
            shuffled = np.lexsort((random.random_sample(len(strata)), strata))
            for run in shuffled[np.argsort(turns, kind="stable")].tolist():
                taken = np.arange(edges[run] + (phases[run] + sweep) % self.sweeps, edges[run + 1], self.sweeps)
                order[filled : filled + len(taken)] = taken
                filled += len(taken)
        for start in range(0, len(order), self.window_rows):
            random.shuffle(order[start : start + self.window_rows])
        return order

    def _runs(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges of the runs, and each run's stratum: the stretch from which a window takes one run."""
        edges = np.array(_edges(rows.start, rows.stop, self.run_rows))
        runs = len(edges) - 1
        return edges, np.arange(runs) * min(runs, self.window_rows * self.sweeps // self.run_rows) // runs

    def _mixes(self, table: Table) -> bool:
        """Tell whether a run can stand for its stratum: a row is no more like the next than like one of another run."""
        random = np.random.RandomState(0)
        edges, strata = self._runs(table.rows)
        first = np.sort(random.randint(table.rows.start, table.rows.stop - 1, _PLACES_COMPARED))
        own = np.searchsorted(edges, first, "right") - 1
        start, size = np.searchsorted(strata, strata[own]), np.bincount(strata)[strata[own]]
        other = start + (own - start + 1 + random.randint(np.maximum(1, size - 1))) % size
        triples = np.stack([first, first + 1, random.randint(edges[other], edges[other + 1])], axis=1)
        columns = sorted((column for column in table.columns if column.spec.dense), key=lambda each: each.row_bytes)
        return not any(_has_alike_neighbours(column, triples) for column in columns)


def _has_alike_neighbours(column: Column, triples: np.ndarray) -> bool:
    """Tell by a sign test whether the first row of each triple is nearer to the second than to the third."""
    votes = []
    for some in np.array_split(triples, min(len(triples), -(-triples.size * column.row_bytes // _COMPARED_AT_ONCE))):
        values = column.gather(some.ravel())[0].reshape(len(some), 3, -1)
        own, others = values[:, :1], values[:, 1:]
        with np.errstate(all="ignore"):
            gaps = own != others if values.dtype.hasobject else np.abs(own * 1.0 - others)
            near, far = np.nansum(gaps, axis=2, dtype=float).T
        votes += [*(near < far).astype(int) - (near > far)]
    return sum(votes) > _STANDARD_ERRORS * math.sqrt(np.count_nonzero(votes))


class Lanes(NamedTuple):
    """The shuffle of the runs that 0.2 began: equal ranges of rows, interleaved. `order` must never change."""

    lanes: int
    run_rows: int

    def order(self, rows: range, random: np.random.RandomState) -> np.ndarray:
        order = np.empty(len(rows), np.int32 if rows.stop < 2**31 else np.int64)
        start = rows.start
        for place in random.permutation(self.lanes):
            lane = order[place :: self.lanes]
            lane[:] = self._lane(start, start + len(lane), order.dtype, random)
            start += len(lane)
        stretch = self.lanes * max(1, self.run_rows // 32)
        for start in range(0, len(order), stretch):
            random.shuffle(order[start : start + stretch])
        return order

    def _lane(self, start: int, stop: int, dtype: np.dtype, random: np.random.RandomState) -> np.ndarray:
        runs = [np.arange(*pair, dtype=dtype) for pair in itertools.pairwise(_edges(start, stop, self.run_rows))]
        for run in runs:
            random.shuffle(run)
        lane = np.concatenate([runs[number] for number in random.permutation(len(runs))])
        return np.roll(lane, random.randint(self.run_rows))


def _edges(start: int, stop: int, run: int) -> list[int]:
    return [start, *range(start - start % run + run, stop, run), stop]
