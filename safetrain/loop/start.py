"""The two ways for a fit to start: afresh, or from a checkpoint. The loop doesn't know which it has."""

import abc
import contextlib
from collections.abc import Callable, Iterator

from safetrain._private import caches, models
from safetrain.data.batches import blank_chunk
from safetrain.loop.blocks import first_layouts
from safetrain.loop.callback_model import callback_model
from safetrain.loop.progress import ProgressBar
from safetrain.loop.validation import Validation
from safetrain.messages import tell
from safetrain.resume import callback_state, exactness
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.position import Position
from safetrain.resume.run import Run
from safetrain.state import checkpoints
from safetrain.state.archive import Archive
from safetrain.state.variables import remember
from safetrain.tracing.planner import Decision


class Start(abc.ABC):
    """All that comes before the steps of a fit, and before those of each epoch: tracing, first hooks, restoring.

    Args:
        on_traced: Called once the steps are traced, before any has run.
    """

    def __init__(
        self, run: Run, validation: Validation | None, checkpointer: Checkpointer, on_traced: Callable[[], None]
    ) -> None:
        self._run, self._validation, self._checkpointer, self._on_traced = run, validation, checkpointer, on_traced
        run.feed.seek(run.epochs.start)
        self._layouts = first_layouts(run.feed, "x")
        self._is_traced = False

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Around the whole fit: give callbacks their model, and refuse a checkpoint that is another run's."""
        found = self._checkpointer.series.found
        # Keras traces after the first hooks, which may still change the model. These two need the variables sooner.
        if found or self._run.runner.step.traces_before_hooks:
            self._trace()
        with callback_model(self._run):
            if found:
                self._check(found)
            self._run.model.stop_training = False
            yield

    @abc.abstractmethod
    def begin_training(self) -> Position:
        """Run `on_train_begin`, and return the position to go on from."""

    def begin_epoch(self, at: Position) -> None:
        """Run `on_epoch_begin`, and leave the traces and the data ready for the epoch's next step."""
        self._run.runner.step.reset_metrics()
        models.let_saving_find_its_cache()
        caches.clear_scalar_cache()
        self._call_epoch_hook(at)
        if self._is_traced:
            self._run.runner.refresh()
        else:
            self._trace()
        self._run.feed.begin_epoch(at.step or 0)

    def _call_epoch_hook(self, at: Position) -> None:
        self._run.callbacks.on_epoch_begin(at.epoch)

    def _trace(self) -> None:
        """Trace every step before any weight changes, so that bad input fails first."""
        run, self._is_traced = self._run, True
        run.runner.prepare(self._layouts, run.feed.steps and run.feed.steps * len(run.epochs))
        if self._validation:
            self._validation.prepare(run.epochs)
        self._on_traced()
        self._checkpointer.warn_if_inexact()

    def _check(self, found: Archive) -> None:
        self._checkpointer.identity.check_settings(found)
        if self._run.runner.eager_reason:
            self._build_eagerly()
        self._checkpointer.identity.check_variables(found)

    def _build_eagerly(self) -> None:
        """With no trace to make the variables, a step on zeros does. What it does to those that exist is undone."""
        before = self._run.runners.tracked()
        slots = [variable for optimizer in before.optimizers.values() for variable in optimizer.variables]
        undo = remember([*before.all_weights, *slots])
        self._run.runner.run(blank_chunk(self._layouts[0]))
        undo()


class FreshStart(Start):
    """The start of a fit that has no checkpoint, or that replaces its own under `resume=False`."""

    def begin_training(self) -> Position:
        run = self._run
        run.callbacks.on_train_begin()
        if (epoch := models.restored_epoch(run.model)) and epoch != run.epochs.start:  # by BackupAndRestore
            run.feed.seek(epoch)
            return Position(epoch)
        return Position(run.epochs.start)


class ResumedStart(Start):
    """The start of a fit that goes on from a checkpoint."""

    def __init__(
        self,
        run: Run,
        validation: Validation | None,
        checkpointer: Checkpointer,
        on_traced: Callable[[], None],
        checkpoint: Archive,
    ) -> None:
        super().__init__(run, validation, checkpointer, on_traced)
        self._checkpoint, self._saved_at = checkpoint, Position.from_stored(checkpoint.state["position"])

    def begin_training(self) -> Position:
        run, at, state = self._run, self._saved_at, self._checkpoint.state
        with callback_state.continuing_logs(run.callbacks.callbacks, state["callbacks"]):
            run.callbacks.on_train_begin()
        self._restore()  # only now, since `on_train_begin` resets callbacks
        for runner, decision in zip(run.active, state["plans"], strict=True):
            runner.planner.pin(Decision.from_stored(decision))
        for feed, place in zip(run.feeds, at.places, strict=True):
            feed.resume(place)
        run.model.stop_training = at.stopped
        if run.workers.is_chief:
            finished = "this fit has already finished, so its result is restored"
            tell(f"{finished if at.is_finished(run.epochs) else f'resuming {at}'}, from {self._checkpoint.path}")
        return at

    def _call_epoch_hook(self, at: Position) -> None:
        super()._call_epoch_hook(at)
        if at.step is not None:  # the hook has now run twice for this epoch, so undo what the second call did
            self._restore()
            for callback in self._run.callbacks.callbacks:
                if isinstance(callback, ProgressBar):
                    callback.resume_at(at.step)

    def _restore(self) -> None:
        checkpoints.load(self._checkpoint, self._run.runners.tracked())
        callback_state.restore(self._run.callbacks.callbacks, self._checkpoint.state["callbacks"])

    def _check(self, found: Archive) -> None:
        super()._check(found)
        identity, at, epochs = self._checkpointer.identity, self._saved_at, self._run.epochs
        if at.epoch + at.is_in_epoch > epochs.stop:
            identity.refuse(found, f"it was saved {at}, and this run has epochs={epochs.stop}")
        if found.state.get("orders", identity.orders) != identity.orders:
            exactness.warn_inexact(
                "its data set lists its files or rows in another order now. Pass `seed` where it is made"
            )
