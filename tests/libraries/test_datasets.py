import datasets
import numpy as np
import pytest

from safetrain import SafeTrainer
from safetrain.data.table import Table
from tests.zoo import assert_identical, classifier, data, twins


@pytest.mark.parametrize("form", [None, "numpy"])
def test_a_fit_on_columns_is_the_fit_on_their_arrays(form):
    x, y = data()
    datasets.Dataset.from_dict({"x": x, "y": y}).save_to_disk("saved")
    rows = datasets.load_from_disk("saved").select(range(len(x) - 1, -1, -1)).with_format(form)
    models = twins(classifier)
    for model, given in zip(models, [(x[::-1], y[::-1]), (rows["x"], rows["y"])]):
        SafeTrainer(model, seed=0).fit(*given, epochs=2, validation_split=0.25, verbose=0)
    assert_identical(*(model.get_weights() for model in models))


def test_columns_of_any_feature_keep_their_values_and_dtypes():
    grids = np.arange(12, dtype="uint8").reshape(3, 2, 2)
    columns = {"lists": grids, "grid": grids, "word": ["a", "bb", "c"], "gaps": [1, 2, None], "in": [{"a": 7}] * 3}
    rows = datasets.Dataset.from_dict(columns).cast_column("grid", datasets.Array2D((2, 2), "uint8"))
    given = [rows[name] for name in ("lists", "grid", "word", "gaps")] + [rows["in"]["a"]]
    lists, grid, words, gaps, inner = Table.of(given).gather(np.array([2, 0]))
    for each in (lists, grid):
        np.testing.assert_array_equal(each, grids[[2, 0]], strict=True)
    np.testing.assert_array_equal(gaps, [np.nan, 1])
    assert (words.tolist(), inner.tolist()) == (["c", "a"], [7, 7])


@pytest.mark.parametrize("form", [None, "numpy"])
def test_tokens_of_different_lengths_are_refused(form):
    rows = datasets.Dataset.from_dict({"ids": [[1, 2], [3]]}).with_format(form)
    with pytest.raises(ValueError, match=r"different lengths.*buckets"):
        Table.of(rows["ids"])
