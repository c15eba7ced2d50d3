"""What differs on a GPU, under a stand-in: a device is listed, and Keras compiles with XLA by default."""

import importlib
import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer
from safetrain._private import graphs
from safetrain.runs import payload
from safetrain.tracing import programs
from safetrain.tracing.devices import Device
from safetrain.tracing.shared_programs import SharedProgram
from tests.trainer import test_parity
from tests.zoo import assert_close, classifier, data, twins

X, Y = data(640)
X = X.astype("float32")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    real = tf.config.list_logical_devices
    listed = [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: listed if kind == "GPU" else real(kind))


@pytest.fixture
def handed(monkeypatch):
    """The bytes of the arguments of every call of a step or a program."""
    sizes = []

    def counting(call):
        def counted(function, tensors, *captured):
            if tf.executing_eagerly():
                sizes.append(sum(each.shape.num_elements() * each.dtype.size for each in tensors))
            return call(function, tensors, *captured)

        return counted

    monkeypatch.setattr(graphs, "call_flat", counting(graphs.call_flat))
    monkeypatch.setattr(SharedProgram, "__call__", counting(SharedProgram.__call__))
    return sizes


def compiled_rows():
    """Each model of the parity table once, and the plain one on each kind of input. An LSTM would ask for cuDNN."""
    rows = [row[:2] for row in test_parity.TABLE if not hasattr(row, "marks")]
    once = {(model, given if model == "plain" else None): (model, given) for model, given in rows}
    return [row for row in once.values() if row[0] not in ("sparse", "ragged", "run_eagerly", "lstm")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(("model", "given"), compiled_rows())
def test_the_parity_table(model, given):
    results = []
    for wrap, trained in zip((SafeTrainer, lambda model: model), twins(test_parity.MODELS[model])):
        trained.jit_compile = model != "text"  # as Keras chooses
        arguments = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0, **test_parity.INPUTS[given]()}
        results.append((wrap(trained).fit(**arguments).history, trained.get_weights()))
    assert_close(*results, 2e-3 if model == "mixed precision" else 1e-4)


class NeedsAConstant(keras.Model):
    def __init__(self, use):
        super().__init__()
        self.dense, self.use, self.k = layers.Dense(1), use, tf.Variable(2, trainable=False, dtype="int32")

    def call(self, inputs):
        return self.dense(inputs[0]) + tf.reduce_sum(self.use(*inputs, self.k), 1, keepdims=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, ids, k: tf.sequence_mask(ids, dtype="float32"),
        lambda x, ids, k: tf.one_hot(ids, tf.reduce_max(ids) + 1),
        lambda x, ids, k: tf.math.top_k(x, k).values,
    ],
)
def test_a_step_that_compiles_only_alone_runs_one_a_call(use):
    ours, theirs = twins(lambda: NeedsAConstant(use))
    for model, wrap in ((ours, SafeTrainer), (theirs, lambda model: model)):
        model.dense.build((None, 5))
        model.dense.set_weights([np.ones((5, 1)), np.zeros(1)])
        model.compile("sgd", "mse", jit_compile=True)
        wrap(model).fit((X[:96], np.arange(96, dtype="int32") % 4 + 1), Y[:96], shuffle=False, verbose=0)
    assert_close((ours.history.history, ours.dense.kernel), (theirs.history.history, theirs.dense.kernel))


def test_varying_lengths_hand_over_no_more_than_the_data(handed):
    batches = [(np.ones((8, length, 5), "float32"), Y[:8]) for length in (20, 30, 40)] * 10
    model = keras.Sequential([keras.Input((None, 5)), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    SafeTrainer(model).fit(iter(batches), steps_per_epoch=30, shuffle=False, verbose=0)
    assert 1 <= sum(handed) / sum(x.nbytes + y.nbytes for x, y in batches) < 1.05


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_batch_hook_hands_over_no_more_than_the_data(handed, jit_compile):
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)
    trainer = SafeTrainer(classifier(jit_compile=jit_compile))
    trainer.fit(X, Y, 8, verbose=0, callbacks=[hook])
    trainer.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), shuffle=False, verbose=0, callbacks=[hook])
    assert 2 <= sum(handed) / (X.nbytes + Y.nbytes) < 2.1
    trainer.fit(X, Y, 8, verbose=0)
    assert len(handed) < 160 + 40  # without the hook there are blocks again


