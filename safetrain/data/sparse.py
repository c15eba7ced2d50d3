"""Serialized examples with lists of ids, turned into sparse multi-hot batches."""

from collections.abc import Mapping
from typing import Any, Literal

import tensorflow as tf

from safetrain import arguments
from safetrain.data.records import check_record_files


def safe_sparse_map(
    dataset: tf.data.Dataset,
    sparse: Mapping[str, int],
    *,
    batch_size: int,
    dense: Mapping[str, Any] | None = None,
    sequence: bool = False,
    repeats: Literal["count", "clip"] = "count",
    dtype: Any = "float32",
) -> tf.data.Dataset:
    """Return batches of `(multi_hot, dense_features)`, parsed and built once a batch and never dense on the way.

    Args:
        dataset: Serialized `Example`s, or `SequenceExample`s if `sequence`; not yet batched.
        sparse: Each id feature's name and width. They lie side by side, in this order, in one `SparseTensor`.
        dense: Other features' `tf.io` specs. With `sequence`, a `FixedLenSequenceFeature` is read from the feature
            lists, and any other from the context.
        repeats: Whether an id that a record repeats is counted each time, or once ("clip").
    """
    batch_size = arguments.count("batch_size", batch_size)
    widths, dense_specs = _widths(sparse), dict(dense or {})
    _check(dataset, widths, dense_specs, repeats)
    check_record_files(dataset)
    dtype = tf.as_dtype(dtype)

    @tf.autograph.experimental.do_not_convert
    def build(records: tf.Tensor) -> tuple[tf.SparseTensor, dict[str, Any]]:
        features = _parse(records, widths, dense_specs, sequence)
        ids = {name: features.pop(name) for name in widths}
        return _multi_hot(ids, widths, tf.shape(records, tf.int64)[0], repeats, dtype), features

    return dataset.batch(batch_size).map(build).prefetch(2)


def _parse(records: tf.Tensor, widths: dict[str, int], dense: dict[str, Any], sequence: bool) -> dict[str, Any]:
    ids = {name: tf.io.VarLenFeature(tf.int64) for name in widths}
    if not sequence:
        return tf.io.parse_example(records, {**ids, **dense})
    lists = {name: spec for name, spec in dense.items() if isinstance(spec, tf.io.FixedLenSequenceFeature)}
    context = {name: spec for name, spec in dense.items() if name not in lists}
    from_context, from_lists, _ = tf.io.parse_sequence_example(records, context, {**ids, **lists})
    return {**from_context, **from_lists}


def _multi_hot(
    ids: dict[str, tf.SparseTensor], widths: dict[str, int], rows: tf.Tensor, repeats: str, dtype: tf.DType
) -> tf.SparseTensor:
    total, offset, cells = sum(widths.values()), 0, []
    for name, width in widths.items():
        values = ids[name].values
        outside = tf.boolean_mask(values, (values < 0) | (values >= width))
        message = f"`{name}` has the width {width}, so its ids must be 0 to {width - 1}. Widen it in `sparse`. Found:"
        with tf.control_dependencies([tf.debugging.Assert(tf.size(outside) == 0, [message, outside])]):
            cells.append(ids[name].indices[:, 0] * total + (values + offset))
        offset += width
    # Sorting the cells' numbers puts them in row-major order, which sparse ops assume.
    filled, _, counts = tf.unique_with_counts(tf.sort(tf.concat(cells, axis=0)))
    amounts = tf.cast(counts, dtype) if repeats == "count" else tf.ones_like(counts, dtype)
    return tf.SparseTensor(tf.stack([filled // total, filled % total], axis=1), amounts, tf.stack([rows, total]))


def _widths(sparse: Any) -> dict[str, int]:
    if not isinstance(sparse, Mapping) or not sparse:
        raise ValueError(f'`sparse` must map features to widths, as {{"tags": 1000}} does, but is {sparse!r}.')
    return {name: arguments.count(f"sparse[{name!r}]", width) for name, width in sparse.items()}


def _check(dataset: Any, widths: dict[str, int], dense: dict[str, Any], repeats: str) -> None:
    spec = getattr(dataset, "element_spec", None)
    if not (isinstance(spec, tf.TensorSpec) and spec.is_compatible_with(tf.TensorSpec([], tf.string))):
        raise TypeError(
            f"`dataset` must yield one serialized record at a time, but is {spec or dataset!r}. "
            "Pass a tf.data.TFRecordDataset, before any batch() or parsing."
        )
    if repeats not in ("count", "clip"):
        raise ValueError(f'`repeats` must be "count" or "clip", but is {repeats!r}.')
    if both := sorted(widths.keys() & dense.keys()):
        raise ValueError(f"{both} can't be in both `sparse` and `dense`. Leave each in one.")
