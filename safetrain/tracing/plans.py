"""The plan of a step: how it runs, and why. `trainer.plan` shows it, and a checkpoint pins it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from safetrain.tracing.rewrites.catalogue import Choice

MOST_BACKOFF = 1_024


@dataclass(frozen=True)
class Split:
    """The parts in which a batch runs. It prints as a sentence."""

    batch_size: int
    rows: int
    """The most rows in a part."""
    reason: str
    dependence: str | None = None
    """Why the parts may give another result than the whole batch, unless it is proven that they don't."""

    def __str__(self) -> str:
        caveat = f" That can change the result, since {self.dependence}." if self.dependence else ""
        return (
            f"A batch of {self.batch_size:,} rows is split into parts of {self.rows:,}, because {self.reason}.{caveat}"
        )


@dataclass(frozen=True)
class Plan:
    """The way a step runs, with all that a resumed run needs to round alike. It prints as a sentence."""

    choice: Literal["eager", "graph", "xla"] = "graph"
    reason_for_choice: str = ""
    steps_per_call: int = 1
    """The most steps that one call runs."""
    watcher: str | None = None
    """The callback whose batch hook cuts the blocks short, if there is one."""
    split: Split | None = None
    rewrites: tuple[str, ...] = ()
    """The rewrites that the step uses."""

    xla_rows: int | None = field(default=None, repr=False)
    """Under "auto", only batches of this size are worth compiling."""
    countdown: int | None = field(default=None, repr=False)
    """A run of unknown length is compiled after this many more steps, having shown itself to be long."""
    fallback_steps: int = field(default=0, repr=False)
    """How many more steps run on the graph, because a step has failed XLA's guards."""
    backoff: int = field(default=0, repr=False)
    """How many steps the next such failure adds to `fallback_steps`. Each sound step under XLA takes one off."""
    allowed_rewrites: Choice = field(default=Choice(), repr=False)
    checked_sites: frozenset[str] | None = field(default=frozenset(), repr=False)
    """The kinds of site at which the rewrites have been checked; None for all, as in a run that 0.2 began."""
    fuses_products: bool = field(default=True, repr=False)
    """Whether TensorFlow may fuse matrix products with their biases."""
    rows_in_a_part: Mapping[str, int] = field(default_factory=dict, repr=False, hash=False)
    """For each layout that is split."""

    @property
    def mode(self) -> Literal["eager", "graph", "xla"]:
        """Where the steps run now."""
        return "graph" if self.backoff == MOST_BACKOFF else self.choice

    @property
    def reason(self) -> str:
        """Why they run there, as the end of a sentence."""
        if self.backoff == MOST_BACKOFF:
            return "they keep meeting NaN or infinite values, which XLA treats differently"
        return self.reason_for_choice

    def to_stored(self) -> dict[str, Any]:
        """Return the form that checkpoints hold. Keys may be added, but never changed."""
        return {
            "xla": self.choice == "xla",
            "reason": "" if self.choice == "eager" else self.reason_for_choice,
            "rows": self.xla_rows,
            "countdown": self.countdown,
            "detour": self.fallback_steps,
            "distrust": self.backoff,
            "rewrites": list(self.allowed_rewrites.names),
            "rewrites compile": self.allowed_rewrites.compiles,
            "rewrites checked": None if self.checked_sites is None else sorted(self.checked_sites),
            "fuses products": self.fuses_products,
            "split": dict(self.rows_in_a_part),
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Plan":
        """Read one of a checkpoint's plans. Those of format 1 have only the first four keys."""
        return cls(
            "xla" if stored["xla"] else "graph",
            stored["reason"],
            xla_rows=stored["rows"],
            countdown=stored["countdown"],
            fallback_steps=stored.get("detour", 0),
            backoff=stored.get("distrust", 0),
            allowed_rewrites=Choice(tuple(stored.get("rewrites", ())), stored.get("rewrites compile", False)),
            checked_sites=None if (checked := stored.get("rewrites checked")) is None else frozenset(checked),
            fuses_products=stored.get("fuses products", True),
            rows_in_a_part=stored.get("split", {}),
        )

    def __str__(self) -> str:
        if self.mode == "eager":
            return f"Steps run eagerly, one by one, because {self.reason}."
        where = "through XLA" if self.mode == "xla" else "on the graph"
        blocks = f"up to {self.steps_per_call:,} a call" if self.steps_per_call > 1 else "one a call"
        hook = f" ({self.watcher} has a batch hook)" if self.watcher else ""
        split = f" {self.split}" if self.split else ""
        rewritten = f" Rewritten: {', '.join(self.rewrites)}." if self.rewrites else ""
        return f"Steps run {where}, {blocks}{hook}, because {self.reason}.{split}{rewritten}"
