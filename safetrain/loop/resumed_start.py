"""The start of a fit that goes on from a checkpoint."""

import contextlib
import functools
from collections.abc import Sized
from typing import Any

from safetrain import costs
from safetrain.data.batches import blank_chunk
from safetrain.loop.progress import ProgressBar
from safetrain.loop.start import Start
from safetrain.messages import tell
from safetrain.resume import callback_state, exactness, fit_identity, older_formats
from safetrain.resume.alterations import Alterations
from safetrain.resume.comparison import LogChanges, compare_traces
from safetrain.resume.entries import differences
from safetrain.resume.position import Position
from safetrain.resume.taking_up import TakingUp
from safetrain.steps.base import Moment
from safetrain.tracing.plans import Plan
from safetrain.variables import remember, variables_of


class ResumedStart(Start):
    """A start that traces the steps as the checkpoint's run did, checks them, and puts all state back."""

    _alterations: Alterations
    _logs = LogChanges([], [])

    @functools.cached_property
    def _taking_up(self) -> TakingUp:
        return TakingUp(self._checkpointer.turn)

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        """The checkpoint's state, without what concerns data that has changed since."""
        state = self._taking_up.checkpoint.state
        if not self._taking_up.match.has_other_data:
            return state
        python = {  # a data set keeps its counters and its generators, but not what it had made of its rows
            name: [each for each in changes if not (name.endswith("data") and _holds_rows(each))]
            for name, changes in state.get("python", {}).items()
        }
        at = Position.from_stored(state["position"])
        at = Position(at.epoch, None, at.steps, at.stopped and not at.is_in_epoch, at.logs)
        return {**state, "python": python, "position": at.to_stored(), "plans": []}

    def _prepare(self, until_the_end: contextlib.ExitStack) -> None:
        for runner, plan in zip(self._run.active, self._state["plans"], strict=False):
            until_the_end.enter_context(runner.following(Plan.from_stored(plan)))

    def _begin(self, until_the_end: contextlib.ExitStack) -> Position:
        run, state, match = self._run, self._state, self._taking_up.match
        at = Position.from_stored(state["position"])
        is_finished = match.is_finished(run.epochs.stop)
        with callback_state.continuing_logs(run.callbacks.callbacks, state["callbacks"], is_finished=is_finished):
            run.callbacks.on_train_begin()
            self._alterations = until_the_end.enter_context(self._checkpointer.watching())
            self._alterations.trace_as_saved(state, self._trace)
            self._check_traces()
        self._checkpointer.restore_files()
        self._restore()  # only now, since `on_train_begin` resets callbacks
        at = self._reconsidered(at)
        self._announce(at)
        self._checkpointer.note_trained()
        if self._checkpointer.series.was_left:
            self._checkpointer.turn.is_over = True
            raise KeyboardInterrupt
        if not at.is_in_epoch:
            self._resume_data(at)
        run.model.stop_training = at.stopped
        return at

    def _after_epoch_hook(self, at: Position) -> None:
        run = self._run
        if at.step is None:
            run.runner.refresh(Moment.EPOCH)
            run.feed.begin_epoch()
            return
        # The hook has now run twice for this epoch, so undo what the second call did.
        self._restore_python()
        run.runner.trace_now()
        self._checkpointer.restore_files()
        self._restore()
        self._resume_data(at)
        for callback in run.callbacks.callbacks:
            if isinstance(callback, ProgressBar):
                callback.resume_at(at.step)

    def _check_traces(self) -> None:
        run, checkpoint, match = self._run, self._taking_up.checkpoint, self._taking_up.match
        if run.runner.is_eager:
            self._build_eagerly()
        assert self._checkpointer.identity is not None
        callbacks = self._checkpointer.identity.description["callbacks"]
        found, self._logs = compare_traces(
            match, checkpoint.state.get("graphs", {}), fit_identity.graphs(run), callbacks
        )
        if checkpoint.format == 1:
            loss = getattr(run.runners.model, "__dict__", {}).get("loss")
            present = older_formats.describe_model(run.runners.tracked(), loss)
            found = differences(checkpoint.state["identity"], present, in_common=True)
        self._taking_up.check(run.tracked_as_in(checkpoint), found)

    def _build_eagerly(self) -> None:
        """Make an eager step's variables by running it on zeros, and undo what that does to those that exist."""
        before = self._run.runners.tracked()
        slots = [variable for optimizer in before.optimizers.values() for variable in variables_of(optimizer)]
        undo = remember([*before.all_weights, *slots])
        list(self._run.runner.outputs(blank_chunk(self._layouts[0])))
        undo()

    def _reconsidered(self, at: Position) -> Position:
        """Take back a stop that the run, as it is now, wouldn't have made."""
        has_changed, run = bool(self._taking_up.changes), self._run
        if at.stopped and not at.is_in_epoch and (has_changed or self._taking_up.match.is_more_patient):
            at = at._replace(
                stopped=not callback_state.go_on_after_stopping(run.callbacks.callbacks, afresh=has_changed)
            )
        return at._replace(step=None) if at.is_in_epoch and at.epoch >= run.epochs.stop else at

    def _announce(self, at: Position) -> None:
        run, match, checkpointer = self._run, self._taking_up.match, self._checkpointer
        is_finished = at.is_finished(run.epochs)
        if run.workers.is_chief:
            doing = "this fit has already finished, so its result is restored" if is_finished else f"resuming {at}"
            if checkpointer.series.was_left:
                doing = f"Ctrl-C ended this fit {at} and the script went on, so it is restored and ended again"
            tell(f"{doing}, from {self._taking_up.checkpoint.path}")
            if match.unrecorded:
                tell(f"its {match.unrecorded[0]} is new or has changed, and acts as it now is only from here on.")
            if self._logs.new:
                tell(f"`{'`, `'.join(self._logs.new)}`: new or changed, so History has NaN for the epochs so far.")
        checkpointer.announce()
        checkpointer.warn(self._state.get("inexact", ()))
        if not match.has_other_data:
            is_read_on = match.is_underway and not is_finished
            checkpointer.warn(exactness.on_resuming(run, self._state, checkpointer.data_order, is_underway=is_read_on))

    def _resume_data(self, at: Position) -> None:
        feeds = self._run.feeds
        if not at.in_data:
            self._run.feed.start_at(at.epoch)
            return
        states = self._state.get("data", [{}] * len(feeds))
        # Validation comes first: its last pass came before the present one of training, and may share its shuffle.
        for feed, position, state in reversed(list(zip(feeds, at.in_data, states, strict=True))):
            progress = functools.partial(self._replay, at.steps if feed is self._run.feed else None)
            feed.resume(position, state, progress, is_final=at.is_finished(self._run.epochs))
        if at.step is not None:
            self._run.feed.begin_epoch(at.step)
        self._restore_python()  # a PyDataset's epoch hooks have just run again

    def _restore_python(self) -> list[str]:
        return self._alterations.restore(self._state, self._taking_up.match)

    @costs.timed("saving")
    def _restore(self) -> None:
        run, missing = self._run, self._restore_python()
        self._taking_up.load(run.tracked_as_in(self._taking_up.checkpoint))
        callback_state.restore(run.callbacks.callbacks, self._state["callbacks"])
        callback_state.align_history(run.callbacks.callbacks, *self._logs)
        if not (self._taking_up.changes or self._taking_up.match.unrecorded):
            self._checkpointer.warn(f"the checkpoint holds `{name}`, which this run lacks" for name in missing)


def _holds_rows(change: dict[str, Any]) -> bool:
    return change["as"] != "generator" and isinstance(change["value"], Sized)
