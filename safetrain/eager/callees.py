"""Counts the eager calls of one model or optimizer, and keeps the traces of those that come again and again."""

import collections
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from safetrain.eager import log
from safetrain.eager.proof import Proven, run_and_prove
from safetrain.eager.traced_calls import Call, StaysEager

_CALLS_BEFORE_A_TRACE = 4
_MOST_TRACES, _MOST_COUNTED = 8, 256
_FREE_ATTEMPTS, _CALLS_THAT_REPAY_ONE = 6, 25
_ATTRIBUTE = "_safetrain_calls"


@dataclass
class _Account:
    """What tracing has cost and gained for one kind of model. While it doesn't pay, each attempt doubles the wait."""

    attempts: int = 0
    traced_calls: int = 0

    @property
    def calls_before_a_trace(self) -> int:
        return _CALLS_BEFORE_A_TRACE << max(
            0, self.attempts - _FREE_ATTEMPTS - self.traced_calls // _CALLS_THAT_REPAY_ONE
        )


accounts: dict[Hashable, _Account] = collections.defaultdict(_Account)


class Callee:
    """The traces of one model or optimizer, which holds them, so that they die with it. A copy of it has none."""

    def __init__(self, owner: Any) -> None:
        self.row = log.row_of(getattr(owner, "name", None) or type(owner).__name__)
        self.is_refused = False
        self._account = accounts[type(owner).__qualname__, len(getattr(owner, "layers", ()))]
        self._counts: collections.Counter[int] = collections.Counter()
        self._traces: list[tuple[int, Hashable, Proven]] = []
        self._turn = threading.Lock()

    @staticmethod
    def of(owner: Any) -> "Callee":
        if (callee := vars(owner).get(_ATTRIBUTE)) is None:
            callee = vars(owner)[_ATTRIBUTE] = Callee(owner)
        return callee

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def refuse(self, reason: str) -> None:
        """Leave all later calls eager."""
        self.is_refused, self.row.reason, self._traces = True, reason, []

    def run(self, call: Call, key: Hashable) -> Any:
        """Return a call's result. `key` stands for its form, and for the global settings that it may read."""
        code = hash(key)
        for entry in self._traces:
            if entry[0] == code and entry[1] == key and not entry[2].watcher.change():
                return self._run_traced(call, entry)
        if len(self._counts) >= _MOST_COUNTED:
            self._counts.clear()
        self._counts[code] += 1
        if self._counts[code] <= self._account.calls_before_a_trace or not self._turn.acquire(blocking=False):
            return call.eagerly()
        try:
            self._counts[code] = 0
            self._account.attempts += 1
            result, outcome = run_and_prove(call)
        finally:
            self._turn.release()
        if isinstance(outcome, str):
            self.refuse(outcome)
        else:
            self._traces = [(code, key, outcome), *self._traces[: _MOST_TRACES - 1]]
        return result

    def _run_traced(self, call: Call, entry: tuple[int, Hashable, Proven]) -> Any:
        if entry is not self._traces[0]:
            self._traces = [entry, *(each for each in self._traces if each is not entry)]
        try:
            result = entry[2].traced(call)
        except StaysEager as reason:
            self.row.reason = str(reason)
        else:
            self.row.traced += 1
            self._account.traced_calls += 1
            return result
        return call.eagerly()
