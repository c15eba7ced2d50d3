"""Chooses between the graph and XLA for each batch of a step, and keeps the XLA programs within their budgets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain.data.layout import Layout
from safetrain.messages import warn
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.plans import MOST_BACKOFF, Plan
from safetrain.tracing.trace import Trace, is_static

# A step that fails XLA's guards runs on the graph. Failures that come close together send ever more steps after it.
_BACKOFF_FOR_A_FAILURE = 16


class Budget:
    """The count of XLA programs that `jit="auto"` has made. Each keeps 3 to 12 MiB for good, so there is a limit."""

    PROGRAMS = 16
    spent = 0
    announced = False


class Planner:
    """The maker of one step's plan. It decides at the start of a run, and again if XLA can't serve.

    Args:
        ask_jit: Returns how the step may use XLA, and why. It is asked again after `forget`.
    """

    def __init__(self, name: str, options: Options, ask_jit: Callable[[], tuple[Jit, str]]) -> None:
        self._name, self._options, self._ask_jit = name, options, ask_jit
        self._answer: tuple[Jit, str] | None = None
        self.plan = Plan()
        self._steps_planned = 0
        self._pinned = self._said_shapes_ran_out = self._said_ruinous = False

    @property
    def jit(self) -> Jit:
        return self._jit_and_reason()[0]

    def decide(self, trace: Trace, layout: Layout, steps: int | None) -> None:
        """Plan a run of `steps` steps like `layout`. Earlier runs count too, since the program will be kept."""
        self._pinned = False
        self._steps_planned += steps or 0
        self.plan = Plan("xla" if self.jit.forced else "graph", self._jit_and_reason()[1], xla_rows=layout.rows)
        if self.jit is Jit.ON and trace.is_ruined_by_xla and not self._said_ruinous:
            self._said_ruinous = True
            warn(
                f"`{self._name}` trains convolutions, which XLA makes several times slower on a CPU, and it is "
                f'compiled because {self.plan.reason}. Drop that, and jit="auto" will choose the faster plan.'
            )
        if self.jit is not Jit.AUTO:
            return
        to_repay = trace.verdict.steps_to_repay * len(self._options.buckets or [None])
        if obstacle := _obstacle_to_xla(trace):
            self.choose_graph(obstacle)
        elif self._steps_planned >= to_repay:
            self._choose_xla()
        elif steps is None:
            self.choose_graph("the run hasn't yet proved long enough to repay compiling")
            self._amend(countdown=to_repay - self._steps_planned)
        else:
            self.choose_graph(f"a run of {steps:,} steps is too short to repay compiling")

    def pin(self, saved: Plan) -> None:
        """Adopt a checkpoint's choice between the graph and XLA, unless the user now forces one."""
        if self.jit is Jit.AUTO:
            self.plan, self._pinned = saved, True
        else:
            self._amend(fallback_steps=saved.fallback_steps, backoff=saved.backoff)

    def forget(self) -> None:
        """Stop counting earlier runs, whose traces have been dropped. The present run keeps its plan."""
        self._steps_planned, self._answer = 0, None

    def count_down(self, steps: int) -> None:
        """Count the steps of a run of unknown length, and choose XLA once they are enough."""
        if self.plan.countdown is not None:
            self._steps_planned += steps
            self._amend(countdown=(left := self.plan.countdown - steps))
            if left <= 0:
                self._choose_xla()

    def fall_back(self) -> None:
        """Send the next step, which has failed XLA's guards, to the graph; and more, if others have failed lately."""
        backoff = self.plan.backoff
        self._amend(fallback_steps=1 + backoff, backoff=min(2 * backoff + _BACKOFF_FOR_A_FAILURE, MOST_BACKOFF))

    def advance(self, steps: int) -> None:
        """Count steps that were meant for XLA, and that have all run there or all fallen back to the graph."""
        if self.plan.fallback_steps:
            self._amend(fallback_steps=self.plan.fallback_steps - steps)
        elif self.plan.backoff:
            self._amend(backoff=max(0, self.plan.backoff - steps))

    def forget_failures(self) -> None:
        """Have the next step tried under XLA, whatever earlier ones met."""
        if self.plan.fallback_steps or self.plan.backoff:
            self._amend(fallback_steps=0, backoff=0)

    def choose_graph(self, reason: str) -> None:
        self.plan = Plan("graph", reason, xla_rows=self.plan.xla_rows)

    def wants_xla(self, trace: Trace, layout: Layout) -> bool:
        """Tell whether batches of this layout are to run under XLA."""
        if self.plan.choice != "xla" or self.jit.forced:
            return self.plan.choice == "xla"
        if layout.rows != self.plan.xla_rows:
            return False
        if (obstacle := _obstacle_to_xla(trace)) and not is_static(trace.layout) and not self._options.buckets:
            self.choose_graph(obstacle)
        return obstacle is None

    def admit(self, kept: int, is_new: bool) -> bool:
        """Tell whether an XLA program beyond those `kept` fits in the budgets, and say so once when it doesn't.

        One that isn't new to the process takes no more memory.
        """
        most = self._options.max_traces
        if kept >= most:
            if not self._said_shapes_ran_out:
                self._said_shapes_ran_out = True
                _warn(f"`{self._name}` has been compiled for {most} shapes (`max_traces`)", "pad to a few lengths")
            return False
        if self.jit.forced or not is_new:
            return True
        if Budget.spent >= Budget.PROGRAMS and not self._pinned:
            self.choose_graph(f"this process has used its budget of {Budget.PROGRAMS} XLA programs")
            if not Budget.announced:
                Budget.announced = True
                _warn(f"This process has compiled {Budget.PROGRAMS} steps", "reuse one trainer, or use `isolated`")
            return False
        Budget.spent += 1
        return True

    def _jit_and_reason(self) -> tuple[Jit, str]:
        self._answer = self._answer or self._ask_jit()
        return self._answer

    def _amend(self, **changes: Any) -> None:
        self.plan = dataclasses.replace(self.plan, **changes)

    def _choose_xla(self) -> None:
        reason = "the step is made of many small ops, and the run is long enough to repay compiling"
        self.plan = Plan("xla", reason, xla_rows=self.plan.xla_rows)


def _obstacle_to_xla(trace: Trace) -> str | None:
    """Return why `"auto"` wouldn't compile a trace, however long the run."""
    if not all(spec.dense for spec in trace.layout.specs):
        return "XLA takes no sparse or ragged input"
    if any(spec.dtype == tf.string for spec in trace.layout.specs) and not trace.verdict.prologue:
        return "XLA takes no text"
    if not is_static(trace.layout):
        return "the shapes vary, and XLA would keep a program for each (`buckets` bounds them)"
    return trace.verdict.obstacle


def _warn(what: str, cure: str) -> None:
    warn(f"{what}, and XLA never frees a program, so new ones run on the plain graph. To keep XLA's speed, {cure}.")
