import pickle

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import SafeTrainer
from safetrain.data.batches import Batch
from safetrain.data.table import Table


def untidy(dtype="float64"):
    """Repeated entries, unsorted entries, an explicit zero and an empty row."""
    values = np.array([1, 2, 3, 0, 5, 6, 7], dtype)
    return scipy.sparse.csr_matrix((values, [2, 0, 2, 1, 1, 1, 1], [0, 3, 3, 4, 7]), shape=(4, 3))


DENSE = np.array([[2, 0, 4], [0, 0, 0], [0, 0, 0], [0, 18, 0]])


def dense_by_each_way_in(make):
    trainer = SafeTrainer(keras.Sequential([keras.Input((3,)), keras.layers.Identity()]))
    yield trainer.predict(make(), batch_size=3, verbose=0)
    yield trainer.predict(((make(),) for _ in range(1)), verbose=0)
    yield trainer.predict_on_batch(make())


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
def test_every_scipy_format_gives_its_dense_values_and_is_left_as_it_was(form):
    matrix = untidy().asformat(form)
    before = pickle.dumps(vars(matrix))
    for got in dense_by_each_way_in(lambda: matrix):
        np.testing.assert_array_equal(got, DENSE)
    assert pickle.dumps(vars(matrix)) == before


@settings(max_examples=60)
@given(
    entries=st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 100)), max_size=5), min_size=1, max_size=4),
    dtype=st.sampled_from(["float64", "float32", "int8", "bool"]),
)
def test_repeated_entries_add_up_as_scipy_adds_them(entries, dtype):
    columns, values = np.array([entry for row in entries for entry in row], int).reshape(-1, 2).T
    splits = np.cumsum([0, *map(len, entries)])
    matrix = scipy.sparse.csr_array((values.astype(dtype), columns, splits), shape=(len(entries), 3))
    table, rows = Table.of(matrix), np.arange(len(entries))[::-1]
    np.testing.assert_array_equal(tf.sparse.to_dense(*table.assemble(table.gather(rows), None)), matrix.toarray()[rows])
    np.testing.assert_array_equal(tf.sparse.to_dense(*Batch.of(matrix).values), matrix.toarray())


def test_a_matrix_with_repeats_trains_as_under_keras():
    def losses(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        return wrap(model).fit(untidy(), np.ones(4), batch_size=2, epochs=2, shuffle=False, verbose=0).history["loss"]

    np.testing.assert_allclose(losses(SafeTrainer), losses(lambda model: model), rtol=1e-5)


@pytest.mark.parametrize("shape", [(6,), (3, 2, 2)])
def test_a_scipy_array_of_another_rank_keeps_its_shape(shape):
    dense = np.arange(np.prod(shape)).reshape(shape) % 3
    np.testing.assert_array_equal(tf.sparse.to_dense(*Batch.of(scipy.sparse.coo_array(dense)).values), dense)


def test_the_fingerprint_is_the_one_that_stored_checkpoints_hold():
    tensor = tf.SparseTensor([[3, 1], [0, 2], [0, 0]], [1.0, 2.0, 3.0], (4, 3))
    assert (
        Table.of((untidy(), untidy("int32").tocoo(), tensor)).fingerprint()
        == "sparse float32[4, 3], sparse int32[4, 3], sparse float32[4, 3] with checksum 931f0c9c"
    )
