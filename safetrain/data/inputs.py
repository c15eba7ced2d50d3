"""Tells the kinds of input apart, and opens each as a feed."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import keras
import tensorflow as tf

from safetrain import arguments
from safetrain._private import distribution, editions
from safetrain._private.editions import kinds
from safetrain._private.editions.behaviour import KerasBehaviour, LoaderOptions
from safetrain.data.arrays import ArraySource
from safetrain.data.batches import Batch
from safetrain.data.buckets import Padder
from safetrain.data.datasets import DatasetSource
from safetrain.data.feed import EpochRules, Feed
from safetrain.data.order import Shuffle
from safetrain.data.pipeline import require_a_full_batch
from safetrain.data.py_datasets import PyDatasetSource
from safetrain.data.shares import Sharing
from safetrain.data.shuffles import Sweeps
from safetrain.data.source import Source
from safetrain.data.streams import GeneratorSource, LoaderSource, NoData, PaddedSource, Prepare
from safetrain.data.table import Table
from safetrain.data.weights import ClassWeights
from safetrain.data.worker_seeds import undrawn_seed
from safetrain.messages import tell, warn

DEFAULT_BATCH_SIZE = 32
# Two batches show the shapes to trace; padding looks further, to see which lengths vary.
_LOOK_AHEAD, _LOOK_AHEAD_TO_PAD = 2, 8
_READS_WORTH_MENTIONING = 3


@dataclass(frozen=True)
class Batching:
    """The options by which data is cut into batches and epochs."""

    batch_size: int | None = None
    steps: float | None = None
    training: bool = False
    shuffle: bool | str = False
    shuffle_was_passed: bool = False
    seed: int | None = None
    drop_remainder: bool = False
    class_weight: Any = None
    buckets: list[int] | None = None
    steps_per_execution: int = 1
    sharing: Sharing | None = None
    for_function: bool = False
    """A step function takes batches of any structure, with NumPy floats as `floatx`."""
    behaviour: KerasBehaviour = KerasBehaviour()
    loading: LoaderOptions = LoaderOptions()
    epochs: int = 1


@dataclass(frozen=True)
class StreamKind:
    """A kind of input that is already batched. It prints as its name."""

    name: str
    matches: Callable[[Any], bool]
    open: Callable[[Any, Prepare, Batching], Source]
    batches_are: Literal["tensors", "tuples", "anything", "tuples or one array"]
    """What Keras 3 takes from it: nests of tensors as they are, or some forms of (x, y, sample_weight)."""
    takes_class_weight: bool = False

    def __str__(self) -> str:
        return self.name


def _open_py_dataset(data: Any, prepare: Prepare, how: Batching) -> Source:
    seed = undrawn_seed(data, how.loading) if how.seed is None else how.seed
    return PyDatasetSource(data, prepare, bool(how.shuffle), seed, how.training, how.loading)


def _is_loader(value: Any) -> bool:
    return any(
        kind.__name__ in ("DataLoader", "MapDataset", "IterDataset") and kind.__module__.startswith(("torch", "grain"))
        for kind in type(value).__mro__
    )


_STREAM_KINDS = (
    StreamKind(
        "tf.data.Dataset",
        lambda value: isinstance(value, (tf.data.Dataset, tf.distribute.DistributedDataset)),
        lambda data, prepare, _: DatasetSource(data, prepare),
        "tensors",
        takes_class_weight=True,
    ),
    StreamKind(
        "PyDataset",
        lambda value: isinstance(value, kinds.Sequence),
        _open_py_dataset,
        "tuples or one array",
        takes_class_weight=True,
    ),
    StreamKind("data loader", _is_loader, lambda data, prepare, _: LoaderSource(data, prepare), "anything"),
    StreamKind(
        "generator",
        lambda value: isinstance(value, Iterator),
        lambda data, prepare, _: GeneratorSource(data, prepare),
        "tuples",
    ),
)


def data_of(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    for_function: bool = False,
    behaviour: KerasBehaviour = KerasBehaviour(),
) -> Any:
    """Return arrays as a checked `Table`, and anything that is already batched as it is."""
    if x is None and y is None and for_function:
        return None
    if x is None:
        raise ValueError("`x` is None. Pass arrays, a tf.data.Dataset, a PyDataset or a generator.")
    if (kind := stream_kind(x)) is None:
        return Table.of(x, y, sample_weight, for_function=for_function, behaviour=behaviour)
    for name, value in {"y": y, "sample_weight": sample_weight}.items():
        if value is not None:
            raise ValueError(f"`{name}` can't be passed beside a {kind}. Have its batches hold (x, y, sample_weight).")
    return x


def stream_kind(x: Any) -> StreamKind | None:
    """Return the kind of an input that is already batched; None for arrays."""
    return next((kind for kind in _STREAM_KINDS if kind.matches(x)), None)


def is_shuffled_here(data: Any) -> bool:
    """Tell whether `shuffle=True` applies to an input, or it sets its own order."""
    return isinstance(data, Table) or (isinstance(data, kinds.Sequence) and editions.of(data).length(data) is not None)


def seed_of_fit(data: Any, how: Batching, given: int | None) -> int:
    """Return the seed of a fit's shuffle and of its worker processes. Only a shuffle moves a global generator."""
    if how.shuffle and is_shuffled_here(data):
        return arguments.shuffle_seed(given)
    return undrawn_seed(data, how.loading) if given is None else given


