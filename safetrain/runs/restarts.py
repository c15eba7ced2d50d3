"""Decides whether a stopped job is worth starting again."""

from collections.abc import Collection
from typing import SupportsIndex


class Restarts:
    """A budget of restarts, which also ends when a restart gets no further than the attempts before it.

    A job that has never reported a checkpoint may still be keeping its own, so it gets the whole budget.
    """

    def __init__(self, allowed: int) -> None:
        if isinstance(allowed, bool) or not isinstance(allowed, SupportsIndex):
            raise TypeError(f"restarts is a whole number, not {allowed!r}.")
        if allowed < 0:
            raise ValueError(f"restarts is 0 or more, not {allowed}.")
        self.allowed = allowed
        self.used = 0
        self._reached: set[str] = set()

    def take(
        self, positions: Collection[str], *, is_dead_end: bool = False, is_sudden: bool = False, is_named: bool = False
    ) -> str | None:
        """Use a restart after an attempt that checkpointed at `positions`, or say why not and what to do.

        Args:
            is_dead_end: Whether any process would run out of memory at the same point.
            is_sudden: Whether its memory went into one large allocation, and not into a leak.
            is_named: Whether the user has been told the cause of its leak.
        """
        if is_dead_end:
            return "A restart would need the same memory, so none is made. Raise the limit, or make that smaller."
        stuck = bool(self._reached) and self._reached.issuperset(positions)
        self._reached.update(positions)
        if stuck:
            return (
                "The last restart saved no new checkpoint, so another would not help. Raise the limit, or checkpoint "
                "more often (checkpoint_every)."
            )
        if self.used < self.allowed:
            self.used += 1
            return None
        spent = f"No restart is left of the {self.allowed} allowed. " if self.allowed else ""
        if self._reached:
            return f"{spent}The job has a checkpoint: run it again to resume, or allow {'more ' * bool(spent)}restarts."
        if is_sudden:
            return f"{spent}Raise the limit, or make that smaller."
        remedy = "mend that leak" if is_named else "look for a leak with `safetrain doctor`"
        advice = f"{spent}Raise the limit, or {remedy}."
        if self.allowed:
            return f"{advice} It saved no safetrain checkpoint (checkpoint_dir), so each restart may have begun afresh."
        return f"{advice} To finish in spite of a leak, make the job resume (checkpoint_dir) and allow restarts."
