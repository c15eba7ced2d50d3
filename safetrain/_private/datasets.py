"""TensorFlow's private names for looking inside a `tf.data` pipeline without running it."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private.access import Module, needed, optional

config = Module("tensorflow.python.framework.config")
cancellation = Module("tensorflow.python.eager.cancellation")
context = Module("tensorflow.python.eager.context")
execute = Module("tensorflow.python.eager.execute")

decoder = Module("google.protobuf.internal.decoder")
tensor_pb2 = Module("tensorflow.core.framework.tensor_pb2")

_IGNORE = 1  # ExternalStatePolicy
_COUNT_OF_SEEDS = b"epoch_num_random_samples"
_NO_SETTINGS = ("_tensors", "_filenames", "_seed", "_num_parallel", "_buffer", "_prefetch", "_path", "_pattern")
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
def functions(stage: tf.data.Dataset) -> list[Any]:
    """Return the concrete functions that a stage maps or filters with."""
    return [wrapper.function for wrapper in stage._functions()]


def defining_tensors(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Return the data, file names and counts that decide what a stage yields. Seeds and tuning are left out."""
    values = tf.nest.flatten([vars(stage).get(name) for name in _DEFINING])
    return [value for value in values if isinstance(value, tf.Tensor) and value.dtype not in (tf.variant, tf.resource)]


def given_tensors(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Return the data that a stage was made from, as by `from_tensor_slices`."""
    return [each for each in vars(stage).get("_tensors", ()) if each.dtype not in (tf.variant, tf.resource)]


def settings(stage: tf.data.Dataset) -> dict[str, Any]:
    """Return the tensors among a stage's attributes that aren't its data, its seeds or its tuning."""
    found = {
        name: tf.nest.flatten(each)
        for name, each in sorted(vars(stage).items())
        if isinstance(each, (tf.Tensor, list, tuple))
    }
    kept = {name: each for name, each in found.items() if not name.startswith(_NO_SETTINGS)}
    return {
        name: each
        for name, each in kept.items()
        if each and all(isinstance(one, tf.Tensor) and one.dtype not in (tf.variant, tf.resource) for one in each)
    }


def sources_of(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Return the `defining_tensors`, and the names of the files that a stage reads itself, as a CSV reader does."""
    names = vars(stage).get("_filenames")
    return [*defining_tensors(stage), *([names] if isinstance(names, tf.Tensor) else [])]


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


def is_parallel(stage: tf.data.Dataset) -> bool:
    calls = vars(stage).get("_num_parallel_calls")
    return calls is not None and int(calls) != 1


@optional(False)
def is_serial() -> bool:
    """Tell whether op determinism is on, under which TensorFlow runs a pipeline's stateful functions in turn."""
    return config.is_op_determinism_enabled()


@needed
def seeds(shuffle: tf.data.Dataset) -> tuple[int, int]:
    """Return a shuffle's two seeds, which are both 0 if it has none."""
    return int(shuffle._seed), int(shuffle._seed2)


def reshuffles(shuffle: tf.data.Dataset) -> bool:
    return any(vars(shuffle).get(name) for name in ("_reshuffle_each_iteration", "_rerandomize"))


def buffer_size(stage: tf.data.Dataset) -> int:
    """Return how many elements a stage holds, or a negative number if that is all of them."""
    return int(vars(stage).get("_buffer_size", -1))


def keeps_files(stage: tf.data.Dataset) -> bool:
    """Tell whether a stage writes its elements to disk, as `cache(path)` does."""
    return kind(stage) == "Snapshot" or bool(cache_file(stage))


def cache_file(stage: tf.data.Dataset) -> str:
    """Return the path of a `cache(path)`, or "" for any other stage."""
    return os.fsdecode(np.asarray(vars(stage).get("_filename", "")).item()) if kind(stage) == "Cache" else ""


@optional(None)
def take_back_a_pass(shuffle: tf.data.Dataset) -> None:
    """Have a shuffle's next pass be in the order of its last. Only an iterator's state can set its count of seeds."""
    options = tf.data.Options()
    options.experimental_warm_start = options.experimental_optimization.inject_prefetch = False
    iterator = iter(shuffle.with_options(options))
    if (state := iterator_state(iterator)) is None:
        return
    whole = tensor_pb2.TensorProto.FromString(state)
    content, start, sizes = whole.tensor_content, 0, []
    for _ in range(whole.tensor_shape.dim[0].size):
        size, start = decoder._DecodeVarint(content, start)
        sizes.append(size)
    whole.ClearField("tensor_content")
    for begin, end in itertools.pairwise(itertools.accumulate(sizes, initial=start)):
        whole.variant_val.append(tensor_pb2.VariantTensorDataProto.FromString(content[begin:end]))
    own = next(each for each in whole.variant_val if _COUNT_OF_SEEDS in each.metadata.split(b"@@"))
    keys, packed = own.metadata.split(b"@@")[1:], tf.io.parse_tensor(own.tensors[0].SerializeToString(), tf.variant)
    types = {"output_types": [tf.int64] * len(keys), "output_shapes": [[]] * len(keys)}
    values = dict(zip(keys, map(int, tf.raw_ops.UncompressElement(compressed=packed, **types)), strict=True))
    values[_COUNT_OF_SEEDS] = max(0, values[_COUNT_OF_SEEDS] - 4)  # two for each pass, and this iterator's is one
    own.ClearField("tensors")
    own.tensors.extend(tf.make_tensor_proto(each, tf.int64) for each in values.values())
    serialized = tf.io.parse_tensor(whole.SerializeToString(), tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=serialized)


@optional(None)
def iterator_state(iterator: Any) -> bytes | None:
    """Return an iterator's position and buffers, without any variable; or None if a stage can't be saved."""
    try:
        state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE)
        return tf.io.serialize_tensor(state).numpy()
    except tf.errors.OpError:
        return None


@needed
def restored_iterator(dataset: tf.data.Dataset, state: bytes | None) -> Any:
    options = tf.data.Options()
    options.experimental_warm_start = False  # or it would prefetch, and so draw, before it has its state
    iterator, serialized = iter(dataset.with_options(options)), tf.io.parse_tensor(state, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=serialized)
    return iterator


@optional(None)
def cancel(iterator: Any) -> None:
    """End an iterator for good, even while another thread waits for it. It stops when it next calls a function.

    TensorFlow passes the cancelling of any one request on to the whole iterator, so this makes a request to cancel.
    """
    manager = cancellation.CancellationManager()
    types = [dtype.as_datatype_enum for dtype in iterator._flat_output_types]
    attributes = ("output_types", types, "output_shapes", iterator._flat_output_shapes)
    request = (b"IteratorGetNext", len(types), [iterator._iterator_resource], attributes, context.context(), manager)
    run = execute.execute_with_cancellation

    def ask() -> None:
        with contextlib.suppress(tf.errors.OpError):
            run(*request)

    (asking := threading.Thread(target=ask, name="safetrain-cancel", daemon=True)).start()
    asking.join(0.02)  # a request that is cancelled before it begins does nothing
    manager.start_cancel()


def seeds_in(state: bytes) -> int:
    """Return how many shuffles have their count of passes in an iterator's state."""
    return state.count(_COUNT_OF_SEEDS)
