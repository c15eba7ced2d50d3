"""A Keras model's `train_step`, `test_step` or `predict_step` as a step."""

from collections.abc import Sequence
from typing import Any, Literal

import keras

from safetrain._private import graphs, models
from safetrain.data.layout import Layout
from safetrain.state.closures import ClosureScan
from safetrain.steps.base import Logs, Step
from safetrain.tracing.building import built_eagerly
from safetrain.tracing.devices import has_gpu
from safetrain.tracing.inlining import inlined, traced_method
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.trace import Trace


class KerasStep(Step):
    def __init__(self, model: keras.Model, name: Literal["train_step", "test_step", "predict_step"]) -> None:
        self._model, self.name = model, name
        self._trainable: list[bool] = []

    def body(self, batch: Any) -> Any:
        return getattr(self._model, self.name)(batch)

    def trace(self, layout: Layout, jit: Jit) -> Trace:
        own = traced_method(self._model, self.name)
        scan = ClosureScan({"model": self._model, "step": getattr(self._model, self.name)})
        with inlined([*scan.traced, *([own] if own else [])], compiled_too=jit.forced, always=own):
            if self.replicas is None:
                with built_eagerly(scan.owners.values()):
                    return Trace(self, layout, jit, resumable=self.resumable)
            made = self.replicas.variables_made
            trace = Trace(self, layout, jit, resumable=self.resumable)
            # As tf.function does, leave out whatever ran only to build the model.
            if self.replicas.variables_made != made:
                trace = Trace(self, layout, jit, resumable=self.resumable)
            return trace

    def version(self, *, mid_run: bool) -> Any:
        model = self._model
        if not mid_run:  # Keras ignores a `trainable` flag that a callback flips without compiling
            self._trainable = [
                part.trainable for layer in models.all_layers(model) for part in (layer, *models.own_weights(layer))
            ]
        return models.compilation(model), getattr(model, "optimizer", None), self._trainable, vars(model).get(self.name)

    def metrics(self) -> Sequence[keras.Metric]:
        return self._model.metrics

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def optimizers(self) -> Sequence[keras.Optimizer]:
        optimizer = getattr(self._model, "optimizer", None)
        return [optimizer] if isinstance(optimizer, keras.Optimizer) else []

    def final_logs(self, latest: Logs) -> Logs:
        results = self._model.get_metrics_result()
        return results if set(results) == set(latest) else latest

    def in_order(self, logs: Logs) -> Any:
        return models.logs_in_order(self._model, logs)

    @property
    def steps_per_execution(self) -> int:
        return int(self._model.steps_per_execution)

    def eager_reason(self, options: Options) -> str | None:
        return (
            "the model was compiled with run_eagerly=True" if self._model.run_eagerly else super().eager_reason(options)
        )

    def jit(self, options: Options) -> tuple[Jit, str]:
        jit, reason = super().jit(options)
        if jit is Jit.OFF:
            return jit, reason
        if self._model.jit_compile:
            return Jit.LIKE_KERAS, "the model has jit_compile=True"
        if (function := traced_method(self._model, self.name)) and graphs.asks_for_xla(function):
            return Jit.LIKE_KERAS, f"the model's {self.name} has jit_compile=True"
        if refusing := [layer.name for layer in models.all_layers(self._model) if not layer.supports_jit]:
            return Jit.OFF, f"the layer {refusing[0]} doesn't support XLA"
        # With a GPU, Keras turns jit_compile on unless it was told not to.
        if jit is Jit.AUTO and has_gpu():
            return Jit.OFF, "the model has jit_compile=False"
        return jit, reason
