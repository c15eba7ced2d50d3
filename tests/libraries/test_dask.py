import dask.array
import numpy as np

from tests.data.oracle import assert_reads_as


def test_a_filtered_array_is_read_as_dask_computes_it():
    whole = dask.array.from_array(np.random.default_rng(0).normal(size=(50, 3)), chunks=(7, 2))
    filtered = whole[whole[:, 0] > 0]
    assert_reads_as(filtered, filtered.compute())
    assert np.isnan(filtered.shape[0])
