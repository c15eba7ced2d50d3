"""The list of a call's callbacks: the user's, checked, with a History and a bar."""

import contextlib
import itertools
import traceback
from collections.abc import Callable
from typing import Any

import keras

from safetrain import arguments, costs, marks
from safetrain._private import editions
from safetrain._private.editions import kinds
from safetrain.distribute.workers import Workers
from safetrain.loop.batch_hooks import PerBlock
from safetrain.loop.progress import ProgressBar
from safetrain.loop.signals import HookEnded

_WRITERS = kinds.callback(
    "ModelCheckpoint", "OrbaxCheckpoint", "TensorBoard", "CSVLogger", "RemoteMonitor", "ProgbarLogger"
)


def _timed(name: str) -> Callable[..., None]:
    @costs.timed("callbacks")
    def hook(self: Any, *args: Any, **kwargs: Any) -> None:
        if left := marks.current():
            left.hooks.add(name)
        try:
            getattr(super(_Timed, self), name)(*args, **kwargs)
        except HookEnded as ended:  # the others get their turn, so that the state is whole enough to save
            frames = (frame for frame, _ in traceback.walk_tb(ended.__traceback__))
            stalled = next((each.f_locals["callback"] for each in frames if "callback" in each.f_locals), None)
            for callback in list(itertools.dropwhile(lambda each: each is not stalled, self.callbacks))[1:]:
                with contextlib.suppress(HookEnded):
                    getattr(callback, name)(*args, **kwargs)

    return hook


class _Timed:
    """A list whose hooks count towards the report's "callbacks". `BatchHooks` times those for a batch."""

    on_train_begin, on_train_end = _timed("on_train_begin"), _timed("on_train_end")
    on_epoch_begin, on_epoch_end = _timed("on_epoch_begin"), _timed("on_epoch_end")
    on_test_begin, on_test_end = _timed("on_test_begin"), _timed("on_test_end")
    on_predict_begin, on_predict_end = _timed("on_predict_begin"), _timed("on_predict_end")


def callback_list(
    callbacks: Any, model: Any, workers: Workers, *, history: bool = False, verbose: Any, **params: Any
) -> Any:
    """Return the user's callbacks, followed by a History and a bar unless they brought their own."""
    show = arguments.verbosity(verbose) * workers.is_chief
    edition = editions.of(model)
    if isinstance(callbacks, kinds.callback("CallbackList")):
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
    editions.require_match(listed, [model])
    if workers.count > 1 and any(isinstance(callback, kinds.callback("BackupAndRestore")) for callback in listed):
        raise ValueError("BackupAndRestore can't be shared by several workers. Pass `checkpoint_dir` to SafeTrainer.")
    listed = [callback for callback in listed if workers.is_chief or not isinstance(callback, _WRITERS)]
    if history and not any(isinstance(callback, kinds.callback("History")) for callback in listed):
        listed.append(edition.keras.callbacks.History())
    if show and not any(isinstance(callback, kinds.callback("ProgbarLogger")) for callback in listed):
        listed.append(ProgressBar(show))
    kind = edition.derive(_Timed, "callbacks.CallbackList", "CallbackList")
    hooks = kind(listed, model=model, verbose=edition.verbosity(verbose), **params)
    hooks.per_block = marked
    for callback in listed:
        edition.ready_callback(callback)
    return hooks
