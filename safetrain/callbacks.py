"""A guard for programs that keep calling `model.fit`, and a way to make other callbacks cheap."""

from typing import Any

from safetrain import leaks, metal
from safetrain.memory import MemoryGuard, Size
from safetrain.memory.guard import check_with_cause

metal.refuse_broken_install()

import keras  # noqa: E402

from safetrain._private import editions  # noqa: E402
from safetrain._private.editions import kinds  # noqa: E402
from safetrain.loop.batch_hooks import PerBlock  # noqa: E402

__all__ = ["MemoryGuardCallback", "per_block"]


def per_block(callback: keras.callbacks.Callback) -> keras.callbacks.Callback:
    """Wrap a callback that only looks, so that its batch hooks fire once a block and cost a trainer no speed.

    They get the block's first and last step. The clock sets where blocks end, so such a callback must change nothing.
    """
    if not isinstance(callback, kinds.Callback):
        raise TypeError(f"`per_block` takes a keras.callbacks.Callback object, but got {callback!r}.")
    return PerBlock(callback)


class MemoryGuardCallback(editions.EitherCallback):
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
