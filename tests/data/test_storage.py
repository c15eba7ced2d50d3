"""Data that stays where it is gives the batches that the same NumPy array gives, in bounded memory."""

import itertools
import pickle
import tracemalloc
from pathlib import Path

import h5py
import keras
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import SafeTrainer, safe_dataset, shards
from safetrain.data import layout, shuffles, stored, windows
from safetrain.data.feed import DataPosition
from safetrain.data.inputs import Batching, data_of, open_feed
from safetrain.data.shares import Sharing
from safetrain.data.shuffles import Lanes, Sweeps
from safetrain.data.table import Table
from safetrain.fingerprints.values import digest
from tests.data.test_data import epoch_rows
from tests.zoo import Recorder, assert_identical, classifier, data, linear, numbered, twins

names = (f"array{number}" for number in itertools.count())


class Bare:
    """An array with nothing but a shape, a dtype and slices, which counts the rows that are read."""

    def __init__(self, array, chunk_rows=None):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.chunks = chunk_rows and (chunk_rows, *array.shape[1:])
        self.rows_read = 0

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.rows_read += len(self._array[rows])
        return self._array[rows].copy()


def hdf5(array, **options):
    return h5py.File(f"{next(names)}.h5", "w").create_dataset("x", data=array, **options)


def in_zarr(array):
    stored = zarr.open(next(names), mode="w", shape=array.shape, dtype=array.dtype, chunks=(7, *array.shape[1:]))
    stored[:] = array
    return stored


def files(array, count=3):
    paths = [Path(f"{next(names)}.npy") for _ in range(count)]
    for path, part in zip(paths, np.array_split(array, count)):
        np.save(path, part)
    return shards(paths)


def arrow(array):
    return pa.array(array) if array.ndim == 1 else pa.table({str(at): column for at, column in enumerate(array.T)})


def in_two_chunks(array):
    halves = [arrow(half) for half in np.array_split(array, 2)]
    return pa.chunked_array(halves) if array.ndim == 1 else pa.concat_tables(halves)


KINDS = {
    "bare": Bare,
    "hdf5": hdf5,
    "compressed hdf5": lambda array: hdf5(array, chunks=(7, *array.shape[1:]), compression="gzip"),
    "zarr": in_zarr,
    "files": files,
    "many files": lambda array: files(array, 70),
    "shards of any kind": lambda array: shards([array[:5], hdf5(array[5:20]), array[:0], in_zarr(array[20:])]),
    "polars": lambda array: pl.Series(array) if array.ndim == 1 else pl.DataFrame(array),
    "polars lists": lambda array: pl.Series(array.tolist()),
    "polars in chunks": lambda array: pl.from_arrow(in_two_chunks(array), rechunk=False),
    "arrow": arrow,
    "arrow in chunks": in_two_chunks,
    "arrow lists": lambda array: pa.array(array.tolist()),
}


@pytest.fixture
def small_window(monkeypatch):
    """Rows of 4 bytes then behave as rows of 32 KiB do."""
    sizes = {"HELD_BYTES": 8192, "_LEAST_RUN_BYTES": 32, "_SMALL_COLUMN_BYTES": 1024, "STACK_BYTES": 256}
    for module in (shuffles, stored, windows):
        for name, value in {**sizes, "_PIECE_BYTES": 32, "_WORTH_SKIPPING": 4}.items():
            if hasattr(module, name):
                monkeypatch.setattr(module, name, value)


def batches(table, **how):
    with open_feed(table, Batching(8, seed=1, **how)) as feed:
        feed.begin_epoch()
        chunks = iter(lambda: feed.take(1), None)
        return [[tensor.numpy() for tensor in chunk.batch(chunk.start)] for chunk in chunks]


@pytest.mark.parametrize("kind", KINDS)
def test_any_storage_gives_the_batches_and_the_fingerprint_of_its_array(kind):
    x, y = data(90)
    ours, plain = Table.of(KINDS[kind](x), KINDS[kind](y)), Table.of(x, y)
    assert ours.fingerprint() == plain.fingerprint()
    for shuffle, part in itertools.product([False, True, "batch"], [0, 1]):
        how = {"training": True, "shuffle": shuffle, "class_weight": {0: 2.0}}
        assert_identical(batches(ours.split(0.3)[part], **how), batches(plain.split(0.3)[part], **how))


