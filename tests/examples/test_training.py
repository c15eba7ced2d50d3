"""The examples run, and each port learns what its eager original learns."""

import gzip
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from examples import digits, fashion_mnist, feedback_buffer, numpy_loop, sparse_records
from examples.ports import dqn, gan, pinn, stateful_rnn, transformer, vae
from safetrain import SafeTrainer
from tests.zoo import assert_close, heap_mib


def slices(arrays, size):
    return [
        tuple(tf.constant(array[start : start + size]) for array in arrays) for start in range(0, len(arrays[0]), size)
    ]


PORTS = {
    "gan": (gan, {"rows": 96, "shuffle": False}, lambda: slices(gan.data(96), 32)),
    "vae": (vae, {"rows": 96, "shuffle": False}, lambda: slices(vae.data(96), 32)),
    "stateful rnn": (stateful_rnn, {"rows": 24}, lambda: slices(stateful_rnn.data(24), 8)),
    "transformer": (transformer, {"steps": 6}, lambda: itertools.islice(transformer.batches(), 6)),
    "pinn": (pinn, {"steps": 6}, lambda: [()] * 6),
}


@pytest.mark.parametrize("name", PORTS)
def test_a_port_reaches_the_weights_of_its_eager_original(name):
    port, options, batches = PORTS[name]
    original, train_step, *_ = port.build()
    for batch in batches():
        train_step(*batch)
    keras.utils.set_random_seed(0)
    assert_close(port.main(epochs=1, **options).get_weights(), original.get_weights())


@pytest.mark.slow
def test_dqn_reaches_the_weights_of_its_eager_original_on_a_few_traces():
    agent = dqn.main(steps=12)
    keras.utils.set_random_seed(0)
    tf.config.run_functions_eagerly(True)
    try:
        original = dqn.main(steps=12)
    finally:
        tf.config.run_functions_eagerly(False)
    assert_close(agent.values.get_weights(), original.values.get_weights())
    assert (agent.act.trace_count, agent.learn.trace_count, original.act.trace_count) == (2, 3, 0)


@pytest.mark.slow
def test_the_numpy_loop_learns_from_a_memory_map_what_the_eager_loop_learns(tmp_path):
    x, y = numpy_loop.write_data(tmp_path / "x.npy", 48)
    original, train_step = numpy_loop.build()
    for batch in slices((x, y), 16):
        train_step(*batch)
    keras.utils.set_random_seed(0)
    model, train_step = numpy_loop.build()
    SafeTrainer(model, train_step=train_step).fit(x, y, batch_size=16, shuffle=False, verbose=0)
    assert_close(model.get_weights(), original.get_weights(), 1e-3)
    assert numpy_loop.main(rows=4096, epochs=6, batch_size=256) > 0.8


def test_sparse_records_train_a_dense_layer():
    assert sparse_records.main(records=512, epochs=4) > 0.9


def test_the_feedback_buffer_learns_with_the_users_callbacks():
    before = heap_mib()
    model, history = feedback_buffer.main(sequences=40, epochs=2)
    assert heap_mib() - before < 100  # compiling on each step, as model.fit does, keeps several times that
    assert "call" not in vars(model)
    assert 0 < history.history["loss"][1] < history.history["loss"][0] / 2
    assert not model.feedback.read().numpy().any()


def test_digits_shows_the_bar_the_accuracy_the_plan_and_the_memory(capsys):
    assert digits.main(epochs=8) > 0.9
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("━━━", "Test accuracy", "Plan: Steps run", "Memory:"))


def test_fashion_mnist_reads_the_original_files_and_trains_both_ways(tmp_path):
    labels = np.arange(128, dtype="uint8") % 2
    for part in ("train", "t10k"):
        images = np.repeat(255 * labels, 28 * 28).tobytes()
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    results = fashion_mnist.main(tmp_path, epochs=3, batch_size=8)
    assert [accuracy for _, accuracy in results.values()] == [1, 1]
