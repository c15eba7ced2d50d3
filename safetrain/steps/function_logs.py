"""What a step function logs: what it returns, averaged by batch size, beside the Keras metrics that it updates."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.data import nests
from safetrain.steps.base import Logs
from safetrain.variables import raw, variables_of


class FunctionLogs:
    """The running values of the step function called `name`."""

    def __init__(self, name: str) -> None:
        self.updated: list[keras.Metric] = []
        """The user's metrics that the step updates."""
        self._name = name
        self._means: dict[str, keras.metrics.Mean] = {}
        self._not_running: set[str] = set()

    def metrics(self) -> list[keras.Metric]:
        return [*self.updated, *self._means.values()]

    def scalars(self, returned: Any) -> dict[str, tf.Tensor]:
        """Return what the step returned as named scalars, or raise TypeError."""
        if returned is None or isinstance(returned, tf.Operation):
            return {}
        logs = {}
        for name, value in (returned if isinstance(returned, Mapping) else {"loss": returned}).items():
            try:
                tensor = None if isinstance(value, (tuple, list)) else tf.convert_to_tensor(value)
            except (TypeError, ValueError):
                tensor = None
            if tensor is None or tensor.dtype == tf.string or not isinstance(name, str):
                fault = f"a {type(value).__name__}" if tensor is None or tensor.dtype != tf.string else "text"
                fix = 'Name each value, as in `return {"loss": loss, "accuracy": accuracy}`'
            elif tensor.shape.rank and tensor.shape.num_elements() != 1:
                fault, fix = f"a tensor of shape {tensor.shape}", "Reduce it with tf.reduce_mean"
            else:
                logs[name] = tf.reshape(tensor, [])
                continue
            raise TypeError(
                f"`{self._name}` must return None, a scalar or a dict of scalars, but {name!r} is {fault}, "
                f"which can't be logged. {fix}."
            )
        return logs

    def add(self, scalars: dict[str, tf.Tensor], batch: Any) -> Logs:
        """Take in one step's scalars, and return the logs so far."""
        results = self._metric_results()
        # A value taken from a metric's result is a running one already, and mustn't be averaged again.
        own = {name: value for name, value in scalars.items() if name not in results}
        running = {name: value for name, value in own.items() if self._is_running(name, value, results)}
        return {**self._averages(own, _rows(batch)), **running, **results}

    def across_replicas(self, latest: Logs) -> Logs:
        """Return the logs of all replicas together. Each logs its own, but a metric that is read here covers all."""
        means = {name: self._means[name].result() for name in sorted(self._not_running)}
        results = {**latest, **means, **self._metric_results()}
        return {name: results[name] for name in latest}

    def _is_running(self, name: str, value: tf.Tensor, results: Logs) -> bool:
        if tf.executing_eagerly():  # with no graph to read, it counts as running while it equals some result
            running = any(np.array_equal(value, result) for result in results.values())
        else:
            running = graphs.depends_on(value, [raw(each) for metric in self.updated for each in variables_of(metric)])
        if not running:
            self._not_running.add(name)
        return name not in self._not_running

    def _metric_results(self) -> Logs:
        logs: Logs = {}
        for metric in self.updated:
            result = metric.result()
            named = result if isinstance(result, dict) else {metric.name: result}
            if twice := named.keys() & logs.keys():
                raise ValueError(f"`{self._name}` updates two metrics named {min(twice)!r}. Give each its own `name`.")
            logs.update(named)
        return logs

    def _averages(self, values: dict[str, tf.Tensor], rows: Any) -> Logs:
        for name, value in values.items():
            if name not in self._means:
                self._means[name] = keras.metrics.Mean(name="logged")
            self._means[name].update_state(value, sample_weight=rows)
        return {name: self._means[name].result() for name in values}


def _rows(batch: Any) -> Any:
    for leaf in nests.flatten(batch)[0]:
        if leaf is not None and leaf.shape.rank:
            return leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
    return 1
