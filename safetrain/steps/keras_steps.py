"""A Keras model's `train_step`, `test_step` or `predict_step` as a step."""

from collections.abc import Sequence
from typing import Any

import keras

from safetrain._private import graphs, keras_methods, models
from safetrain.data.layout import Layout
from safetrain.distribute.replicas import Replicas
from safetrain.state.closures import ClosureScan
from safetrain.steps.base import Logs, Step
from safetrain.tracing.devices import has_gpu
from safetrain.tracing.inlining import traced_method
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.shadowing import shadowed
from safetrain.tracing.trace import Trace


class KerasStep(Step):
    """One of a compiled Keras model's own step methods."""

    def __init__(self, model: keras.Model, name: str, options: Options, replicas: Replicas | None) -> None:
        super().__init__(name, options, replicas)
        self._model = model
        self._trainable: list[bool] = []

    @property
    def model(self) -> keras.Model:
        return self._model

    def body(self, batch: Any) -> Any:
        if self.name != "predict_step":
            self._require_targets(batch)
        return getattr(self._model, self.name)(batch)

    def trace(self, layout: Layout, jit: Jit) -> Trace:
        own = traced_method(self._model, self.name)
        scan = ClosureScan({"model": self._model, "step": getattr(self._model, self.name)})
        with shadowed(scan, jit, distributed=self.replicas is not None, own_function=own):
            made = self.replicas and self.replicas.variables_made
            trace = Trace(self, layout, jit, resumable=self.options.resumable)
            # As tf.function does, leave out whatever ran only to build the model.
            if self.replicas and self.replicas.variables_made != made:
                trace = Trace(self, layout, jit, resumable=self.options.resumable)
            return trace

    def check_ready(self, method: str) -> None:
        if self.name != "predict_step" and not self._model.compiled:
            raise ValueError(
                f"You must call `compile()` before {method}: the model has no optimizer or loss yet. "
                'Use model.compile("adam", loss), or pass a `train_step` to SafeTrainer.'
            )

    def finalize(self) -> None:
        for optimizer in self.optimizers():
            optimizer.finalize_variable_values(self._model.trainable_weights)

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

    def eager_reason(self) -> str | None:
        return "the model was compiled with run_eagerly=True" if self._model.run_eagerly else super().eager_reason()

    def jit(self) -> tuple[Jit, str]:
        jit, reason = super().jit()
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

    def _require_targets(self, batch: Any) -> None:
        model = self._model
        is_stock = all(keras_methods.is_stock(model, name) for name in (self.name, "compute_loss"))
        if is_stock and model.loss is not None and keras.utils.unpack_x_y_sample_weight(batch)[1] is None:
            raise ValueError(
                "There are no targets, and the model's compiled loss needs them. Pass `y` beside `x`, or have the data "
                "set yield (x, y). For an autoencoder, pass the inputs twice."
            )