def test_a_fit_on_a_file_is_the_fit_on_its_array():
    (x, y), results = data(), []
    for model, keep in zip(twins(classifier), [np.asarray, hdf5]):
        trainer = SafeTrainer(model, seed=0)
        history = trainer.fit(keep(x), keep(y), 8, epochs=2, validation_split=0.25, verbose=0)
        results.append([history.history, trainer.predict(keep(x), verbose=0)])
    assert_identical(*results)


def test_text_and_missing_numbers_are_read_as_from_a_whole_table():
    def read(value):
        return Table.of(value).gather(np.array([2, 0]))[0].tolist()

    gaps = {"a": [1, 2, None], "b": [True, None, False]}
    for table in (pl.DataFrame(gaps), pa.table(gaps)):
        np.testing.assert_array_equal(read(table), [[np.nan, 0], [1, 1]])
    words = ["a", "bb", "ccc"]
    for column in (pl.Series(words), pa.array(words), pa.array(words).dictionary_encode()):
        assert read(column) == ["ccc", "a"]
    assert read(shards([np.array(words[:1]), np.array(words[1:])])) == ["ccc", "a"]
    assert read(hdf5(words)) == [b"ccc", b"a"]


@settings(max_examples=25)
@given(
    rows=st.integers(1, 3000),
    start=st.integers(0, 50),
    sweeps=st.integers(1, 20),
    run=st.integers(2, 70),
    window=st.integers(70, 900),
)
def test_sweeps_visit_each_row_once(rows, start, sweeps, run, window):
    order = Sweeps(sweeps, run, window).order(range(start, start + rows), np.random.RandomState(0))
    assert sorted(order) == list(range(start, start + rows))


def test_the_orders_are_those_that_checkpoints_count_on():
    assert Lanes(3, 4).order(range(2, 12), np.random.RandomState(0)).tolist() == [6, 4, 8, 5, 2, 10, 3, 11, 7, 9]
    assert Sweeps(2, 4, 3).order(range(2, 12), np.random.RandomState(0)).tolist() == [9, 11, 2, 7, 8, 5, 6, 10, 4, 3]


def class_by_class(classes, rows=40_000):
    return (np.arange(rows) * classes // rows).astype("float32")[:, None]


@pytest.mark.parametrize("chunk_rows", [None, 16, 32])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_file_that_one_sweep_mixes_is_read_about_once(small_window, chunk_rows, is_sorted):
    rows = class_by_class(4)
    x = Bare(rows if is_sorted else np.random.default_rng(0).permutation(rows), chunk_rows)
    with open_feed(data_of(x), Batching(64, training=True, shuffle=True, seed=1)) as feed:
        x.rows_read = 0
        first, second = epoch_rows(feed, 1000), epoch_rows(feed, 1000)
    assert sorted(first) == sorted(second) == rows.ravel().tolist() and first != second
    assert x.rows_read < 1.1 * 2 * 40_000
    assert min(len(set(batch)) for batch in np.reshape(first, (-1, 64))) == 4


@pytest.mark.parametrize("chunk_rows", [16, 50, 3000])
def test_each_class_of_a_file_sorted_into_many_comes_up_all_through_an_epoch(small_window, chunk_rows):
    with open_feed(data_of(Bare(class_by_class(1000), chunk_rows)), Batching(64, training=True, shuffle=True)) as feed:
        seen = epoch_rows(feed, 1000)
    assert min(len(set(eighth)) for eighth in np.split(np.array(seen), 8)) > 980


def test_a_file_sorted_into_many_classes_trains_as_well_as_its_array(small_window, monkeypatch):
    for module in (shuffles, windows):
        monkeypatch.setattr(module, "HELD_BYTES", 40 * 1024)
    rng, y = np.random.default_rng(0), np.repeat(np.arange(200), 100)
    x = (rng.normal(size=(200, 16))[y] + rng.normal(size=(len(y), 16))).astype("float32")

    def loss(rows):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((16,)), keras.layers.BatchNormalization(), keras.layers.Dense(200)])
        model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        (trainer := SafeTrainer(model, seed=0, jit=False)).fit(rows, y, verbose=0)
        return trainer.evaluate(x, y, 1000, verbose=0)

    in_memory = loss(x)
    assert loss(Bare(x, 20)) < 1.03 * in_memory
    monkeypatch.setattr(shuffles, "_MOST_SWEEPS", 1)
    assert loss(Bare(x, 20)) > 1.2 * in_memory