def open_feed(data: Any, how: Batching) -> Feed:
    """Open what `data_of` returned."""
    steps = how.steps
    if (most := keras.config.max_steps_per_epoch()) and most < (steps or math.inf):
        warn(f"Limiting steps_per_epoch to {most}")
        steps = most
    stride = 1 if how.behaviour.cuts_executions else how.steps_per_execution
    cap = math.ceil(steps / stride) * stride if steps else None
    if data is None and cap is None:
        raise ValueError("There is no `x`, so nothing says how long an epoch is. Pass `steps_per_epoch` (or `steps`).")
    source = (
        NoData() if data is None else _arrays(data, how, steps, cap) if isinstance(data, Table) else _stream(data, how)
    )
    look_ahead = _LOOK_AHEAD_TO_PAD if how.buckets else _LOOK_AHEAD
    rules = _epoch_rules(source, cap, how)
    if isinstance(source, DatasetSource):  # Keras 2 makes an iterator, and then another for the first epoch
        source.skips_a_pass = how.training and how.behaviour.runs_out and rules.rewinds
    return Feed(source, cap, rules, look_ahead=look_ahead, sharing=how.sharing)


def _epoch_rules(source: Source, cap: int | None, how: Batching) -> EpochRules:
    """Return how this edition's own methods would cut such a source into epochs."""
    is_dataset = isinstance(source, DatasetSource)
    is_whole_pass = cap in (None, source.batches) and not (how.steps or 0) % 1
    if not how.behaviour.runs_out:
        return EpochRules(rewinds=not how.training)
    if not how.training or isinstance(source, PyDatasetSource) or (is_dataset and is_whole_pass):
        return EpochRules(rewinds=True, keeps_length=is_dataset and source.batches is None, ends_fit=True)
    if source.rows is not None:  # arrays are repeated once for each epoch, and the epochs cut from that
        return EpochRules(wraps=bool(cap), most_passes=how.epochs, ends_fit=True)
    return EpochRules(most_passes=1 if is_dataset else None, ends_fit=True)


