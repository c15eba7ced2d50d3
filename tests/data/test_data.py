import gc
import itertools
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import SafeTrainer, safe_dataset
from safetrain.data import layout
from safetrain.data.buffers import Buffers
from safetrain.data.inputs import Batching, data_of, open_feed
from safetrain.errors import SafeTrainWarning
from tests.zoo import Recorder, heap_mib, numbered


def epoch_rows(feed, block):
    feed.begin_epoch()
    rows = []
    while chunk := feed.take(block):
        rows += [int(row) for index in range(chunk.start, chunk.stop) for row in chunk.batch(index)[0][:, 0].numpy()]
    feed.end_epoch()
    return rows


@settings(max_examples=40)
@given(
    rows=st.integers(1, 90),
    batch_size=st.integers(1, 30),
    capacity=st.integers(1, 9),
    block=st.integers(1, 12),
    shuffle=st.sampled_from([False, True, "batch"]),
)
def test_any_rows_batch_size_and_block_size_visit_each_row_once_an_epoch(rows, batch_size, capacity, block, shuffle):
    def epochs(block):
        with open_feed(data_of(numbered(rows)), Batching(batch_size, training=True, shuffle=shuffle, seed=3)) as feed:
            return [epoch_rows(feed, block) for _ in range(2)]

    whole = epochs(1000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "STACK_BATCHES", capacity)
        assert epochs(block) == whole
    assert [sorted(epoch) for epoch in whole] == [list(range(rows))] * 2
    if shuffle is not True:
        assert [row // batch_size for row in whole[0]] == [row // batch_size for row in range(rows)]


def test_each_epoch_has_a_new_order_that_the_seed_and_the_epoch_fix():
    def orders(trainer, **options):
        trainer.fit(numbered(64), batch_size=8, verbose=0, **options)
        seen = trainer.model.take()
        return [seen[start : start + 64] for start in range(0, len(seen), 64)]

    seeded, unseeded = SafeTrainer(Recorder(), seed=5), SafeTrainer(Recorder())
    first, second = orders(seeded, epochs=2)
    assert first != second
    assert orders(seeded, initial_epoch=1, epochs=2) == [second]

    keras.utils.set_random_seed(1)
    drawn = orders(unseeded)
    assert orders(unseeded) != drawn
    keras.utils.set_random_seed(1)
    assert orders(unseeded) == drawn


@pytest.mark.parametrize("kind", ["arrays", "dataset", "unknown length"])
def test_steps_per_epoch_runs_one_iterator_on_across_epochs(kind):
    x = numbered(5)
    dataset = tf.data.Dataset.from_tensor_slices(x).batch(1)
    given = {"arrays": x, "dataset": dataset, "unknown length": dataset.filter(lambda _: True)}[kind]
    trainer, epochs = SafeTrainer(Recorder()), []
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: epochs.append(trainer.model.take()))
    common = {"batch_size": 1, "shuffle": False, "verbose": 0, "callbacks": [record]}
    with pytest.warns(SafeTrainWarning, match="ran out of data"):
        trainer.fit(given, epochs=3, steps_per_epoch=3, **common)
    trainer.fit(given, epochs=2, steps_per_epoch=5, **common)  # an exact fit restarts silently
    assert epochs == [[0, 1, 2], [3, 4], [0, 1, 2], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]]


def test_drop_remainder_drops_other_rows_each_epoch():
    trainer = SafeTrainer(Recorder(), seed=0)
    trainer.fit(numbered(11), batch_size=4, epochs=6, drop_remainder=True, verbose=0)
    seen = trainer.model.take()
    assert (len(seen), set(seen), trainer.trace_count) == (48, set(range(11)), 1)


def test_a_generator_is_not_read_past_an_epochs_end_and_may_refill_one_buffer():
    state = {"epoch": 0}

    def batches():
        buffer = np.zeros((1, 1), "float32")
        for step in itertools.count():
            buffer[:] = 100 * state["epoch"] + step
            yield (buffer,)

    tell = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: state.update(epoch=epoch + 1))
    model = Recorder()
    SafeTrainer(model).fit(batches(), steps_per_epoch=3, epochs=2, shuffle=False, callbacks=[tell], verbose=0)
    assert model.take() == [0, 1, 2, 103, 104, 105]