def test_a_short_stack_is_padded_on_the_device(monkeypatch):
    monkeypatch.setattr(programs, "padded", None)
    assert SafeTrainer(classifier(jit_compile=True)).fit(X, Y, 8, verbose=0).epoch == [0]


def test_a_device_scope_is_honoured(monkeypatch):
    places, adopt = set(), graphs.adopt
    monkeypatch.setattr(graphs, "adopt", lambda *given: places.add(graphs.requested_device()) or adopt(*given))
    with tf.device("CPU:0"):
        assert not Device.current().is_gpu
        batches = itertools.cycle([(X[:8], Y[:8]), (X[:4], Y[:4])])
        SafeTrainer(classifier()).fit(batches, steps_per_epoch=9, shuffle=False, verbose=0)
    assert Device.current().is_gpu and len(places) == 1 and places.pop().endswith("CPU:0")


def plan_of_a_step_function(steps):
    weight, optimizer = tf.Variable(tf.ones((300, 300))), keras.optimizers.SGD()
    trainer = SafeTrainer(train_step=lambda: optimizer.apply([tf.tanh(weight)], [weight]) and None)
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(stop.model, "stop_training", True))
    trainer.fit(steps_per_epoch=2, epochs=steps // 2, verbose=0, callbacks=[stop])
    return trainer.plan


def test_auto_waits_for_a_long_run_and_yields_to_op_determinism():
    assert [plan_of_a_step_function(steps).mode for steps in (2_900, 100_000)] == ["graph", "xla"]
    tf.config.experimental.enable_op_determinism()
    try:
        assert "op determinism" in plan_of_a_step_function(100_000).reason
    finally:
        importlib.import_module("tensorflow.python.framework.config").disable_op_determinism()


def test_auto_falls_back_when_xla_runs_out_of_memory(monkeypatch):
    call = programs.Program.__call__

    def failing(program, chunk):
        if program.xla:
            raise tf.errors.ResourceExhaustedError(None, None, "out of memory while tuning")
        return call(program, chunk)

    monkeypatch.setattr(programs.Program, "__call__", failing)
    assert "ResourceExhaustedError" in plan_of_a_step_function(100_000).reason


def test_a_payload_lets_gpu_memory_grow_before_it_starts_the_runtime(monkeypatch):
    grown = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: ["a GPU"])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda gpu, grows: grown.append(gpu))
    payload.unpack(payload.pack([X, tf.float32, layers.Dense])[0])
    assert not grown
    for value in (tf.ones(2), tf.Variable(1.0)):
        payload.unpack(payload.pack([value])[0])
    assert grown == ["a GPU"] * 2


@pytest.mark.slow
def test_the_script_for_a_gpu_passes_here(monkeypatch, capsys):
    monkeypatch.undo()
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    script = importlib.import_module("check_gpu")
    untimed = [check for check in script.CHECKS if check is not script.it_is_no_slower_than_fit]
    assert importlib.import_module("checks").run(untimed) == 0, capsys.readouterr().out


TABLE = np.arange(1, 25, dtype="float32").reshape(2, 3, 4)


@pytest.mark.parametrize(
    "read",
    [
        lambda table, ids: tf.gather(table, ids),
        lambda table, ids: tf.gather(table + 0, ids, axis=-2),
        lambda table, ids: tf.gather(table + 0, ids, axis=2, batch_dims=1),
        lambda table, ids: tf.gather_nd(table + 0, ids[..., None]),
    ],
)
def test_an_index_out_of_range_reads_zeros_under_xla_as_a_gpus_kernels_do(read):
    table, ids = tf.Variable(TABLE), np.array([[0, 9], [-1, 1]], "int32")
    low, high = (read(tf.constant(TABLE), np.where(np.isin(ids, [0, 1]), ids, instead)) for instead in (0, 1))
    result = tf.Variable(low)
    trainer = SafeTrainer(train_step=lambda ids: tf.reduce_sum(result.assign(read(table, ids))), jit=True)
    trainer.train_on_batch(ids)
    np.testing.assert_array_equal(result, np.where(low == high, low, 0))