def _arrays(table: Table, how: Batching, steps: float | None, cap: int | None) -> Source:
    batch_size = how.batch_size or (math.ceil(len(table.rows) / steps) if steps else DEFAULT_BATCH_SIZE)
    if how.class_weight is not None:
        table = table.weighted(ClassWeights(how.class_weight, how.behaviour))
    if cap and not how.training:
        table = table.first(cap * batch_size)
    if how.drop_remainder:
        require_a_full_batch(table, batch_size)
    sweeps = Sweeps.of(table) if how.shuffle is True else None
    if sweeps and sweeps.sweeps >= _READS_WORTH_MENTIONING:
        tell(
            f"to mix its rows in little memory, the data is read {sweeps.sweeps} times an epoch. Rows that are stored "
            "in a random order, in chunks of about 1 MiB, would be read once."
        )
    padded = how.buckets and any(column.spec.ragged_rank for column in table.columns)
    source = ArraySource(
        table,
        batch_size,
        Shuffle(how.shuffle, how.seed or 0, sweeps, how.shuffle == "batch" and how.behaviour.moves_batches),
        drop_remainder=how.drop_remainder,
        run_on=how.training,
        sharing=None if padded else how.sharing,
    )
    return PaddedSource(source, Prepare(Batch.of, Padder(how.buckets))) if how.buckets and padded else source


def _stream(data: Any, how: Batching) -> Source:
    kind = stream_kind(data)
    assert kind is not None
    if isinstance(data, tf.distribute.DistributedDataset):
        data = _undistributed(data)
    if how.drop_remainder:
        raise ValueError(f"`drop_remainder` applies to arrays, and a {kind} is already batched. Drop it there.")
    if how.class_weight is not None and not kind.takes_class_weight and not how.behaviour.combines_weights:
        raise ValueError(f"`class_weight` can't be used with a {kind}. Have it yield (x, y, sample_weight).")
    # Keras warns of its default too, but a hand-written loop never had one.
    is_remarked_on = how.shuffle_was_passed or (how.behaviour.warns_of_shuffle and not how.for_function)
    if how.shuffle and not is_shuffled_here(data) and is_remarked_on:
        warn(
            f"`shuffle=True` is ignored, since a {kind} sets its own order. Shuffle there, and pass shuffle=False.",
            UserWarning,
        )
    padder = Padder(how.buckets, getattr(data, "element_spec", ())) if how.buckets else None
    return kind.open(data, Prepare(_converter(kind, how), padder), how)


def _undistributed(data: tf.distribute.DistributedDataset) -> tf.data.Dataset:
    if (original := distribution.original_dataset(data)) is None:
        raise ValueError(
            "A data set from `distribute_datasets_from_function` has lost its global batches, which SafeTrainer shares "
            "out itself. Pass a plain tf.data.Dataset, batched by the global batch size."
        )
    return original


def _converter(kind: StreamKind, how: Batching) -> Callable[[Any], Batch]:
    """Return the function that checks one of the user's batches, and gives it the form that the step takes."""
    weights = None if how.class_weight is None else ClassWeights(how.class_weight, how.behaviour)
    repacks = how.behaviour.repacks_batches and kind.batches_are != "tensors"

    def convert(batch: Any) -> Batch:
        if repacks:
            batch = keras.utils.pack_x_y_sample_weight(*keras.utils.unpack_x_y_sample_weight(batch))
        elif not how.for_function and kind.batches_are != "tensors":
            if kind.batches_are == "tuples or one array" and not isinstance(batch, (tuple, list, Mapping)):
                batch = (batch,)
            if (kind.batches_are == "tuples" and not isinstance(batch, tuple)) or (
                isinstance(batch, (tuple, list)) and not 1 <= len(batch) <= 3
            ):
                found = (
                    f"{type(batch).__name__} of {len(batch)}"
                    if isinstance(batch, (tuple, list))
                    else type(batch).__name__
                )
                raise ValueError(
                    f"A {kind} must yield a tuple (x,), (x, y) or (x, y, sample_weight), but gave a {found}."
                )
        return Batch.of(weights.add_to(batch) if weights else batch, cast=how.for_function or repacks)

    return convert
