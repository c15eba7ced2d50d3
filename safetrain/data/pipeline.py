"""The `tf.data` pipeline that carries indices and gathers rows, for the trainer and for any other loop."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain import arguments
from safetrain.data import nests
from safetrain.data.order import Order, Shuffle
from safetrain.data.shuffles import Sweeps
from safetrain.data.table import Table
from safetrain.data.windows import Reader
from safetrain.errors import SafeTrainError


class Loader:
    """A NumPy function for a pipeline to call.

    TensorFlow may keep what `tf.numpy_function` closes over for good, so the pipeline holds the loader only weakly.
    """

    def __init__(self, load: Callable[..., list[np.ndarray]], table: Table) -> None:
        self.load, self.table = load, table
        self.error: Exception | None = None
        """What `load` last raised; TensorFlow passes on only its text."""
        self.dtypes = [dtype for column in table.columns for dtype in column.part_dtypes]

    def op(self) -> Callable[..., Sequence[tf.Tensor]]:
        """Return a function for `Dataset.map` that calls `load` with its scalar tensors as integers."""
        loader, dtypes = weakref.ref(self), self.dtypes

        def load(*indices: np.ndarray) -> list[np.ndarray]:
            if (alive := loader()) is None:
                raise SafeTrainError("This pipeline outlived its `safe_dataset`. Keep that data set in a variable.")
            try:
                return alive.load(*map(int, indices))
            except Exception as error:
                alive.error = error
                raise

        def call(*indices: tf.Tensor) -> Sequence[tf.Tensor]:
            return tuple(tf.nest.flatten(tf.numpy_function(load, indices, dtypes, stateful=False)))

        return tf.autograph.experimental.do_not_convert(call)


def prefetched(loader: Loader) -> tf.data.Dataset:
    """Return a data set of `loader.load(0)`, `loader.load(1)` and so on. It prefetches one stack."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.threading.private_threadpool_size = 1  # the step keeps all of TensorFlow's own threads
    return tf.data.Dataset.range(2**62).map(loader.op()).prefetch(1).with_options(options)


def safe_dataset(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int = 32,
    shuffle: bool | str = False,
    seed: int | None = None,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Return arrays as a batched, prefetched data set that doesn't copy them.

    Each batch is gathered when it is needed, and its floats are cast to `floatx` then. With `shuffle`, each
    iteration has a new order; `seed` or `keras.utils.set_random_seed` makes the orders repeatable.
    """
    batch_size = arguments.count("batch_size", batch_size)
    shuffle = arguments.shuffle(shuffle)
    table = Table.of(x, y, sample_weight)
    if drop_remainder:
        require_a_full_batch(table, batch_size)
    seed = arguments.shuffle_seed(seed) if shuffle else 0
    order = Order(table.rows, batch_size, Shuffle(shuffle, seed, Sweeps.of(table) if shuffle is True else None))
    reader, lock = Reader(table, order), threading.Lock()

    def load(lap: int, index: int) -> list[np.ndarray]:
        with lock:  # several iterators share the windows
            return reader.read(lap, index, 1)

    loader = Loader(load, table)

    full_batches, short_rows = divmod(len(table.rows), batch_size)
    batches = full_batches + (short_rows > 0 and not drop_remainder)
    laps = tf.data.Dataset.random(seed + 1, rerandomize_each_iteration=True).take(1)
    indices = laps.flat_map(
        tf.autograph.experimental.do_not_convert(
            lambda lap: tf.data.Dataset.zip(tf.data.Dataset.from_tensors(lap).repeat(), tf.data.Dataset.range(batches))
        )
    )
    gather, layout = loader.op(), table.layout(None if batches > full_batches else batch_size)
    weak_table = weakref.proxy(table)

    @tf.autograph.experimental.do_not_convert
    def batch(lap: tf.Tensor, index: tf.Tensor) -> Any:
        return nests.unflatten(layout.tree, layout.fill(weak_table.assemble(gather(lap, index), layout.rows)))

    dataset = indices.apply(tf.data.experimental.assert_cardinality(batches)).map(batch).prefetch(2)
    dataset.safetrain_loader = loader  # the one strong reference: derived data sets and iterators hold this one
    return dataset


def require_a_full_batch(table: Table, batch_size: int) -> None:
    if len(table.rows) < batch_size:
        raise ValueError(
            f"`drop_remainder=True` leaves nothing: there are {len(table.rows)} rows and `batch_size` is {batch_size}. "
            "Use a smaller batch, or keep the remainder."
        )
