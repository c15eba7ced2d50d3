"""Where Keras 2 differs. Its `engine/training.py` and `engine/data_adapter.py` are the sources."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from safetrain import arguments, packages
from safetrain._private import graphs, scopes
from safetrain._private.access import Module, needed
from safetrain._private.draws import Draws
from safetrain._private.editions import keras_2_optimizers
from safetrain._private.editions.behaviour import Keras2Arguments, KerasBehaviour, LoaderOptions
from safetrain._private.editions.keras_3 import Edition, OptimizerView, Scope, shell_of

backend = Module("tf_keras.src.backend")
base_layer_utils = Module("tf_keras.src.engine.base_layer_utils")
gru_lstm_utils = Module("tf_keras.src.layers.rnn.gru_lstm_utils")
training = Module("tf_keras.src.engine.training")
training_utils = Module("tf_keras.src.engine.training_utils")

_COUNTERS = {"train_step": "_train_counter", "test_step": "_test_counter"}
_NO_STATE = (*_COUNTERS.values(), "_predict_counter", "_steps_per_execution")
# How many arguments each method has before the first that Keras 3's lacks.
_SHARED = {"fit": 16, "evaluate": 7, "predict": 5, "train_on_batch": 4, "test_on_batch": 3, "predict_on_batch": 1}


class Keras2(Edition):
    """Keras 2, as the package `tf_keras`."""

    package, number = "tf_keras", 2
    keras: Any = tf_keras
    loop_module = "tf_keras.src.engine.training"
    behaviour = KerasBehaviour(
        repacks_batches=True,
        combines_weights=True,
        cuts_executions=True,
        runs_out=True,
        takes_lists=True,
        moves_batches=True,
        rounds_steps_up=True,
        sorts_logs=False,
        warns_of_shuffle=False,
    )

    def classes(self, path: str) -> tuple[type, ...]:
        legacy = (tf_keras.optimizers.legacy.Optimizer,) if path == "optimizers.Optimizer" else ()
        return (*super().classes(path), *legacy)

    def check(self, strategy: tf.distribute.Strategy | None) -> None:
        if mismatch := packages.mismatch(tf.__version__, tf_keras.__version__):
            raise ValueError(mismatch)
        if strategy is not None:
            raise ValueError(
                f"safetrain runs a {type(strategy).__name__} only with Keras 3, and this model is of {self}. "
                "Train it on one device, or with its own `fit`."
            )
        super().check(strategy)

    def split_arguments(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Any, Keras2Arguments]:
        later, shared = _later_parameters(name), _SHARED[name]
        if len(args) > shared + len(later):
            raise TypeError(f"`{name}` takes at most {shared + len(later)} arguments, but got {len(args)}.")
        kwargs = dict(**dict(zip(later, args[shared:], strict=False)), **kwargs)
        given = {
            key: kwargs.pop(key) for key in (*LoaderOptions._fields, "reset_metrics") if key in later and key in kwargs
        }
        reset_metrics = given.pop("reset_metrics", True)
        for key in given.keys() - {"use_multiprocessing"}:
            given[key] = arguments.count(key, given[key], least=0)
        return args[:shared], kwargs, Keras2Arguments(LoaderOptions(**given), reset_metrics)

    def verbosity(self, verbose: Any) -> Any:
        return (1 if tf_keras.utils.is_interactive_logging_enabled() else 2) if verbose == "auto" else verbose

    def loading(self, sequence: Any, given: LoaderOptions) -> LoaderOptions:
        return given

    def length(self, sequence: Any) -> int | None:
        return len(sequence)

    def sequence_hooks(self, is_training: bool) -> Mapping[str, str]:
        return {"after hooks" if is_training else "end": "on_epoch_end"}

    @needed
    def is_compiled(self, model: Any) -> bool:
        return model._is_compiled

    def compilation(self, model: Any) -> object:
        return getattr(model, "compiled_loss", None)

    def parts_to_build(self, owner: Any) -> list[Any]:
        return []

    def before_trace(self, owner: Any) -> None:
        """Reset Nadam's count of the weights traced so far, which a trace bakes in, to that of a first trace."""
        optimizer = getattr(owner, "optimizer", owner)
        if hasattr(inner := getattr(optimizer, "inner_optimizer", optimizer), "_u_product_counter"):
            inner._u_product_counter = 1 + len(inner._index_dict)

    @needed
    def as_compiled(self, model: Any) -> Scope:
        """Return the scope in which layers train as they were flagged at `compile`, which a GAN relies on."""
        return training_utils.RespectCompiledTrainableState(model)

    def step_counter(self, model: Any, step: str) -> tf.Variable | None:
        return getattr(model, _COUNTERS.get(step, ""), None)

    @contextlib.contextmanager
    def tracing(self, draws: Draws, *, on_gpu: bool) -> Iterator[None]:
        """Turn AutoGraph on, hold dropout's state in variables, and unwrap LSTM and GRU unless cuDNN can take them."""
        with graphs.autograph_enabled(), draws.in_variables(), contextlib.ExitStack() as stack:
            if not on_gpu:
                stack.enter_context(scopes.patched(Keras2, _inline_recurrent_layers))
                stack.enter_context(scopes.marked(Keras2, tf.compat.v1.get_default_graph()))
            yield

    @needed
    def logs_in_order(self, model: Any, logs: dict[str, Any]) -> Any:
        return training.flatten_metrics_in_order(logs, model.metrics_names)

    @needed
    def restored_epoch(self, model: Any, steps: int | None) -> int | None:
        if getattr(model, "_training_state", None) is None:
            return None
        return int(model._maybe_load_initial_counters_from_ckpt(steps or 0, 0)[0])

    def hold(self, model: Any, layers: Sequence[Any], variables: Sequence[Any]) -> None:
        """Have a model track these layers and variables, since most of Keras 2's formats save nothing else."""
        model.held_layers, model.held_variables = list(layers), list(map(self.backend_variable, variables))

    def ready_callback(self, callback: Any) -> None:
        if isinstance(callback, tf_keras.callbacks.TensorBoard):  # it would ask for a trace that is never made
            callback._should_write_train_graph = False

    def batch_hook(self, callback: Any, name: str) -> Callable[[int, Any], None]:
        return getattr(callback, name)

    def archived(self, value: Any) -> tuple[Callable[[Any], Any], Any] | None:
        if not (isinstance(value, tf_keras.Model) and value.built):
            return None
        load, (archive,) = value.__reduce__()
        return load, archive

    def view(self, optimizer: Any) -> OptimizerView:
        return keras_2_optimizers.view(optimizer)

    @needed
    def variables(self, layer: Any) -> list[Any]:
        found = []
        for part in layer._flatten_modules():
            if isinstance(part, tf_keras.layers.Layer):
                found += [weight for group in self.own_weights(part) for weight in group]
            else:
                found += part.variables
        # A model that isn't built refuses to list them. They include those in lists, and those of its metrics.
        listed = layer.variables if layer.built else []
        return [each for each in (*found, *listed) if hasattr(each, "assign")]

    @needed
    def own_weights(self, layer: Any) -> tuple[list[Any], list[Any]]:
        """Return a layer's trainable and other variables, without the table that a lookup layer lists as a weight."""
        others = [weight for weight in layer._non_trainable_weights if isinstance(weight, tf.Variable)]
        return list(layer._trainable_weights), others

    @needed
    def own_layers(self, layer: Any) -> list[Any]:
        return list(layer._flatten_layers(recursive=False, include_self=False))

    def own_attributes(self, owner: Any) -> dict[str, Any]:
        return {name: value for name, value in super().own_attributes(owner).items() if name not in _NO_STATE}

    def lists_its_layers(self, layer: Any) -> bool:
        return isinstance(layer, tf_keras.Sequential) or getattr(layer, "_is_graph_network", False)

    def backend_variable(self, variable: Any) -> tf.Variable:
        """Return the `tf.Variable` behind a weight, which mixed precision wraps in one that casts it."""
        return getattr(variable, "_variable", variable)

    def as_in_format_1(self, tracked: Any) -> Any:
        """Return a model or a metric as a plain module with no optimizer, which 0.1.0 took it for."""
        if not isinstance(tracked, tf.Module):
            return tracked
        module = tf.Module()
        module.held = list(tracked.variables)
        return module

    update_method = "apply_gradients"

    @needed
    def surroundings(self) -> Hashable:
        if base_layer_utils.call_context().in_call or backend.global_learning_phase_is_set():
            return None
        return tf_keras.backend.floatx(), tf_keras.backend.epsilon()

    @needed
    def added_losses(self, layer: Any) -> list[tf.Tensor]:
        return layer._eager_losses

    def repeatable(self, initializer: Any) -> Any:
        """Return a copy of a used initializer that draws the same again, without the warning for reuse."""
        has_drawn = getattr(getattr(initializer, "_random_generator", None), "_built", False)
        return shell_of(initializer, _used=False) if has_drawn else None


