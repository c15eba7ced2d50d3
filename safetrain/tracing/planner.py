"""Chooses between the graph and XLA for each batch of a step, and keeps the programs within their budgets."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from safetrain.data.layout import Layout
from safetrain.messages import warn
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.plans import Budget, obstacle_to_xla
from safetrain.tracing.trace import Trace, is_static

# A step that trips XLA's guards runs on the graph. Trips that come close together send ever more steps after it.
_BACKOFF_FOR_A_FAILURE = 16
_MOST_BACKOFF = 1_024


@dataclass(frozen=True)
class Decision:
    """A run's choice between the graph and XLA: all that a resumed run needs to choose as the first one did."""

    xla: bool = False
    reason: str = ""
    rows: int | None = None
    """Under "auto", only batches of this size are worth compiling."""
    countdown: int | None = None
    """A run of unknown length is compiled after this many more steps, having shown itself to be long."""
    fallback_steps: int = 0
    """How many more steps run on the graph, because XLA's guards have tripped."""
    backoff: int = 0
    """How many steps the next trip adds to its detour. Each sound step under XLA takes one off."""

    def to_stored(self) -> dict[str, Any]:
        """Return the form that checkpoints hold. Keys may be added, but never changed."""
        chosen = {"xla": self.xla, "reason": self.reason, "rows": self.rows, "countdown": self.countdown}
        return {**chosen, "detour": self.fallback_steps, "distrust": self.backoff}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Decision":
        chosen = cls(xla=stored["xla"], reason=stored["reason"], rows=stored["rows"], countdown=stored["countdown"])
        return dataclasses.replace(chosen, fallback_steps=stored.get("detour", 0), backoff=stored.get("distrust", 0))


class Planner:
    """The keeper of one step's `Decision`, which it makes at the start of a run and revises if XLA can't serve.

    Args:
        ask_jit: Returns how the step may use XLA, and why. It is asked again after `forget`.
    """

    def __init__(self, name: str, options: Options, ask_jit: Callable[[], tuple[Jit, str]]) -> None:
        self._name, self._options, self._ask_jit = name, options, ask_jit
        self._answer: tuple[Jit, str] | None = None
        self.decision = Decision()
        self._steps_planned = 0
        self._pinned = self._said_shapes_ran_out = self._said_ruinous = False

    @property
    def jit(self) -> Jit:
        return self._jit_and_reason()[0]

    @property
    def keeps_tripping(self) -> bool:
        """Whether nearly all steps that are meant for XLA now run on detours."""
        return self.decision.backoff == _MOST_BACKOFF

    def decide(self, trace: Trace, layout: Layout, steps: int | None) -> None:
        """Plan a run of `steps` steps like `layout`. Earlier runs count too, since the program will be kept."""
        self._pinned = False
        self._steps_planned += steps or 0
        self.decision = Decision(self.jit.forced, self._jit_and_reason()[1], layout.rows)
        if self.jit is Jit.ON and trace.is_ruined_by_xla and not self._said_ruinous:
            self._said_ruinous = True
            warn(
                f"`{self._name}` trains convolutions, which XLA makes several times slower on a CPU, and it is "
                f'compiled because {self.decision.reason}. Drop that, and jit="auto" will choose the faster plan.'
            )
        if self.jit is not Jit.AUTO:
            return
        to_repay = trace.verdict.steps_to_repay * len(self._options.buckets or [None])
        if obstacle := obstacle_to_xla(trace):
            self.give_up(obstacle)
        elif self._steps_planned >= to_repay:
            self._choose_xla()
        elif steps is None:
            reason = "the run hasn't yet proved long enough to repay compiling"
            self.decision = Decision(False, reason, layout.rows, to_repay - self._steps_planned)
        else:
            self.give_up(f"a run of {steps:,} steps is too short to repay compiling")

    def pin(self, decision: Decision) -> None:
        """Adopt a checkpoint's decision, unless the user now forces one."""
        if self.jit is Jit.AUTO:
            self.decision, self._pinned = decision, True
        else:
            self._set_fallback(decision.fallback_steps, decision.backoff)

    def forget(self) -> None:
        """The traces have been dropped, so earlier runs no longer count. The present run keeps its decision."""
        self._steps_planned, self._answer = 0, None

    def count(self, steps: int) -> None:
        if self.decision.countdown is not None:
            self._steps_planned += steps
            self.decision = dataclasses.replace(self.decision, countdown=(left := self.decision.countdown - steps))
            if left <= 0:
                self._choose_xla()

    def trip(self) -> None:
        """The next step has tripped XLA's guards, so it starts a detour."""
        backoff = self.decision.backoff
        self._set_fallback(1 + backoff, min(2 * backoff + _BACKOFF_FOR_A_FAILURE, _MOST_BACKOFF))

    def advance(self, steps: int) -> None:
        """Count steps that were meant for XLA, and that have all run there or all on a detour."""
        fallback_steps, backoff = self.decision.fallback_steps, self.decision.backoff
        if fallback_steps:
            self._set_fallback(fallback_steps - steps, backoff)
        elif backoff:
            self._set_fallback(0, max(0, backoff - steps))

    def forget_trips(self) -> None:
        """Have the next step tried under XLA, whatever earlier ones met."""
        self._set_fallback(0, 0)

    def give_up(self, reason: str) -> None:
        self.decision = Decision(False, reason, self.decision.rows)

    def wants_xla(self, trace: Trace, layout: Layout) -> bool:
        if not self.decision.xla or self.jit.forced:
            return self.decision.xla
        if layout.rows == self.decision.rows and not is_static(trace.layout) and not self._options.buckets:
            self.give_up(obstacle_to_xla(trace) or "")
        return self.decision.xla and layout.rows == self.decision.rows and obstacle_to_xla(trace) is None

    def admit(self, kept: int) -> bool:
        """Tell whether an XLA program beyond those `kept` fits in the budgets, and say so once when it doesn't."""
        most = self._options.max_traces
        if kept >= most:
            if not self._said_shapes_ran_out:
                self._said_shapes_ran_out = True
                _warn(f"`{self._name}` has been compiled for {most} shapes (`max_traces`)", "pad to a few lengths")
            return False
        if self.jit.forced:
            return True
        if Budget.spent >= Budget.PROGRAMS and not self._pinned:
            self.give_up(f"this process has used its budget of {Budget.PROGRAMS} XLA programs")
            if not Budget.announced:
                Budget.announced = True
                _warn(f"This process has compiled {Budget.PROGRAMS} steps", "reuse one trainer, or use `isolated`")
            return False
        Budget.spent += 1
        return True

    def _jit_and_reason(self) -> tuple[Jit, str]:
        self._answer = self._answer or self._ask_jit()
        return self._answer

    def _set_fallback(self, fallback_steps: int, backoff: int) -> None:
        self.decision = dataclasses.replace(self.decision, fallback_steps=fallback_steps, backoff=backoff)

    def _choose_xla(self) -> None:
        self.decision = Decision(
            True,
            "the step is made of many small ops, and the run is long enough to repay compiling",
            self.decision.rows,
        )


def _warn(what: str, cure: str) -> None:
    warn(f"{what}, and XLA never frees a program, so new ones run on the plain graph. To keep XLA's speed, {cure}.")
