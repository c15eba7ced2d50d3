"""One call of `fit`, from the first callback to the last."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from keras.callbacks import CallbackList

from safetrain._private import caches, models
from safetrain.data.batches import blank_chunk
from safetrain.data.feed import Feed
from safetrain.errors import CheckpointError, MemoryLimitError
from safetrain.loop.blocks import first_layouts, run_blocks
from safetrain.loop.callback_list import BatchHooks
from safetrain.loop.callback_model import StandIn, direct_monitors, lending_optimizer
from safetrain.loop.progress import ProgressBar
from safetrain.loop.stops import Stops
from safetrain.loop.validation import Validation
from safetrain.messages import tell, warn
from safetrain.resume import callback_state
from safetrain.resume.checkpointer import Checkpointer, Position
from safetrain.state.variables import remember
from safetrain.steps.base import as_floats
from safetrain.steps.runner import Runner
from safetrain.steps.runners import Runners
from safetrain.tracing.planner import Decision


@dataclass
class Fit:
    model: Any
    """What callbacks see as the model."""
    runners: Runners
    runner: Runner
    feed: Feed
    validation: Validation | None
    epochs: range
    callbacks: CallbackList
    keeper: Checkpointer
    watch: Stops
    on_traced: Callable[[], None]

    def __post_init__(self) -> None:
        self._position = Position(self.epochs.start)
        self._prepared = False
        self._workers = self.runner.step.workers

    def run(self) -> None:
        self.feed.seek(self.epochs.start)
        self._layouts = first_layouts(self.feed, "x")
        # Keras traces after the first hooks, which may still change the model. These two need the variables sooner.
        if self.keeper.found or self.runner.step.is_function:
            self._prepare()
        with self._hosting():
            if self.keeper.found:
                self._check_checkpoint()
            self._begin()
            while self._position.epoch < self.epochs.stop and not (
                self._position.stopped and self._position.step is None
            ):
                self._epoch()
            self._end()

    def _begin(self) -> None:
        resuming = self.keeper.resuming
        states = resuming.state["callbacks"] if resuming else {}
        self.model.stop_training = False
        with callback_state.continuing_logs(self.callbacks.callbacks, states):
            self.callbacks.on_train_begin()
        if resuming:
            self._resume(resuming.state)
            ended = self._position.step is None and (self._position.stopped or self._position.epoch >= self.epochs.stop)
            news = "this fit has already finished, so its result is restored" if ended else f"resuming {self._position}"
            if self._workers.is_chief:
                tell(f"{news}, from {resuming.path}")
        elif (epoch := models.restored_epoch(self.model)) and epoch != self.epochs.start:
            self._position.epoch = epoch
            self.feed.seek(epoch)

    def _epoch(self) -> None:
        position, step = self._position, self.runner.step
        resumed = position.step is not None
        step.reset_metrics()
        models.let_saving_find_its_cache()
        caches.clear_scalar_cache()
        self.callbacks.on_epoch_begin(position.epoch)
        if resumed:
            self._resume_in_epoch()
        self._prepare()
        self._train(position)
        if self.feed.step == 0:
            warn("Your input ran out of data, so training stops here.")
            position.step, position.stopped = None, True
            return
        self._note_feeds()
        self.feed.end_epoch()
        logs = dict(step.final_logs(position.logs))
        if self.validation and self.validation.is_due(position.epoch):
            validated = self.validation.run(self.model, self.callbacks, step, self.watch.must_stop)
            if validated is None:
                self._stop()
            logs.update({f"val_{name}": value for name, value in validated.items()})
        self.callbacks.on_epoch_end(position.epoch, logs)

        self._position = Position(
            position.epoch + 1, None, position.steps, self._workers.any(self.model.stop_training), as_floats(logs)
        )
        self._note_feeds()
        is_last = self._position.stopped or self._position.epoch == self.epochs.stop
        if self.keeper.schedule and (is_last or self.keeper.schedule.due_after_epoch):
            self._save()
        if not is_last and self.watch.must_stop():
            self._stop()

    def _train(self, position: Position) -> None:
        self.feed.begin_epoch(position.step or 0)
        if position.stopped:
            return
        hooks, schedule = BatchHooks(self.callbacks, "train"), self.keeper.schedule
        self.runner.begin_pass(hooks.watcher_name)
        before = position.steps - self.feed.step
        total = self.feed.steps and before + self.feed.steps * (self.epochs.stop - position.epoch)
        for logs, stopping in run_blocks(
            self.feed,
            self.runner,
            hooks,
            stopped=lambda: self.model.stop_training,
            bound=lambda: schedule.steps_left(position.steps) if schedule else None,
        ):
            position.step, position.steps, position.logs = self.feed.step, before + self.feed.step, logs
            if stopping:  # perhaps on another worker
                position.stopped = self.model.stop_training = True
            if self.watch.must_stop():
                self._note_feeds()
                self._stop()
            if (
                schedule
                and not schedule.due_after_epoch
                and self._workers.any(schedule.due_after_block(position.steps))
            ):
                self._note_feeds()
                self._save()
            self.watch.forecast(position.steps, total)

    def _end(self) -> None:
        if self.epochs.stop > 0:
            for optimizer in self.runner.step.optimizers():
                if not self.runner.step.is_function:
                    optimizer.finalize_variable_values(self.model.trainable_weights)
                elif optimizer.built:
                    optimizer.finalize_variable_values(models.optimized_variables(optimizer))
        self.callbacks.on_train_end(self._position.logs or None)

    @property
    def _runners(self) -> list[Runner]:
        return [self.runner, *([self.validation.runner] if self.validation else [])]

    @property
    def _feeds(self) -> list[Feed]:
        return [self.feed, *([self.validation.feed] if self.validation else [])]

    def _prepare(self) -> None:
        """Trace every step before any weight changes, so that bad input fails first."""
        if self._prepared:
            self.runner.refresh()
            return
        self._prepared = True
        self.runner.prepare(self._layouts, self.feed.steps and self.feed.steps * len(self.epochs))
        if self.validation:
            self.validation.prepare(self.epochs)
        self.on_traced()
        self.keeper.warn_if_inexact(self._runners)

    @contextlib.contextmanager
    def _hosting(self) -> Iterator[None]:
        if not self.runner.step.is_function:
            yield
            return
        if isinstance(self.model, StandIn):
            self.model.hold(self.runners.tracked)
        direct_monitors(self.callbacks.callbacks, [metric for each in self._runners for metric in each.step.metrics()])
        with lending_optimizer(self.model, self.runner.step.optimizers(), self.callbacks.callbacks):
            yield

    def _check_checkpoint(self) -> None:
        self.keeper.check_settings(self.epochs)
        if self.runner.eager_reason:
            self._build_eagerly()
        self.keeper.check_variables()

    def _build_eagerly(self) -> None:
        """With no trace to make the variables, a step on zeros does. What it does to those that exist is undone."""
        before = self.runners.tracked()
        undo = remember(
            [*before.all_weights, *(each for owner in before.optimizers.values() for each in owner.variables)]
        )
        self.runner.run(blank_chunk(self._layouts[0]))
        undo()

    def _resume(self, state: dict[str, Any]) -> None:
        self._position = Position(**state["position"])
        self.keeper.load_variables()
        callback_state.restore(self.callbacks.callbacks, state["callbacks"])
        for runner, decision in zip(self._runners, state["plans"], strict=True):
            runner.planner.pin(Decision.from_stored(decision))
        for feed, place in zip(self._feeds, self._position.feeds, strict=True):
            feed.resume(**place)
        self.model.stop_training = self._position.stopped

    def _resume_in_epoch(self) -> None:
        """`on_epoch_begin` has now run twice for this epoch, so undo what the second call did."""
        assert self.keeper.resuming is not None
        self.keeper.load_variables()
        callback_state.restore(self.callbacks.callbacks, self.keeper.resuming.state["callbacks"])
        for callback in self.callbacks.callbacks:
            if isinstance(callback, ProgressBar):
                callback.resume_at(self._position.step or 0)

    def _note_feeds(self) -> None:
        self._position.feeds = [feed.place for feed in self._feeds]

    def _save(self) -> Path:
        return self.keeper.save(self._position, self._runners, self.callbacks.callbacks)

    def _stop(self) -> NoReturn:
        """Save, and end the fit. This runs between blocks and never from `except`, where the state may be torn."""
        position, has_directory = self._position, self.keeper.schedule is not None
        if (error := self.watch.out_of_memory) is None:
            assert self.watch.signals.received is not None
            if has_directory:
                tell(f"{self.watch.signals.received.name} stopped training {position}. It is saved in {self._save()}")
            raise self.watch.signals.answer()
        try:
            path = self._save()
            again = "Run it again" if has_directory else f"Run it again with checkpoint_dir={str(path.parent)!r}"
            saved = f"The run is saved in {path}. {again} to resume."
        except CheckpointError as failure:
            saved = str(failure)
        raise MemoryLimitError(f"Training stopped {position}. {error} {saved}")
