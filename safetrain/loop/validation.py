"""A fit's validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras.callbacks import CallbackList

from safetrain.data.feed import Feed
from safetrain.loop.blocks import first_layouts
from safetrain.loop.evaluate import evaluate
from safetrain.messages import warn
from safetrain.state.variables import remember, variables_of
from safetrain.steps.base import Logs, Step
from safetrain.steps.runner import Runner


@dataclass
class Validation:
    """The passes over held-out data at the ends of a fit's epochs."""

    runner: Runner
    feed: Feed
    frequency: int | list[int]
    override: Callable[[CallbackList], Logs] | None = None
    """The model's own `evaluate`, if the user has overridden it."""

    def is_due(self, epoch: int) -> bool:
        return epoch + 1 in self.frequency if isinstance(self.frequency, list) else (epoch + 1) % self.frequency == 0

    def prepare(self, epochs: range) -> None:
        if self.override is None:
            passes = len(self.frequency) if isinstance(self.frequency, list) else len(epochs) // self.frequency
            self.runner.prepare(
                first_layouts(self.feed, "validation_data"), self.feed.steps and self.feed.steps * passes
            )

    def run(self, model: Any, callbacks: CallbackList, train: Step, must_stop: Callable[[], bool]) -> Logs | None:
        """Return the logs; or None if the fit must stop, with the variables as they were before validation."""
        if self.override:
            return self.override(callbacks)
        metrics = [variable for metric in train.metrics() for variable in variables_of(metric)]
        undo = remember([*metrics, *self.runner.written_variables()])
        halted = False

        def halt() -> bool:
            nonlocal halted
            return (halted := must_stop())

        logs = evaluate(model, self.runner, self.feed, callbacks, self.runner.refresh, halt)
        if halted:
            undo()
            return None
        if self.feed.step == 0:
            message = "`validation_data` ran out, so this epoch isn't validated. Pass arrays or a tf.data.Dataset."
            warn(message)
            return {}
        return logs
