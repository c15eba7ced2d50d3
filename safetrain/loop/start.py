"""The two ways for a fit to start: afresh, or from a checkpoint. The loop doesn't know which it has."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator

from safetrain import costs
from safetrain._private import caches, editions, models
from safetrain.data.batches import blank_chunk
from safetrain.loop.blocks import first_layouts
from safetrain.loop.callback_model import callback_model
from safetrain.loop.progress import ProgressBar
from safetrain.loop.validation import Validation
from safetrain.messages import tell
from safetrain.resume import callback_state, exactness
from safetrain.resume.alterations import Alterations
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.identity import refuse_if
from safetrain.resume.position import Position
from safetrain.resume.replay import Replay
from safetrain.resume.run import Run
from safetrain.state import checkpoints
from safetrain.state.archive import Archive
from safetrain.steps.base import Moment
from safetrain.tracing.plans import Plan
from safetrain.variables import remember, variables_of


class Start(abc.ABC):
    """The work before the steps of a fit, and before those of each epoch: tracing, first hooks and restoring.

    Args:
        on_traced: Called once the steps are traced, before any has run.
    """

    def __init__(
        self,
        run: Run,
        validation: Validation | None,
        checkpointer: Checkpointer,
        replay: Replay,
        on_traced: Callable[[], None],
    ) -> None:
        self._run, self._validation, self._checkpointer = run, validation, checkpointer
        self._replay, self._on_traced = replay, on_traced
        self._is_traced = False

    @contextlib.contextmanager
    def training(self) -> Iterator[Position]:
        """Run `on_train_begin`, and yield the position to go on from. The block is the whole fit."""
        run = self._run
        with contextlib.ExitStack() as until_the_end:
            if found := self._checkpointer.series.found:
                self._take_up(found, until_the_end)
            self._open_data()
            # Keras traces after the first hooks, which may change the model. A step function's need its optimizer.
            if run.runner.model is None:
                self._trace()
            until_the_end.enter_context(callback_model(run))
            run.model.stop_training = False
            run.runner.begin_call()
            yield self._begin(until_the_end)

    def begin_epoch(self, at: Position) -> None:
        """Run `on_epoch_begin`, and leave the traces and the data ready for the epoch's next step."""
        self._run.runner.reset_metrics()
        models.let_saving_find_its_cache()
        caches.clear_scalar_cache()
        self._run.callbacks.on_epoch_begin(at.epoch)
        self._after_epoch_hook(at)

    @abc.abstractmethod
    def _begin(self, until_the_end: contextlib.ExitStack) -> Position: ...

    @abc.abstractmethod
    def _after_epoch_hook(self, at: Position) -> None: ...

    def _take_up(self, found: Archive, until_the_end: contextlib.ExitStack) -> None:
        """Deal with the directory's checkpoint, before any hook runs or anything is traced."""
        self._checkpointer.identity.check_start(found)

    def _open_data(self) -> None:
        for feed in self._run.feeds if self._will_read() else ():
            feed.source.replay_skipped_epochs(self._replay)
        self._run.feed.start_at(self._run.epochs.start)
        self._layouts = first_layouts(self._run.feed, "x")

    def _will_read(self) -> bool:
        return True

    def _trace(self) -> None:
        """Trace every step before any weight changes, so that bad input fails first."""
        run, self._is_traced = self._run, True
        run.runner.prepare(self._layouts, run.feed.steps and run.feed.steps * len(run.epochs))
        if self._validation:
            self._validation.prepare(run.epochs)
        self._on_traced()

    def _check_traced(self, found: Archive) -> None:
        if self._run.runner.is_eager:
            self._build_eagerly()
        self._checkpointer.identity.check_traced(found)

    def _build_eagerly(self) -> None:
        """Make an eager step's variables by running it on zeros, and undo what that does to those that exist."""
        before = self._run.runners.tracked()
        slots = [variable for optimizer in before.optimizers.values() for variable in variables_of(optimizer)]
        undo = remember([*before.all_weights, *slots])
        list(self._run.runner.outputs(blank_chunk(self._layouts[0])))
        undo()


