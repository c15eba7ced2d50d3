"""The body of a hand-written loop as a step."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.data import nests
from safetrain.data.layout import Layout
from safetrain.state.reach import Reach
from safetrain.state.variables import raw, variables_of
from safetrain.steps.freezing import explained, trace_twice
from safetrain.steps.inlining import inlined
from safetrain.steps.protocol import Logs, Options, Step
from safetrain.steps.tracing import Jit, Trace

_WAY_OUT = "pass run_eagerly=True to SafeTrainer, which is slower"


class FunctionStep(Step):
    """Logs what the body returns, averaged by batch size, beside the Keras metrics that it updates."""

    is_function = True

    def __init__(self, function: Callable[..., Any], name: str, roots: Mapping[str, Any]) -> None:
        if not callable(function):
            raise TypeError(
                f"`{name}` must be a function of one batch, but is {function!r}. Pass it without calling it."
            )
        self._asks_for_xla = graphs.is_traced(function) and graphs.asks_for_xla(function)
        self.function = graphs.body_of(function) if graphs.is_traced(function) else function
        self.name = name
        self._roots = {name: self.function, **roots}
        self._means: dict[str, keras.metrics.Mean] = {}
        self._not_running: set[str] = set()
        self._metrics: list[keras.Metric] = []
        self._optimizers: list[keras.Optimizer] = []
        self._reach: Reach | None = None
        self._generation = 0
        self._checked = False

    def body(self, batch: Any) -> Logs:
        values = batch if type(batch) is tuple else self._spread(batch)
        self._check_arguments(len(values))
        eager = tf.executing_eagerly()
        returned = self._loggable((self.function if eager else graphs.with_autograph(self.function))(*values))
        if not eager:
            self._find_parts(graphs.captured_handles(tf.compat.v1.get_default_graph()))
        elif not self._checked:  # the first step has built what it needs
            self._find_parts(None)
            self._checked = True
        logs = self._metric_results()
        # A value taken from a metric's result is a running one already, and mustn't be averaged again.
        own = {name: value for name, value in returned.items() if name not in logs}
        running = {name: value for name, value in own.items() if self._is_running(name, value, logs)}
        return {**self._averages(own, batch), **running, **logs}

    def trace(self, layout: Layout, jit: Jit) -> Trace:
        def make() -> Trace:
            with inlined(self.reach().traced, compiled_too=jit.forced):
                return Trace(self, layout, jit, resumable=self.resumable)

        if self._checked:
            with explained(self.name, _WAY_OUT):
                trace = make()
        else:
            trace = trace_twice(self.name, _WAY_OUT, make, self.reach)
        self._checked, self._reach = True, self.reach()
        return trace

    def reach(self) -> Reach:
        return Reach(self._roots)

    def version(self, *, mid_run: bool) -> Any:
        if self._reach is None or self._reach.changed():
            earlier, self._reach, self._checked = self._reach, self.reach(), False
            self.last_change = self._reach.describe_change(earlier) if earlier else ""
            self._generation += 1
            self._find_parts(None)
        return self._generation

    def metrics(self) -> Sequence[keras.Metric]:
        return [*self._metrics, *self._means.values()]

    def optimizers(self) -> Sequence[keras.Optimizer]:
        return self._optimizers

    def in_order(self, logs: Logs) -> Any:
        values = [logs[name] for name in sorted(logs, key=lambda name: (name != "loss", name))]
        return values[0] if len(values) == 1 else values

    def final_logs(self, latest: Logs) -> Logs:
        if self.replicas is None:
            return latest
        # Each replica logs its own running values; read from here, a metric covers them all.
        means = {name: self._means[name].result() for name in sorted(self._not_running)}
        results = {**latest, **means, **self._metric_results()}
        return {name: results[name] for name in latest}

    def leaf_names(self, layout: Layout) -> list[str]:
        children = layout.tree.children if layout.tree and layout.tree.kind is tuple else [layout.tree]
        parameters = list(inspect.signature(self.function).parameters)
        if len(parameters) < len(children) or self.replicas:
            return nests.leaf_names(layout.tree, "batch")
        return [
            name for child, root in zip(children, parameters, strict=False) for name in nests.leaf_names(child, root)
        ]

    def jit(self, options: Options) -> tuple[Jit, str]:
        jit, reason = super().jit(options)
        return (
            (Jit.ON, "its tf.function has jit_compile=True")
            if jit is Jit.AUTO and self._asks_for_xla
            else (jit, reason)
        )

    def _is_running(self, name: str, value: tf.Tensor, results: Logs) -> bool:
        if tf.executing_eagerly():  # with no graph to read, it counts as running while it equals some result
            running = any(np.array_equal(value, result) for result in results.values())
        else:
            running = graphs.depends_on(value, [raw(each) for metric in self._metrics for each in variables_of(metric)])
        if not running:
            self._not_running.add(name)
        return name not in self._not_running

    def _metric_results(self) -> Logs:
        logs: Logs = {}
        for metric in self._metrics:
            result = metric.result()
            named = result if isinstance(result, dict) else {metric.name: result}
            if twice := named.keys() & logs.keys():
                raise ValueError(f"`{self.name}` updates two metrics named {min(twice)!r}. Give each its own `name`.")
            logs.update(named)
        return logs

    def _spread(self, batch: Any) -> tuple[Any, ...]:
        """A named tuple is spread like any other, unless the function takes one argument."""
        is_spread = isinstance(batch, tuple) and len(inspect.signature(self.function).parameters) > 1
        return tuple(batch) if is_spread else (batch,)

    def _check_arguments(self, count: int) -> None:
        signature = inspect.signature(self.function)
        try:
            signature.bind(*range(count))
        except TypeError:
            wanted = ", ".join(["x", "y", "sample_weight"][:count]) if count <= 3 else "*batch"
            raise TypeError(
                f"`{self.name}{signature}` can't take the {count} argument{'s' * (count != 1)} that each batch has. "
                f"A tuple batch is spread over the arguments, so write `def {self.name}({wanted})`, or change the data."
            ) from None

    def _loggable(self, returned: Any) -> dict[str, tf.Tensor]:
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
                f"`{self.name}` must return None, a scalar or a dict of scalars, but {name!r} is {fault}, "
                f"which can't be logged. {fix}."
            )
        return logs

    def _averages(self, values: dict[str, tf.Tensor], batch: Any) -> Logs:
        batched = [leaf for leaf in nests.flatten(batch)[0] if leaf is not None and leaf.shape.rank]
        rows = (
            1
            if not batched
            else batched[0].nrows()
            if isinstance(batched[0], tf.RaggedTensor)
            else tf.shape(batched[0])[0]
        )
        for name, value in values.items():
            if name not in self._means:
                self._means[name] = keras.metrics.Mean(name="logged")
            self._means[name].update_state(value, sample_weight=rows)
        return {name: self._means[name].result() for name in values}

    def _find_parts(self, captured: set[int] | None) -> None:
        """Find the step's own metrics and optimizers: those that its trace has captured, or else that it names."""
        named = list(Reach({self.name: self.function}).owners.values())
        found = [*named, *self.reach().owners.values()]
        layers = [owner for owner in found if isinstance(owner, keras.Layer)]
        found += [part for layer in layers for part in (*layer.metrics, getattr(layer, "optimizer", None))]

        def is_own(part: Any) -> bool:
            if captured is not None:
                return any(graphs.is_among(raw(variable), captured) for variable in variables_of(part))
            is_updated = isinstance(part, keras.Metric) and any(keras.ops.any(each != 0) for each in variables_of(part))
            return is_updated or any(part is owner for owner in named)

        parts = {id(part): part for part in found if isinstance(part, (keras.Metric, keras.Optimizer)) and is_own(part)}
        self._metrics = [part for part in parts.values() if isinstance(part, keras.Metric)]
        self._optimizers = [part for part in parts.values() if isinstance(part, keras.Optimizer)]
