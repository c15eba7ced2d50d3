import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import SafeTrainer
from safetrain.data.inputs import Batching, data_of, open_feed
from safetrain.data.table import Table
from tests.data.oracle import assert_reads_as
from tests.zoo import assert_identical, classifier, data, twins


@pytest.mark.parametrize("form", [None, "numpy"])
def test_a_fit_on_columns_is_the_fit_on_their_arrays(form):
    x, y = data()
    datasets.Dataset.from_dict({"x": x, "y": y}).save_to_disk("saved")
    rows = datasets.load_from_disk("saved").select(range(len(x) - 1, -1, -1)).with_format(form)
    models = twins(classifier)
    for model, arrays in zip(models, [(x[::-1], y[::-1]), (rows["x"], rows["y"])]):
        SafeTrainer(model, seed=0).fit(*arrays, epochs=2, validation_split=0.25, verbose=0)
    assert_identical(*(model.get_weights() for model in models))


def test_columns_of_any_feature_keep_their_values_and_dtypes():
    grids = np.arange(12, dtype="uint8").reshape(3, 2, 2)
    columns = {"lists": grids, "grid": grids, "word": ["a", "bb", "c"], "gaps": [1, 2, None], "in": [{"a": 7}] * 3}
    rows = datasets.Dataset.from_dict(columns).cast_column("grid", datasets.Array2D((2, 2), "uint8"))
    chosen = [rows[name] for name in ("lists", "grid", "word", "gaps")] + [rows["in"]["a"]]
    lists, grid, words, gaps, inner = Table.of(chosen).gather(np.array([2, 0]))
    for each in (lists, grid):
        np.testing.assert_array_equal(each, grids[[2, 0]], strict=True)
    np.testing.assert_array_equal(gaps, [np.nan, 1])
    assert (words.tolist(), inner.tolist()) == (["c", "a"], [7, 7])


@pytest.mark.parametrize("form", [None, "numpy"])
def test_tokens_of_different_lengths_are_refused(form):
    rows = datasets.Dataset.from_dict({"ids": [[1, 2], [3]]}).with_format(form)
    with pytest.raises(ValueError, match=r"different lengths.*buckets"):
        Table.of(rows["ids"])


@settings(max_examples=20)
@given(st.integers(0, 2**16).map(np.random.default_rng))
def test_a_column_is_read_as_datasets_gives_it(rng):
    values = rng.integers(99, size=(80, *[2] * rng.integers(3))).astype(rng.choice(["int32", "float64"])).tolist()
    if rng.random() < 0.5 and not isinstance(values[0], list):
        values[-1] = None
    rows = datasets.Dataset.from_dict({"x": values, "other": range(80)})
    rows = [rows, rows.select(rng.permutation(80)[:70]), rows.select(range(79))][rng.integers(3)]
    if rng.random() < 0.3 and None not in values:
        rows = rows.with_transform(lambda batch: {"x": (np.array(batch["x"]).T + batch["other"]).T})
    assert_reads_as(rows["x"], np.array(rows["x"][:]))


def flipped_pairs(rng, sizes):
    def flip(batch):
        sizes.append(len(batch["image"]))
        sides = rng.integers(2, size=len(batch["image"]))
        return {"image": np.eye(2)[sides], "about": [{"side": side} for side in sides]}

    return datasets.Dataset.from_dict({"image": [[1.0, 0.0]] * 90, "about": [{"side": 0}] * 90}).with_transform(flip)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_transform_runs_once_for_each_batch_and_all_its_columns(shuffle):
    rows = flipped_pairs(np.random.default_rng(0), sizes := [])
    table, epochs = data_of(rows["image"], rows["about"]["side"]), []
    with open_feed(table, Batching(8, training=True, shuffle=shuffle, class_weight={0: 5, 1: 6})) as feed:
        for _ in range(2):
            sizes.clear()
            feed.begin_epoch()
            batches = [chunk.batch(chunk.start) for chunk in iter(lambda: feed.take(1), None)]
            feed.end_epoch()
            images, sides, weights = map(np.concatenate, zip(*batches))
            assert images.argmax(1).tolist() == sides.tolist() == (weights - 5).tolist()
            assert sizes == [8] * 11 + [2]
            epochs.append(sides.tolist())
    assert epochs[0] != epochs[1]


def test_a_random_transform_is_the_same_run_each_time_but_is_called_inexact():
    def described(rows):
        with open_feed(data_of(rows["image"]), Batching(8)) as feed:
            return feed.source.identity(), feed.source.why_inexact()

    first, second = (flipped_pairs(np.random.default_rng(seed), []) for seed in (0, 1))
    assert described(first) == described(second)
    assert "random transform" in described(first)[1]
    other = datasets.Dataset.from_dict({"image": [[0.0, 1.0]] * 90}).with_transform(
        first.format["format_kwargs"]["transform"]
    )
    assert described(other) != described(first)
