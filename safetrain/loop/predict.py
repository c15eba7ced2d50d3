"""Prediction into one output that is allocated once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras.callbacks import CallbackList

from safetrain.data import nests
from safetrain.data.chunks import Chunk
from safetrain.data.feed import Feed
from safetrain.loop.batch_hooks import BatchHooks
from safetrain.loop.blocks import run_blocks
from safetrain.memory import MemoryGuard
from safetrain.steps.base import Logs
from safetrain.steps.runner import Runner


class _Output:
    """One output of the model, over all batches."""

    def __init__(self, guard: MemoryGuard) -> None:
        self._guard = guard
        self._buffer: np.ndarray | None = None
        self._filled = 0
        self._pieces: list[Any] = []
        """Batches that no one array can hold: sparse, ragged, or differing in their inner shape."""

    def add(self, batch: Any, expected_rows: int | None) -> None:
        dense = isinstance(batch, np.ndarray)
        if self._buffer is None and dense and not self._pieces:
            shape = (max(len(batch), expected_rows or 0), *batch.shape[1:])
            self._guard.require(int(np.prod(shape)) * batch.itemsize, "the predictions")
            self._buffer = np.empty(shape, batch.dtype)
        elif self._buffer is not None and not (dense and batch.shape[1:] == self._buffer.shape[1:]):
            self._pieces, self._buffer = [self.result()], None
        if self._buffer is None:
            self._pieces.append(batch)
            return
        filled = self._filled + len(batch)
        if filled > len(self._buffer):  # grows in place where the allocator can
            self._buffer.resize((filled + filled // 8, *batch.shape[1:]), refcheck=False)
        self._buffer[self._filled : filled], self._filled = batch, filled

    def result(self) -> Any:
        if self._buffer is None:
            return _join(self._pieces) if self._pieces else None
        self._buffer.resize((self._filled, *self._buffer.shape[1:]), refcheck=False)
        return self._buffer


class _Prediction:
    """The outputs of one `predict`, as they are collected."""

    def __init__(self, runner: Runner, feed: Feed, guard: MemoryGuard, watched: bool) -> None:
        self._runner, self._feed, self._guard = runner, feed, guard
        self._tree: nests.Tree = None
        self._outputs: list[_Output] = []
        self._unreported: list[list[Any]] | None = [] if watched else None

    def run(self, chunk: Chunk) -> Logs:
        if (
            self._unreported is not None
            and (self._feed.step - chunk.steps) % self._runner.step.steps_per_execution == 0
        ):
            self._unreported = []
        for outputs, stacked in self._runner.outputs(chunk):
            leaves, self._tree = nests.flatten(outputs)
            batches = [_rows(leaf, stacked) for leaf in leaves]
            self._outputs = self._outputs or [_Output(self._guard) for _ in leaves]
            for output, batch in zip(self._outputs, batches, strict=True):
                if batch is not None:
                    output.add(batch, self._expected_rows(batch, stacked or 1, chunk))
            if self._unreported is not None:
                self._unreported.append(batches)
        if self._unreported is None:
            return {}
        joined = [None if pieces[0] is None else _join(list(pieces)) for pieces in zip(*self._unreported, strict=True)]
        return {"outputs": nests.unflatten(self._tree, joined)}

    def result(self) -> Any:
        return nests.unflatten(self._tree, [output.result() for output in self._outputs])

    def _expected_rows(self, batch: Any, steps: int, chunk: Chunk) -> int | None:
        if not isinstance(batch, np.ndarray):
            return None
        if self._feed.source.rows and len(batch) == steps * (chunk.layout.rows or 0):
            return self._feed.source.rows
        return self._feed.source.batches and (self._feed.steps or 0) * len(batch) // steps


def predict(
    model: Any, runner: Runner, feed: Feed, callbacks: CallbackList, prepare: Callable[[], None], guard: MemoryGuard
) -> Any:
    model.stop_predicting = False
    callbacks.on_predict_begin()
    prepare()
    hooks = BatchHooks(callbacks, "predict")
    prediction = _Prediction(runner, feed, guard, watched=bool(hooks.watchers))
    feed.begin_epoch()
    for _ in run_blocks(feed, runner, hooks, stopped=lambda: model.stop_predicting, run=prediction.run):
        guard.check()
    feed.end_epoch()
    callbacks.on_predict_end()
    return prediction.result()


def as_result(leaf: Any) -> Any:
    """Return a dense tensor as a NumPy array of the caller's own, and anything else as it is."""
    return leaf if leaf is None or isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)) else np.array(leaf)[()]


def _rows(leaf: Any, stacked: int | None) -> Any:
    """Return the rows in one step's output, or in the first `stacked` of a stack. A scalar counts as one row."""
    if leaf is None or isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)):
        return leaf
    steps = np.asarray(leaf)[:stacked] if stacked else np.asarray(leaf)[None]
    return steps if steps.ndim == 1 else steps.reshape(len(steps) * steps.shape[1], *steps.shape[2:])


def _join(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], tf.SparseTensor):
        return tf.sparse.concat(0, pieces, expand_nonconcat_dims=True) if len(pieces) > 1 else pieces[0]
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        differing = [axis for axis in range(1, pieces[0].ndim) if len({piece.shape[axis] for piece in pieces}) > 1]
        if not differing:
            return np.concatenate(pieces)
        pieces = [tf.RaggedTensor.from_tensor(piece, ragged_rank=max(differing)) for piece in pieces]
    return tf.concat(pieces, axis=0)
