"""A trainer's three steps, and the state that they share."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import models
from safetrain.distribute.replicas import Replicas, find_strategy
from safetrain.state.closures import ClosureScan
from safetrain.state.tracked import Tracked, check_track
from safetrain.state.variables import global_seed_state
from safetrain.steps.base import Step
from safetrain.steps.function_steps import FunctionStep
from safetrain.steps.keras_steps import KerasStep
from safetrain.steps.runner import Runner
from safetrain.tracing.options import Options
from safetrain.tracing.plans import Plan
from safetrain.tracing.trace import collect_dropped_traces

_KERAS_2 = ("tf_keras", "tensorflow.python.keras", "keras.engine", "keras.src.engine")


class Runners:
    """The runners for training, testing and predicting, each on a step function or on the model's own step."""

    def __init__(
        self,
        model: Any,
        train_step: Callable[..., Any] | None,
        eval_step: Callable[..., Any] | None,
        track: Any,
        options: Options,
    ) -> None:
        _check_model(model, has_function=train_step is not None or eval_step is not None)
        self.model, self.track = model, check_track(track)
        self._scope = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self._replicas: Replicas | None = None
        self._placed_for: object = None
        self._options = options
        named = {} if model is None else {"model": model}
        functions = {"train_step": train_step, "eval_step": eval_step}
        own = {
            name: FunctionStep(fn, name, {**named, **self.track}) for name, fn in functions.items() if fn is not None
        }
        self._roots = {**named, **{name: step.function for name, step in own.items()}}

        def keras_step(name: Any) -> Step | None:
            return KerasStep(model, name) if hasattr(model, name) and isinstance(model, keras.Layer) else None

        train = own.get("train_step") or keras_step("train_step")
        test = own.get("eval_step") or (None if train_step else keras_step("test_step"))
        predict = keras_step("predict_step")
        self._train = Runner(train, options) if train else None
        self._test = Runner(test, options) if test else None
        self._predict = Runner(predict, options, collect=True) if predict else None
        if isinstance(train, KerasStep):  # an overridden step may use optimizers and variables of its own
            self._roots["model.train_step"] = model.train_step

    @property
    def trace_count(self) -> int:
        return self._train.traces.count if self._train else 0

    @property
    def plan(self) -> Plan | None:
        return self._train.plan() if self._train else None

    def train(self, method: str) -> Runner:
        return self._ready(self._train, method, "a compiled model or a `train_step`")

    def test(self, method: str) -> Runner:
        fix = "an `eval_step`: a function like `train_step` that returns its logs and changes no weights"
        return self._ready(self._test, method, fix)

    def predict(self, method: str) -> Runner:
        if self._predict is None:
            raise ValueError(f"`{method}` needs a Keras model. Pass it first: SafeTrainer(model, train_step=...).")
        self._place(self._predict)
        return self._predict

    def read_by_step(self) -> ClosureScan:
        """Return what a training function reads from outside; nothing, for a compiled model."""
        step = self._train and self._train.step
        return ClosureScan({"train_step": step.function} if isinstance(step, FunctionStep) else {})

    def tracked(self) -> Tracked:
        runners = [runner for runner in (self._train, self._test) if runner]
        captured = [variable for runner in runners for trace in runner.traces for variable in trace.variables]
        if self._options.resumable and self._train and self._train.step.eager_reason(self._options):
            captured = [global_seed_state()]  # no trace shows whether the step draws from it
        return Tracked.of(
            self._roots,
            self.track,
            metrics=self._train.step.metrics() if self._train else [],
            captured=captured,
            scratch=self._test.step.metrics() if self._test else [],
        )

    def close(self) -> None:
        for runner in (self._train, self._test, self._predict):
            if runner:
                runner.close()
        collect_dropped_traces()

    def _ready(self, runner: Runner | None, method: str, lacking: str) -> Runner:
        if runner is None:
            raise ValueError(f"{method} needs {lacking}. Pass it to SafeTrainer.")
        if not runner.step.is_function and not self.model.compiled:
            raise ValueError(
                f"You must call `compile()` before {method}: the model has no optimizer or loss yet. "
                'Use model.compile("adam", loss), or pass a `train_step` to SafeTrainer.'
            )
        self._place(runner)
        return runner

    def _place(self, runner: Runner) -> None:
        """Put a step under the strategy of its variables. Finding that takes too long to do for every batch."""
        key = tf.distribute.get_strategy(), models.compilation(self.model)
        if key != self._placed_for:
            strategy = find_strategy(self.model, self.tracked(), self._scope)
            if strategy is not (self._replicas and self._replicas.strategy):
                self._replicas = strategy and Replicas(strategy)
            self._placed_for = key
        runner.step.replicas = self._replicas


def _check_model(model: Any, *, has_function: bool) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f"safetrain needs Keras's TensorFlow back end, but Keras is running on {backend}. "
            "Set KERAS_BACKEND=tensorflow before keras is imported."
        )
    if any(kind.__module__.startswith(_KERAS_2) for kind in type(model).__mro__):
        raise TypeError(
            f"This {type(model).__name__} is a Keras 2 model, and safetrain needs Keras 3. "
            "Build it with `import keras`, and unset TF_USE_LEGACY_KERAS."
        )
    if not has_function and not (isinstance(model, keras.Layer) and hasattr(model, "train_step")):
        hint = (
            "SafeTrainer(train_step=...)"
            if callable(model) and not isinstance(model, (type, keras.Layer))
            else "keras.Model"
        )
        raise TypeError(f"SafeTrainer needs a Keras model or a `train_step`, but got {model!r}. See {hint}.")
