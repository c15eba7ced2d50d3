"""What callbacks remember from epoch to epoch, for a checkpoint."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.state.tracked import has_state

_REMEMBERED = {
    "History": ("history", "epoch"),
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    **models.REMEMBERED_PRIVATELY,
}


def collect(callbacks: Sequence[Any]) -> dict[str, Any]:
    return {key: _state(callback) for key, callback in _keyed(callbacks).items()}


def restore(callbacks: Sequence[Any], states: dict[str, Any]) -> None:
    """Call this after `on_train_begin`, which resets them. A callback that is new to the run starts afresh."""
    for key, callback in _keyed(callbacks).items():
        if state := states.get(key):
            for name, value in state["attributes"].items():
                setattr(callback, name, value)
            if "own" in state and has_state(callback):
                callback.set_state(state["own"])


@contextlib.contextmanager
def continuing_logs(callbacks: Sequence[Any], states: dict[str, Any], *, is_finished: bool) -> Iterator[None]:
    """Have each CSVLogger whose `on_train_begin` runs in the block go on from the checkpoint's row.

    The rows after a finished fit's are a later fit's, and stay. So do all rows, if the block raises.
    """
    with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as on_error:
        for key, logger in _keyed(callbacks).items():
            if (size := states.get(key, {}).get("file_size")) is not None and os.path.isfile(logger.filename):
                if not is_finished:
                    path = Path(logger.filename)
                    on_error.callback(path.write_bytes, path.read_bytes())
                    os.truncate(path, min(size, path.stat().st_size))
                afterwards.callback(setattr, logger, "append", logger.append)
                logger.append = True
        yield
        on_error.pop_all()


def _keyed(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Name the callbacks with a state by class and count, so that adding a logger to a run shifts nothing."""
    keyed: dict[str, Any] = {}
    for callback in callbacks:
        if isinstance(callback, kinds.callback(*_REMEMBERED, "CSVLogger")) or has_state(callback):
            name = type(callback).__name__
            keyed[f"{name} {sum(key.split()[0] == name for key in keyed) + 1}"] = callback
    return keyed


def _state(callback: Any) -> dict[str, Any]:
    names = [
        name for kind, names in _REMEMBERED.items() if isinstance(callback, kinds.callback(kind)) for name in names
    ]
    state: dict[str, Any] = {"attributes": {name: getattr(callback, name) for name in names if hasattr(callback, name)}}
    if isinstance(callback, kinds.callback("CSVLogger")) and os.path.isfile(callback.filename):
        state["file_size"] = os.path.getsize(callback.filename)
    if has_state(callback):
        state["own"] = callback.get_state()
    return state
