"""`safetrain inspect`: what a checkpoint directory holds, as JSON and as text. It loads no TensorFlow."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from safetrain.errors import CheckpointError
from safetrain.memory import format_size
from safetrain.state.archive import MALFORMED, Archive
from safetrain.state.entries import Damaged
from safetrain.state.status import Status, clock_time
from safetrain.state.store import files_at, series_in

VERSION = 1
_EMPTY: dict[str, Any] = {"newest": None, "position": None, "history": {}, "models": [], "variables": {}}


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the report on a directory or on one file, as plain JSON values."""
    directory = Path(path).expanduser().absolute()
    status = Status.read(directory)
    series = files_at(path) if status is None else series_in(directory)  # a run may have yet to save
    run = status and {"state": status.state(directory), **vars(status)}
    return {"version": VERSION, "run": run, "series": [_series(name, paths) for name, paths in series.items()]}


def is_sound(report: dict[str, Any]) -> bool:
    return all(file["sound"] for series in report["series"] for file in series["files"])


def to_text(report: dict[str, Any]) -> str:
    blocks = [_of_run(report)] if report["run"] else []
    for series in report["series"]:
        rows = [("models", ", ".join(series["models"]))] if series["models"] else []
        for group, size in series["variables"].items():
            if size["count"]:
                rows.append((group, f"{size['count']:,} variable{'s' * (size['count'] > 1)}, {_size(size)}"))
        rows += [(name, _abridged(values)) for name, values in series["history"].items() if values]
        width = max((len(label) for label, _ in rows), default=0)
        lines = [f"{series['name']}: {_in_words(series['position']) if series['newest'] else 'no sound checkpoint'}"]
        lines += [f"  {label:{width}}  {text}" for label, text in rows]
        for file in series["files"]:
            verdict = f"sound, {_in_words(file['position'])}" if file["sound"] else f"NOT SOUND: {file['fault']}"
            lines.append(f"  {file['name']}  {_size(file)}, {verdict}")
        blocks.append("\n".join(lines))
    # Names come from the file, and may hold control characters.
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in "\n\n".join(blocks))


def _of_run(report: dict[str, Any]) -> str:
    run = dict(report["run"])
    state, saves = run.pop("state"), [file["written"] for each in report["series"] for file in each["files"]]
    facts = Status(**run).facts(state) | {"last save": clock_time(max(saves)) if saves else "none yet"}
    return "\n".join(f"{label + ':':10} {text}" for label, text in facts.items())


def _series(name: str, paths: list[Path]) -> dict[str, Any]:
    files, newest = [], _EMPTY
    for path in paths:
        file = {"name": path.name, "bytes": 0, "sound": False, "fault": None, "format": None, "position": None}
        file["written"] = 0.0
        try:
            file |= {"bytes": path.stat().st_size, "written": path.stat().st_mtime}
            newest = _summary(saved := Archive(path))
            file |= {"sound": True, "format": saved.format, "position": newest["position"]}
        except (Damaged, CheckpointError, OSError) as fault:
            if not os.path.lexists(path):  # a live run has replaced it
                continue
            file["fault"] = f"it is damaged ({fault})" if isinstance(fault, Damaged) else str(fault)
        files.append(file)
    return {"name": name, **newest, "files": files}


def _summary(saved: Archive) -> dict[str, Any]:
    state = saved.state
    try:
        remembered = [each.get("attributes", {}) for each in state.get("callbacks", {}).values()]
        histories = [
            each["history"] for each in remembered if isinstance(each.get("history"), dict) and "epoch" in each
        ]
        history = histories[-1] if histories else {}
        return {
            "newest": saved.path.name,
            "position": _position(state),
            "history": {str(name): [_plain(each) for each in values] for name, values in history.items()},
            "models": [str(each["names"][0]) for each in state.get("models", ())],
            "variables": {
                group: {"count": len(listed), "bytes": saved.sizes[group]} for group, listed in saved.variables.items()
            },
        }
    except MALFORMED as error:
        raise Damaged(f"its manifest has another form: {error!r:.200}") from error


def _position(state: dict[str, Any]) -> dict[str, Any]:
    if "position" not in state:
        return {"epoch": None, "step": None, "steps": int(state["step"]), "finished": None}
    at, finished = state["position"], state.get("finished")
    return {
        "epoch": int(at["epoch"]),
        "step": None if at["step"] is None else int(at["step"]),
        "steps": int(at["steps"]),
        "finished": None if finished is None else bool(finished),
    }


def _plain(value: Any) -> Any:
    """Return a logged value as strict JSON has it, where a NaN or an infinity is null."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist() if value.size else []
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, (int, float, str)) else str(value)


def _in_words(at: dict[str, Any]) -> str:
    if at["epoch"] is None:
        return f"at step {at['steps']:,}"
    if at["step"] is not None:
        return f"at step {at['step']:,} of epoch {at['epoch'] + 1}"
    return f"{'finished ' if at['finished'] else ''}after epoch {at['epoch']}"


def _abridged(values: list[Any]) -> str:
    shown = [
        f"{each:.4g}" if isinstance(each, float) else "nan" if each is None else f"{each!s:.40}" for each in values
    ]
    return ", ".join(shown if len(shown) <= 6 else [*shown[:2], "...", *shown[-3:]])


def _size(sized: dict[str, Any]) -> str:
    return format_size(sized["bytes"])
