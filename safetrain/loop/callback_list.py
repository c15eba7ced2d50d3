"""Which callbacks want to see every batch, and so forbid fusing steps."""

from collections.abc import Callable
from typing import Any, Literal

import keras
from keras.callbacks import (
    BackupAndRestore,
    Callback,
    CallbackList,
    CSVLogger,
    ModelCheckpoint,
    ProgbarLogger,
    RemoteMonitor,
    TensorBoard,
)

from safetrain import arguments, costs
from safetrain._private import models
from safetrain.distribute.workers import Workers
from safetrain.loop.progress import ProgressBar

Phase = Literal["train", "test", "predict"]


def _saves_by_epoch(callback: Any) -> bool:
    return callback.save_freq == "epoch"


_ORBAX = getattr(keras.callbacks, "OrbaxCheckpoint", ModelCheckpoint)  # not in every Keras
# Built-in callbacks define batch hooks even when, by these tests, they act only once an epoch.
_IDLE: dict[type, Callable[[Any], bool]] = {
    Callback: lambda _: True,
    ModelCheckpoint: _saves_by_epoch,
    BackupAndRestore: _saves_by_epoch,
    _ORBAX: _saves_by_epoch,
    TensorBoard: lambda board: board.update_freq == "epoch" and not models.is_profiling(board),
}
_WRITERS = (ModelCheckpoint, _ORBAX, TensorBoard, CSVLogger, RemoteMonitor, ProgbarLogger)
_BARS = (ProgressBar, ProgbarLogger)


class _TimedCallbacks(CallbackList):
    """A list whose hooks count towards the report's "callbacks". `BatchHooks` times those for a batch."""

    _timed = costs.timed("callbacks")
    on_train_begin = _timed(CallbackList.on_train_begin)
    on_train_end = _timed(CallbackList.on_train_end)
    on_epoch_begin = _timed(CallbackList.on_epoch_begin)
    on_epoch_end = _timed(CallbackList.on_epoch_end)
    on_test_begin = _timed(CallbackList.on_test_begin)
    on_test_end = _timed(CallbackList.on_test_end)
    on_predict_begin = _timed(CallbackList.on_predict_begin)
    on_predict_end = _timed(CallbackList.on_predict_end)


def callback_list(
    callbacks: Any, model: Any, workers: Workers, *, history: bool = False, verbose: Any, **params: Any
) -> CallbackList:
    """Return the user's callbacks, followed by a History and a bar unless they brought their own."""
    show = arguments.verbosity(verbose) * workers.is_chief
    if isinstance(callbacks, CallbackList):
        return callbacks
    listed = keras.tree.flatten(callbacks) if callbacks else []
    if strangers := [
        callback for callback in listed if isinstance(callback, type) or not hasattr(callback, "set_model")
    ]:
        raise TypeError(
            f"`callbacks` must hold keras.callbacks.Callback objects, but holds {strangers[0]!r}. "
            "Create the callback, as in EarlyStopping(), or wrap a function in a LambdaCallback."
        )
    if workers.count > 1 and any(isinstance(callback, BackupAndRestore) for callback in listed):
        raise ValueError("BackupAndRestore can't be shared by several workers. Pass `checkpoint_dir` to SafeTrainer.")
    listed = [callback for callback in listed if workers.is_chief or not isinstance(callback, _WRITERS)]
    if history and not any(isinstance(callback, keras.callbacks.History) for callback in listed):
        listed.append(keras.callbacks.History())
    if show and not any(isinstance(callback, ProgbarLogger) for callback in listed):
        listed.append(ProgressBar(show))
    return _TimedCallbacks(listed, model=model, verbose=verbose, **params)


class BatchHooks:
    """A phase's batch hooks, called in this thread. Bars are content to hear once a block."""

    def __init__(self, callbacks: CallbackList, phase: Phase) -> None:
        self._begin, self._end = f"on_{phase}_batch_begin", f"on_{phase}_batch_end"
        names = [self._begin, self._end, *(["on_batch_begin", "on_batch_end"] if phase == "train" else [])]
        self.watchers: list[Any] = []
        self._bars: list[Any] = []
        if any(_definer(callbacks, name) is not CallbackList for name in names):
            self.watchers = [callbacks]
            return
        for callback in callbacks.callbacks:
            definers = {_definer(callback, name) for name in names}
            busy = {kind for kind in definers if not (kind in _IDLE and _IDLE[kind](callback))}
            if busy:
                (self._bars if busy <= set(_BARS) else self.watchers).append(callback)

    @property
    def watcher_name(self) -> str | None:
        return type(self.watchers[0]).__name__ if self.watchers else None

    def begin(self, step: int) -> None:
        logs: dict[str, Any] = {}
        self._call(self._begin, step, logs)

    def end(self, step: int, logs: dict[str, Any]) -> None:
        self._call(self._end, step, logs)

    def show(self, step: int, logs: dict[str, Any]) -> None:
        for bar in self._bars:
            getattr(bar, self._end)(step, logs=logs)

    def _call(self, hook: str, step: int, logs: dict[str, Any]) -> None:
        if self.watchers:
            with costs.part("callbacks"):
                for callback in self.watchers:
                    getattr(callback, hook)(step, logs=logs)


def _definer(callback: Any, name: str) -> Any:
    """Return the class that defines a hook, or None if it was set on the instance."""
    if name in vars(callback):
        return None
    return next((kind for kind in type(callback).__mro__ if name in vars(kind)), Callback)
