"""The guard acts wherever memory rises, and says where that was."""

import gc
import os
import time
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain import MemoryLimitError, SafeTrainer, memory_usage
from safetrain.errors import SafeTrainWarning
from safetrain.memory import limits
from safetrain.memory.causes import Ledger
from safetrain.memory.room import Room
from safetrain.memory.tree import ProcessTree
from tests.memory.processes import MIB
from tests.memory.test_guard import limit_with_room_for
from tests.zoo import Recorder, numbered, unseen


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    SafeTrainer(Recorder()).fit(numbered(2), verbose=0)
    monkeypatch.setattr(Ledger, "_first_start", None)


def hold(mib):
    block = np.ones(mib * MIB, "uint8")
    time.sleep(0.4)  # several readings, even on a busy machine
    return block


def stop(x, *, room=100, model=None, method="fit", **options):
    """Return the error's text, without the test's name in its paths."""
    trainer = SafeTrainer(model or Recorder(), memory_limit=limit_with_room_for(room))
    with pytest.raises(MemoryLimitError) as caught:
        getattr(trainer, method)(x, verbose=0, **options, **({"shuffle": False} if method == "fit" else {}))
    return str(caught.value).replace(os.getcwd(), "")


def pictures(count):
    return tf.data.Dataset.range(count).map(lambda row: tf.fill([16384], tf.cast(row, "float32")))


@pytest.mark.parametrize("method", ["fit", "predict"])
@pytest.mark.parametrize("ahead", [0, 2])
def test_a_shuffle_buffer_that_cant_fit_is_stopped_as_it_fills(method, ahead):
    start, dataset = limit_with_room_for(0), pictures(40_000).shuffle(30_000).batch(4)
    said = stop(dataset.prefetch(ahead) if ahead else dataset, method=method)
    assert "`shuffle` buffer is filling, and stops at 30,000 elements (1.8" in said
    assert "leak" not in said
    assert limit_with_room_for(0) < start + 300 * MIB  # far short of the buffer's 1.8 GiB


def test_a_shuffle_of_a_file_that_cant_fit_is_refused_before_it_reads():
    Path("records").write_bytes(b"")
    os.truncate("records", 2000 * MIB)
    start, records = limit_with_room_for(0), tf.data.FixedLengthRecordDataset("records", MIB)

    def sizes(buffer):
        return records.shuffle(buffer).map(lambda record: tf.cast(tf.strings.length([record]), "float32")).batch(2)

    assert "1.5 GiB" in (said := stop(sizes(1536))) and "`shuffle` buffer" in said
    assert limit_with_room_for(0) < start + 100 * MIB
    SafeTrainer(Recorder(), memory_limit=limit_with_room_for(300)).fit(sizes(8).take(2), shuffle=False, verbose=0)


def test_a_generator_that_hoards_is_stopped_and_the_fit_is_saved():
    kept = []

    def batches():
        yield from [(numbered(2),)] * 3
        while len(kept) < 100:
            kept.append(np.ones(8 * MIB, "uint8"))
            time.sleep(0.01)

    said = stop(batches())
    assert len(kept) < 30
    assert "while a batch was awaited" in said
    assert "is saved in" in said


def test_a_fit_that_is_stopped_in_an_epochs_first_wait_resumes_exactly():
    def fit(directory, greedy_in=None):
        waste = unseen(lambda epoch: [hold(50) for _ in range(8 * (epoch == greedy_in))])

        class Rows(keras.utils.PyDataset):
            epoch = 0

            def __len__(self):
                return 4

            def __getitem__(self, index):
                _ = waste(self.epoch)
                return numbered(4)[index : index + 1] + 10 * self.epoch

            def on_epoch_end(self):
                self.epoch += 1

        model = Recorder()
        trainer = SafeTrainer(model, seed=1, checkpoint_dir=directory, memory_limit=limit_with_room_for(120))
        trainer.fit(Rows(), epochs=3, verbose=0)
        return model.take()

    with pytest.raises(MemoryLimitError, match="at step 0 of epoch 2"):
        fit("run", greedy_in=2)
    assert fit("run") == fit("undisturbed")


