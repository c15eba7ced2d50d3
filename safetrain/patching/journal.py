"""What a patched process has done, summed up by model, for the page of `safetrain run --report`."""

import atexit
import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from safetrain.eager import log as eager_log
from safetrain.leaks.cure_log import CureLog
from safetrain.messages import tell
from safetrain.report import Report

_SECONDS_BETWEEN_WRITES = 1.0
_MOST_MODELS, _MOST_FALLBACKS = 200, 50


class Journal:
    """The calls that were served and those that fell back. With a `folder`, it keeps a file there up to date."""

    def __init__(self, folder: str | None = None) -> None:
        self._path = folder and Path(folder, f"{time.time_ns()}.json")
        self._calls: dict[tuple[str, str], dict[str, Any]] = {}
        self._fallbacks: dict[tuple[str, str], int] = {}
        self._next_write, self._pid = 0.0, os.getpid()
        if folder:
            atexit.register(self._write)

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

    def fell_back(self, call: str, reason: str) -> None:
        """Say so the first time. Reasons that differ only in their figures count as one."""
        like = (key for key in self._fallbacks if key[0] == call and _words(key[1]) == _words(reason))
        if (key := next(like, None)) is None and len(self._fallbacks) < _MOST_FALLBACKS:
            tell(f"{call} runs in Keras's own loop, without checkpoints. {reason.rstrip('.')}.")
            key = call, reason
        if key:
            self._fallbacks[key] = self._fallbacks.get(key, 0) + 1
        if self._path and time.monotonic() >= self._next_write:
            self._write()

    def _write(self) -> None:
        if not self._path or os.getpid() != self._pid:
            return
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        calls = [{"model": model, "call": call, **entry} for (model, call), entry in list(self._calls.items())]
        fallbacks = [[*key, count] for key, count in list(self._fallbacks.items())]
        cures = list(CureLog.current.summary().values()) if CureLog.current else []
        eager = [[name, row.calls, row.traced, row.reason] for name, row in list(eager_log.rows.items())]
        with contextlib.suppress(OSError):  # a run must not fail because its supervisor has gone
            (draft := self._path.with_suffix(".draft")).write_text(
                json.dumps({"calls": calls, "fallbacks": fallbacks, "cures": cures, "eager": eager})
            )
            draft.replace(self._path)


def _words(text: str) -> str:
    return "".join(filter(str.isalpha, text))
