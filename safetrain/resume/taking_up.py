"""What a resumed run takes from its checkpoint: all of it, or under `resume="anyway"` what its changes leave."""

from collections.abc import Sequence
from typing import Any

from safetrain.messages import tell
from safetrain.resume.entries import Difference, in_words
from safetrain.resume.ledger import Turn
from safetrain.state import checkpoints
from safetrain.state.tracked import Tracked
from safetrain.variables import remember

_MOST_LISTED = 12


class TakingUp:
    """The checkpoint that a fit or a loop goes on from, and the ways in which the run has changed since."""

    def __init__(self, turn: Turn) -> None:
        assert turn.series.resuming is not None and turn.series.match is not None
        self._turn, self.checkpoint, self.match = turn, turn.series.resuming, turn.series.match
        self.changes: list[Difference] = list(self.match.differences)
        self._is_announced = False

    @property
    def anyway(self) -> bool:
        return self._turn.options.resume == "anyway"

    def check(self, tracked: Tracked, found: Sequence[Difference]) -> None:
        """Take in the differences that show once the variables exist, or raise CheckpointError."""
        if fault := checkpoints.mismatch(self.checkpoint, tracked, weights_only=True):
            raise self._turn.refusal([*self.changes, Difference("weights", fault)], can_go_on=False)
        fault = checkpoints.mismatch(self.checkpoint, tracked)
        self.changes += found or ([Difference("variables", fault)] if fault and not self.changes else [])
        if self.changes and not self.anyway:
            raise self._turn.refusal(self.changes)

    def load(self, tracked: Tracked) -> None:
        """Load the variables. The first time, a note lists what has changed."""
        start: dict[str, Any] = (self._turn.series.run or {})["start"]
        settings = {*start, "first learning rate"} - {"initial_epoch", "optimizer's state"}
        changed = settings.intersection(each.name for each in self.changes)
        of_variables = {name for name in changed if name.startswith("`")}
        undo = remember([each for each in tracked.captured if of_variables and each.shape.rank == 0])
        keep_rates = self.match.has_lost_a_steerer or changed != of_variables
        afresh = checkpoints.load(self.checkpoint, tracked, keep_rates=keep_rates)
        undo()
        if self.changes and not self._is_announced and self._turn.is_chief:
            optimizer = f" Its {afresh[0]} starts afresh, as the saved one's state doesn't fit." if afresh else ""
            tell(f"going on from the checkpoint, although {in_words(self.changes, _MOST_LISTED)}.{optimizer}")
        self._is_announced = True
        self._turn.note_restored()