def test_a_spent_generator_ends_training_rather_than_logging_empty_epochs():
    model = Recorder()
    with pytest.warns(SafeTrainWarning, match="training stops"):
        history = SafeTrainer(model).fit(((numbered(2),) for _ in range(3)), epochs=4, shuffle=False, verbose=0)
    assert (history.epoch, len(model.take())) == ([0], 6)


def test_a_generators_error_keeps_its_type_and_comes_after_the_batches_before_it():
    def batches():
        yield from [(numbered(1),)] * 5
        raise KeyError("shard 7")

    model = Recorder()
    with pytest.raises(KeyError, match="shard 7"):
        SafeTrainer(model).fit(batches(), shuffle=False, verbose=0)
    assert len(model.take()) == 5


class Numbered(keras.utils.PyDataset):
    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches, self.offset, self.hooks = batches, 0, []

    @property
    def num_batches(self):
        return self.batches

    def __getitem__(self, index):
        return np.full((1, 1), index + self.offset, "float32")

    def on_epoch_begin(self):
        self.hooks.append("begin")

    def on_epoch_end(self):
        self.hooks.append("end")
        self.offset += 100


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "options", [{}, {"workers": 3, "max_queue_size": 2}, {"workers": 2, "use_multiprocessing": True}]
)
def test_a_pydataset_gets_its_hooks_and_its_workers_see_their_effect(options):
    trainer, finite = SafeTrainer(Recorder(), seed=0), Numbered(8, **options)
    trainer.fit(finite, epochs=2, verbose=0)
    seen = trainer.model.take()
    assert finite.hooks == ["end", "begin", "end", "begin", "end"]
    assert sorted(seen) == [*range(100, 108), *range(200, 208)] != seen
    trainer.fit(Numbered(None, **options), epochs=2, steps_per_epoch=2, shuffle=False, verbose=0)
    assert trainer.model.take() == [100, 101, 202, 203]


def test_a_dataset_may_have_any_structure_for_an_overridden_step():
    class Fourth(Recorder):
        def train_step(self, batch):
            return super().train_step(batch[3])

    model = Fourth()
    SafeTrainer(model).fit(tf.data.Dataset.from_tensors((0, 0, 0, numbered(2))), shuffle=False, verbose=0)
    assert model.take() == [0, 1]


def test_a_data_loader_is_known_by_its_class_name_and_iterated_afresh():
    methods = {
        "__module__": "torch.utils.data",
        "__iter__": lambda _: iter([[numbered(2)]] * 3),
        "__len__": lambda _: 3,
    }
    model = Recorder()
    history = SafeTrainer(model).fit(type("DataLoader", (), methods)(), epochs=2, shuffle=False, verbose=0)
    assert (history.params["steps"], model.take()) == (3, [0, 1] * 6)


CLEAN = np.random.default_rng(0).integers(0, 200, (23, 4)).astype("float64")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def mapped(array):
    np.save("x.npy", array)
    return np.load("x.npy", mmap_mode="r")


AWKWARD = {
    "reversed": lambda: CLEAN[::-1].copy()[::-1],
    "strided": lambda: np.repeat(CLEAN, 2, axis=1)[:, ::2],
    "Fortran": lambda: np.asfortranarray(CLEAN),
    "read-only": lambda: read_only(CLEAN),
    "big-endian": lambda: CLEAN.astype(">i4"),
    "uint8": lambda: CLEAN.astype("uint8"),
    "float16": lambda: CLEAN.astype("float16"),
    "memory map": lambda: mapped(CLEAN),
    "shuffled index": lambda: pd.DataFrame(CLEAN, index=np.random.default_rng(0).permutation(23)),
    "mixed columns": lambda: pd.DataFrame(CLEAN).astype({0: "int16", 1: "Int64", 2: "float32"}),
    "variable": lambda: tf.Variable(CLEAN),
}


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("shuffle", [False, True])
def test_awkward_arrays_give_the_batches_of_a_clean_one(kind, shuffle):
    def batches(x):
        return np.concatenate(list(safe_dataset(x, batch_size=5, shuffle=shuffle, seed=1).as_numpy_iterator()))

    np.testing.assert_array_equal(batches(AWKWARD[kind]()), batches(CLEAN))


