"""All that a fit has altered beside its variables, and how a resumed run comes to trace the same steps."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from safetrain._private import models
from safetrain.resume.comparison import Match
from safetrain.resume.python_state import STEP, PythonState
from safetrain.resume.recompiling import Recompiling
from safetrain.resume.run import Run
from safetrain.state.tracked import Tracked


class Alterations:
    """A fit's Python state, flags and compilation: as they are now, and as they were when each step was traced.

    The two can differ, since a compiled model's trace goes on with the values that it saw. Make this after
    `on_train_begin`, which a resumed run calls too.
    """

    def __init__(self, run: Run, *, is_saved: bool) -> None:
        self._run = run
        self.python, self._recompiling = PythonState(run, is_saved=is_saved), Recompiling(run, is_saved=is_saved)
        self._as_traced: dict[int, dict[str, Any]] = {}  # by the runner's number, the oldest first
        self._first_flags: list[dict[str, bool] | None] = []

    @contextlib.contextmanager
    def watching_traces(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number, runner in enumerate(self._run.active):
                stack.enter_context(runner.tracing_within(functools.partial(self._tracing, number)))
            yield

    def collect(self, tracked: Tracked) -> tuple[dict[str, Any], list[str]]:
        """Return a checkpoint's entries, and each reason why they aren't the whole story."""
        python, lost = self.python.collect(tracked)
        reasons = [
            f"`{name}` changes while it trains, and is too large to save or of a kind that can't be. Keep such state "
            "as numbers, small arrays and generators, or give its owner get_state() and set_state(state)"
            for name in lost
        ]
        try:
            compilation = self._recompiling.compilation()
        except ValueError as error:
            compilation = None
            reasons.append(f"{error}. Make each phase a call of `fit`")
        traced = [{"runner": number, **each} for number, each in self._as_traced.items() if any(each.values())]
        flags = self._recompiling.flags()
        altered = {
            "traced": traced,
            "flags": flags,
            "first flags": next(iter(self._first_flags), None),
            "compile": compilation,
        }
        return {"python": python, "alterations": {**altered, "any": any(altered.values())}}, reasons

    def trace_as_saved(self, state: dict[str, Any], trace: Callable[[], None]) -> None:
        """Have `trace` make the traces that the saved run had, with the model as it was for each."""
        saved = state.get("alterations") or {"traced": [], "compile": None, "first flags": None}
        # Weights are made, and an optimizer is built, by the flags of their first trace.
        self._first_flags = [saved["first flags"]]
        self._recompiling.set_flags(saved["first flags"])
        flags = next((each["flags"] for each in saved["traced"] if each["runner"] == 0), None)
        if saved["compile"]:
            if not all(layer.built for layer in models.all_layers(self._run.model)):
                trace()
            self._recompiling.set_flags(flags)
            self._recompiling.compile(saved["compile"])
        trace()
        self._recompiling.set_flags(flags)
        for each in saved["traced"]:
            self.python.restore({STEP: each["values"]} if each["values"] else {})
            self._run.active[each["runner"]].trace_now(anew=True)

    def restore(self, state: dict[str, Any], match: Match) -> list[str]:
        """Put back the state of the checkpoint's moment, and name whatever had no place."""
        self._recompiling.set_flags(state.get("alterations", {}).get("flags"))
        return self.python.restore(state.get("python", {}), match)

    @contextlib.contextmanager
    def _tracing(self, number: int, is_first: bool) -> Iterator[None]:
        if is_first:
            self._as_traced.pop(number, None)
            self._as_traced[number] = {"values": self.python.of_step(), "flags": self._recompiling.flags()}
            self._first_flags = self._first_flags or [self._as_traced[number]["flags"]]
        with self.python.building():
            yield
