"""The `model` that callbacks see when the step is a function: they expect weights, and "the" optimizer."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from safetrain._private import editions, models
from safetrain._private.editions import kinds
from safetrain.errors import SafeTrainError
from safetrain.loop.batch_hooks import PerBlock
from safetrain.resume.run import Run
from safetrain.state.tracked import Tracked
from safetrain.steps.runners import Runners
from safetrain.variables import assign, view

_MONITORS = kinds.callback("EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau")
_NEED_THE_OPTIMIZER = kinds.callback("LearningRateScheduler", "ReduceLROnPlateau", "SwapEMAWeights")
_Base: Any = object


class _StandInBase(_Base):
    """The model of a trainer that has no Keras model. It holds what the step function uses."""

    def __init__(self) -> None:
        super().__init__(name="train_step")
        self.built = True

    def hold(self, tracked: Callable[[], Tracked]) -> None:
        self.__dict__["tracked"] = tracked
        editions.of(self).hold(self, list(tracked().layers.values()), list(self._outside_layers().values()))

    def get_weights(self) -> list[np.ndarray]:
        return [view(variable).copy() for variable in self.tracked().all_weights]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self.tracked().all_weights, weights, strict=True):
            assign(variable, value)

    def save_own_variables(self, store: Any) -> None:
        for name, variable in self._outside_layers().items():
            store[name] = view(variable)

    def load_own_variables(self, store: Any) -> None:
        for name, variable in self._outside_layers().items():
            assign(variable, store[name][()])

    def _outside_layers(self) -> dict[str, Any]:
        """Return the variables of a `tf.Module`, and bare ones, which Keras's saving wouldn't find."""
        tracked = self.tracked()
        loose = [each for name, group in tracked.weights.items() if name not in tracked.layers for each in group]
        return {f"{number:06}": variable for number, variable in enumerate(loose)}


StandIn = editions.DEFAULT.derive(_StandInBase, "Model", "StandIn")  # saved files name it


class _NoSingleOptimizer:
    """The `model.optimizer` of a step that has none or several. Using it raises an error that says so."""

    def __init__(self, count: int) -> None:
        vars(self)["_count"] = count
        if not count:  # BackupAndRestore asks, and there is nothing to build
            vars(self)["built"] = True

    def __bool__(self) -> bool:
        return False  # TensorBoard then leaves out what it would log by the optimizer's count

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _ambiguity(f"A callback uses `model.optimizer.{name}`", self._count)

    def __setattr__(self, name: str, value: Any) -> None:
        raise _ambiguity(f"A callback sets `model.optimizer.{name}`", self._count)


def model_for_callbacks(runners: Runners, callbacks: Any) -> Any:
    """Return the trainer's Keras model; or, if it has none, a stand-in of the edition that its steps use."""
    if isinstance(runners.model, kinds.Layer):
        return runners.model
    listed = [each.callback if isinstance(each, PerBlock) else each for each in keras.tree.flatten(callbacks)]
    return editions.among([*runners.keras_parts(), *listed]).derive(_StandInBase, "Model", "StandIn")()


@contextlib.contextmanager
def callback_model(run: Run) -> Iterator[None]:
    """For the length of a fit, give a step function's callbacks what they would find on a compiled model."""
    if run.runner.model is not None:
        yield
        return
    callbacks = run.callbacks.callbacks
    if isinstance(run.model, _StandInBase):
        run.model.hold(run.runners.tracked)
    _direct_monitors(callbacks, [metric for runner in run.active for metric in runner.metrics()])
    with _lending_optimizer(run.model, run.runner.optimizers(), callbacks):
        yield


@contextlib.contextmanager
def _lending_optimizer(host: Any, optimizers: Sequence[keras.Optimizer], callbacks: Sequence[Any]) -> Iterator[None]:
    """Make the step's optimizer the model's for a while, past Keras's tracking, which would keep it."""
    if len(optimizers) != 1 and (needy := [each for each in callbacks if isinstance(each, _NEED_THE_OPTIMIZER)]):
        raise _ambiguity(f"{type(needy[0]).__name__} acts on the step's optimizer", len(optimizers))
    attributes = vars(host)
    own = {"optimizer": attributes["optimizer"]} if "optimizer" in attributes else {}
    if not any(own.get("optimizer") is optimizer for optimizer in optimizers):
        attributes["optimizer"] = optimizers[0] if len(optimizers) == 1 else _NoSingleOptimizer(len(optimizers))
    try:
        yield
    finally:
        del attributes["optimizer"]
        attributes.update(own)


def _direct_monitors(callbacks: Sequence[Any], metrics: Sequence[keras.Metric]) -> None:
    """Tell callbacks whether higher is better for what they monitor. Keras knows that only of compiled metrics."""
    for callback in callbacks:
        if isinstance(callback, _MONITORS) and getattr(callback, "mode", None) == "auto":
            name = callback.monitor.removeprefix("val_")
            known = (models.is_higher_better(metric) for metric in metrics if metric.name == name)
            higher = next((each for each in known if each is not None), None)
            if higher or (higher is None and re.search(r"acc(uracy)?$|auc$", name)):
                callback.mode = "max"
            elif higher is False or name.endswith("loss"):
                callback.mode = "min"


def _ambiguity(what: str, count: int) -> SafeTrainError:
    return SafeTrainError(
        f"{what}, but `train_step` uses {count or 'no Keras'} optimizers, so there is no telling which is meant. "
        "Give each a LearningRateSchedule, or set the one you mean from a LambdaCallback."
    )
