"""What a runner needs of a step, whether a Keras model's or a function of the user's."""

import abc
import contextlib
import enum
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import editions
from safetrain._private.draws import Draws
from safetrain._private.editions.behaviour import KerasBehaviour
from safetrain.data import nests
from safetrain.data.layout import Layout
from safetrain.data.rules import BatchRules
from safetrain.distribute.replicas import Replicas
from safetrain.distribute.workers import Workers
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.plans import Plan
from safetrain.tracing.rewrites import catalogue, xla_clusters
from safetrain.tracing.trace import Trace

Logs = dict[str, Any]


class Moment(enum.Enum):
    """A point at which a step is asked whether its traces are stale."""

    CALL = "before a call of fit, evaluate or predict"
    BATCH_CALL = "before a call on one batch"
    EPOCH = "after an epoch's hooks"
    STEP = "after a batch hook"

    @property
    def is_mid_run(self) -> bool:
        return self in (Moment.EPOCH, Moment.STEP)


class Step(abc.ABC):
    """The code that runs on one batch, and all that its runner needs to know about it.

    Args:
        replicas: The devices that share each batch, under a distribution strategy.
    """

    last_change = ""
    """What last made the traces stale, as the end of a sentence."""

    def __init__(self, name: str, options: Options, replicas: Replicas | None) -> None:
        self.name, self.options, self.replicas = name, options, replicas
        self.workers = replicas.workers if replicas else Workers()
        self.device, self._draws = Device.current(), Draws()
        self.rewrites = self._possible_rewrites(may_compile=xla_clusters.has_room())
        self.fuses_products: bool | None = None
        """What its first trace has decided, so that all round alike."""

    def __call__(self, batch: Any) -> Any:
        """Run the step on one batch, eagerly or in a trace."""
        if self.replicas is None:
            if tf.executing_eagerly():
                return self.body(batch)
            with self.edition.tracing(self._draws, on_gpu=self.device.is_gpu):
                return self.body(batch)
        if self.name == "predict_step":
            return self.replicas.outputs(self.body, batch)
        return self.replicas.logs(self.body, batch, self.metrics)

    @property
    def batch_rules(self) -> BatchRules:
        sharing = self.replicas.sharing if self.replicas else None
        return BatchRules(self.model is None, self.options.buckets, sharing, self.steps_per_execution, self.behaviour)

    @property
    def model(self) -> Any:
        """The Keras model whose own step this is, or None."""
        return None

    @property
    def edition(self) -> editions.Edition:
        return editions.among(self.parts())

    @property
    def behaviour(self) -> KerasBehaviour:
        """How data and logs are treated. A step function has the same whichever Keras it uses."""
        return editions.of(self.model).behaviour

    @abc.abstractmethod
    def parts(self) -> Sequence[Any]:
        """Return the Keras objects that it works with, the model first."""

    @abc.abstractmethod
    def body(self, batch: Any) -> Any:
        """Run the user's code on one device's rows."""

    @abc.abstractmethod
    def version(self, moment: Moment) -> Any:
        """Return a value that changes whenever a kept trace would go stale."""

    @abc.abstractmethod
    def metrics(self) -> Sequence[keras.Metric]:
        """Return the metrics that each pass resets."""

    @abc.abstractmethod
    def optimizers(self) -> Sequence[keras.Optimizer]: ...

    @abc.abstractmethod
    def in_order(self, logs: Logs) -> Any:
        """Return logs as a list, or a lone value as a float."""

    @abc.abstractmethod
    def trace(self, layout: Layout, jit: Jit) -> Trace: ...

    @abc.abstractmethod
    def finalize(self) -> None:
        """End a fit: have each optimizer that averages the weights write its averages to them."""

    def as_compiled(self) -> contextlib.AbstractContextManager[Any]:
        """Return the scope of a call that trains."""
        return editions.of(self.model).as_compiled(self.model)

    def restart_count(self) -> None:  # noqa: B027
        """Set the model's own count of a call's steps back to 0, if it has one."""

    def plain(self, logs: Any) -> Logs:
        """Return logs as callbacks get them."""
        return as_floats(logs, sort=self.behaviour.sorts_logs)

    def check_ready(self, method: str) -> None:  # noqa: B027
        """Raise ValueError if `method` can't use this step yet."""

    def leaf_names(self, layout: Layout) -> list[str]:
        """Name a batch's tensors for an error message."""
        return nests.leaf_names(layout.tree, "data")

    def reset_metrics(self) -> None:
        for metric in self.metrics():
            metric.reset_state()

    def final_logs(self, latest: Logs) -> Logs:
        """Return a pass's logs, given its last step's."""
        return latest

    @property
    def logs_a_running_loss(self) -> bool:
        """Whether "loss" is certain to be a mean over the pass, which stays NaN once a step's is."""
        return False

    @property
    def steps_per_execution(self) -> int:
        return 1

    def pin(self, saved: Plan) -> None:
        """Trace as a checkpoint's run did, but without the rewrites that the options or the device now rule out."""
        self.fuses_products = saved.fuses_products
        self.rewrites = saved.allowed_rewrites.within(self._possible_rewrites(may_compile=True))

    def _possible_rewrites(self, *, may_compile: bool) -> catalogue.Choice:
        """Return the rewrites that the options and the device allow."""
        # They are made for one CPU: a GPU has cuDNN and XLA, and replicas combine their variables' updates.
        if not self.options.rewrite or self.replicas or self.device.is_gpu:
            return catalogue.Choice()
        has_xla = self.options.jit is not False and not self.device.is_metal
        return catalogue.Choice(catalogue.NAMES, may_compile and has_xla)

    def _new_trace(self, layout: Layout, jit: Jit) -> Trace:
        trace = Trace(self, layout, jit, self.device, fuses_products=self.fuses_products, rewrites=self.rewrites)
        self.fuses_products = trace.fuses_products
        return trace

    def eager_reason(self) -> str | None:
        """Return why the step isn't traced, if it isn't."""
        if self.options.run_eagerly:
            return "run_eagerly=True"
        return "tf.config.run_functions_eagerly is on" if tf.config.functions_run_eagerly() else None

    def jit(self) -> tuple[Jit, str]:
        """Return how XLA is to be used, and the reason unless that is left to the rule."""
        if self.options.jit is False:
            return Jit.OFF, "jit=False"
        if self.replicas:
            return Jit.OFF, f"XLA can't compile a step of {type(self.replicas.strategy).__name__}"
        if self.device.is_metal:
            return Jit.OFF, "Metal has no XLA"
        return (Jit.ON, "jit=True") if self.options.jit is True else (Jit.AUTO, "")


def as_floats(logs: Any, *, sort: bool = True) -> Logs:
    """Return logs flat, and as Python floats where they can be."""
    flat: Logs = {}
    for name, value in (sorted if sort else list)((logs or {}).items()):
        if isinstance(value, dict):
            flat.update(as_floats(value, sort=sort))
            continue
        value = value.numpy() if hasattr(value, "numpy") else value
        try:
            flat[name] = float(value)
        except (TypeError, ValueError):
            flat[name] = value
    return flat
