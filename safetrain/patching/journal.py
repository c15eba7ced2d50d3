"""What a patched process has done, summed up by model, for the page of `safetrain run --report`."""

import atexit
import contextlib
import json
import math
import numbers
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetrain.eager import log as eager_log
from safetrain.leaks.cure_log import CureLog
from safetrain.messages import tell
from safetrain.report import Report
from safetrain.state.status import Status
from safetrain.watching import publishing
from safetrain.watching.progress import Progress

_SECONDS_BETWEEN_WRITES = 1.0
_MOST_MODELS, _MOST_FALLBACKS, _MOST_FITS, _MOST_POINTS = 200, 50, 6, 400


class Journal:
    """The calls that were served and those that fell back. With a `folder`, it keeps a file there up to date."""

    def __init__(self, folder: str | None = None) -> None:
        self._path = folder and Path(folder, f"{time.time_ns()}.json")
        self._calls: dict[tuple[str, str], dict[str, Any]] = {}
        self._fallbacks: dict[tuple[str, str], int] = {}
        self._next_write, self._pid = 0.0, os.getpid()
        self._fits: dict[str, dict[str, Any]] = {}
        self._turn = threading.Lock()
        if folder:
            atexit.register(self._write)
            publishing.listeners.append(self._note_status)

    def called(self, model: Any, report: Report | None, plan: object) -> None:
        if not (self._path and report):
            return
        key = model.name, report.call
        if key not in self._calls and len(self._calls) >= _MOST_MODELS:
            key = "(more models)", report.call
        entry = self._calls.setdefault(key, {"calls": 0, "steps": 0, "seconds": dict.fromkeys(report.seconds, 0.0)})
        entry["calls"] += 1
        entry["steps"] += report.steps
        entry["seconds"] = {part: seconds + report.seconds[part] for part, seconds in entry["seconds"].items()}
        entry["plan"], entry["watcher"] = str(plan or ""), report.watcher
        if time.monotonic() >= self._next_write:
            self._write()

    def fell_back(self, call: str, reason: str, keeping: str) -> None:
        """Say so the first time. Reasons that differ only in their figures count as one."""
        like = (key for key in self._fallbacks if key[0] == call and _words(key[1]) == _words(reason))
        if (key := next(like, None)) is None and len(self._fallbacks) < _MOST_FALLBACKS:
            tell(f"{call} runs in Keras's own loop{keeping}. {reason.rstrip('.')}.")
            key = call, reason
        if key:
            self._fallbacks[key] = self._fallbacks.get(key, 0) + 1
        if self._path and time.monotonic() >= self._next_write:
            self._write()

    def _note_status(self, status: Status, progress: Progress) -> None:
        """Keep a fit's latest status and its losses. A thread that watches the fit calls this."""
        losses = {name: _thinned(each) for name, each in list(progress.history().items()) if name.endswith("loss")}
        key = f"{status.series}{progress.title and ': '}{progress.title}"
        self._fits.pop(key, None)
        self._fits = dict([*self._fits.items(), (key, {"status": vars(status), "losses": losses})][-_MOST_FITS:])
        if time.monotonic() >= self._next_write or status.ended not in (None, "finished"):
            self._write()

    def _write(self) -> None:
        if not self._path or os.getpid() != self._pid:
            return
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        calls = [{"model": model, "call": call, **entry} for (model, call), entry in list(self._calls.items())]
        fallbacks = [[*key, count] for key, count in list(self._fallbacks.items())]
        cures = list(CureLog.current.summary().values()) if CureLog.current else []
        eager = [[name, row.calls, row.traced, row.reason] for name, row in list(eager_log.rows.items())]
        whole = {"calls": calls, "fallbacks": fallbacks, "cures": cures, "eager": eager, "fits": self._fits}
        with self._turn, contextlib.suppress(OSError):  # a run must not fail because its supervisor has gone
            (draft := self._path.with_suffix(".draft")).write_text(json.dumps(whole))
            draft.replace(self._path)


def _thinned(values: Sequence[Any]) -> list[tuple[int, float]]:
    """Return some epochs' numbers, each with its finite value."""
    points = [(epoch, float(each)) for epoch, each in enumerate(list(values), 1) if isinstance(each, numbers.Real)]
    points = [each for each in points if math.isfinite(each[1])]
    return points[::-1][:: len(points) // _MOST_POINTS + 1][::-1]


def _words(text: str) -> str:
    return "".join(filter(str.isalpha, text))
