"""What callbacks remember from epoch to epoch, for a checkpoint."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetrain._private.editions import kinds
from safetrain.introspection.reach import REMEMBERED, remembered_by
from safetrain.state.tracked import has_state


def collect(callbacks: Sequence[Any]) -> dict[str, Any]:
    return {key: _state(callback) for key, callback in _keyed(callbacks).items()}


def restore(callbacks: Sequence[Any], states: dict[str, Any]) -> None:
    """Call this after `on_train_begin`, which resets them. One that is new, or monitors another log, starts afresh."""
    for key, callback in _keyed(callbacks).items():
        monitor = _monitor(callback)
        if (state := states.get(key)) and state.get("monitor", monitor) == monitor:
            for name, value in state["attributes"].items():
                setattr(callback, name, value)
            if "own" in state and has_state(callback):
                callback.set_state(state["own"])


def go_on_after_stopping(callbacks: Sequence[Any], *, afresh: bool) -> bool:
    """Take back an early stop that the present patience wouldn't have made, and tell whether there was one.

    Args:
        afresh: Whether the run has been changed, so that the wait for an improvement begins again.
    """
    stoppers = [each for each in callbacks if isinstance(each, kinds.callback("EarlyStopping")) and each.stopped_epoch]
    if not afresh and any(each.wait >= each.patience for each in stoppers):
        return False
    for each in stoppers:
        each.stopped_epoch, each.wait = 0, 0 if afresh else each.wait
    return afresh or bool(stoppers)


def align_history(callbacks: Sequence[Any], new: Sequence[str], gone: Sequence[str]) -> None:
    """Give History NaN for the `new` logs in the epochs so far, to keep its lists in step, and drop those `gone`."""
    for each in (each for each in callbacks if isinstance(each, kinds.callback("History"))):
        kept = {name: values for name, values in each.history.items() if name not in gone}
        validated = kept.get("val_loss", each.epoch)
        each.history = kept | {
            name: [math.nan] * len(validated if name.startswith("val_") else each.epoch) for name in new
        }


def leave_out_headers(loggers: Sequence[Any]) -> None:
    """Keep CSVLoggers from writing a second header into files that have been put back."""
    for logger in loggers:
        logger.append_header = not (os.path.isfile(logger.filename) and os.path.getsize(logger.filename))


@contextlib.contextmanager
def continuing_logs(callbacks: Sequence[Any], states: dict[str, Any], *, is_finished: bool) -> Iterator[None]:
    """Have each CSVLogger whose `on_train_begin` runs in the block go on from the checkpoint's row.

    The rows after a finished fit's are a later fit's, and stay. So do all rows, if the block raises.
    """
    with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as on_error:
        for key, logger in _keyed(callbacks).items():
            if (size := states.get(key, {}).get("file_size")) is not None:
                if not is_finished and os.path.isfile(logger.filename):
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
        if isinstance(callback, kinds.callback(*REMEMBERED)) or has_state(callback):
            name = type(callback).__name__
            keyed[f"{name} {sum(key.split()[0] == name for key in keyed) + 1}"] = callback
    return keyed


def _monitor(callback: Any) -> str:
    """Say what a callback's best score is the best of."""
    return f"{getattr(callback, 'monitor', None)} {getattr(callback, 'mode', None)}" if remembered_by(callback) else ""


def _state(callback: Any) -> dict[str, Any]:
    names = remembered_by(callback)
    state: dict[str, Any] = {"attributes": {name: getattr(callback, name) for name in names if hasattr(callback, name)}}
    if isinstance(callback, kinds.callback("CSVLogger")) and os.path.isfile(callback.filename):
        state["file_size"] = os.path.getsize(callback.filename)
    state["monitor"] = _monitor(callback)
    if has_state(callback):
        state["own"] = callback.get_state()
    return state
