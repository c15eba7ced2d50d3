"""Arrays, data frames and memory maps as a source of chunks."""

from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.data import pipeline
from safetrain.data.batches import as_tensor
from safetrain.data.block_shuffle import BlockShuffle
from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.data.shares import Sharing
from safetrain.data.source import ResumePoint, Source, SourceIdentity, SourceMemory
from safetrain.data.table import Order, Table
from safetrain.messages import tell


class _Cuts:
    """The cut of passes into numbered chunks: stacks of full batches, then the short batch alone."""

    def __init__(
        self, table: Table, batch_size: int, order: Order, drop_remainder: bool, sharing: Sharing | None
    ) -> None:
        self.table, self.order, self.sharing = table, order, sharing
        self.full_batches, short_rows = divmod(len(table.rows), batch_size)
        self.full, self.short = table.layout(batch_size), table.layout(short_rows)
        self.text_bytes = table.text_bytes(batch_size)
        self.capacity = self.full.capacity_with(self.text_bytes)
        self.stacks = -(-self.full_batches // self.capacity)
        self.chunks = self.stacks + (short_rows > 0 and not drop_remainder)

    def batches_of(self, number: int) -> range:
        place = number % self.chunks
        if place == self.stacks:
            return range(self.full_batches, self.full_batches + 1)
        return range(place * self.capacity, min((place + 1) * self.capacity, self.full_batches))

    def is_stack(self, number: int) -> bool:
        return self.capacity > 1 and number % self.chunks < self.stacks

    def load(self, number: int) -> list[np.ndarray]:
        batches = self.batches_of(number)
        rows = self.order.batches(number // self.chunks, batches.start, len(batches))
        parts = self.table.gather(self.sharing.own_rows(rows, len(batches)) if self.sharing else rows)
        if self.is_stack(number):
            return [part.reshape(len(batches), len(part) // len(batches), *part.shape[1:]) for part in parts]
        return parts


class ArraySource(Source):
    """The batches of a table of arrays.

    With `run_on`, one pipeline runs on from pass to pass, so that no epoch waits for its first batches.

    Without, every pass is the same, and nothing is held between passes.
    """

    gathers_own_share = True

    def __init__(
        self,
        table: Table,
        batch_size: int,
        shuffle: bool | str,
        seed: int,
        *,
        drop_remainder: bool,
        run_on: bool,
        sharing: Sharing | None,
    ) -> None:
        self._run_on = run_on
        self._one_pass: tf.data.Dataset | None = None
        self.rows = len(table.rows)
        self._shuffled = shuffle is True
        self._iterator: tf.data.Iterator | None = None
        self._table, self._how = table, (batch_size, shuffle, seed, drop_remainder, sharing)
        self._shuffle_by(table.lanes() if self._shuffled else None)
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
        number = self._run_on * self._pass * cuts.chunks + (self._index // cuts.capacity if is_full else cuts.stacks)
        parts, batches = self._fetch(number), cuts.batches_of(number)
        start, self._index = self._index - batches.start, batches.stop
        if cuts.is_stack(number):
            return Chunk(cuts.full, parts, True, start, len(batches))
        layout = cuts.full if is_full else cuts.short
        return Chunk(layout, cuts.table.assemble(parts, None))

    def state(self, index: int, unread: int) -> dict[str, Any]:
        return {"lanes": list(self._lanes)} if self._lanes else {}

    def resume(self, to: ResumePoint) -> None:
        """Go on in the checkpoint's order, even if the data has since moved to another kind of storage."""
        saved = BlockShuffle(*to.state["lanes"]) if "lanes" in to.state else None
        if saved != self._lanes and not to.is_final:
            if saved is None:
                tell("this run began by shuffling single rows, and goes on so. A new run would read its file faster.")
            self._shuffle_by(saved)
        self.seek(to.data_pass, to.batch)

    def identity(self) -> SourceIdentity:
        return SourceIdentity(self._table.fingerprint())

    def memory(self) -> SourceMemory:
        cuts = self._cuts
        batch = cuts.text_bytes + sum(
            spec.nbytes for spec in self.layouts(1)[0].specs if spec.dense and spec.dtype != tf.string
        )
        in_flight = min(2 * cuts.capacity, self.batches)
        held = sum(column.held_bytes for column in cuts.table.columns)
        resident = {key: size for column in self._table.columns for key, size in column.resident.items()}
        return SourceMemory(batch * in_flight + held + 4 * len(cuts.table.rows) * self._shuffled, resident)

    def end_epoch(self) -> None:
        if not self._run_on:
            self._iterator = None

    def close(self) -> None:
        self._iterator = self._one_pass = None  # joins the prefetching thread
        del self._loader, self._cuts, self._table

    def _shuffle_by(self, lanes: BlockShuffle | None) -> None:
        batch_size, shuffle, seed, drop_remainder, sharing = self._how
        self._iterator = None
        self._lanes, table = lanes, self._table.prepared(lanes or self._shuffled)
        order = Order(table.rows, batch_size, shuffle, seed, lanes)
        self._cuts = _Cuts(table, batch_size, order, drop_remainder, sharing)
        self._loader = pipeline.Loader(self._cuts.load, table)

    def _pipeline(self, first: int) -> tf.data.Dataset:
        if self._run_on:
            return pipeline.prefetched(self._loader, range(first, 2**62))
        if self._one_pass is None:
            self._one_pass = pipeline.prefetched(self._loader, range(self._cuts.chunks))
        return self._one_pass.skip(first) if first else self._one_pass

    def _fetch(self, number: int) -> list[tf.Tensor]:
        # So few are gathered sooner than a pipeline starts. Without `run_on`, one would start for every pass.
        if self._cuts.stacks <= (1 if self._run_on else 4):
            return [as_tensor(part) for part in self._cuts.load(number)]
        if self._iterator is None or number != self._next_number:
            self._iterator = None
            self._iterator = iter(self._pipeline(number))
        self._next_number = number + 1
        try:
            return list(next(self._iterator))
        except tf.errors.OpError as error:
            raise self._loader.error or error from None
