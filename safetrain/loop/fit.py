"""The training loop, from a fit's first callback to its last."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from safetrain.loop.batch_hooks import BatchHooks
from safetrain.loop.blocks import run_blocks
from safetrain.loop.start import Start
from safetrain.loop.stops import Stops
from safetrain.loop.validation import Validation
from safetrain.memory.watch import WaitEnded
from safetrain.messages import warn
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.position import Position
from safetrain.resume.run import Run
from safetrain.steps.base import Logs
from safetrain.watching.progress import Progress


@dataclass(frozen=True)
class Fit:
    """One call of `fit`. tests/loop/test_order.py pins the order of its hooks, saves and stops."""

    run: Run
    start: Start
    validation: Validation | None
    checkpointer: Checkpointer
    stops: Stops
    progress: Progress

    def train(self) -> None:
        run = self.run
        with self.start.training() as at:  # on_train_begin, then any restore
            self.progress.epoch = at.epoch
            while not at.is_finished(run.epochs):
                if (ended := self._epoch(at)) is None:
                    warn("Your input ran out of data, so training stops here.")
                    break
                at = ended
                self.checkpointer.save_if_due(at)
                if not at.is_finished(run.epochs):
                    self.stops.check(at)  # saves and raises, on a signal or at the memory limit
            with self.checkpointer.ending(at):
                if run.epochs.stop > 0:
                    run.runner.finalize()
                run.callbacks.on_train_end(dict(at.logs) or None)

    def _epoch(self, at: Position) -> Position | None:
        """Train to the end of an epoch, and return the position after it; or None if it had no data."""
        run = self.run
        self.progress.begin_epoch(at.epoch, run.feed.steps)
        self.start.begin_epoch(at)  # on_epoch_begin, then tracing
        self.progress.has_read = True
        for at in self._blocks(at):  # noqa: B020
            self.stops.check(at)
            self.checkpointer.save_if_due(at)
            self.stops.forecast(at, run)
        if not at.is_in_epoch:
            return None
        logs = self._close_epoch(at)
        run.callbacks.on_epoch_end(at.epoch, logs)
        if not run.model.stop_training:
            run.feed.after_hooks()
        stopped = run.workers.any(run.model.stop_training or run.feed.is_spent)
        return at.next_epoch(run.runner.plain(logs), run.feeds, stopped=stopped)

    def _blocks(self, at: Position) -> Iterator[Position]:
        """Run the epoch's remaining steps, and yield the position after each block."""
        if at.stopped:
            return
        run = self.run
        blocks = run_blocks(
            run.feed,
            run.runner,
            BatchHooks(run.callbacks, "train", can_undo=run.runner.can_undo_blocks()),
            stopped=lambda: run.model.stop_training,
            bound=lambda: self.checkpointer.steps_to_next_save(at),
        )
        # Saving needs every worker, so only a lone worker can save after the guard has ended a wait.
        with contextlib.suppress(WaitEnded) if run.workers.count == 1 else contextlib.nullcontext():
            for block in blocks:
                if block.stopping:  # perhaps on another worker
                    run.model.stop_training = True
                at = at.after(block.steps, block.logs, run.feeds, stopped=at.stopped or block.stopping)
                yield at
            return
        # A signal or the guard has ended a wait for a batch. That lies between two blocks, so the check can save.
        yield at if at.is_in_epoch else at.after(0, {}, run.feeds, stopped=False)

    def _close_epoch(self, at: Position) -> Logs:
        """End the pass over the data, validate if that is due, and return the epoch's logs."""
        run, logs = self.run, self.run.runner.final_logs(dict(at.logs))
        if self.validation is None or not self.validation.is_due(at.epoch):
            run.feed.end_epoch()
            return dict(logs)
        with self.checkpointer.holding_place():
            run.feed.end_epoch()
            validated = self.validation.run(run.model, run.callbacks, run.runner, self.stops.must_stop)
            if validated is None:
                self.stops.stop(at)
        self.progress.end_validation()
        return {**logs, **{f"val_{name}": value for name, value in validated.items()}}