class Plots(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        hold(400)


def draw(epoch, logs):
    hold(400)


@pytest.mark.parametrize(
    ("callback", "name"),
    [
        (Plots(), "Plots, in on_epoch_end (test_causes.py:"),
        (keras.callbacks.LambdaCallback(on_epoch_end=draw), "`draw`"),
    ],
)
def test_a_callback_that_passes_the_limit_is_named_even_if_it_gives_all_back(callback, name):
    said = stop(numbered(4), epochs=3, callbacks=[callback])
    assert f"in the callback {name}" in said
    assert "after epoch 1" in said
    assert "leak" not in said
    assert "Run it again" not in said


def test_a_callback_that_passes_it_after_the_last_step_costs_no_result():
    with pytest.warns(SafeTrainWarning, match="after the last step.*Plots"):
        SafeTrainer(Recorder(), memory_limit=limit_with_room_for(100)).fit(numbered(4), verbose=0, callbacks=[Plots()])


class Greedy(Recorder):
    """Its step keeps a MiB for each row, in a way that no graph shows."""

    def __init__(self):
        super().__init__()
        self.take_memory = lambda rows, kept=[]: kept.append(np.ones(rows * MIB, "uint8")) or time.sleep(0.03)

    def train_step(self, batch):
        tf.numpy_function(self.take_memory, [tf.shape(batch)[0]], [])
        return {}


def test_one_large_step_is_no_leak():
    said = stop(numbered(600), model=Greedy(), batch_size=200)
    assert "in one step" in said
    assert "`batch_size`" in said
    assert "leak" not in said


def test_growth_over_many_steps_is_one():
    said = stop(numbered(600), model=Greedy(), batch_size=4)
    assert "grew by" in said
    assert "batch_size" not in said
    assert "Run it again" in said


def test_a_cache_that_cant_fit_is_no_leak():
    slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(0.012))
    said = stop(pictures(4000).cache().batch(64), callbacks=[slow])
    assert "`cache` buffer is filling" in said
    assert "leak" not in said


def test_data_that_leaves_no_room_is_named():
    x = np.ones((600, memory_usage() // 600 // 4), "float32")
    said = stop(x[:, :1], model=Greedy(), batch_size=60, room=40)
    assert "The data takes" in said
    assert "mmap_mode" in said


def test_auto_counts_the_worker_processes(forked_workers, monkeypatch):
    tree, kept = ProcessTree(os.getpid()), []
    limit_with_room_for(0)  # frees what earlier tests have left
    total = tree.usage(exact=True) + 400 * MIB

    def room(used=0):
        return Room("the machine", total, max(0, total - tree.usage(exact=True)))

    class Leaky(keras.utils.PyDataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            kept.append(np.ones(4 * MIB, "uint8"))
            time.sleep(0.04)
            return numbered(2)

    monkeypatch.setattr(limits, "room", room)
    with pytest.raises(MemoryLimitError, match="worker processes of its input pipeline hold"):
        SafeTrainer(Recorder()).fit(Leaky(workers=2, use_multiprocessing=True), verbose=0)


def test_a_shuffle_buffer_goes_back_to_the_system_between_epochs():
    start, levels = limit_with_room_for(0), []
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: levels.append(memory_usage() - start))
    dataset = pictures(3000).shuffle(3000).batch(32).prefetch(2)
    SafeTrainer(Recorder(9000)).fit(dataset, epochs=3, shuffle=False, verbose=0, callbacks=[look])
    assert min(levels) < 100 * MIB  # the buffer is 190


def test_the_watch_keeps_no_predictions_alive():
    trainer = SafeTrainer(Recorder())
    gc.disable()
    try:
        result = weakref.ref(trainer.predict(numbered(64), verbose=0))
        assert result() is None
    finally:
        gc.enable()
