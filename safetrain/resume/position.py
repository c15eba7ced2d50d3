"""How far a fit has come."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safetrain.data.feed import DataPosition, Feed


class Position(NamedTuple):
    """A point between two blocks of a fit, from which it can go on."""

    epoch: int
    step: int | None = None
    """The steps done in that epoch; None before it begins."""
    steps: int = 0
    """The steps done in all."""
    stopped: bool = False
    """Whether a callback has set `stop_training`."""
    logs: Mapping[str, Any] = {}
    """The last step's, or between epochs the last epoch's."""
    in_data: tuple[DataPosition, ...] = ()
    """Where the training data stands, and then the validation data."""

    @property
    def is_in_epoch(self) -> bool:
        return self.step is not None

    def is_finished(self, epochs: range) -> bool:
        """Tell whether the fit is over. An epoch that a callback has stopped must first be validated and closed."""
        return not self.is_in_epoch and (self.stopped or self.epoch >= epochs.stop)

    def after(self, steps: int, logs: Mapping[str, Any], feeds: Sequence[Feed], *, stopped: bool) -> "Position":
        """Return the position some steps further on in this epoch."""
        in_data = tuple([feed.position for feed in feeds])
        return Position(self.epoch, (self.step or 0) + steps, self.steps + steps, stopped, logs, in_data)

    def next_epoch(self, logs: Mapping[str, Any], feeds: Sequence[Feed], *, stopped: bool) -> "Position":
        return Position(self.epoch + 1, None, self.steps, stopped, logs, tuple(feed.position for feed in feeds))

    def to_stored(self) -> dict[str, Any]:
        """Return the form that checkpoints hold. Its keys never change."""
        return {
            "epoch": self.epoch,
            "step": self.step,
            "steps": self.steps,
            "stopped": self.stopped,
            "logs": self.logs,
            "feeds": [{"lap": at.data_pass, "index": at.batch, "counted": at.counted} for at in self.in_data],
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Position":
        in_data = tuple(DataPosition(feed["lap"], feed["index"], feed["counted"]) for feed in stored["feeds"])
        return cls(stored["epoch"], stored["step"], stored["steps"], stored["stopped"], stored["logs"], in_data)

    def __str__(self) -> str:
        return f"at step {self.step:,} of epoch {self.epoch + 1}" if self.is_in_epoch else f"after epoch {self.epoch}"
