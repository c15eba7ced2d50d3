"""A fit's validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras.callbacks import CallbackList

from safetrain import costs
from safetrain._private.keras_methods import CACHED_VALIDATION
from safetrain.data import nests
from safetrain.data.feed import Feed
from safetrain.data.inputs import Batching
from safetrain.loop import own_methods
from safetrain.loop.blocks import first_layouts
from safetrain.loop.evaluate import evaluate
from safetrain.memory.watch import WaitEnded
from safetrain.messages import warn
from safetrain.steps.base import Logs, Moment
from safetrain.steps.runner import Runner
from safetrain.variables import remember, variables_of


@dataclass(frozen=True)
class OwnEvaluate:
    """A model's own `evaluate`, through which Keras validates, and the arguments that Keras would give it."""

    model: Any
    arguments: dict[str, Any]
    methods: own_methods.Methods

    @classmethod
    def of(
        cls, model: Any, data: Any, first_row: int, how: Batching, methods: own_methods.Methods
    ) -> "OwnEvaluate | None":
        """Return None if the model's `evaluate` is Keras's. The held-out rows of `data` begin at `first_row`."""
        if not own_methods.is_due(model, "evaluate"):
            return None

        def tail(array: Any) -> Any:
            return array if array is None else getattr(array, "iloc", array)[first_row:]

        x, y, weights = keras.utils.unpack_x_y_sample_weight(nests.map_leaves(tail, data) if first_row else data)
        given = {"x": x, "y": y, "sample_weight": weights, "batch_size": how.batch_size, "steps": how.steps}
        cached = {CACHED_VALIDATION: True} if own_methods.takes_any_keyword(model.evaluate) else {}
        return cls(model, {**given, **cached, "return_dict": True}, methods)

    def __call__(self, callbacks: CallbackList, on_open_data: Callable[[], Logs]) -> Logs:
        """Call the model's `evaluate`. If it passes Keras's keyword on, it runs on the data that `fit` has opened."""

        def redirected(*args: Any, **kwargs: Any) -> Any:
            if kwargs.pop(CACHED_VALIDATION, False):
                return on_open_data()
            return self.methods["evaluate"](*args, **kwargs)

        methods = {**self.methods, "evaluate": redirected}
        return own_methods.call(self.model, "evaluate", methods, **self.arguments, callbacks=callbacks)[0]


@dataclass
class Validation:
    """The passes over held-out data at the ends of a fit's epochs."""

    runner: Runner
    feed: Feed
    frequency: int | list[int]
    override: OwnEvaluate | None = None

    def is_due(self, epoch: int) -> bool:
        return epoch + 1 in self.frequency if isinstance(self.frequency, list) else (epoch + 1) % self.frequency == 0

    def prepare(self, epochs: range) -> None:
        """Trace and plan the validation step."""
        if self.override is None:  # which may have to preprocess the data first
            self._trace(len(self.frequency) if isinstance(self.frequency, list) else len(epochs) // self.frequency)

    @costs.timed("validation")
    def run(self, model: Any, callbacks: CallbackList, train: Runner, must_stop: Callable[[], bool]) -> Logs | None:
        """Return the logs; or None if the fit must stop, with the variables as they were before validation."""
        if self.override:
            return self.override(
                callbacks, lambda: evaluate(model, self.runner, self.feed, callbacks, self._trace, lambda: False)
            )
        metrics = [variable for metric in train.metrics() for variable in variables_of(metric)]
        undo = remember([*metrics, *self.runner.variables(written=True)])
        halted = False

        def halt() -> bool:
            nonlocal halted
            return (halted := must_stop())

        try:
            logs = evaluate(model, self.runner, self.feed, callbacks, lambda: self.runner.refresh(Moment.EPOCH), halt)
        except WaitEnded:  # between two blocks, by a signal or at the memory limit
            if self.runner.workers.count > 1 or not halt():
                raise
        if halted:
            undo()
            return None
        if self.feed.step == 0:
            message = "`validation_data` ran out, so this epoch isn't validated. Pass arrays or a tf.data.Dataset."
            warn(message)
            return {}
        return logs

    def _trace(self, passes: int = 1) -> None:
        self.runner.prepare(first_layouts(self.feed, "validation_data"), self.feed.steps and self.feed.steps * passes)
