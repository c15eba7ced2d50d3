"""Writes a fit's checkpoints."""

import dataclasses
from pathlib import Path

from safetrain.memory import report_progress, request_restart
from safetrain.resume import callback_state, exactness
from safetrain.resume.identity import Identity
from safetrain.resume.position import Position
from safetrain.resume.run import Run
from safetrain.resume.series import Series
from safetrain.state import checkpoints


class Checkpointer:
    """The writer of one fit's checkpoints. Without a directory it writes only in an emergency."""

    def __init__(self, series: Series, run: Run) -> None:
        self.series, self._run = series, run
        self.identity = Identity(run, is_kept=series.store is not None)
        self._schedule = dataclasses.replace(series.options.schedule) if series.store else None
        self._replaces = not series.options.resume

    def require_agreement(self) -> None:
        """Among several workers, refuse a run that isn't the same on all."""
        if self._run.workers.count > 1:
            own = {
                "epochs": self._run.epochs.stop,
                "checkpoint schedule": self._schedule and (self._schedule.steps, self._schedule.seconds),
                "checkpoint": self.series.resuming and self.series.resuming.path.name,
            }
            self._run.workers.require_same({**self.identity.data_and_settings, **own})
            request_restart("one of the run's workers has stopped")  # the others will wait for this one to be back

    def warn_if_inexact(self) -> None:
        for reason in exactness.obstacles(self._run) if self.series.store else ():
            exactness.warn_inexact(reason)

    def steps_to_next_save(self, at: Position) -> int | None:
        return self._schedule.steps_left(at.steps) if self._schedule else None

    def save_if_due(self, at: Position) -> None:
        """Call this after each block and each epoch. Among workers it is a collective."""
        if (schedule := self._schedule) is None:
            return
        if at.is_in_epoch:
            is_due = not schedule.due_after_epoch and self._run.workers.any(schedule.due_after_block(at.steps))
        else:
            is_due = schedule.due_after_epoch or at.is_finished(self._run.epochs)
        if is_due:
            self.save(at)

    def save(self, at: Position) -> Path:
        """Have the chief write a checkpoint, and return once it has."""
        path, workers = None, self._run.workers
        if workers.is_chief:
            path = self._write(at)
        else:
            checkpoints.read_along(self._run.runners.tracked())
        path = Path(workers.exchange(str(path))[0])
        if self._schedule:
            self._schedule.saved()
            report_progress(f"{path.parent}: {self.series.name} {at}")
        return path

    def _write(self, at: Position) -> Path:
        run, resuming = self._run, self.series.resuming
        state = {
            "identity": resuming.state["identity"] if resuming else self.identity.entries(),
            "seed": run.seed,
            "orders": self.identity.orders,
            "position": at.to_stored(),
            "finished": at.is_finished(run.epochs),
            "plans": [runner.planner.decision.to_stored() for runner in run.active],
            "callbacks": callback_state.collect(run.callbacks.callbacks),
        }
        store = self.series.store or self.series.emergency_store()
        path = checkpoints.save(store, run.runners.tracked(), state, alone=self._replaces)
        self._replaces = False
        return path
