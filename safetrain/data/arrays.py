"""Arrays, data frames and memory maps as a source of chunks."""

from typing import Any, cast

import numpy as np
import tensorflow as tf

from safetrain.data import pipeline
from safetrain.data.batches import as_tensor
from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.data.order import Order, Shuffle
from safetrain.data.shares import Sharing
from safetrain.data.shuffles import Lanes, Sweeps
from safetrain.data.source import Consumed, ResumePoint, Source, SourceIdentity, SourceMemory
from safetrain.data.table import Table
from safetrain.data.windows import Reader
from safetrain.messages import tell

_BY_RUNS = {"sweeps": Sweeps, "lanes": Lanes}


class _Cuts:
    """The cut of passes into numbered chunks: stacks of full batches, then the short batch alone."""

    def __init__(self, table: Table, order: Order, drop_remainder: bool, sharing: Sharing | None) -> None:
        self.table, self.reader, batch_size = table, Reader(table, order, sharing), order.batch_size
        self.full_batches, short_rows = divmod(len(table.rows), batch_size)
        self.full, self.short = table.layout(batch_size), table.layout(short_rows)
        self.text_bytes = table.text_bytes(batch_size)
        self.capacity = self.full.capacity_with(self.text_bytes)
        self.stacks = -(-self.full_batches // self.capacity)
        self.chunks = self.stacks + (short_rows > 0 and not drop_remainder)
        self.ahead = range(0)
        """The chunks that the present pipeline is to load."""

    def batches_of(self, number: int) -> range:
        place = number % self.chunks
        if place == self.stacks:
            return range(self.full_batches, self.full_batches + 1)
        return range(place * self.capacity, min((place + 1) * self.capacity, self.full_batches))

    def is_stack(self, number: int) -> bool:
        return self.capacity > 1 and number % self.chunks < self.stacks

    def load(self, number: int) -> list[np.ndarray]:
        batches = self.batches_of(number)
        parts = self.reader.read(number // self.chunks, batches.start, len(batches))
        if self.is_stack(number):
            return [part.reshape(len(batches), len(part) // len(batches), *part.shape[1:]) for part in parts]
        return parts

    def load_ahead(self, count: int) -> list[np.ndarray]:
        if count < len(self.ahead):
            return self.load(self.ahead[count])
        return [np.empty(0, dtype.as_numpy_dtype) for column in self.table.columns for dtype in column.part_dtypes]


class ArraySource(Source):
    """The batches of a table of arrays.

    With `run_on`, one pipeline runs on from pass to pass, so that no epoch waits for its first batches. Without, and
    for rows that may change, nothing of a pass is read before it begins.
    """

    gathers_own_share = True

    def __init__(
        self,
        table: Table,
        batch_size: int,
        shuffle: Shuffle,
        *,
        drop_remainder: bool,
        run_on: bool,
        sharing: Sharing | None,
    ) -> None:
        self._run_on = run_on and table.is_fixed
        self.rows = len(table.rows)
        self._iterator: tf.data.Iterator | None = None
        self._pipeline: tf.data.Dataset | None = None
        self._table, self._how = table, (batch_size, drop_remainder, sharing)
        self._shuffle_by(shuffle)
        self._next_number = 0
        self._pass = self._index = 0

    @property
    def batches(self) -> int:
        return self._cuts.batches_of(self._cuts.chunks - 1).stop

    def layouts(self, most: int) -> list[Layout]:
        return [self._cuts.full] * bool(self._cuts.stacks) + [self._cuts.short] * (
            self._cuts.chunks > self._cuts.stacks
        )

    def seek(self, data_pass: int, index: int = 0) -> None:
        self._pass, self._index = data_pass, index

    def read(self, budget: int | None, *, singly: bool = False) -> Chunk | None:
        cuts = self._cuts
        if self._index >= self.batches:
            return None
        is_full = self._index < cuts.full_batches
        number = self._pass * cuts.chunks + (self._index // cuts.capacity if is_full else cuts.stacks)
        parts, batches = self._fetch(number), cuts.batches_of(number)
        start, self._index = self._index - batches.start, batches.stop
        if cuts.is_stack(number):
            return Chunk(cuts.full, parts, True, start, len(batches))
        layout = cuts.full if is_full else cuts.short
        return Chunk(layout, cuts.table.assemble(parts, None))

    def marks_of_order(self, first: Chunk) -> list[str]:
        return []  # the workers share the seed

    def state(self, index: int, unread: int) -> dict[str, Any]:
        if by_runs := self._shuffle.by_runs:
            return {"lanes" if isinstance(by_runs, Lanes) else "sweeps": list(cast(Any, by_runs))}
        return {"moves batches": True} if self._shuffle.moves_batches else {}

    def resume(self, to: ResumePoint) -> None:
        """Go on in the checkpoint's order, even if the data has since moved to another kind of storage."""
        by_runs = next((kind(*to.state[key]) for key, kind in _BY_RUNS.items() if key in to.state), None)
        saved = self._shuffle._replace(by_runs=by_runs, moves_batches="moves batches" in to.state)
        if saved != self._shuffle and not to.is_final:
            if self._shuffle.by_runs and not by_runs:
                tell("this run began by shuffling single rows, and goes on so. A new run would read its file faster.")
            self._shuffle_by(saved)
        self.seek(to.data_pass, to.batch)

    def identity(self) -> SourceIdentity:
        return SourceIdentity(self._table.fingerprint())

    def consumed(self) -> Consumed:
        return Consumed(self._table.checksums())

    def take_up(self, seed: int, first_pass: int) -> None:
        if seed != self._shuffle.seed:
            self._shuffle_by(self._shuffle._replace(seed=seed))

    def memory(self) -> SourceMemory:
        cuts = self._cuts
        batch = cuts.text_bytes + sum(
            spec.nbytes for spec in self.layouts(1)[0].specs if spec.dense and spec.dtype != tf.string
        )
        in_flight = min(2 * cuts.capacity, self.batches)
        resident = {key: size for column in self._table.columns for key, size in column.resident.items()}
        index = 4 * len(cuts.table.rows) * (self._shuffle.kind is True)
        return SourceMemory(batch * in_flight + cuts.reader.held_bytes + index, resident)

    def why_inexact(self, *, has_changed: bool = False) -> str | None:
        if any(column.draws_at_random for column in self._table.columns):
            return (
                "its rows differ each time that they are read, as under a random transform. "
                "Augment with Keras's preprocessing layers, in the model"
            )
        return None

    def begin_epoch(self, budget: int | None) -> None:
        self._table.require_unchanged()

    def end_epoch(self) -> None:
        if self._next_number >= self._cuts.ahead.stop:
            self._iterator = None

    def close(self) -> None:
        self._iterator = self._pipeline = None  # joins the prefetching thread
        del self._loader, self._cuts, self._table

    def _shuffle_by(self, shuffle: Shuffle) -> None:
        batch_size, drop_remainder, sharing = self._how
        self._iterator, self._shuffle = None, shuffle
        self._pipeline = None
        self._cuts = _Cuts(self._table, Order(self._table.rows, batch_size, shuffle), drop_remainder, sharing)
        self._loader = pipeline.Loader(self._cuts.load_ahead, self._table)

    def _fetch(self, number: int) -> list[tf.Tensor]:
        cuts = self._cuts
        # So few are gathered sooner than a pipeline starts. Without `run_on`, one would start for every pass.
        if cuts.stacks <= (1 if self._run_on else 4):
            return [as_tensor(part) for part in cuts.load(number)]
        if self._iterator is None or number != self._next_number or number not in cuts.ahead:
            self._iterator = None
            cuts.ahead = range(number, 2**62 if self._run_on else (number // cuts.chunks + 1) * cuts.chunks)
            if self._pipeline is None:
                self._pipeline = pipeline.prefetched(self._loader)
            self._iterator = iter(self._pipeline)
        self._next_number = number + 1
        try:
            return list(next(self._iterator))
        except tf.errors.OpError as error:
            raise self._loader.error or error from None
