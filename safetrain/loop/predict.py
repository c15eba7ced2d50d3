"""Prediction: into one output that is allocated once, into the user's arrays, or a batch at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras.callbacks import CallbackList

from safetrain.data import nests
from safetrain.data.chunks import Chunk
from safetrain.data.feed import Feed
from safetrain.loop.batch_hooks import BatchHooks
from safetrain.loop.blocks import run_blocks
from safetrain.loop.outputs import Collected, Destination, is_composite, join
from safetrain.memory import MemoryGuard
from safetrain.steps.base import Logs
from safetrain.steps.runner import Runner


class Prediction:
    """The outputs of one `predict`, as they are collected, or written `to` the user's arrays."""

    def __init__(
        self, runner: Runner, feed: Feed, guard: MemoryGuard, *, to: Destination | None, on_disk: bool
    ) -> None:
        self._runner, self._feed, self._guard, self._to, self._on_disk = runner, feed, guard, to, on_disk
        self._tree: nests.Tree = None
        self._outputs: list[Collected] = []
        self._unreported: list[list[Any]] | None = None

    def make(self, model: Any, callbacks: CallbackList, prepare: Callable[[], None]) -> Any:
        feed = self._feed
        model.stop_predicting = False
        callbacks.on_predict_begin()
        prepare()
        hooks = BatchHooks(callbacks, "predict")
        self._unreported = [] if hooks.watchers else None
        feed.begin_epoch()
        for _ in run_blocks(feed, self._runner, hooks, stopped=lambda: model.stop_predicting, run=self._run):
            self._guard.check()
        feed.end_epoch()
        out = self._to and self._to.finish(is_whole=not model.stop_predicting)
        callbacks.on_predict_end()
        return out if self._to else nests.unflatten(self._tree, [output.result() for output in self._outputs])

    def nbytes(self) -> int:
        return sum(output.nbytes for output in self._outputs)

    def _run(self, chunk: Chunk) -> Logs:
        if (
            self._unreported is not None
            and (self._feed.step - chunk.steps) % self._runner.batch_rules.steps_per_execution == 0
        ):
            self._unreported = []
        for outputs, stacked in self._runner.outputs(chunk):
            leaves, self._tree = nests.flatten(outputs)
            batches = [_rows(leaf, stacked) for leaf in leaves]
            self._keep(batches, stacked or 1, chunk)
            if self._unreported is not None:
                self._unreported.append(batches)
        if self._unreported is None:
            return {}
        joined = [None if pieces[0] is None else join(list(pieces)) for pieces in zip(*self._unreported, strict=True)]
        return {"outputs": nests.unflatten(self._tree, joined)}

    def _keep(self, batches: list[Any], steps: int, chunk: Chunk) -> None:
        source, is_first = self._feed.source, self._feed.step == chunk.steps
        # An output with a row for each of the input's has as many in all.
        rows = steps * (chunk.layout.rows or 0)
        certain = [source.rows if isinstance(each, np.ndarray) and len(each) == rows else None for each in batches]
        if self._to:
            self._to.write(self._tree, batches, certain if is_first else [None] * len(batches))
            return
        self._outputs = self._outputs or [Collected(self._guard, on_disk=self._on_disk) for _ in batches]
        for output, batch, total in zip(self._outputs, batches, certain, strict=True):
            if isinstance(batch, np.ndarray):
                guess = source.batches and (self._feed.steps or 0) * len(batch) // steps
                output.add(batch, total or guess, are_certain=bool(total))
            elif batch is not None:
                output.add(batch, None, are_certain=False)


def predict_in_batches(runner: Runner, feed: Feed, guard: MemoryGuard) -> Iterator[Any]:
    """Yield each batch's outputs. Those of one block are made together, and are all that it holds."""
    made: list[tuple[Any, int | None]] = []

    def run(chunk: Chunk) -> Logs:
        made[:] = runner.outputs(chunk)
        return {}

    feed.begin_epoch()
    for _ in run_blocks(feed, runner, BatchHooks(CallbackList(), "predict"), stopped=lambda: False, run=run):
        guard.check()
        while made:
            outputs, stacked = made.pop(0)
            leaves, tree = nests.flatten(outputs)
            if not stacked:
                yield nests.unflatten(tree, [leaf if leaf is None else as_result(_rows(leaf, None)) for leaf in leaves])
            for step in range(stacked or 0):
                steps = [leaf if leaf is None else as_result(_rows(np.asarray(leaf)[step], None)) for leaf in leaves]
                yield nests.unflatten(tree, steps)
    feed.end_epoch()


def inputs_in_batches(feed: Feed) -> Iterator[tuple[Any, int | None]]:
    """Yield each batch's `x` and its number of rows, for a model's own `predict`."""
    feed.begin_epoch()
    while chunk := feed.take(1):
        batch = nests.unflatten(chunk.layout.tree, chunk.layout.fill(chunk.batch(chunk.start)))
        yield nests.map_leaves(as_result, batch[0] if isinstance(batch, (tuple, list)) else batch), chunk.layout.rows
    feed.end_epoch()


def as_result(leaf: Any) -> Any:
    """Return a dense tensor as a NumPy array of the caller's own, and anything else as it is."""
    return leaf if leaf is None or is_composite(leaf) else np.array(leaf)[()]


def _rows(leaf: Any, stacked: int | None) -> Any:
    """Return the rows in one step's output, or in the first `stacked` of a stack. A scalar counts as one row."""
    if leaf is None or is_composite(leaf):
        return leaf
    steps = np.asarray(leaf)[:stacked] if stacked else np.asarray(leaf)[None]
    return steps if steps.ndim == 1 else steps.reshape(len(steps) * steps.shape[1], *steps.shape[2:])
