"""`predict(out=...)` and `iter_predict` give what Keras's `predict` gives, and keep none of it."""

import threading
import tracemalloc

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import zarr

from safetrain import MemoryLimitError, SafeTrainer, cleanup, memory_usage
from safetrain.loop import outputs
from tests.zoo import CLASSES, FEATURES, ROWS, assert_close, classifier, data

X = data()[0].astype("float32")
SHAPE = (ROWS, CLASSES)
PLACES = {
    "array": lambda shape: np.zeros(shape),
    "memory map": lambda shape: np.lib.format.open_memmap("out.npy", "w+", "float32", shape),
    "hdf5": lambda shape: h5py.File("out.h5", "w").create_dataset("out", shape, "float32", chunks=(7, shape[1])),
    "zarr": lambda shape: zarr.open("out", mode="w", shape=shape, dtype="float32", chunks=(7, shape[1])),
}


@pytest.fixture(scope="module")
def trainer():
    return SafeTrainer(classifier())


@pytest.fixture(scope="module")
def wide():
    """It makes 16 KiB of each row."""
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(4096)])
    SafeTrainer(model).predict(X, verbose=0)
    return model


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("x", [lambda: X, lambda: ((X[at : at + 5],) for at in range(0, ROWS, 5))])
def test_out_gets_what_keras_predicts(trainer, place, x, monkeypatch):
    monkeypatch.setattr(outputs, "STACK_BYTES", 100)
    out = PLACES[place](SHAPE)
    assert trainer.predict(x(), batch_size=5, verbose=0, out=out) is out
    assert_close(out[:], trainer.model.predict(X, verbose=0))


def test_several_outputs_go_to_a_nest_and_come_in_one():
    inputs = keras.Input((FEATURES,))
    model = keras.Model(inputs, {"b": keras.layers.Dense(2)(inputs), "a": keras.layers.Dense(1)(inputs)})
    trainer, expected = SafeTrainer(model), model.predict(X, verbose=0)
    assert_close(trainer.predict(X, verbose=0, out={"a": np.zeros((ROWS, 1)), "b": np.zeros((ROWS, 2))}), expected)
    assert_close(tf.nest.map_structure(lambda *parts: np.concatenate(parts), *trainer.iter_predict(X, 5)), expected)
    with pytest.raises(ValueError, match=r"an array for each of the model's outputs.*out\['a'\]"):
        trainer.predict(X, verbose=0, out=np.zeros((ROWS, 2)))


def read_only(place):
    made = PLACES[place](SHAPE)
    if place == "hdf5":
        made.file.close()
        return h5py.File("out.h5")["out"]
    return zarr.open("out", mode="r") if place == "zarr" else np.load("out.npy", mmap_mode="r")


def closed():
    (out := PLACES["hdf5"](SHAPE)).file.close()
    return out


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.zeros((ROWS - 1, CLASSES)), r"has the shape \(43, 3\), but the predictions need \(44, 3\)"),
        (lambda: np.zeros((ROWS + 1, CLASSES)), r"need \(44, 3\)"),
        (lambda: np.zeros((ROWS, 1)), r"need \(44, 3\)"),
        (lambda: np.zeros(SHAPE, "int32"), "cut off float32"),
        (lambda: read_only("memory map"), "can't be written.*read-only"),
        (lambda: read_only("hdf5"), "can't be written.*read-only"),
        (lambda: read_only("zarr"), "can't be written.*read-only"),
        (closed, "can't be written.*closed"),
        (lambda: "out.npy", "is a str.*open_memmap"),
        (lambda: tf.zeros(SHAPE), "takes slices"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_is_written(trainer, make, message):
    out = make()
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.predict(X, batch_size=5, verbose=0, out=out)
    assert not (isinstance(out, np.ndarray) and out.any())


@pytest.mark.parametrize(("rows", "message"), [(ROWS - 1, "44 or more"), (ROWS + 1, "gave only 44")])
def test_a_stream_must_fill_out_exactly(trainer, rows, message):
    with pytest.raises(ValueError, match=message):
        trainer.predict(iter([(X[:30],), (X[30:],)]), verbose=0, out=np.zeros((rows, CLASSES)))


def test_iter_predict_yields_each_batch_as_an_array_of_its_own(trainer):
    batches = list(trainer.iter_predict(X, 8))
    assert [len(batch) for batch in batches] == [8] * 5 + [4]
    assert all(batch.flags.owndata or batch.base.size == batch.size for batch in batches)
    assert_close(np.concatenate(batches), trainer.model.predict(X, verbose=0))
    assert len(list(trainer.iter_predict(tf.data.Dataset.from_tensors(X).repeat(), steps=3))) == 3


def test_iter_predict_checks_its_arguments_at_once_and_can_be_dropped(trainer):
    with pytest.raises(ValueError, match="batch_size"):
        trainer.iter_predict(X, 0)
    threads = threading.active_count()
    next(trainer.iter_predict((X,) for _ in range(10**9)))
    assert threading.active_count() == threads
    cleanup()  # it refuses while a run is under way


class Averaging(keras.Sequential):
    def predict(self, x, **options):
        return (super().predict(x, **options) + super().predict(-x, **options)).argmax(axis=1)


def test_a_models_own_predict_decides_what_is_written_and_yielded(trainer, monkeypatch):
    monkeypatch.setattr(outputs, "_WORTH_A_FILE", 100)
    model = Averaging(trainer.model.layers)
    expected, own = model.predict(X, verbose=0), SafeTrainer(model)
    np.testing.assert_array_equal(own.predict(X, verbose=0, out=np.zeros(ROWS, "int64")), expected)
    np.testing.assert_array_equal(np.concatenate(list(own.iter_predict(X, 16))), expected)


class PassingOn(keras.Sequential):
    def predict(self, x, **options):
        return super().predict(x, **options)


@pytest.mark.parametrize("way", ["out", "own predict", "iter_predict"])
def test_a_large_output_is_never_held(wide, way):
    x, trainer = np.ones((6000, FEATURES)), SafeTrainer(PassingOn(wide.layers) if way == "own predict" else wide)
    out = PLACES["memory map"]((6000, 4096))
    tracemalloc.start()
    if way == "iter_predict":
        assert sum(map(len, trainer.iter_predict(x))) == 6000
    else:
        assert trainer.predict(x, verbose=0, out=out)[-1].any()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes / 4


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_refusal_of_a_huge_output_names_both(wide, is_stream):
    x = ((X,) for _ in range(10**4)) if is_stream else np.ones((10**5, FEATURES))
    with pytest.raises(MemoryLimitError, match=r"predict\(out=.*iter_predict") as caught:
        SafeTrainer(wide, memory_limit=memory_usage() + (100 << 20)).predict(x, verbose=0)
    assert "leak" not in str(caught.value)


def test_a_large_first_batch_is_no_reason_to_refuse(wide):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return np.ones((1 if index else 256, FEATURES), "float32")

    assert len(SafeTrainer(wide, memory_limit=memory_usage() + (200 << 20)).predict(Batches(), verbose=0)) == 455
