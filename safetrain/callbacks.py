"""Keras callbacks, for programs that keep calling `model.fit`."""

from typing import Any

from safetrain import leaks, metal
from safetrain.memory import MemoryGuard, Size
from safetrain.memory.guard import check_with_cause

metal.refuse_broken_install()

import keras  # noqa: E402

__all__ = ["MemoryGuardCallback"]


class MemoryGuardCallback(keras.callbacks.Callback):
    """A `MemoryGuard` for Keras's own `fit`, `evaluate` and `predict`: raises MemoryLimitError between two batches.

    The model keeps the weights that it had reached. To resume after the error, add `BackupAndRestore`.

    Args:
        limit: As for `MemoryGuard`. For a hard limit, put the call in `with MemoryGuard(limit, kill=True):`, since
            Keras doesn't tell a callback when an error ends the run.
    """

    def __init__(self, limit: Size | None = "auto") -> None:
        super().__init__()
        self._guard = MemoryGuard(limit)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        metal.check_once()
        self._guard.require(0, "training")

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        check_with_cause(self._guard, leaks.likely_cause)

    def on_test_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        check_with_cause(self._guard, leaks.likely_cause)

    def on_predict_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        check_with_cause(self._guard, leaks.likely_cause)
