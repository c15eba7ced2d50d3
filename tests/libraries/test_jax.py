"""JAX's sparse arrays as input."""

import numpy as np
import pytest
from jax.experimental import sparse

from safetrain.data.table import Table
from tests.data.test_sparse_arrays import DENSE, dense_by_each_way_in, untidy


@pytest.mark.parametrize("kind", ["plain", "padded", "untidy", "batched", "dense rows", "BCSR"])
def test_a_jax_array_gives_its_dense_values(kind):
    entries, dense = untidy("float32").tocoo(), DENSE.astype("float32")
    make = {
        "plain": lambda: sparse.BCOO.fromdense(dense),
        "padded": lambda: sparse.BCOO.fromdense(dense, nse=9),
        "untidy": lambda: sparse.BCOO((entries.data[::-1], np.column_stack(entries.coords)[::-1]), shape=(4, 3)),
        "batched": lambda: sparse.BCOO.fromdense(dense, n_batch=1),
        "dense rows": lambda: sparse.BCOO.fromdense(dense, n_dense=1),
        "BCSR": lambda: sparse.BCSR.fromdense(dense),
    }[kind]
    for got in dense_by_each_way_in(make):
        np.testing.assert_array_equal(got, DENSE)


def test_an_older_kind_of_jax_array_is_refused_by_name():
    with pytest.raises(ValueError, match="`x` is a JAX COO array"):
        Table.of(sparse.COO.fromdense(DENSE))
