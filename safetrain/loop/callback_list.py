"""The list of a call's callbacks: the user's, checked, with a History and a bar."""

from typing import Any

import keras
from keras.callbacks import (
    BackupAndRestore,
    CallbackList,
    CSVLogger,
    ModelCheckpoint,
    ProgbarLogger,
    RemoteMonitor,
    TensorBoard,
)

from safetrain import arguments, costs
from safetrain.distribute.workers import Workers
from safetrain.loop.batch_hooks import ORBAX, PerBlock
from safetrain.loop.progress import ProgressBar

_WRITERS = (ModelCheckpoint, ORBAX, TensorBoard, CSVLogger, RemoteMonitor, ProgbarLogger)


class _Callbacks(CallbackList):
    """A list whose hooks count towards the report's "callbacks". `BatchHooks` times those for a batch."""

    def __init__(self, callbacks: list[Any], per_block: list[Any], **params: Any) -> None:
        super().__init__(callbacks, **params)
        self.per_block = per_block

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
    marked = [each.callback for each in listed if isinstance(each, PerBlock)]
    listed = [each.callback if isinstance(each, PerBlock) else each for each in listed]
    if workers.count > 1 and any(isinstance(callback, BackupAndRestore) for callback in listed):
        raise ValueError("BackupAndRestore can't be shared by several workers. Pass `checkpoint_dir` to SafeTrainer.")
    listed = [callback for callback in listed if workers.is_chief or not isinstance(callback, _WRITERS)]
    if history and not any(isinstance(callback, keras.callbacks.History) for callback in listed):
        listed.append(keras.callbacks.History())
    if show and not any(isinstance(callback, ProgbarLogger) for callback in listed):
        listed.append(ProgressBar(show))
    return _Callbacks(listed, marked, model=model, verbose=verbose, **params)
