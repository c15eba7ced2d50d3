"""Keras's private names on models, optimizers, metrics and callbacks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from safetrain._private.access import Module, needed, optional

context = Module("tensorflow.python.eager.context")
global_state = Module("keras.src.backend.common.global_state")
seed_generator = Module("keras.src.random.seed_generator")

REMEMBERED_PRIVATELY: dict[type, tuple[str, ...]] = {
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    keras.callbacks.TensorBoard: ("_global_train_batch", "_global_test_batch"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


@needed
def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return a layer and all that it holds. Not every trainable model has `.layers`."""
    return list(layer._flatten_layers())


@needed
def direct_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers that a layer holds itself, without the inputs that building a Sequential adds."""
    held = (
        layer.layers if isinstance(layer, keras.Model) else layer._flatten_layers(include_self=False, recursive=False)
    )
    return [each for each in held if not isinstance(each, keras.layers.InputLayer)]


def compile_arguments(model: Any) -> dict[str, Any]:
    """Return what the last `compile()` was given."""
    return dict(getattr(getattr(model, "_compile_config", None), "config", {}))


@optional(None)
def eager_seeds() -> Any:
    """Return the generator from which eager `tf.random` calls get their seeds, once a global seed is set."""
    return getattr(context.context(), "_rng", None)


def global_seed() -> int | None:
    """Return the seed that `keras.utils.set_random_seed` or `tf.random.set_seed` was given."""
    return getattr(context.context(), "_seed", None)


def compilation(model: keras.Layer) -> object:
    """Return an object that each `compile()` replaces."""
    return getattr(model, "_loss_tracker", None)


def compiled_parts(layer: keras.Layer) -> list[Any]:
    """Return a compiled model's optimizer, loss and metrics, each of which builds on first use."""
    parts = (getattr(layer, name, None) for name in ("optimizer", "_compile_loss", "_compile_metrics"))
    return [part for part in parts if isinstance(part, (keras.Optimizer, keras.Loss, keras.Metric))]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run eagerly in the middle of a trace, and make variables without `tf.function` tracing again for them."""

    def unlifted(create: Callable[..., Any], **arguments: Any) -> Any:
        return create(**{**arguments, "experimental_enable_variable_lifting": False})

    with tf.init_scope(), tf.variable_creator_scope(unlifted):
        yield


@optional(None)
def let_saving_find_its_cache() -> None:
    """Keep `model.save` and `save_weights` from leaking, once either has run.

    Saving stores a list of an optimizer's attributes under one name and looks for it under another. So it makes a new
    optimizer each time, and TensorFlow keeps kernels for each new variable name.
    """
    if names := global_state.get_global_attribute("saving_attr_skipset_Optimizer"):
        global_state.set_global_attribute("saving_attr_skiplist_Optimizer", names)


def restored_epoch(model: keras.Layer) -> int | None:
    """Return the epoch that BackupAndRestore wants `fit` to start from."""
    return getattr(model, "_initial_epoch", None)


@needed
def logs_in_order(model: keras.Layer, logs: dict[str, Any]) -> Any:
    """Return logs as `evaluate` does without `return_dict`."""
    return model._flatten_metrics_in_order(logs)


@needed
def optimized_variables(optimizer: keras.Optimizer) -> list[Any]:
    """Return the variables that an optimizer was built for."""
    return list(getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables)


@needed
def schedule_of(optimizer: keras.Optimizer) -> Any:
    """Return the schedule or function that gives the learning rate, or None if that is a variable."""
    return None if isinstance(optimizer._learning_rate, keras.Variable) else optimizer._learning_rate


@needed
def unbuilt_twin(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return a new optimizer with the same settings, but for the rate: a schedule may lack `get_config`."""

    def without_schedule(original: Any) -> Any:
        shell = object.__new__(type(original))
        vars(shell).update(vars(original), _learning_rate=1.0)
        if hasattr(original, "inner_optimizer"):
            vars(shell)["inner_optimizer"] = without_schedule(original.inner_optimizer)
        return shell

    return type(optimizer).from_config(without_schedule(optimizer).get_config())


def loss_settings(loss: keras.Loss) -> dict[str, Any]:
    """Return the arguments that a built-in loss keeps for its function."""
    return getattr(loss, "_fn_kwargs", {})


def config_of(configured: Any) -> dict[str, Any]:
    """Return a loss's, a regularizer's or a schedule's settings. Keras 3.12's `get_config` omits some of a loss's."""
    return {**loss_settings(configured), **configured.get_config()}


def is_higher_better(metric: keras.Metric) -> bool | None:
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))


@needed
def is_profiling(tensorboard: keras.callbacks.TensorBoard) -> bool:
    return bool(tensorboard._should_trace)


@needed
def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights that a layer made as trainable, whether or not they are frozen now."""
    return list(layer._trainable_variables)


@needed
def own_weights_and_layers(layer: keras.Layer) -> tuple[list[keras.Variable], list[keras.Layer]]:
    """Return the weights and the layers that a layer holds itself, and not through another."""
    return [*layer._trainable_variables, *layer._non_trainable_variables], list(layer._layers)


@needed
def backend_variable(variable: keras.Variable) -> Any:
    """Return the `tf.Variable`, where `.value` may give a cast copy."""
    return variable._value


@needed
def strategy_of(optimizer: keras.Optimizer) -> Any:
    """Return the strategy under which an optimizer was made."""
    return optimizer._distribution_strategy


@needed
def global_seed_generator() -> keras.random.SeedGenerator:
    return seed_generator.global_seed_generator()


def own_attributes(owner: Any) -> dict[str, Any]:
    """Return a layer's or a module's attributes, without the libraries' records of its children and its parent."""
    return {name: value for name, value in vars(owner).items() if not name.startswith(("_self_", "_parent"))}
