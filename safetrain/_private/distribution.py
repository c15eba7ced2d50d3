"""The private names through which Keras and TensorFlow deal with replicas."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss as losses
from keras.src.optimizers.base_optimizer import BaseOptimizer


@contextlib.contextmanager
def as_on_one_device(combine: Callable[[list[Any]], list[Any]], to_whole: Callable[[Any], Any]) -> Iterator[None]:
    """While a step is traced, have each replica's loss be its own rows' mean, as it is on one device.

    Keras divides a loss by the number of replicas and sums the gradients, which skews uneven shares, and misses any
    loss that isn't Keras's. Here optimizers `combine` the gradients instead, and before they clip them. `to_whole`
    scales a sum over a replica's rows to the whole batch.
    """
    apply, reduce_values, average = BaseOptimizer.apply, losses.reduce_values, tf.nn.compute_average_loss
    apply_scaled = keras.optimizers.LossScaleOptimizer.apply

    def combining_apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        _build_mirrored(optimizer, trainable_variables)
        return apply(optimizer, combine(list(grads)), trainable_variables)

    def scaling_apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        _build_mirrored(optimizer, trainable_variables)
        return apply_scaled(optimizer, grads, trainable_variables)  # which calls its inner optimizer's

    def reduce(values: Any, sample_weight: Any = None, reduction: Any = "sum_over_batch_size") -> Any:
        reduced = reduce_values(values, sample_weight, reduction)
        return to_whole(reduced) if reduction == "sum" else reduced

    def average_loss(per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None) -> Any:
        if global_batch_size is None:
            return average(per_example_loss, sample_weight, tf.shape(per_example_loss)[0])
        return to_whole(average(per_example_loss, sample_weight, global_batch_size))

    swaps = [
        (BaseOptimizer, "apply", combining_apply),
        (keras.optimizers.LossScaleOptimizer, "apply", scaling_apply),
        (keras.Optimizer.__base__, "_all_reduce_sum_gradients", lambda _, pairs: pairs),
        (losses, "reduce_values", reduce),
        (losses, "scale_loss_for_distribution", lambda loss: loss),
        (losses, "unscale_loss_for_distribution", lambda loss: loss),
        (tf.nn, "compute_average_loss", average_loss),
        (tf.nn, "scale_regularization_loss", tf.reduce_sum),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in swaps:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def outside_the_trace(strategy: tf.distribute.Strategy, make: Callable[[], Any]) -> Any:
    """Make variables in a strategy's scope. Only a new thread is free of the replica's context and its graph."""

    def in_scope() -> Any:
        with strategy.scope():
            return make()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_scope).result()


def _build_mirrored(optimizer: Any, variables: Any) -> None:
    if not optimizer.built and variables is not None and not tf.executing_eagerly():
        outside_the_trace(optimizer._distribution_strategy, lambda: optimizer.build(list(variables)))
        optimizer.built = True


def strategy_of_variable(variable: tf.Variable) -> Any:
    """Return the strategy in whose scope a variable was made, or None."""
    return getattr(variable, "_distribute_strategy", None)


def strategy_of_model(model: Any) -> Any:
    return getattr(model, "_distribute_strategy", None)


def place_among_workers(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """Return this worker's number, 0 being the chief, and how many there are."""
    extended = strategy.extended
    return getattr(extended, "_id_in_cluster", 0), getattr(extended, "_num_workers", 1)


def original_dataset(distributed: tf.distribute.DistributedDataset) -> tf.data.Dataset | None:
    return getattr(distributed, "_original_dataset", None)
