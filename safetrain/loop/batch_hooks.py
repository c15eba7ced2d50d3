"""Which callbacks must see every batch, and so forbid fusing steps; and which can do with less."""

import math
from collections.abc import Callable
from typing import Any, Literal

from safetrain import costs, packages
from safetrain._private import editions, models
from safetrain.loop.progress import ProgressBar
from safetrain.loop.signals import HookEnded

Phase = Literal["train", "test", "predict"]


def _saves_by_epoch(callback: Any) -> bool:
    return callback.save_freq == "epoch"


def _has_a_stock_tuner(callback: Any) -> bool:
    hooks = callback.tuner.on_batch_begin, callback.tuner.on_batch_end
    return all(getattr(hook, "__module__", "").startswith("keras_tuner.") for hook in hooks)


# These define batch hooks even when, by these tests, they act only once an epoch.
_IDLE: dict[str, Callable[[Any], bool]] = {
    "keras Callback": lambda _: True,
    "keras ModelCheckpoint": _saves_by_epoch,
    "keras BackupAndRestore": _saves_by_epoch,
    "keras OrbaxCheckpoint": _saves_by_epoch,
    "keras TensorBoard": lambda board: board.update_freq == "epoch" and not models.is_profiling(board),
    "keras_tuner TunerCallback": _has_a_stock_tuner,
    "mlflow MlflowCallback": lambda callback: callback.log_every_n_steps is None,
    "mlflow MlflowModelCheckpointCallback": _saves_by_epoch,
}
_TQDM = "tqdm TqdmCallback"


class PerBlock(editions.EitherCallback):
    """A callback that only looks, marked so that a trainer calls its batch hooks once a block."""

    def __init__(self, callback: Any) -> None:
        super().__init__()
        self.callback, self._supports_tf_logs = callback, False
        # For Keras's own loop. A trainer unwraps it.
        for name in dir(editions.EitherCallback):
            if name.startswith(("on_", "set_")):
                setattr(self, name, getattr(callback, name))


class BatchHooks:
    """A phase's batch hooks, called in this thread.

    Args:
        can_undo: Whether a block can be undone, and run again step by step. TerminateOnNaN then needn't watch.
    """

    def __init__(self, callbacks: Any, phase: Phase, *, can_undo: bool = False) -> None:
        self._begin, self._end = f"on_{phase}_batch_begin", f"on_{phase}_batch_end"
        names = [self._begin, self._end, *(["on_batch_begin", "on_batch_end"] if phase == "train" else [])]
        self.watchers: list[Any] = []
        self.alarms: list[Any] = []
        """The callbacks that act only on a loss that isn't finite."""
        self._bars: list[Any] = []
        self._onlookers: list[Any] = []
        self._in_order = list(callbacks.callbacks)
        if any(_definer(callbacks, name) != "keras CallbackList" for name in names):
            self.watchers = [callbacks]
            return
        for callback in callbacks.callbacks:
            busy = {kind for name in names if not _is_idle(callback, kind := _definer(callback, name))}
            is_tqdm = _name(type(callback)) == _TQDM and phase == "train"
            if is_tqdm or (busy and any(callback is each for each in getattr(callbacks, "per_block", ()))):
                self._onlookers.append(callback)
            elif busy == {"keras TerminateOnNaN"} and can_undo:
                self.alarms.append(callback)
            elif busy:
                (self._bars if busy <= {_name(ProgressBar), "keras ProgbarLogger"} else self.watchers).append(callback)
        if self.watchers:
            self.watch_for_alarms()

    @property
    def watcher_name(self) -> str | None:
        return type(self.watchers[0]).__name__ if self.watchers else None

    def is_alarming(self, logs: dict[str, Any]) -> bool:
        return bool(self.alarms) and not math.isfinite(logs.get("loss", 0))

    def watch_for_alarms(self) -> None:
        watching = set(map(id, [*self.watchers, *self.alarms]))
        self.watchers, self.alarms = [each for each in self._in_order if id(each) in watching], []

    def begin(self, step: int) -> None:
        _call(self.watchers, self._begin, step, {})

    def end(self, step: int, logs: dict[str, Any]) -> None:
        _call(self.watchers, self._end, step, logs)

    def begin_block(self, step: int) -> None:
        _call(self._onlookers, self._begin, step, {})

    def end_block(self, step: int, steps: int, logs: dict[str, Any]) -> None:
        for callback in self._onlookers:
            # tqdm's bar moves by the "size" in the logs.
            _call([callback], self._end, step, {**logs, "size": steps} if _name(type(callback)) == _TQDM else logs)
        for bar in self._bars:
            editions.of(bar).batch_hook(bar, self._end)(step, logs)


def _call(callbacks: list[Any], hook: str, step: int, logs: dict[str, Any]) -> None:
    if callbacks:
        with costs.part("callbacks"):
            for callback in callbacks:
                try:  # noqa: SIM105 (this runs on every step)
                    editions.of(callback).batch_hook(callback, hook)(step, logs)
                except HookEnded:
                    pass


def _is_idle(callback: Any, definer: str) -> bool:
    return definer in _IDLE and _IDLE[definer](callback)


def _name(kind: type) -> str:
    package = "keras" if packages.is_keras(kind.__module__) else kind.__module__.partition(".")[0]
    return f"{package} {kind.__name__}"


def _definer(callback: Any, name: str) -> str:
    """Name the class that defines a hook, or the instance."""
    if name in vars(callback):
        return "the instance"
    return next((_name(kind) for kind in type(callback).__mro__ if name in vars(kind)), "keras Callback")
