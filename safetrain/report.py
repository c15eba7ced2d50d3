"""`trainer.report`: what a call cost, and the one change that would help most."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

from safetrain import pages
from safetrain.costs import Meter
from safetrain.memory import format_size

_WORTH_CHANGING = 0.15
# What a call of its own for each step costs, beside the hook's own time.
_SECONDS_A_CALL = 0.0004
_ADVICE = {
    "input": "waiting for input. Prepare the data once and pass arrays; or give the pipeline parallel calls and "
    "cache(), or a PyDataset workers",
    "saving": 'checkpoints. Save less often, as with checkpoint_every="10min"',
    "validation": "validation. Raise `validation_freq` or `validation_batch_size`, or hold out fewer rows",
    "callbacks": "callbacks. Have them do less at the end of each epoch",
    "tracing": "tracing and compiling, which a longer run or a later call doesn't repeat. Keep the same model",
}


@dataclass(frozen=True)
class Report:
    """The costs of one call of a trainer. It prints as a table."""

    call: str
    seconds: Mapping[str, float]
    """By part: "tracing", "input", "steps", "validation", "callbacks" and "saving". They add up to the call's time."""
    peak_memory: int
    """The most that the process was seen to hold, in bytes."""
    steps: int
    watcher: str | None = None
    """The callback whose batch hook cut the blocks short, if there was one."""

    @classmethod
    def of(cls, call: str, meter: Meter, watcher: str | None) -> "Report":
        peak = meter.stop()
        return cls(call, {str(name): seconds for name, seconds in meter.seconds.items()}, peak, meter.steps, watcher)

    @property
    def advice(self) -> str:
        """The one change that would help most."""
        costs, advice = {name: self.seconds[name] for name in _ADVICE}, dict(_ADVICE)
        if self.watcher:
            costs["callbacks"] += min(self.seconds["steps"], self.steps * _SECONDS_A_CALL)
            advice["callbacks"] = (
                f"the batch hook of {self.watcher}, which also allows only one step a call. Use an epoch hook; or, if "
                "it only looks, wrap it in safetrain.callbacks.per_block"
            )
        worst = max(costs, key=costs.__getitem__)
        if (share := costs[worst] / self._total) < _WORTH_CHANGING:
            return "The time went to the steps themselves, so only a cheaper model or a faster device would help much."
        return f"{share:.0%} of the time went to {advice[worst]}."

    def __str__(self) -> str:
        rows = [
            f"  {name:<11}{seconds:>9.2f} s {seconds / self._total:>5.0%}" for name, seconds in self.seconds.items()
        ]
        return "\n".join([self._headline, *rows, self.advice])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._headline)}</p>{self.to_table()}<p>{escape(self.advice)}</p>"

    def to_table(self) -> str:
        """Return the parts as an HTML table."""
        rows = [(name, f"{seconds:,.2f} s", seconds / self._total) for name, seconds in self.seconds.items()]
        return pages.table(["part", "time", "share"], rows)

    @property
    def _total(self) -> float:
        return sum(self.seconds.values()) or 1e-9

    @property
    def _headline(self) -> str:
        return (
            f"{self.call}: {self.steps:,} steps in {self._total:.2f} s, with a peak of {format_size(self.peak_memory)}."
        )
