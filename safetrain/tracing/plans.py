"""How a step runs, and why."""

from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from safetrain.tracing.trace import Trace, is_static


@dataclass(frozen=True)
class Split:
    """The parts in which a batch runs. It prints as a sentence."""

    batch_size: int
    rows: int
    """The most rows in a part."""
    reason: str
    dependence: str | None = None
    """Why the parts give another result than the whole batch, if they do."""

    def __str__(self) -> str:
        caveat = f" That changes the result, since {self.dependence}." if self.dependence else ""
        return (
            f"A batch of {self.batch_size:,} rows is split into parts of {self.rows:,}, because {self.reason}.{caveat}"
        )


@dataclass(frozen=True)
class Plan:
    """How the training step runs. It prints as a sentence."""

    mode: Literal["eager", "graph", "xla"]
    reason: str
    steps_per_call: int = 1
    """The most steps that one call runs."""
    watcher: str | None = None
    """The callback whose batch hook cuts the blocks short, if there is one."""
    split: Split | None = None
    rewrites: tuple[str, ...] = ()
    """What the step computes in a cheaper form than Keras's."""

    def __str__(self) -> str:
        if self.mode == "eager":
            return f"Steps run eagerly, one by one, because {self.reason}."
        where = "through XLA" if self.mode == "xla" else "on the graph"
        blocks = f"up to {self.steps_per_call:,} a call" if self.steps_per_call > 1 else "one a call"
        hook = f" ({self.watcher} has a batch hook)" if self.watcher else ""
        split = f" {self.split}" if self.split else ""
        rewritten = f" Rewritten: {', '.join(self.rewrites)}." if self.rewrites else ""
        return f"Steps run {where}, {blocks}{hook}, because {self.reason}.{split}{rewritten}"


class Budget:
    """The count of XLA programs that `jit="auto"` has made. Each keeps 3 to 12 MiB for good, so there is a limit."""

    PROGRAMS = 16
    spent = 0
    announced = False


def obstacle_to_xla(trace: Trace) -> str | None:
    """Return why `"auto"` wouldn't compile a trace, however long the run."""
    if not all(spec.dense for spec in trace.layout.specs):
        return "XLA takes no sparse or ragged input"
    if any(spec.dtype == tf.string for spec in trace.layout.specs) and not trace.verdict.prologue:
        return "XLA takes no text"
    if not is_static(trace.layout):
        return "the shapes vary, and XLA would keep a program for each (`buckets` bounds them)"
    return trace.verdict.obstacle
