"""How a fit starts. The loop doesn't know whether it does so afresh, or from a checkpoint."""

import abc
import contextlib
from collections.abc import Callable, Iterator

from safetrain._private import caches, editions, models
from safetrain.data.layout import Layout
from safetrain.loop.callback_model import callback_model
from safetrain.loop.validation import Validation
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.position import Position
from safetrain.resume.replay import Replay
from safetrain.resume.run import Run
from safetrain.steps.base import Moment


class Start(abc.ABC):
    """The work before the steps of a fit, and before those of each epoch: tracing, first hooks and restoring.

    Args:
        layouts: Those of the first batches.
        on_traced: Called once the steps are traced, before any has run.
    """

    def __init__(
        self,
        run: Run,
        layouts: list[Layout],
        validation: Validation | None,
        checkpointer: Checkpointer,
        replay: Replay,
        on_traced: Callable[[], None],
    ) -> None:
        self._run, self._validation, self._checkpointer = run, validation, checkpointer
        self._layouts, self._replay, self._on_traced = layouts, replay, on_traced
        self._is_traced = False

    @contextlib.contextmanager
    def training(self) -> Iterator[Position]:
        """Run `on_train_begin`, and yield the position to go on from. The block is the whole fit."""
        run = self._run
        with contextlib.ExitStack() as until_the_end:
            self._prepare(until_the_end)
            until_the_end.enter_context(self._checkpointer.noting_files())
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

    def _prepare(self, until_the_end: contextlib.ExitStack) -> None:  # noqa: B027
        """Get ready, before any hook runs or anything is traced."""

    def _trace(self) -> None:
        """Trace every step before any weight changes, so that bad input fails first."""
        run, self._is_traced = self._run, True
        run.runner.prepare(self._layouts, run.feed.steps and run.feed.steps * len(run.epochs))
        if self._validation:
            self._validation.prepare(run.epochs)
        self._on_traced()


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
            self._checkpointer.announce()
        self._run.feed.begin_epoch()
