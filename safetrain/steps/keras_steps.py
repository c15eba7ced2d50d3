"""A Keras model's `train_step`, `test_step` or `predict_step` as a step."""

from collections.abc import Sequence
from typing import Any

import keras

from safetrain import packages
from safetrain._private import editions, graphs, keras_methods, models
from safetrain._private.draws import Draws
from safetrain._private.editions import kinds
from safetrain.data.layout import Layout
from safetrain.distribute.replicas import Replicas
from safetrain.introspection import keras_settings
from safetrain.introspection.owners import OwnerScan
from safetrain.steps.base import Logs, Moment, Step
from safetrain.tracing.inlining import traced_method
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.shadowing import shadowed
from safetrain.tracing.trace import Trace

_PREPROCESSING = "keras.src.layers.preprocessing."


class KerasStep(Step):
    """One of a compiled Keras model's own step methods. As in Keras, a changed setting acts only after `compile()`."""

    def __init__(self, model: keras.Model, name: str, options: Options, replicas: Replicas | None) -> None:
        super().__init__(name, options, replicas)
        self._model, self._edition = model, editions.of(model)
        self._counter = self._edition.step_counter(model, name)
        self._slot = name.replace("_step", "_function")
        self._function: Any = None
        self._layer_state: Any = None
        self._adapted: list[Any] = []

    @property
    def model(self) -> keras.Model:
        return self._model

    def parts(self) -> Sequence[Any]:
        return [self._model]

    def body(self, batch: Any) -> Any:
        if self.name != "predict_step":
            self._require_targets(batch)
        outputs = getattr(self._model, self.name)(batch)
        if self._counter is not None:
            self._counter.assign_add(1, read_value=False)
        return outputs

    def restart_count(self) -> None:
        if self._counter is not None:
            self._counter.assign(0)

    def trace(self, layout: Layout, jit: Jit) -> Trace:
        scan = OwnerScan({"model": self._model, "step": getattr(self._model, self.name)})
        own = traced_method(self._model, self.name)
        with shadowed(scan.owners, scan.traced, jit, distributed=self.replicas is not None, own_function=own):
            made = self.replicas and self.replicas.variables_made
            trace = self._new_trace(layout, jit)
            # As tf.function does, leave out whatever ran only to build the model.
            if self.replicas and self.replicas.variables_made != made:
                trace = self._new_trace(layout, jit)
            self._draws.settle()
            return trace

    def check_ready(self, method: str) -> None:
        if self.name != "predict_step" and not self._edition.is_compiled(self._model):
            raise ValueError(
                f"You must call `compile()` before {method}: the model has no optimizer or loss yet. "
                'Use model.compile("adam", loss), or pass a `train_step` to SafeTrainer.'
            )

    def finalize(self) -> None:
        for optimizer in self.optimizers():
            editions.optimizer(optimizer).finalize(self._model.trainable_weights)

    def version(self, moment: Moment) -> Any:
        model, function = self._model, self._keras_function()
        if function is not self._function:  # the random streams of Keras's own would last as long as its function
            self._draws = getattr(function, "__dict__", {}).setdefault("_safetrain_draws", Draws())
        self._draws.follow_global_seed()
        # Keras ignores what a callback does to a layer, unless it also asks for a new function.
        if not moment.is_mid_run or function is not self._function:
            layers = models.all_layers(model)
            trainable = [part.trainable for layer in layers for part in (layer, *models.own_weights(layer))]
            adapted = [value for layer in layers for value in keras_settings.adapted(layer).values()]
            self._layer_state = trainable, list(map(id, adapted))
            self._function, self._adapted = function, adapted  # holding them keeps their ids theirs
        compiled = self._edition.compilation(model), getattr(model, "optimizer", None)
        return function, compiled, self._layer_state, vars(model).get(self.name)

    def _keras_function(self) -> Any:
        """Return `model.train_function` or its kin. It is never called: a program replaces it to ask for a new trace.

        It is made as `model.fit` would make it, so that setting it to None shows.
        """
        if (given := getattr(self._model, self._slot)) is None:
            getattr(self._model, f"make_{self._slot}")()
        function = getattr(self._model, self._slot)
        home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", "")
        if not packages.is_keras(home):  # `functools.wraps` hides a wrapper's module, but not its globals
            setattr(self._model, self._slot, given)
            raise ValueError(
                f"`model.{self._slot}` isn't Keras's own, and SafeTrainer wouldn't call it: it runs `{self.name}` "
                f"directly. Move that code into `{self.name}` or a callback, or use the model's own methods."
            )
        return function

    def metrics(self) -> Sequence[keras.Metric]:
        return self._model.metrics

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def optimizers(self) -> Sequence[keras.Optimizer]:
        optimizer = getattr(self._model, "optimizer", None)
        return [optimizer] if isinstance(optimizer, kinds.Optimizer) else []

    def final_logs(self, latest: Logs) -> Logs:
        results = self._model.get_metrics_result()
        return results if set(results) == set(latest) else latest

    def in_order(self, logs: Logs) -> Any:
        return self._edition.logs_in_order(self._model, logs)

    @property
    def logs_a_running_loss(self) -> bool:
        return all(keras_methods.is_stock(self._model, name) for name in (self.name, "compute_metrics"))

    @property
    def steps_per_execution(self) -> int:
        steps = self._model.steps_per_execution
        return 1 if steps is None else int(steps)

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
        refusing = [layer for layer in models.all_layers(self._model) if not getattr(layer, "supports_jit", True)]
        if jit is Jit.AUTO:  # the rule leaves the ops of Keras's preprocessing layers on the graph
            refusing = [each for each in refusing if not type(each).__module__.startswith(_PREPROCESSING)]
        if refusing:
            return Jit.OFF, f"the layer {refusing[0].name} doesn't support XLA"
        # With a GPU, Keras turns jit_compile on unless it was told not to.
        if jit is Jit.AUTO and self.device.is_gpu:
            return Jit.OFF, "the model has jit_compile=False"
        return jit, reason

    def _require_targets(self, batch: Any) -> None:
        model = self._model
        is_stock = all(keras_methods.is_stock(model, name) for name in (self.name, "compute_loss"))
        if is_stock and model.loss and keras.utils.unpack_x_y_sample_weight(batch)[1] is None:
            raise ValueError(
                "There are no targets, and the model's compiled loss needs them. Pass `y` beside `x`, or have the data "
                "set yield (x, y). For an autoencoder, pass the inputs twice."
            )
