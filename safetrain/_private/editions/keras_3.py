"""The questions on which the editions of Keras differ, with the answers of Keras 3."""

import contextlib
import functools
import io
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain._private.access import Module, needed
from safetrain._private.draws import Draws
from safetrain._private.editions.behaviour import Keras2Arguments, KerasBehaviour, LoaderOptions

global_state = Module("keras.src.backend.common.global_state")

Scope = contextlib.AbstractContextManager[Any]

_BACKEND = keras.backend.backend()
_SCOPES = ("current_call_ctx", "stateless_scope", "symbolic_scope", "autocast_scope", "remat_scope_stack")


class OptimizerView:
    """An optimizer, as checkpoints and snapshots need it."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.inner = optimizer, getattr(optimizer, "inner_optimizer", optimizer)

    @property
    def is_built(self) -> bool:
        return self.optimizer.built

    def variables(self) -> list[Any]:
        """Return all its state. What is there before it is built comes first."""
        return list(self.optimizer.variables)

    def names(self) -> list[str]:
        """Name the variables, such as "adam/iteration" and "adam/dense_kernel_momentum"."""
        return [variable.path for variable in self.variables()]

    def learning_rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.optimizer.learning_rate))

    def settings_in_variables(self) -> dict[str, float]:
        """Return those settings, beside the rate, that loading its state would overwrite."""
        return {}

    @needed
    def optimized(self, weights: Sequence[Any]) -> list[Any]:
        """Return the variables that it was built for. One that isn't among `weights` may come as None."""
        return list(self.inner._trainable_variables)

    @needed
    def build(self, weights: Sequence[Any]) -> None:
        with self.optimizer._distribution_strategy.scope():
            self.optimizer.build(list(weights))

    @needed
    def unbuilt_twin(self) -> "OptimizerView":
        """Return a new optimizer with the same settings, but for the rate: a schedule may lack `get_config`."""
        shell = shell_of(self.optimizer, _learning_rate=1.0)
        if self.inner is not self.optimizer:
            vars(shell)["inner_optimizer"] = shell_of(self.inner, _learning_rate=1.0)
        with self.optimizer._distribution_strategy.scope():
            return OptimizerView(type(shell).from_config(shell.get_config()))

    def finalize(self, weights: Sequence[Any]) -> None:
        """If it averages the weights, write its averages to them."""
        self.optimizer.finalize_variable_values(weights)


def shell_of(original: Any, **changes: Any) -> Any:
    shell = object.__new__(type(original))
    vars(shell).update(vars(original), **changes)
    return shell