class FreshStart(Start):
    """The start of a fit that has no checkpoint, or that replaces its own under `resume=False`."""

    _has_begun_an_epoch = False

    def _begin(self, until_the_end: contextlib.ExitStack) -> Position:
        run = self._run
        run.callbacks.on_train_begin()
        until_the_end.enter_context(self._checkpointer.watching())
        self._checkpointer.announce()
        epoch = editions.of(run.model).restored_epoch(run.model, run.feed.steps)  # by BackupAndRestore
        if epoch and epoch != run.epochs.start:
            run.feed.start_at(epoch)
            return Position(epoch)
        return Position(run.epochs.start)

    def _after_epoch_hook(self, at: Position) -> None:
        if self._is_traced:
            self._run.runner.refresh(Moment.EPOCH)
        else:
            self._trace()
        if not self._has_begun_an_epoch:
            self._has_begun_an_epoch = True
            if found := self._checkpointer.series.found:
                self._check_traced(found)
                self._run.runner.reset_metrics()
            self._checkpointer.announce()
        self._run.feed.begin_epoch()


class ResumedStart(Start):
    """The start of a fit that goes on from a checkpoint."""

    _alterations: Alterations

    @functools.cached_property
    def _checkpoint(self) -> Archive:
        assert self._checkpointer.series.resuming is not None
        return self._checkpointer.series.resuming

    @functools.cached_property
    def _saved_at(self) -> Position:
        return Position.from_stored(self._checkpoint.state["position"])

    def _take_up(self, found: Archive, until_the_end: contextlib.ExitStack) -> None:
        super()._take_up(found, until_the_end)
        at, epochs = self._saved_at, self._run.epochs
        if at.epoch + at.is_in_epoch > epochs.stop:
            refuse_if(found, f"it was saved {at}, and this run has epochs={epochs.stop}")
        for runner, plan in zip(self._run.active, found.state["plans"], strict=False):
            until_the_end.enter_context(runner.following(Plan.from_stored(plan)))

    def _will_read(self) -> bool:
        return not self._saved_at.is_finished(self._run.epochs)

    def _begin(self, until_the_end: contextlib.ExitStack) -> Position:
        run, at, state = self._run, self._saved_at, self._checkpoint.state
        is_finished = at.is_finished(run.epochs)
        with callback_state.continuing_logs(run.callbacks.callbacks, state["callbacks"], is_finished=is_finished):
            run.callbacks.on_train_begin()
            self._alterations = until_the_end.enter_context(self._checkpointer.watching())
            self._alterations.trace_as_saved(state, self._trace)
            self._check_traced(self._checkpoint)
        self._announce(is_finished)
        self._restore()  # only now, since `on_train_begin` resets callbacks
        if not at.is_in_epoch:
            self._resume_data(at)
        self._checkpointer.identity.note_trained()
        run.model.stop_training = at.stopped
        return at

    def _after_epoch_hook(self, at: Position) -> None:
        run = self._run
        if at.step is None:
            run.runner.refresh(Moment.EPOCH)
            run.feed.begin_epoch()
            return
        # The hook has now run twice for this epoch, so undo what the second call did.
        self._alterations.restore(self._checkpoint.state)
        run.runner.trace_now()
        self._restore()
        self._resume_data(at)
        for callback in run.callbacks.callbacks:
            if isinstance(callback, ProgressBar):
                callback.resume_at(at.step)

    def _announce(self, is_finished: bool) -> None:
        run, identity = self._run, self._checkpointer.identity
        if run.workers.is_chief:
            finished = "this fit has already finished, so its result is restored"
            tell(f"{finished if is_finished else f'resuming {self._saved_at}'}, from {self._checkpoint.path}")
        self._checkpointer.announce()
        saved, is_read_on = self._checkpoint.state, identity.is_underway and not is_finished
        self._checkpointer.warn(exactness.on_resuming(run, saved, identity.data_order(), is_underway=is_read_on))

    def _resume_data(self, at: Position) -> None:
        feeds = self._run.feeds
        states = self._checkpoint.state.get("data", [{}] * len(feeds))
        # Validation comes first: its last pass came before the present one of training, and may share its shuffle.
        for feed, position, state in reversed(list(zip(feeds, at.in_data, states, strict=True))):
            progress = functools.partial(self._replay, at.steps if feed is self._run.feed else None)
            feed.resume(position, state, progress, is_final=at.is_finished(self._run.epochs))
        if at.step is not None:
            self._run.feed.begin_epoch(at.step)
        self._alterations.restore(self._checkpoint.state)  # a PyDataset's epoch hooks have just run again

    @costs.timed("saving")
    def _restore(self) -> None:
        run, state = self._run, self._checkpoint.state
        missing = self._alterations.restore(state)
        checkpoints.load(self._checkpoint, run.tracked_as_in(self._checkpoint))
        callback_state.restore(run.callbacks.callbacks, state["callbacks"])
        self._checkpointer.warn(f"the checkpoint holds `{name}`, which this run lacks" for name in missing)
