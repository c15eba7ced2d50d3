import keras
import numpy as np
import pandas as pd
import pytest

from safetrain import SafeTrainer
from safetrain.data import frames
from safetrain.data.table import Table


def identity(columns):
    return keras.Sequential([keras.Input((columns,)), keras.layers.Identity()])


@pytest.fixture(scope="module")
def trainers():
    return {columns: SafeTrainer(identity(columns)) for columns in (1, 2)}


NUMBERS = ["category", "Int64", "UInt8", "Float32", "boolean", "float64", "Sparse[float]"]
NUMBERS += ["int64[pyarrow]", "double[pyarrow]", "bool[pyarrow]"]


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("gaps", [[], [0], [2], [4], [0, 1, 2, 3, 4]])
def test_a_missing_number_is_nan_in_any_row_and_by_any_way_in(trainers, dtype, gaps, monkeypatch):
    monkeypatch.setattr(frames, "_PIECE_ROWS", 2)
    values = [True, False, True, True, False] if "bool" in dtype else [1, 0, 3, 4, 0]
    values = [None if row in gaps else value for row, value in enumerate(values)]
    frame = pd.DataFrame({"grade": pd.Series(values, dtype=dtype), "age": range(5)})
    expected = np.array([values, range(5)], float).T

    same = np.testing.assert_array_equal
    if dtype == "category" and len(gaps) == 5:  # no value says that it holds numbers
        with pytest.raises(ValueError, match=r"x\['grade'\]` has a missing value in row 0"):
            trainers[2].predict(frame, verbose=0)
        return
    same(trainers[2].predict(frame, batch_size=2, verbose=0), expected)
    same(
        trainers[2].predict(((frame[at : at + 2],) for at in (0, 2, 4) if not gaps or at < 4), verbose=0)[:4],
        expected[:4],
    )
    same(trainers[2].predict_on_batch(frame), expected)
    same(trainers[1].predict(frame["grade"], batch_size=2, verbose=0), expected[:, :1])


@pytest.mark.parametrize("dtype", ["object", "string", "category", "string[pyarrow]"])
def test_missing_text_is_refused_with_its_column_and_row(dtype):
    frame = pd.DataFrame({"word": pd.Series(["a", "b", None], dtype=dtype)})
    with pytest.raises(ValueError, match=r"`x\['word'\]` has a missing value in row 2"):
        Table.of(frame)
    with pytest.raises(ValueError, match="`y` has a missing value in row 2"):
        Table.of(np.ones(3), frame["word"])
    assert Table.of(frame[:2]).gather(slice(None))[0].tolist() == [["a"], ["b"]]


@pytest.mark.parametrize("values", [["a", "b", 3], [1, 2, "c"], [[1], [2], [3]], pd.date_range("2020", periods=3)])
def test_a_column_that_no_tensor_can_hold_is_refused_by_name(values, monkeypatch):
    monkeypatch.setattr(frames, "_PIECE_ROWS", 2)
    with pytest.raises(ValueError, match=r"`x\['odd'\]` has the dtype"):
        Table.of(pd.DataFrame({"odd": values}))


def test_a_frame_of_numpy_columns_gives_what_keras_gives(trainers):
    for kinds in [
        ("int8", "int64"),
        ("float64", "int32"),
        ("bool", "bool"),
        ("float16", "float64"),
        ("bool", "float64"),
    ]:
        frame = pd.DataFrame({"a": [1, 0, 1], "b": [0.25, 7, 100]}).astype(dict(zip("ab", kinds)))
        expected = trainers[2].model.predict(frame, verbose=0)
        np.testing.assert_array_equal(trainers[2].predict(frame, verbose=0), expected)


def test_fingerprints_are_those_that_stored_checkpoints_hold():
    frame = pd.DataFrame({"a": pd.Categorical([1, 2, 1]), "b": pd.array([4, 5, 6], "Int16")})
    gaps = pd.Series([1, None, 3], dtype="Int64")
    table = Table.of((frame, frame.assign(c=gaps, d=0.5), gaps, pd.DataFrame({"w": list("xyz")})))
    assert table.fingerprint() == "int64[3, 2], float32[3, 4], float32[3, 1], string[3, 1] with checksum 5b8ead1f"
