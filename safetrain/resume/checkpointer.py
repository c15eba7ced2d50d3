"""Writes a fit's checkpoints."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetrain import costs
from safetrain.errors import CheckpointError
from safetrain.fingerprints.values import checksum
from safetrain.memory import report_progress, request_restart
from safetrain.messages import tell
from safetrain.resume import callback_state, exactness, start_weights
from safetrain.resume.alterations import Alterations
from safetrain.resume.identity import Identity
from safetrain.resume.position import Position
from safetrain.resume.run import Run
from safetrain.resume.series import Series
from safetrain.state import checkpoints


class Checkpointer:
    """The writer of one fit's checkpoints. Without a directory it writes only in an emergency."""

    @costs.timed("saving")
    def __init__(self, series: Series, run: Run) -> None:
        self.series, self._run = series, run
        self.identity = Identity(run, series)
        self.ending: str | None = None
        """How the fit ended, for the trainer's next one to follow."""
        self._schedule = dataclasses.replace(series.options.schedule) if series.store else None
        self._replaces = not series.options.resume
        self._alterations: Alterations | None = None
        self._held: dict[str, Any] | None = None
        self._said: set[str] = set()
        for feed in run.feeds:
            feed.source.expect_saves(often=series.store is not None)

    def require_agreement(self) -> None:
        """Among several workers, refuse a run that isn't the same on all."""
        if self._run.workers.count > 1:
            own = {
                "epochs": self._run.epochs.stop,
                "checkpoint schedule": self._schedule and (self._schedule.steps, self._schedule.seconds),
                "checkpoint": self.series.resuming and self.series.resuming.path.name,
            }
            self._run.workers.require_same({**self.identity.data_and_arguments, **own})
            request_restart("one of the run's workers has stopped")  # the others will wait for this one to be back

    @contextlib.contextmanager
    def watching(self) -> Iterator[Alterations]:
        """Note what the fit alters in the block, which begins after `on_train_begin`."""
        self._alterations = Alterations(self._run)
        with self._alterations.watching_traces():
            yield self._alterations

    def announce(self) -> None:
        """Say what shows so far, if a resume wouldn't be exact, or would be slow."""
        if self.series.store and self._alterations:
            self.warn(exactness.at_the_start(self._run, self._alterations.python.datasets_of_callbacks()))
            self._announce_replay()

    def warn(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            if self.series.store and reason not in self._said:
                self._said.add(reason)
                exactness.warn_inexact(reason)

    def steps_to_next_save(self, at: Position) -> int | None:
        return self._schedule.steps_left(at.steps) if self._schedule else None

    def save_if_due(self, at: Position) -> None:
        """Save if the schedule says so. Call it after each block and each epoch; among workers it is a collective."""
        if (schedule := self._schedule) is None:
            return
        if at.is_in_epoch:
            is_due = not schedule.due_after_epoch and self._run.workers.any(schedule.due_after_block(at.steps))
        else:
            is_due = schedule.due_after_epoch or at.is_finished(self._run.epochs)
        if is_due:
            self.save(at)

    @contextlib.contextmanager
    def holding_place(self) -> Iterator[None]:
        """Keep the data's and Python's state of the epoch's last step, for a save in the middle of validation."""
        self._held = self._outside_variables() if self.series.store else None
        try:
            yield
        finally:
            self._held = None

    @costs.timed("saving")
    def save(self, at: Position) -> Path:
        """Have the chief write a checkpoint, and return once it has."""
        path, run = None, self._run
        for runner in run.active:
            runner.trace_now()
        outside = self._held or self._outside_variables()
        if run.workers.is_chief:
            path = self._write(at, outside)
        else:
            checkpoints.read_along(run.runners.tracked(for_checkpoint=True))
        path = Path(run.workers.exchange(str(path))[0])
        if self._schedule:
            self._schedule.saved()
            self._announce_replay()
            report_progress(f"{path.parent}: {self.series.name} {at}")
        return path

    def note_end(self, at: Position) -> None:
        """Set `ending`."""
        if self.series.store:
            self.ending = f"{at.steps} steps, {checksum(start_weights.checksums(self._run.runners.tracked()))}"

    @costs.timed("saving")
    def _outside_variables(self) -> dict[str, Any]:
        run = self._run
        assert self._alterations is not None
        for feed in run.feeds:
            feed.source.pause()
        altered, reasons = self._alterations.collect(run.runners.tracked(for_checkpoint=True))
        # A source of Python code that changes nothing gives the same batches again.
        data = [
            feed.state() if altered["python"] or feed.source.outside_state().python is None else {}
            for feed in run.feeds
        ]
        self.warn([*reasons, *exactness.at_a_save(run, altered["python"])])
        return {**altered, "data": data}

    def _announce_replay(self) -> None:
        run = self._run
        reason = run.feed.source.why_slow(run.feed.steps and run.feed.steps * len(run.epochs))
        if reason and reason not in self._said and run.workers.is_chief:
            self._said.add(reason)
            tell(f"to find its place, a resumed run will have to read {reason}.")

    def _write(self, at: Position, outside: dict[str, Any]) -> Path:
        run = self._run
        state = {
            **self.identity.to_stored(),
            **outside,
            "seed": run.seed,
            "position": at.to_stored(),
            "finished": at.is_finished(run.epochs),
            "plans": [runner.plan.to_stored() for runner in run.active],
            "callbacks": callback_state.collect(run.callbacks.callbacks),
        }
        if not (self.series.store or self.series.options.saves_in_an_emergency):
            raise CheckpointError("This short fit isn't saved.")
        store = self.series.store or self.series.emergency_store()
        tracked = run.runners.tracked(for_checkpoint=True)
        if run.model is run.runners.model and run.model.built:  # the order of EarlyStopping's best weights
            state["get_weights"] = tracked.positions(run.model.weights)
        path = checkpoints.save(store, tracked, state, alone=self._replaces)
        self._replaces = False
        return path
