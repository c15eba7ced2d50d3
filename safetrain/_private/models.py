"""The private names on models, losses and callbacks that both editions of Keras have, or that only a hint needs."""

from typing import Any

import keras

from safetrain._private import editions
from safetrain._private.access import Module, needed, optional
from safetrain._private.editions import kinds

context = Module("tensorflow.python.eager.context")
global_state = Module("keras.src.backend.common.global_state")
seed_generator = Module("keras.src.random.seed_generator")

REMEMBERED_PRIVATELY = {
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
}


@needed
def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return a layer and all that it holds. Not every trainable model has `.layers`."""
    return list(layer._flatten_layers())


@needed
def direct_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers that a layer holds itself, without the inputs that building a Sequential adds."""
    held = (
        layer.layers if isinstance(layer, kinds.Model) else layer._flatten_layers(include_self=False, recursive=False)
    )
    return [each for each in held if not isinstance(each, kinds.InputLayer)]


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


@optional(None)
def let_saving_find_its_cache() -> None:
    """Keep `model.save` and `save_weights` from leaking, once either has run.

    Saving stores a list of an optimizer's attributes under one name and looks for it under another. So it makes a new
    optimizer each time, and TensorFlow keeps kernels for each new variable name.
    """
    if names := global_state.get_global_attribute("saving_attr_skipset_Optimizer"):
        global_state.set_global_attribute("saving_attr_skiplist_Optimizer", names)


@needed
def schedule_of(optimizer: keras.Optimizer) -> Any:
    """Return the schedule or function that gives the learning rate, or None if that is a variable."""
    return None if isinstance(optimizer._learning_rate, keras.Variable) else optimizer._learning_rate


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


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights that a layer made as trainable, whether or not they are frozen now."""
    return editions.of(layer).own_weights(layer)[0]


@needed
def global_seed_generator() -> keras.random.SeedGenerator:
    return seed_generator.global_seed_generator()
