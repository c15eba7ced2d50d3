"""A reader gives what its library's own conversion to NumPy gives, whatever the types, the gaps and the layout."""

import datetime
import decimal

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import shards
from tests.data.oracle import assert_reads_as, read_all

NUMBERS = ["int8", "uint8", "int32", "uint32", "int64", "float32", "float64", "bool"]
ROWS = 80  # more than a reader looks at first
seeds = st.integers(0, 2**16).map(np.random.default_rng)
quickly = settings(max_examples=15)


def pick(rng, options):
    return options[rng.integers(len(options))]


def numbers(rng, *shape):
    return (rng.random((ROWS, *shape)) * 100 * (rng.random((ROWS, *shape)) < 0.7)).astype(pick(rng, NUMBERS))


def gaps(rng, *shape):
    """Return where values are missing: nowhere, at the very end, or in all of the first rows."""
    mask = np.zeros((ROWS, *shape), bool)
    mask.reshape(-1)[pick(rng, [slice(0), slice(-1, None), slice(mask.size * 7 // 8)])] = True
    return mask


def laid_out(rng, array):
    """Return an Arrow array whole, as a slice of a longer one, or in chunks."""
    longer = pa.concat_arrays([array[-3:], array])
    return pick(rng, [array, longer[3:], pa.chunked_array([array[:7], array[:0], longer[10:]])])


@quickly
@given(seeds)
def test_an_arrow_column_of_numbers(rng):
    plain = pa.array(numbers(rng), mask=gaps(rng))
    encode = pick(rng, [lambda each: each, pc.run_end_encode, pc.dictionary_encode])
    assert_reads_as(laid_out(rng, encode(plain)), plain.to_numpy(zero_copy_only=False))


@quickly
@given(seeds)
def test_an_arrow_column_of_lists(rng):
    flat = pa.array(numbers(rng, 2).ravel(), mask=gaps(rng, 2).ravel())
    kind = pick(rng, [pa.list_, pa.large_list, pa.list_view, lambda each: pa.list_(each, 2)])(flat.type)
    column = pa.array(np.reshape(flat.to_pylist(), (ROWS, 2)).tolist(), kind)
    assert_reads_as(laid_out(rng, column), flat.to_numpy(zero_copy_only=False).reshape(ROWS, 2))


@quickly
@given(seeds)
def test_an_arrow_column_of_tensors(rng):
    shape = pick(rng, [(3, 3), (2, 3), (2, 2, 2), (2, 3, 4), (5,)])
    rows = rng.random((ROWS, *shape)).transpose(0, *1 + rng.permutation(len(shape)))
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(rows)
    assert_reads_as(laid_out(rng, column), column.to_numpy_ndarray())


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()])
def test_an_arrow_column_of_text(kind):
    column = pa.array(["", "é" * 20, "a\0", *map(str, range(ROWS))], kind)
    assert_reads_as(column, column.to_numpy(zero_copy_only=False))
    with pytest.raises(ValueError, match="missing values"):
        read_all(pa.concat_arrays([column, pa.array([None], kind)]))


@quickly
@given(seeds)
def test_an_arrow_table(rng):
    table = pa.table({name: laid_out(rng, pa.array(numbers(rng), mask=gaps(rng))) for name in "abc"})
    assert_reads_as(table, np.asarray(table))


def polars_numbers(rng):
    return pl.from_arrow(laid_out(rng, pa.array(numbers(rng), mask=gaps(rng))), rechunk=False)


@quickly
@given(seeds)
def test_a_polars_frame(rng):
    prices = pl.Series([decimal.Decimal(row) / 4 for row in range(ROWS)])
    days = pl.Series([datetime.date(2020, 1, 1 + row % 28) for row in range(ROWS)])
    third = pick(rng, [prices, days, polars_numbers(rng)])
    frame = pl.DataFrame(
        {"a": polars_numbers(rng), "b": rng.random(ROWS) if third is days else numbers(rng), "c": third}
    )
    if (expected := frame.to_numpy()).dtype.hasobject and any(isinstance(x, datetime.date) for x in expected[-2]):
        with pytest.raises(ValueError, match="neither numbers nor text"):
            read_all(frame)
    else:
        assert_reads_as(frame, expected)


@quickly
@given(seeds)
def test_a_polars_series(rng):
    plain = polars_numbers(rng)
    pairs = pl.concat([plain, plain]).reshape((ROWS, 2))
    series = pick(rng, [plain, pairs, pairs.arr.to_list(), pl.DataFrame({"a": plain, "b": plain}).to_struct()])
    assert_reads_as(series, (pairs if series.dtype == pl.List else series).to_numpy())


@quickly
@given(seeds)
def test_a_pandas_frame(rng):
    nullable = pd.Series(numbers(rng)).convert_dtypes().mask(missing := gaps(rng))
    frame = pd.DataFrame({"a": nullable, "b": rng.random(ROWS), "c": pd.Categorical(numbers(rng))})
    expected = frame.astype("Float64").to_numpy("float64", na_value=np.nan)
    assert np.isnan(expected[:, 0]).tolist() == missing.tolist()
    assert_reads_as(frame.set_axis(rng.permutation(ROWS)), expected)


@quickly
@given(seeds)
def test_hdf5_and_zarr(rng):
    array = numbers(rng, *pick(rng, [(), (3,), (2, 3)]))
    chunks = [int(rng.integers(1, size + 1)) for size in array.shape]
    with h5py.File("rows.h5", "w") as file:
        dtype = array.dtype.newbyteorder(pick(rng, "<>"))
        stored = file.create_dataset("x", data=array.astype(dtype), chunks=pick(rng, [None, tuple(chunks)]))
        assert_reads_as(stored, array)
    stored = zarr.open("rows.zarr", mode="w", shape=array.shape, dtype=array.dtype, chunks=chunks, fill_value=1)
    stored[:50] = array[:50]
    assert_reads_as(stored, stored[:])


@quickly
@given(seeds)
def test_shards_of_columns_with_gaps(rng):
    column = pa.array(rng.integers(9, size=ROWS), mask=gaps(rng))
    convert = pick(rng, [lambda each: each, pl.from_arrow, lambda each: pd.Series(each.to_pylist(), dtype="Int64")])
    assert_reads_as(shards([convert(column[:30]), convert(column[30:])]), column.to_numpy(zero_copy_only=False))
