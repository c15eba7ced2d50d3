from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import safe_sparse_map

WIDTHS = {"b": 4, "a": 3}


def serialized(lists, sequence=False):
    record = tf.train.SequenceExample() if sequence else tf.train.Example()
    (record.context if sequence else record.features).feature["label"].float_list.value.append(0.5)
    for name, ids in lists.items():
        for value in ids:
            holder = (
                record.feature_lists.feature_list[name].feature.add() if sequence else record.features.feature[name]
            )
            holder.int64_list.value.append(value)
    return record.SerializeToString()


def records(*lists, sequence=False):
    return tf.data.Dataset.from_tensor_slices([serialized(each, sequence) for each in lists])


@settings(max_examples=15)
@given(
    st.lists(
        st.fixed_dictionaries(
            {name: st.lists(st.integers(0, width - 1), max_size=5) for name, width in WIDTHS.items()}
        ),
        min_size=1,
        max_size=5,
    ),
    st.booleans(),
    st.sampled_from(["count", "clip"]),
)
def test_unsorted_repeated_and_empty_lists_become_an_ordered_multi_hot(lists, sequence, repeats):
    dense = {"label": tf.io.FixedLenFeature([], tf.float32)}
    dataset = safe_sparse_map(
        records(*lists, sequence=sequence), WIDTHS, batch_size=2, dense=dense, sequence=sequence, repeats=repeats
    )
    expected = np.array(
        [np.concatenate([np.bincount(each[name], minlength=width) for name, width in WIDTHS.items()]) for each in lists]
    )
    # to_dense fails on indices that repeat or are out of order.
    found = np.concatenate([tf.sparse.to_dense(multi_hot) for multi_hot, _ in dataset])
    np.testing.assert_array_equal(found, expected if repeats == "count" else expected > 0)
    assert dataset.element_spec == (tf.SparseTensorSpec([None, 7]), {"label": tf.TensorSpec([None])})


def test_nothing_is_dense_on_the_way():
    width = 10**13
    multi_hot, _ = next(
        iter(safe_sparse_map(records({"a": [width - 1]}, {}), {"a": width}, batch_size=2, dtype="int32"))
    )
    assert (multi_hot.indices.numpy().tolist(), multi_hot.dtype) == ([[0, width - 1]], tf.int32)


@pytest.mark.parametrize("bad", [4, -1])
def test_an_id_outside_its_width_never_lands_in_the_next_features_columns(bad):
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"`b` has the width 4.*Widen.*\[{bad}\]"):
        list(safe_sparse_map(records({"b": [1, bad]}), WIDTHS, batch_size=2))


def written(compression=""):
    with tf.io.TFRecordWriter("records", compression) as writer:
        for _ in range(3):
            writer.write(serialized({"a": [1]}))
    return Path("records")


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_a_compressed_file_read_as_plain_is_named_with_the_fix(compression):
    path = written(compression)
    with pytest.raises(ValueError, match=f'records is compressed.*compression_type="{compression}"'):
        safe_sparse_map(tf.data.TFRecordDataset([path]).shuffle(9), WIDTHS, batch_size=2)
    assert len(list(safe_sparse_map(tf.data.TFRecordDataset(path, compression), WIDTHS, batch_size=2))) == 2


@pytest.mark.parametrize("cut", [1, 10, 45])
def test_a_truncated_file_is_named_with_the_fix(cut):
    path = written()
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(ValueError, match=r"records is truncated.*inside record 3"):
        safe_sparse_map(tf.data.TFRecordDataset(path), WIDTHS, batch_size=2)
    assert len(list(safe_sparse_map(tf.data.TFRecordDataset(path).ignore_errors(), WIDTHS, batch_size=1))) == 2


def test_bad_arguments_fail_at_once():
    good = {"dataset": records({}), "sparse": WIDTHS, "batch_size": 2}
    for bad, message in [
        ({"dataset": records({}).batch(2)}, "before any batch"),
        ({"sparse": ["a"]}, "widths"),
        ({"sparse": {"a": 0}}, r"sparse\['a'\]"),
        ({"repeats": "sum"}, "repeats"),
        ({"dense": {"a": None}}, "both"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            safe_sparse_map(**good | bad)