@functools.cache
def _later_parameters(name: str) -> list[str]:
    """Return the names of a method's positional parameters after those that Keras 3's has too."""
    parameters = list(inspect.signature(inspect.unwrap(getattr(tf_keras.Model, name))).parameters.values())
    return [each.name for each in parameters[1 + _SHARED[name] :] if each.kind is each.POSITIONAL_OR_KEYWORD]


@needed
def _inline_recurrent_layers() -> Callable[[], None]:
    """Have an LSTM or a GRU trace its CPU form alone, and not two for the graph optimizer to choose from.

    Its loop over time also gets the bound that it has under XLA, without which `jit="auto"` couldn't compile it.
    """
    wrap, register = gru_lstm_utils.generate_defun_backend, gru_lstm_utils.function_register
    utilities = backend.control_flow_util

    def is_ours() -> bool:
        return (graph := scopes.mark(Keras2)) is not None and graphs.is_building(graph)

    def unwrapped(name: str, device: str, function: Any, attributes: Any) -> Any:
        return function if is_ours() else wrap(name, device, function, attributes)

    def unregistered(*args: Any, **kwargs: Any) -> Any:
        return None if is_ours() else register(*args, **kwargs)

    def is_for_xla(graph: tf.Graph) -> bool:
        return is_ours() or utilities.GraphOrParentsInXlaContext(graph)

    def undo() -> None:
        vars(gru_lstm_utils.imported).update(generate_defun_backend=wrap, function_register=register)
        backend.imported.control_flow_util = utilities

    leave_alone = tf.autograph.experimental.do_not_convert
    vars(gru_lstm_utils.imported).update(
        generate_defun_backend=leave_alone(unwrapped), function_register=leave_alone(unregistered)
    )
    # Only the back end's own reference, since its loop is the one thing there that asks.
    bounding = types.SimpleNamespace(**{**vars(utilities), "GraphOrParentsInXlaContext": is_for_xla})
    backend.imported.control_flow_util = bounding
    return undo