class Noisy(Bare):
    def __getitem__(self, rows):
        return super().__getitem__(rows) + np.random.normal()


@pytest.mark.parametrize("rows", [4, 40])
def test_rows_that_change_from_read_to_read_are_read_in_each_epoch_and_not_before(rows, monkeypatch):
    monkeypatch.setattr(layout, "STACK_BATCHES", 4)
    x = Bare(np.zeros((rows, 1), "float32"))
    with open_feed(data_of(x), Batching(1, training=True, shuffle=True)) as feed:
        for epoch in range(3):
            x._array[:] = epoch
            assert set(epoch_rows(feed, 1000)) == {epoch}
        assert feed.source.why_inexact() is None
    with open_feed(data_of(Noisy(x._array)), Batching(1)) as feed:
        assert "differ each time" in feed.source.why_inexact()
        assert feed.source.identity() == feed.source.identity()


@pytest.mark.parametrize("keep", [hdf5, lambda texts: pa.chunked_array([texts[:9], texts[9:]])])
def test_long_text_is_measured_and_held_a_window_at_a_time(keep, monkeypatch):
    for module in (shuffles, windows):
        monkeypatch.setattr(module, "HELD_BYTES", 2 << 20)
    monkeypatch.setattr(windows, "_SMALL_COLUMN_BYTES", 1 << 20)
    texts = [b"%04d" % row * (1 if row < 500 else 20_000) for row in range(1500)]  # 76 MiB
    table = Table.of(keep(texts))
    tracemalloc.start()
    with open_feed(table, Batching(4, training=True, shuffle=True)) as feed:
        fingerprint = feed.source.identity().fingerprint
        feed.begin_epoch()
        assert sum(chunk.steps for chunk in iter(lambda: feed.take(1000), None)) == 375
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 56 << 20
    assert fingerprint.endswith(digest([np.array(texts, object)]))


def test_workers_take_their_shares_of_the_same_batches(small_window):
    def rows(sharing):
        how = Batching(8, training=True, shuffle=True, seed=1, sharing=sharing)
        with open_feed(data_of(Bare(numbered(4000), 16)), how) as feed:
            return np.reshape(epoch_rows(feed, 1000), (500, -1))

    shares = [rows(Sharing(2, range(worker, worker + 1))) for worker in (0, 1)]
    np.testing.assert_array_equal(np.hstack(shares), rows(None))


def test_a_safe_dataset_reads_a_file_by_windows_too(small_window):
    x = Bare(np.random.default_rng(0).permutation(numbered(8000)), 16)
    seen = np.concatenate(list(safe_dataset(x, batch_size=500, shuffle=True, seed=1)))
    assert sorted(seen[:, 0]) == list(range(8000))
    assert x.rows_read < 4 * 8000  # tf.data may ask for batches out of turn


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    ("before", "after"),
    [(16, 16), (16, 40), (None, 16), (16, None)],
    ids=["the same file", "other chunks", "begun row by row, as 0.1.0 did", "moved to memory"],
)
def test_a_resumed_run_goes_on_in_its_own_order(small_window, before, after):
    def fit(chunk_rows, directory, crash_at=None):
        def hook(step, logs):
            if step == crash_at:
                raise Crash

        x, model = np.random.default_rng(0).permutation(numbered(3000)), Recorder(6000)
        SafeTrainer(model, seed=1, jit=False, checkpoint_dir=directory, checkpoint_every=7).fit(
            Bare(x, chunk_rows) if chunk_rows else x,
            batch_size=100,
            epochs=2,
            verbose=0,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=hook)],
        )
        return model.take()

    with pytest.raises(Crash):
        fit(before, "run", crash_at=10)
    assert fit(after, "run") == fit(before, "undisturbed")


