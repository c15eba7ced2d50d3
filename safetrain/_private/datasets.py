"""TensorFlow's private names for looking inside a `tf.data` pipeline without running it."""

import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from safetrain._private.access import needed, optional

_DEFINING = ("_tensors", "_start", "_stop", "_step", "_count", "_batch_size", "_index", "_num_shards")


@needed
def inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(dataset._inputs())


def stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in inputs(dataset):
        yield from stages(source)


def kind(stage: tf.data.Dataset) -> str:
    """Return a stage's name, such as "Shuffle" or "TensorSlice"."""
    return type(stage).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


@needed
def function_graphs(stage: tf.data.Dataset) -> list[tf.Graph]:
    """Return the graphs of the functions that a stage maps or filters with."""
    return [wrapper.function.graph for wrapper in stage._functions()]


def defining_tensors(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Return the data, file names and counts that decide what a stage yields. Seeds and tuning are left out."""
    values = tf.nest.flatten([vars(stage).get(name) for name in _DEFINING])
    return [value for value in values if isinstance(value, tf.Tensor) and value.dtype not in (tf.variant, tf.resource)]


def file_names(stage: tf.data.Dataset) -> Any:
    """Return the data set of names that a file reader reads, or None."""
    names = vars(stage).get("_filenames")
    return names if isinstance(names, tf.data.Dataset) else None


@optional([])
def plain_record_files(dataset: tf.data.Dataset, most: int) -> list[str]:
    """Return the first files that a pipeline reads as uncompressed TFRecords, unless it ignores errors."""
    if kind(dataset) == "IgnoreErrors" or not tf.executing_eagerly():
        return []
    if isinstance(dataset, tf.data.TFRecordDataset):
        if dataset._compression_type:
            return []
        listed = [tensor for stage in stages(dataset._filenames) for tensor in defining_tensors(stage)]
        names = [name for tensor in listed if tensor.dtype == tf.string for name in tensor.numpy().reshape(-1)[:most]]
        return [os.fsdecode(name) for name in names]
    return [path for source in inputs(dataset) for path in plain_record_files(source, most)]


def is_unordered(stage: tf.data.Dataset) -> bool:
    return vars(stage).get("_deterministic") == "false"


@needed
def is_seeded(shuffle: tf.data.Dataset) -> bool:
    return bool(shuffle._seed) or bool(shuffle._seed2)
