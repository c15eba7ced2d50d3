"""Writes a fit's checkpoints."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from safetrain import costs
from safetrain._private import editions
from safetrain.errors import CheckpointError
from safetrain.fingerprints.values import checksum
from safetrain.memory import report_progress, request_restart
from safetrain.messages import tell
from safetrain.resume import callback_state, exactness, fit_identity, identity, start_weights, writes
from safetrain.resume.alterations import Alterations
from safetrain.resume.files import WrittenFiles
from safetrain.resume.fit_identity import FitIdentity
from safetrain.resume.ledger import Turn
from safetrain.resume.position import Position
from safetrain.resume.python_state import Held
from safetrain.resume.run import Run
from safetrain.resume.series import Series
from safetrain.state import building, checkpoints
from safetrain.variables import raw, view


class Checkpointer:
    """The writer of one fit's checkpoints. Without a directory it looks at nothing, and writes only in an emergency."""

    @costs.timed("saving")
    def __init__(self, turn: Turn, run: Run, seed: int) -> None:
        self.turn, self._run, self._seed = turn, run, seed
        self.is_saved = turn.options.directory is not None
        for feed in run.feeds:
            feed.source.expect_saves(often=self.is_saved)
        self.identity = FitIdentity(run) if self.is_saved else None
        self._schedule = dataclasses.replace(turn.options.schedule) if self.is_saved else None
        self._reads = reads = self.identity.reads if self.identity else None
        self._files = WrittenFiles(
            lambda: turn.note_written(start_weights.mark(run.runners.tracked())),
            lambda path: turn.note_written(mark) if reads and (mark := reads.mark_of_a_write(path)) else None,
        )
        self._alterations: Alterations | None = None
        self._held: Held | None = None
        self._in_validation: dict[str, Any] | None = None
        self._said: set[str] = set()

    @property
    def series(self) -> Series:
        return self.turn.series

    @costs.timed("saving")
    def find(self) -> None:
        """Find the fit's series, and give the data the seed that it had there. Among workers it is a collective."""
        run = self._run
        if run.workers.count > 1:
            schedule = self._schedule and (self._schedule.steps, self._schedule.seconds)
            own = {"epochs": run.epochs.stop, "initial_epoch": run.epochs.start, "checkpoint schedule": schedule}
            run.workers.require_same({**fit_identity.data_and_arguments(run), **own})
        if self.identity and (found := self.turn.find(self.identity).resuming):
            self._seed = found.state["seed"]
            first_pass = (self.series.run or {})["start"]["initial_epoch"]
            for feed in run.feeds:
                feed.source.take_up(self._seed, first_pass if feed is run.feed else 0)
        if run.workers.count > 1:
            run.workers.require_same({"checkpoint": self.series.resuming and self.series.resuming.path.name})
            request_restart("one of the run's workers has stopped")  # the others will wait for this one to be back

    def noting_files(self) -> contextlib.AbstractContextManager[None]:
        """Return the scope of all the fit's hooks."""
        edition = editions.of(self._run.model)
        if self.identity and self.identity.may_write_files and self._run.workers.is_chief:
            return writes.listening(self._files, self._reads, edition)
        return writes.saving_models_whole(edition)

    @contextlib.contextmanager
    def watching(self) -> Iterator[Alterations]:
        """Note what the fit alters in the block, which begins after `on_train_begin`."""
        with costs.part("saving"):
            self._alterations = Alterations(self._run, is_saved=self.is_saved)
            if self.is_saved:
                self._held = Held(self._run)
                self._note_open_files(self._held)
        with self._alterations.watching_traces():
            yield self._alterations

    def announce(self) -> None:
        """Say what shows so far, if a resume wouldn't be exact, or would be slow."""
        if self._held:
            self.warn(exactness.at_the_start(self._run, self._held.datasets))
            self._announce_replay()

    def warn(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            if self.is_saved and reason not in self._said:
                self._said.add(reason)
                exactness.warn_inexact(reason)

    def restore_files(self) -> None:
        """Make the files that the fit has written what they were at its checkpoint."""
        found, store = self.series.resuming, self.series.store
        if found and store and self.identity and self._held and self._run.workers.is_chief:
            lost = self._files.restore(found.state.get("files", []), self.identity.names(self._held), store.shared)
            self.warn(f"{path}, which it wrote, is gone or has changed, and can't be put back" for path in lost[:1])
            callback_state.leave_out_headers(self._held.csv_loggers)
            if self._reads:
                self._reads.take_up(found.state.get("reads", []))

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

    def is_due_after(self, at: Position) -> bool:
        """Tell whether to save after an epoch, in a loop that can't save within one. It is a collective."""
        is_early = (each := self._schedule) is not None and each.seconds and not each.due_after_block(at.steps)
        return self._run.workers.any(not is_early or at.is_finished(self._run.epochs))

    @contextlib.contextmanager
    def holding_place(self) -> Iterator[None]:
        """Keep the data's and Python's state of the epoch's last step, for a save in the middle of validation."""
        self._in_validation = self._outside_variables() if self.is_saved else None
        try:
            yield
        finally:
            self._in_validation = None

    @costs.timed("saving")
    def save(self, at: Position) -> Path:
        """Have the chief write a checkpoint, and return once it has."""
        path, run = None, self._run
        if not (self.is_saved or self.turn.options.saves_in_an_emergency):
            raise CheckpointError("This fit isn't saved on its own.")
        for runner in run.active:
            runner.trace_now()
        outside = self._in_validation or self._outside_variables()
        if run.workers.is_chief:
            path = self._write(at, outside)
        else:
            checkpoints.read_along(run.runners.tracked(for_checkpoint=True))
        path = Path(run.workers.exchange(str(path))[0])
        if self._schedule:
            self._schedule.saved()
            self.note_trained()
            self.turn.note_saved(start_weights.mark(run.runners.tracked()))
            self._announce_replay()
            report_progress(f"{path.parent}: {self.series.name} {at}")
        return path

    def note_trained(self) -> None:
        identity.note_trained(self._run.runners.tracked(), (self.series.run or {})["id"])

    @contextlib.contextmanager
    def ending(self, at: Position) -> Iterator[None]:
        """Keep the weights that the block sets, as `on_train_end` may, for `load_weights`."""
        store, has_a_file = self.series.store, self.series.resuming or self.turn.has_saved
        if not (store and has_a_file and at.is_finished(self._run.epochs) and self._run.workers.is_chief):
            yield
            return
        before = self._checksums()
        yield
        with costs.part("saving"):
            tracked, after = self._run.runners.tracked(for_checkpoint=True), self._checksums()
            if len(before) == len(after) and (changed := [at for at in after if after[at] != before.get(at)]):
                checkpoints.save_ending(store, tracked, changed)
                self.turn.note_written(start_weights.mark(tracked))

    @costs.timed("saving")
    def _checksums(self) -> dict[int, int | None]:
        """Return one for each weight, but for those whose reading would be a collective."""
        weights = enumerate(self._run.runners.tracked(for_checkpoint=True).all_weights)
        is_apart = self._run.workers.count > 1
        return {
            at: checksum(view(each))
            for at, each in weights
            if not (is_apart and raw(each).synchronization == tf.VariableSynchronization.ON_READ)
        }

    @costs.timed("saving")
    def _outside_variables(self) -> dict[str, Any]:
        run = self._run
        assert self._alterations is not None
        for feed in run.feeds:
            feed.source.pause()
        altered, reasons = self._alterations.collect(run.runners.tracked(for_checkpoint=True))
        data = [feed.state() for feed in run.feeds]
        self.warn([*reasons, *exactness.at_a_save(run, altered["python"])])
        return {**altered, "data": data, "inexact": reasons}

    def _note_open_files(self, held: Held) -> None:
        for file in held.open_files:
            file.flush()
            self._files.opened(file.name, appends=True, handle=file)
        for logger in held.csv_loggers:
            self._files.opened(logger.filename, appends=logger.append, is_held=True)

    def _announce_replay(self) -> None:
        run = self._run
        reason = run.feed.source.why_slow(run.feed.steps and run.feed.steps * len(run.epochs))
        if reason and reason not in self._said and run.workers.is_chief:
            self._said.add(reason)
            tell(f"to find its place, a resumed run will have to read {reason}.")

    @functools.cached_property
    def data_order(self) -> dict[str, Any]:
        return exactness.data_order(self._run)

    def _write(self, at: Position, outside: dict[str, Any]) -> Path:
        run, series = self._run, self.series
        files, copies = (
            self._files.collect(self.identity.names(self._held)) if self.identity and self._held else ([], {})
        )
        state = {
            "run": series.run or fit_identity.in_an_emergency(run),
            "graphs": fit_identity.graphs(run),
            **self.data_order,
            **outside,
            "files": files,
            "reads": self._reads.collect(files) if self._reads else [],
            "seed": self._seed,
            "position": at.to_stored(),
            "finished": at.is_finished(run.epochs),
            "plans": [runner.plan.to_stored() for runner in run.active],
            "callbacks": callback_state.collect(run.callbacks.callbacks),
        }
        tracked = run.runners.tracked(for_checkpoint=True)
        if run.model is run.runners.model and run.model.built:  # the order of EarlyStopping's best weights
            state["get_weights"] = tracked.positions(run.model.weights)
        if run.runner.is_eager:  # no trace will build its layers
            state["built for"] = building.configs_of(list(tracked.layers.values()))
        store = series.store or series.emergency_store()
        return checkpoints.save(store, tracked, state, copies, alone=series.replaces and not self.turn.has_saved)