def test_a_run_that_was_begun_in_lanes_goes_on_in_them(small_window):
    x = numbered(4000)
    with open_feed(data_of(Bare(x, 16)), Batching(100, training=True, shuffle=True, seed=1)) as feed:
        feed.resume(DataPosition(0, 3, None), {"lanes": [20, 16]}, lambda: None, is_final=False)
        order = Lanes(20, 16).order(range(4000), np.random.RandomState(np.random.PCG64([1, 0])))
        assert epoch_rows(feed, 1000) == order[300:].tolist()
        assert feed.state() == {"lanes": [20, 16]}


@pytest.mark.parametrize("shuffle", [False, True])
def test_ten_times_the_rows_cost_only_their_index(shuffle):
    def peak(rows):
        x = h5py.File(next(names), "w").create_dataset("x", (rows, 1024), "float32", chunks=(256, 1024))
        tracemalloc.start()
        with open_feed(data_of(x), Batching(256, training=True, shuffle=shuffle, seed=1)) as feed:
            for _ in range(30):
                feed.take(1000)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most / 2**20

    small, large = peak(100_000), peak(1_000_000)
    assert small < 110
    assert large - small < 4 + 8  # the index, and batches that prefetching may or may not have had in flight


@given(
    key=st.one_of(
        st.integers(-12, 11),
        st.slices(12),
        st.lists(st.integers(-12, 11)),
        st.tuples(st.slices(12), st.integers(0, 1)),
        st.tuples(st.integers(0, 11), st.slices(2)),
        st.sampled_from([..., (..., 1), np.arange(12) % 3 == 0, ([1, 9], [0, 1])]),
    )
)
def test_shards_are_indexed_as_the_joined_array_is(key):
    whole = np.arange(24).reshape(12, 2)
    np.testing.assert_array_equal(shards(np.split(whole, [5, 5, 6]))[key], whole[key], strict=True)


def test_shards_of_files_are_pickled_by_name():
    x = np.ones((3000, 8))
    parcel = pickle.dumps(files(x))
    assert len(parcel) < 1000
    np.testing.assert_array_equal(pickle.loads(parcel), x)


def closed():
    dataset = hdf5(np.ones((4, 5)))
    assert dataset.shape
    dataset.file.close()
    return dataset


def damaged():
    np.save("cut.npy", np.ones((400, 5)))
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:500])
    return shards(["cut.npy"])


SEQUENCES = [[1, 2], [3], [4, 5], [6]]
PADDING = "different lengths.*pad_sequences.*ragged.*buckets"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shards([np.ones((2, 5)), np.ones((2, 4))]), r"part 1 has the shape \(2, 4\)"),
        (lambda: shards([np.ones((2, 5)), np.ones((2, 5), "int8")]), "part 1 is int8.*astype"),
        (lambda: shards([]), "no parts"),
        (lambda: shards("x*.npy"), "takes a list.*glob"),
        (lambda: shards([[1, 2]]), "part 0 is a list"),
        (lambda: shards([closed()]), "part 0.*closed"),
        (damaged, r"cut\.npy\) is no whole"),
        (closed, "`x` can't be read.*closed"),
        (lambda: hdf5(1.0), "single value"),
        (lambda: SEQUENCES, PADDING),
        (lambda: [np.array(row) for row in SEQUENCES], PADDING),
        (lambda: np.array(SEQUENCES, object), PADDING),
        (lambda: pl.Series(SEQUENCES), PADDING),
        (lambda: pa.array(SEQUENCES), PADDING),
        (lambda: pa.table({"a": [[1, 2]] * 4}), r"x\['a'\]` holds lists"),
        (lambda: pl.DataFrame({"a": [1] * 4, "b": list("wxyz")}), r"mixes numbers with the text of x\['b'\]"),
        (lambda: pa.array(["a", None, "b", "c"]), "missing values"),
    ],
)
def test_bad_storage_fails_before_any_work(make, message):
    trainer = SafeTrainer(linear())
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(make(), np.ones(4), verbose=0)
    assert trainer.trace_count == 0
