"""One step on all of a strategy's replicas, with the result that one device would give for the whole batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import distribution
from safetrain.data import nests
from safetrain.data.shares import Shared, Sharing, cut
from safetrain.distribute.workers import Workers
from safetrain.state.tracked import Tracked
from safetrain.variables import raw, variables_of

_VARIABLE_OPTIONS = (
    "initial_value",
    "trainable",
    "name",
    "dtype",
    "shape",
    "constraint",
    "synchronization",
    "aggregation",
)
_SUPPORTED = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)


class Replicas:
    """The devices of a distribution strategy, each of which runs the step on its share of every batch."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.variables_made = 0
        self.workers = Workers(*distribution.place_among_workers(strategy))
        local = len(strategy.extended.worker_devices)
        self.sharing = Sharing(
            strategy.num_replicas_in_sync, range(self.workers.number * local, (self.workers.number + 1) * local)
        )

    def logs(self, body: Callable[[Any], Any], shared: Shared, metrics: Callable[[], Iterable[keras.Metric]]) -> Any:
        """Run a training or testing step. Return this worker's part of the mean of the replicas' logs."""

        def counted(batch: Any, weight: float) -> Any:
            return body(batch) if weight else _leaving_metrics_alone(body, batch, metrics)

        def weighted_sum(*values: Any) -> Any:
            parts = [tf.convert_to_tensor(value) for value in values]
            return sum(
                weight * tf.cast(part, part.dtype if part.dtype.is_floating else tf.float32)
                for weight, part in zip(weights, parts, strict=True)
            )

        results = self._run(counted, shared)
        weights = [self._weights(shared.rows)[replica] for replica in self.sharing.local]
        return _combine(weighted_sum, results)

    def outputs(self, body: Callable[[Any], Any], shared: Shared) -> Any:
        """Run a predicting step. Return the whole batch's outputs, in order, on every worker."""
        results = self._run(lambda batch, _: body(batch), shared)
        sizes = [len(self.sharing.of_replica(shared.rows, replica)) for replica in self.sharing.local]

        def joined(*values: Any) -> Any:
            rows = [value[None] if value.shape.rank == 0 else value for value in values]
            parts = [part if size else cut(part, range(0)) for part, size in zip(rows, sizes, strict=True)]
            if self.workers.count == 1:
                return tf.sparse.concat(0, parts) if isinstance(parts[0], tf.SparseTensor) else tf.concat(parts, 0)
            whole = self.strategy.gather(self._distribute(parts), axis=0)
            row_for_row = self.sharing.of_replica(shared.rows, 0).stop > 1 and all(
                part.shape[0] == size for part, size in zip(parts, sizes, strict=True)
            )
            return tf.ensure_shape(whole, [shared.rows if row_for_row else None, *parts[0].shape[1:]])

        return _combine(joined, results)

    def _run(self, body: Callable[[Any, float], Any], shared: Shared) -> Sequence[Any]:
        weights, first = self._weights(shared.rows), self.sharing.of_worker(shared.rows)

        def share(replica: int) -> tuple[Any, float]:
            rows = self.sharing.of_replica(shared.rows, replica)
            own = range(rows.start - first.start, rows.stop - first.start) if rows else range(1)
            return nests.map_leaves(
                lambda leaf: cut(leaf, own) if _has_rows(leaf, len(first)) else leaf, shared.batch
            ), weights[replica]

        def weight_here(dtype: tf.DType) -> tf.Tensor:
            return tf.constant(weights, dtype)[tf.distribute.get_replica_context().replica_id_in_sync_group]

        def combine(gradients: list[Any]) -> list[Any]:
            present = [_scaled(gradient, weight_here(gradient.dtype)) for gradient in gradients if gradient is not None]
            reduced = iter(tf.distribute.get_replica_context().all_reduce("SUM", present) if present else ())
            return [None if gradient is None else next(reduced) for gradient in gradients]

        shares = [share(replica) for replica in self.sharing.local]
        results: list[Any] = [None] * len(shares)

        def on_replica(position: int) -> None:
            with tf.variable_creator_scope(self._create_variable):
                results[position] = body(*shares[position])

        with (
            self.strategy.scope(),
            distribution.as_on_one_device(
                combine, lambda total: tf.math.divide_no_nan(total, weight_here(total.dtype))
            ),
        ):
            self.strategy.run(on_replica, args=(self._distribute(range(len(shares))),))
        return results

    def _create_variable(self, create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        """Create a variable outside the trace, since a trace can't initialise a mirrored one."""
        if tf.executing_eagerly() or tf.is_symbolic_tensor(options["initial_value"]):
            return create(**options)
        self.variables_made += 1
        kept = {name: options[name] for name in _VARIABLE_OPTIONS if name in options}
        return distribution.outside_the_trace(self.strategy, lambda: tf.Variable(**kept))

    def _weights(self, rows: int) -> list[float]:
        """Return each replica's share of the batch. Without data, the shares are equal."""
        count = self.sharing.replicas
        return [len(self.sharing.of_replica(rows, replica)) / rows if rows else 1 / count for replica in range(count)]

    def _distribute(self, values: Sequence[Any]) -> Any:
        remaining = iter(values)
        return self.strategy.experimental_distribute_values_from_function(lambda _: next(remaining))


def find_strategy(model: Any, tracked: Tracked, scope: tf.distribute.Strategy | None) -> tf.distribute.Strategy | None:
    """Return the strategy of the active scope, or else `scope`, or else that of the variables.

    Raises:
        ValueError: If the strategy isn't supported, or a variable was made outside its scope.
    """
    owners = {
        **tracked.weights,
        **{name: variables_of(owner) for name, owner in {**tracked.optimizers, **tracked.metrics}.items()},
    }
    homes = {
        name: distribution.strategy_of_variable(raw(variables[0])) for name, variables in owners.items() if variables
    }
    if hasattr(model, "distribute_strategy"):
        homes = {"model": distribution.strategy_of_model(model), **homes}
    scope = tf.distribute.get_strategy() if tf.distribute.has_strategy() else scope
    strategy = scope or next(filter(None, homes.values()), None)
    if strategy is None:
        return None
    name = type(strategy).__name__
    if not isinstance(strategy, _SUPPORTED):
        raise ValueError(f"safetrain doesn't support {name}. Use MirroredStrategy or MultiWorkerMirroredStrategy.")
    if outside := [owner for owner, home in homes.items() if home is not strategy]:
        raise ValueError(
            f"`{outside[0]}` was made outside the scope of the {name}, so its variables aren't mirrored. "
            "Create and compile the model, its optimizers and its metrics inside `with strategy.scope():`."
        )
    return strategy


def _leaving_metrics_alone(
    body: Callable[[Any], Any], batch: Any, metrics: Callable[[], Iterable[keras.Metric]]
) -> Any:
    """Run `body` and undo its updates of the metrics, for a replica that has no rows of its own."""

    def variables() -> list[tf.Variable]:
        return [raw(variable) for metric in metrics() for variable in variables_of(metric)]

    before = {id(variable): variable.read_value() for variable in variables()}
    result = body(batch)
    for variable in variables():
        variable.assign(before.get(id(variable), tf.zeros(variable.shape, variable.dtype)))
    return result


def _combine(function: Callable[..., Any], results: Sequence[Any]) -> Any:
    columns = zip(*(nests.flatten(result)[0] for result in results), strict=True)
    return nests.unflatten(
        nests.flatten(results[0])[1], [None if values[0] is None else function(*values) for values in columns]
    )


def _has_rows(leaf: Any, rows: int) -> bool:
    return leaf is not None and bool(leaf.shape.rank) and leaf.shape[0] in (rows, None)


def _scaled(gradient: Any, weight: tf.Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * weight, gradient.indices, gradient.dense_shape)
    return gradient * weight
