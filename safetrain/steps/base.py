"""What the loop needs of a step, whether a Keras model's or a function of the user's."""

import abc
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain import metal
from safetrain.data import nests
from safetrain.data.layout import Layout
from safetrain.distribute.replicas import Replicas
from safetrain.distribute.workers import Workers
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.trace import Trace

Logs = dict[str, Any]


class Step(abc.ABC):
    name: str
    is_function = False
    resumable = False
    last_change = ""
    """What last made the traces stale, as the end of a sentence."""
    replicas: Replicas | None = None

    def __call__(self, batch: Any) -> Any:
        """Run the step on one batch, eagerly or in a trace."""
        if self.replicas is None:
            return self.body(batch)
        if self.name == "predict_step":
            return self.replicas.outputs(self.body, batch)
        return self.replicas.logs(self.body, batch, self.metrics)

    @property
    def workers(self) -> Workers:
        return self.replicas.workers if self.replicas else Workers()

    @abc.abstractmethod
    def body(self, batch: Any) -> Any:
        """Run the user's code on one device's rows."""

    @abc.abstractmethod
    def version(self, *, mid_run: bool) -> Any:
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

    def leaf_names(self, layout: Layout) -> list[str]:
        return nests.leaf_names(layout.tree, "data")

    def reset_metrics(self) -> None:
        for metric in self.metrics():
            metric.reset_state()

    def final_logs(self, latest: Logs) -> Logs:
        """Return a pass's logs, given its last step's."""
        return latest

    @property
    def steps_per_execution(self) -> int:
        return 1

    def eager_reason(self, options: Options) -> str | None:
        if options.run_eagerly:
            return "run_eagerly=True"
        return "tf.config.run_functions_eagerly is on" if tf.config.functions_run_eagerly() else None

    def jit(self, options: Options) -> tuple[Jit, str]:
        """Return how XLA is to be used, and the reason unless that is left to the rule."""
        if options.jit is False:
            return Jit.OFF, "jit=False"
        if self.replicas:
            return Jit.OFF, f"XLA can't compile a step of {type(self.replicas.strategy).__name__}"
        if metal.active():
            return Jit.OFF, "Metal has no XLA"
        return (Jit.ON, "jit=True") if options.jit is True else (Jit.AUTO, "")


def as_floats(logs: Any) -> Logs:
    """Return logs as callbacks get them: flat, sorted, and as Python floats where they can be."""
    flat: Logs = {}
    for name, value in sorted((logs or {}).items()):
        if isinstance(value, dict):
            flat.update(as_floats(value))
            continue
        value = value.numpy() if hasattr(value, "numpy") else value
        try:
            flat[name] = float(value)
        except (TypeError, ValueError):
            flat[name] = value
    return flat