def test_safe_dataset_has_a_length_a_spec_and_a_new_order_each_time():
    def make(**options):
        return safe_dataset({"x": numbered(10).astype("float64")}, np.arange(10), batch_size=4, **options)

    def order(dataset):
        return [int(label) for x, y in dataset for row, label in zip(x["x"], y) if int(row[0]) == label]

    dataset = make(shuffle=True, seed=3)
    assert dataset.element_spec == ({"x": tf.TensorSpec((None, 1))}, tf.TensorSpec((None,), tf.int64))
    assert make(drop_remainder=True).element_spec[1].shape == (4,)
    assert (len(dataset), len(make(drop_remainder=True))) == (3, 2)
    first, second = order(dataset), order(dataset)
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert order(make(shuffle=True, seed=3).repeat(2)) == first + second


def test_large_batches_that_are_kept_are_never_overwritten():
    x = np.arange(12, dtype="float32").repeat(1 << 18).reshape(12, -1)  # a MiB a row
    kept = [batch for number, batch in enumerate(safe_dataset(x, batch_size=1).repeat(2)) if number % 3 == 0]
    assert [np.unique(batch).tolist() for batch in kept] == [[0], [3], [6], [9]] * 2


def test_safe_dataset_gathers_sparse_ragged_and_text():
    dense = np.array([[0, 1.5], [0, 0], [2, 3]])
    ragged = tf.ragged.constant([[[1], [2, 3]], [], [[4]]])
    x = (scipy.sparse.csr_matrix(dense), ragged, np.array(["a", "é", ""]), None)
    dataset = safe_dataset(x, np.arange(3), batch_size=3, shuffle=True, seed=1)
    (sparse, nested, text, nothing), rows = next(iter(dataset))
    assert sparse.shape == (3, 2) and nothing is None
    np.testing.assert_array_equal(tf.sparse.to_dense(sparse), dense[rows])
    assert nested.to_list() == tf.gather(ragged, rows).to_list()
    assert [word.decode() for word in text.numpy()] == x[2][rows].tolist()


def test_safe_dataset_keeps_its_arrays_as_long_as_it_is_used_and_no_longer():
    x = numbered(6)
    alive, iterator = weakref.ref(x), iter(safe_dataset(x, batch_size=2).map(tf.identity).repeat())
    del x
    gc.collect()
    assert len(list(itertools.islice(iterator, 20))) == 20
    del iterator
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, lambda x: pd.DataFrame(x).astype({0: "int32"})])
def test_fit_makes_no_copy_of_the_data_where_keras_does(wrap):
    x, y = wrap(np.ones((50_000, 500))), np.ones(50_000)  # 190 MiB
    model = keras.Sequential([keras.Input((500,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def extra_mib(owner):
        readings = []
        record = keras.callbacks.LambdaCallback(on_test_end=lambda _: readings.append(heap_mib()))
        owner.fit(x[:512], y[:512], batch_size=256, validation_split=0.5, callbacks=[record], verbose=0)
        gc.collect()
        before = heap_mib()
        owner.fit(x, y, batch_size=256, validation_split=0.488, callbacks=[record], verbose=0)
        return readings[-1] - before

    assert extra_mib(SafeTrainer(model)) < 80
    if wrap is np.asarray:
        assert extra_mib(model) > 90


def test_a_batch_never_shares_memory_with_the_users_frame():
    aligned = Buffers().empty((16, 1), np.dtype("float32"))
    aligned[:] = 1
    kept = tf.Variable(tf.zeros((16, 1)))
    trainer = SafeTrainer(train_step=lambda x: kept.assign(x[:])[0, 0])
    trainer.fit(pd.DataFrame(aligned, copy=False), batch_size=16, shuffle=False, verbose=0)
    aligned[:] = 7
    assert (kept.numpy() == 1).all()
