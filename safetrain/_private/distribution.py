"""The private names through which Keras and TensorFlow deal with replicas."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from safetrain._private import scopes
from safetrain._private.access import Module, needed

base_optimizer = Module("keras.src.optimizers.base_optimizer")
losses = Module("keras.src.losses.loss")


class _Shares(NamedTuple):
    """The functions by which one replica's gradients and sums count towards the whole batch."""

    combine: Callable[[list[Any]], list[Any]]
    to_whole: Callable[[Any], Any]


@contextlib.contextmanager
def as_on_one_device(combine: Callable[[list[Any]], list[Any]], to_whole: Callable[[Any], Any]) -> Iterator[None]:
    """While a step is traced, have each replica's loss be its own rows' mean, as it is on one device.

    Keras divides a loss by the number of replicas and sums the gradients, which skews uneven shares, and misses any
    loss that isn't Keras's. Here optimizers `combine` the gradients instead, and before they clip them. `to_whole`
    scales a sum over a replica's rows to the whole batch.
    """
    with scopes.patched(_Shares, _install), scopes.marked(_Shares, _Shares(combine, to_whole)):
        yield


@needed
def _install() -> Callable[[], None]:
    swaps: list[tuple[Any, str, Callable[..., Any]]] = [
        (base_optimizer.BaseOptimizer, "apply", _combining_apply),
        (keras.optimizers.LossScaleOptimizer, "apply", _scaling_apply),
        (keras.Optimizer.__base__, "_all_reduce_sum_gradients", lambda _, __, optimizer, pairs: pairs),
        (losses.imported, "reduce_values", _reduce_values),
        (losses.imported, "scale_loss_for_distribution", lambda _, __, loss: loss),
        (losses.imported, "unscale_loss_for_distribution", lambda _, __, loss: loss),
        (tf.nn, "compute_average_loss", _average_loss),
        (tf.nn, "scale_regularization_loss", lambda _, __, regularization_loss: tf.reduce_sum(regularization_loss)),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in swaps:
            undo.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, _where_marked(replacement, original))
        return undo.pop_all().close


def _where_marked(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @tf.autograph.experimental.do_not_convert
    def call(*args: Any, **kwargs: Any) -> Any:
        shares = scopes.mark(_Shares)
        return replacement(shares, original, *args, **kwargs) if shares else original(*args, **kwargs)

    return call


def _combining_apply(shares: _Shares, apply: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    _build_mirrored(optimizer, trainable_variables)
    return apply(optimizer, shares.combine(list(grads)), trainable_variables)


def _scaling_apply(_: _Shares, apply: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    _build_mirrored(optimizer, trainable_variables)
    return apply(optimizer, grads, trainable_variables)  # which calls its inner optimizer's


def _reduce_values(
    shares: _Shares, reduce: Any, values: Any, sample_weight: Any = None, reduction: Any = "sum_over_batch_size"
) -> Any:
    reduced = reduce(values, sample_weight, reduction)
    return shares.to_whole(reduced) if reduction == "sum" else reduced


def _average_loss(
    shares: _Shares, average: Any, per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None
) -> Any:
    if global_batch_size is None:
        return average(per_example_loss, sample_weight, tf.shape(per_example_loss)[0])
    return shares.to_whole(average(per_example_loss, sample_weight, global_batch_size))


def outside_the_trace(strategy: tf.distribute.Strategy, make: Callable[[], Any]) -> Any:
    """Make variables in a strategy's scope. Only a new thread is free of the replica's context and its graph."""

    def in_scope() -> Any:
        with strategy.scope():
            return make()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_scope).result()


@needed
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


def dataset_behind(data: Any) -> tf.data.Dataset | None:
    """Return the data set that a strategy has distributed, or this worker's own if a function has made it."""
    if not isinstance(data, tf.distribute.DistributedDataset):
        return None
    made = [each for each in getattr(data, "_datasets", ()) if isinstance(each, tf.data.Dataset)]
    return next((each for each in (original_dataset(data), *made) if each is not None), None)


def original_dataset(distributed: tf.distribute.DistributedDataset) -> tf.data.Dataset | None:
    return getattr(distributed, "_original_dataset", None)
