"""A trainer's three steps, and the state that they share."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain._private import editions, graphs
from safetrain._private.editions import kinds
from safetrain.distribute.replicas import Replicas, find_strategy
from safetrain.introspection.owners import OwnerScan
from safetrain.memory import MemoryGuard
from safetrain.state.tracked import Tracked, check_track
from safetrain.steps.base import Step
from safetrain.steps.function_steps import FunctionStep
from safetrain.steps.keras_steps import KerasStep
from safetrain.steps.runner import Runner
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Options
from safetrain.tracing.plans import Plan
from safetrain.tracing.trace import collect_dropped_traces
from safetrain.variables import global_seed_state

_RETIRED = ("tensorflow.python.keras", "keras.engine", "keras.src.engine")


class Runners:
    """The runners for training, testing and predicting, each on a step function or on the model's own step."""

    def __init__(
        self,
        model: Any,
        train_step: Callable[..., Any] | None,
        eval_step: Callable[..., Any] | None,
        track: Any,
        options: Options,
        guard: MemoryGuard,
    ) -> None:
        _check_model(model, has_function=train_step is not None or eval_step is not None)
        self.model, self.track = model, check_track(track)
        self._scope = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self._options, self._guard = options, guard
        self._functions = {"train_step": train_step, "eval_step": eval_step}
        self._placed_for: object = None
        self._make_runners(None)

    @property
    def trace_count(self) -> int:
        return self._train.trace_count if self._train else 0

    @property
    def plan(self) -> Plan | None:
        """The training step's plan, once it has one."""
        return plan if self._train and (plan := self._train.plan).reason else None

    def train(self, method: str) -> Runner:
        """Return the runner that trains, or raise ValueError if `method` can't have one."""
        return self._ready(lambda: self._train, method, "a compiled model or a `train_step`")

    def test(self, method: str) -> Runner:
        fix = "an `eval_step`: a function like `train_step` that returns its logs and changes no weights"
        return self._ready(lambda: self._test, method, fix)

    def predict(self, method: str) -> Runner:
        if self._predict is None:
            raise ValueError(f"`{method}` needs a Keras model. Pass it first: SafeTrainer(model, train_step=...).")
        self._place()
        return self._predict

    def model_behind(self, method: str) -> Any:
        """Return the model, if the trainer's `method` runs the model's own step rather than a function."""
        runner = self._train if method in ("fit", "train_on_batch") else self._test
        runner = self._predict if method.startswith("predict") else runner
        return runner and runner.model

    @property
    def roots(self) -> dict[str, Any]:
        """The model and the step functions, by name."""
        return self._roots

    def keras_parts(self) -> list[Any]:
        """Return the layers, optimizers and metrics that the steps name."""
        return [part for step in self._steps.values() for part in step.parts()]

    def read_by_step(self) -> OwnerScan:
        """Return what a training function reads from outside; nothing, for a compiled model."""
        step = self._steps.get(self._train)
        return OwnerScan({"train_step": step.function} if isinstance(step, FunctionStep) else {})

    def tracked(self, *, for_checkpoint: bool = False) -> Tracked:
        """Return all the state of the model, the steps and `track`, as it is now."""
        captured = [variable for runner in (self._train, self._test) if runner for variable in runner.variables()]
        if (for_checkpoint or self._options.resumable) and self._train and self._train.is_eager:
            captured = [global_seed_state()]  # no trace shows whether the step draws from it
        return Tracked.of(
            self._roots,
            self.track,
            metrics=self._train.metrics() if self._train else [],
            captured=captured,
            scratch=self._test.metrics() if self._test else [],
        )

    def close(self) -> None:
        for runner in (self._train, self._test, self._predict):
            if runner:
                runner.close()
        collect_dropped_traces()

    def _ready(self, find: Callable[[], Runner | None], method: str, lacking: str) -> Runner:
        if (runner := find()) is None:
            raise ValueError(f"{method} needs {lacking}. Pass it to SafeTrainer.")
        self._steps[runner].check_ready(method)
        self._place()
        return find() or runner

    def _place(self) -> None:
        """Put the steps under the strategy of their variables, and on the present device, if either may be another."""
        key = tf.distribute.get_strategy(), graphs.requested_device(), editions.of(self.model).compilation(self.model)
        if key != self._placed_for:
            strategy = find_strategy(self.model, self.tracked(), self._scope)
            for step in self._steps.values():
                step.edition.check(strategy)
            if (strategy, Device.current()) != self._made_for:
                self._make_runners(strategy)
            self._placed_for = key

    def _make_runners(self, strategy: tf.distribute.Strategy | None) -> None:
        model, options, replicas = self.model, self._options, strategy and Replicas(strategy)
        named = {} if model is None else {"model": model}
        own = {
            name: FunctionStep(function, name, {**named, **self.track}, options, replicas)
            for name, function in self._functions.items()
            if function is not None
        }

        def keras_step(name: str) -> Step | None:
            has_it = hasattr(model, name) and isinstance(model, kinds.Layer)
            return KerasStep(model, name, options, replicas) if has_it else None

        train = own.get("train_step") or keras_step("train_step")
        test = own.get("eval_step") or (None if "train_step" in own else keras_step("test_step"))
        predict = keras_step("predict_step")
        self._made_for = strategy, Device.current()
        self._train = Runner(train, self._guard) if train else None
        self._test = Runner(test, self._guard) if test else None
        self._predict = Runner(predict, self._guard, collect=True) if predict else None
        pairs = (self._train, train), (self._test, test), (self._predict, predict)
        self._steps: dict[Runner | None, Step] = {runner: step for runner, step in pairs if step}
        self._roots = {**named, **{name: step.function for name, step in own.items()}}
        if isinstance(train, KerasStep):  # an overridden step may use optimizers and variables of its own
            self._roots["model.train_step"] = model.train_step


def _check_model(model: Any, *, has_function: bool) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ValueError(
            "TensorFlow is in TF1's graph mode, in which SafeTrainer can't work. Remove disable_eager_execution() or "
            "disable_v2_behavior(); or leave the script as it is, and limit its memory with `safetrain run script.py`."
        )
    editions.of(model).check(None)
    if any(kind.__module__.startswith(_RETIRED) for kind in type(model).__mro__):
        raise TypeError(
            f"This {type(model).__name__} comes from a retired copy of Keras 2. Build it from the one that is kept up: "
            "pip install tf_keras, and `import tf_keras as keras`."
        )
    if not has_function and not (isinstance(model, kinds.Layer) and hasattr(model, "train_step")):
        hint = (
            "SafeTrainer(train_step=...)"
            if callable(model) and not isinstance(model, (type, kinds.Layer))
            else "keras.Model"
        )
        raise TypeError(f"SafeTrainer needs a Keras model or a `train_step`, but got {model!r}. See {hint}.")