class Edition:
    """One edition of Keras. This class is Keras 3, and `Keras2` overrides what differs."""

    package, number = "keras", 3
    keras: Any = keras
    loop_module = f"keras.src.backend.{_BACKEND}.trainer"
    """Where `fit` and its kin are written."""
    behaviour = KerasBehaviour()

    def __str__(self) -> str:
        return f"Keras {self.number} (`{self.package}`)"

    def classes(self, path: str) -> tuple[type, ...]:
        """Return what a name of Keras 3's, such as "layers.Layer", stands for here; perhaps nothing."""
        try:
            return (operator.attrgetter(path)(self.keras),)
        except AttributeError:
            return ()

    @functools.cache  # noqa: B019
    def derive(self, mixin: type, path: str, name: str) -> Any:
        """Return a class of ours on top of one of this edition's."""
        [base] = self.classes(path)
        return type(base)(name, (mixin, base), {"__module__": mixin.__module__})

    def check(self, strategy: tf.distribute.Strategy | None) -> None:
        """Raise ValueError if safetrain can't train this edition's models here."""
        if (backend := keras.backend.backend()) != "tensorflow":
            raise ValueError(
                f"safetrain needs Keras's TensorFlow back end, but Keras is running on {backend}. "
                "Set KERAS_BACKEND=tensorflow before keras is imported."
            )

    # Calls

    def split_arguments(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Any, Keras2Arguments]:
        """Return a call of one of the six methods in the trainer's form, and the arguments that the trainer lacks."""
        return args, kwargs, _NO_KERAS_2_ARGUMENTS

    def verbosity(self, verbose: Any) -> Any:
        """Return `verbose` as callbacks find it in their `params`."""
        return verbose

    def loading(self, sequence: Any, given: LoaderOptions) -> LoaderOptions:
        return LoaderOptions(sequence.workers, sequence.use_multiprocessing, sequence.max_queue_size)

    def length(self, sequence: Any) -> int | None:
        return sequence.num_batches

    def sequence_hooks(self, is_training: bool) -> Mapping[str, str]:
        """Name the method of a Sequence that is called at each moment, of "first", "begin", "end" and "after hooks"."""
        return {"first": "on_epoch_end", "begin": "on_epoch_begin", "end": "on_epoch_end"}

    # Models

    def is_compiled(self, model: Any) -> bool:
        return model.compiled

    def compilation(self, model: Any) -> object:
        """Return an object that each `compile()` replaces."""
        return getattr(model, "_loss_tracker", None)

    def parts_to_build(self, owner: Any) -> list[Any]:
        """Return an optimizer, or a model's optimizer, loss and metrics, if they build inside their first trace."""
        if isinstance(owner, keras.Optimizer):
            return [owner]
        parts = (getattr(owner, name, None) for name in ("optimizer", "_compile_loss", "_compile_metrics"))
        return [part for part in parts if isinstance(part, (keras.Optimizer, keras.Loss, keras.Metric))]

    def before_trace(self, owner: Any) -> None:
        """Make what earlier traces have left on a model or an optimizer the same for each."""

    def as_compiled(self, model: Any) -> Scope:
        """Return the scope of a call that trains."""
        return contextlib.nullcontext()

    def step_counter(self, model: Any, step: str) -> tf.Variable | None:
        """Return the variable in which callbacks expect the count of one call's steps."""
        return None

    def tracing(self, draws: Draws, *, on_gpu: bool) -> Scope:
        """Return the scope in which a step's body is traced."""
        return contextlib.nullcontext()

    @needed
    def logs_in_order(self, model: Any, logs: dict[str, Any]) -> Any:
        """Return logs as `evaluate` does without `return_dict`."""
        return model._flatten_metrics_in_order(logs)

    def restored_epoch(self, model: Any, steps: int | None) -> int | None:
        """Return the epoch that BackupAndRestore wants `fit` to start from."""
        return getattr(model, "_initial_epoch", None)

    def hold(self, model: Any, layers: Sequence[Any], variables: Sequence[Any]) -> None:
        """Have a model's saving find layers that aren't its own. It takes the variables from `save_own_variables`."""
        vars(model)["held_layers"] = list(layers)

    def ready_callback(self, callback: Any) -> None:
        """Adjust a callback that has been given its model, for a loop that isn't Keras's."""

    def batch_hook(self, callback: Any, name: str) -> Callable[[int, Any], None]:
        return lambda step, logs: getattr(callback, name)(step, logs=logs)

    def archived(self, value: Any) -> tuple[Callable[[Any], Any], Any] | None:
        """Return the function that loads an object from a buffer, and that buffer; None if it pickles as others do."""
        if type(value).__reduce__ is not keras.Model.__reduce__:  # models, layers, optimizers and metrics share one
            return None
        load, (archive,) = value.__reduce__()
        return functools.partial(_from_a_file, load), archive.getbuffer()

    # Eager calls

    update_method = "apply"
    """The optimizer's method that all its updates go through."""

    @needed
    def surroundings(self) -> Hashable:
        """Return the global settings that a layer's call reads; or None inside another call or a special scope."""
        state = vars(global_state.GLOBAL_STATE_TRACKER)
        if any(map(state.get, _SCOPES)):
            return None
        return keras.backend.floatx(), keras.backend.epsilon(), state.get("global_seed_generator")

    @needed
    def added_losses(self, layer: Any) -> list[tf.Tensor]:
        """Return the very list of the losses that a layer has added in its latest call."""
        return layer._losses

    @needed
    def was_compiled_to_run_eagerly(self, model: Any) -> bool:
        return bool(model._run_eagerly)

    # Variables

    def view(self, optimizer: Any) -> OptimizerView:
        return OptimizerView(optimizer)

    def variables(self, layer: Any) -> list[Any]:
        """Return those of a layer and of all that it holds, in an order that freezing doesn't change."""
        return list(layer.variables)

    @needed
    def own_weights(self, layer: Any) -> tuple[list[Any], list[Any]]:
        """Return the weights that a layer made as trainable, whether or not they are frozen now, and its others."""
        return list(layer._trainable_variables), list(layer._non_trainable_variables)

    @needed
    def own_layers(self, layer: Any) -> list[Any]:
        return list(layer._layers)

    def own_attributes(self, owner: Any) -> dict[str, Any]:
        """Return a layer's or a module's attributes, without the libraries' records of its children and its parent."""
        return {name: value for name, value in vars(owner).items() if not name.startswith(("_self_", "_parent"))}

    def lists_its_layers(self, layer: Any) -> bool:
        """Tell whether it is a Sequential or a Functional, whose layers are known by their order."""
        return isinstance(layer, (keras.Sequential, keras.Function))

    def backend_variable(self, variable: Any) -> tf.Variable:
        """Return the `tf.Variable` behind one, where `.value` may give a cast copy."""
        return variable._value if isinstance(variable, keras.Variable) and _BACKEND == "tensorflow" else variable

    def as_in_format_1(self, tracked: Any) -> Any:
        """Return what stood for an object in the checkpoints of 0.1.0."""
        return tracked

    def repeatable(self, initializer: Any) -> Any:
        """Return an initializer that draws what this one drew, as Keras's do unless they have a seed generator."""
        return initializer if isinstance(getattr(initializer, "seed", None), int) else None


_NO_KERAS_2_ARGUMENTS = Keras2Arguments()


def _from_a_file(load: Callable[[io.BytesIO], Any], buffer: Any) -> Any:
    return load(io.BytesIO(buffer))
