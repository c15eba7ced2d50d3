"""Nothing is left behind, however a run ends, and memory stays flat while it lasts."""

import contextlib
import gc
import os
import signal
import statistics
import threading
import weakref

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from safetrain import SafeTrainer
from safetrain._private import handles
from safetrain.data import layout
from safetrain.memory import live_heap
from safetrain.testing import assert_no_leak
from tests.zoo import data, heap_mib, linear

X, Y = data(1200)


def fail(*_):
    raise RuntimeError("a callback failed")


def press_ctrl_c(*_):
    os.kill(os.getpid(), signal.SIGINT)


ENDINGS = {
    "returns": (lambda *_: None, ()),
    "raises": (fail, RuntimeError),
    "Ctrl-C": (press_ctrl_c, KeyboardInterrupt),
}


class Pages(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__(workers=2)
        self.x = x

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return self.x[:4], Y[:4]


SOURCES = {
    "arrays": lambda x: {"x": x, "y": Y, "batch_size": 1, "validation_split": 0.5},
    "generator": lambda x: {"x": ((x[:4], Y[:4]) for _ in range(9999)), "steps_per_epoch": 300},
    "PyDataset": lambda x: {"x": Pages(x)},
}


@pytest.fixture(autouse=True)
def _stacks_so_small_that_arrays_need_a_pipeline(monkeypatch):
    monkeypatch.setattr(layout, "STACK_BATCHES", 64)


@pytest.fixture(scope="module")
def trainer():
    return SafeTrainer(linear(), jit=False)


def pipeline_threads():
    names = []
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.id}/comm") as name:
            names.append(name.read())
    return sum("data" in name for name in names)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("ending", ENDINGS)
def test_fit_leaves_no_thread_iterator_or_array_and_can_be_called_again(trainer, source, ending):
    gc.collect()
    x, (hook, error) = X.copy(), ENDINGS[ending]
    alive, threads, native = weakref.ref(x), set(threading.enumerate()), pipeline_threads()
    at_step_9 = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: step == 9 and hook())
    with pytest.raises(error) if error else contextlib.nullcontext():
        trainer.fit(**SOURCES[source](x), shuffle=False, callbacks=[at_step_9], verbose=0)
    assert set(threading.enumerate()) <= threads and pipeline_threads() <= native
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    del x
    gc.collect()
    assert alive() is None
    assert trainer.fit(X[:8], Y[:8], batch_size=4, verbose=0).epoch == [0]


def test_ctrl_c_waits_for_the_step_and_a_second_one_does_not(trainer):
    for presses in (1, 2):
        reached = []

        def hook(step, logs, presses=presses, reached=reached):
            for _ in range(presses):
                press_ctrl_c()
            reached.append(step)

        with pytest.raises(KeyboardInterrupt):
            trainer.fit(
                X, Y, batch_size=4, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=hook)], verbose=0
            )
        assert reached == ([0] if presses == 1 else [])


def test_fit_works_outside_the_main_thread(trainer):
    histories = []
    thread = threading.Thread(target=lambda: histories.append(trainer.fit(X, Y, batch_size=4, verbose=0)))
    thread.start()
    thread.join()
    assert histories[0].epoch == [0]


def counters():
    # TensorFlow also registers one function for each kind of eager op, whichever test uses it first.
    graphs = [name for name in context.context().list_function_names() if not name.startswith("__wrapped__")]
    return len(graphs), len(ops._gradient_registry.list())


def test_close_frees_the_graphs_where_keras_keeps_them():
    model = linear()
    gc.collect()
    before = counters()
    with SafeTrainer(model) as trainer:
        trainer.fit(X, Y, validation_split=0.5, verbose=0)
        trainer.predict(X, verbose=0)
        assert counters()[0] > before[0]
    assert counters() == before
    model.fit(X[:4], Y[:4], verbose=0)
    assert all(now > then for now, then in zip(counters(), before))


def test_a_new_trainer_for_each_call_frees_the_last_ones_graphs():
    model, counts = linear(), []
    gc.disable()
    try:
        for _ in range(3):
            SafeTrainer(model).fit(X[:8], Y[:8], batch_size=4, verbose=0)
            counts.append(counters())
    finally:
        gc.enable()
    assert counts[2] <= counts[0]


@pytest.mark.skipif(live_heap() is None, reason="needs malloc's statistics")
def test_the_live_heap_is_flat_over_epochs_and_a_leaking_callback_shows(trainer):
    def mib_an_epoch(kept):
        heap = []

        def record(epoch, logs):
            kept(np.ones(1 << 15))  # 0.25 MiB
            heap.append(heap_mib())

        hook = keras.callbacks.LambdaCallback(on_epoch_end=record)
        trainer.fit(X, Y, batch_size=2, epochs=40, validation_split=0.5, callbacks=[hook], verbose=0)
        return statistics.linear_regression(range(30), heap[10:]).slope

    assert mib_an_epoch(lambda _: None) < 0.05 < 0.2 < mib_an_epoch([].append)


LEAKING_UNDER_KERAS = {
    "saves the model": lambda: keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True),
    "converts new numbers": lambda: keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: [tf.constant(epoch + share / 200) for share in range(200)]
    ),
}


@pytest.mark.skipif(live_heap() is None, reason="needs malloc's statistics")
@pytest.mark.parametrize("callback", LEAKING_UNDER_KERAS)
def test_a_callback_is_flat_that_leaks_under_keras(callback):
    def mib_an_epoch(owner):
        keras.utils.clear_session(free_memory=False)  # forgets what saving has cached
        heap = []
        record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: heap.append(heap_mib()))
        owner(linear()).fit(X[:4], Y[:4], epochs=30, callbacks=[LEAKING_UNDER_KERAS[callback](), record], verbose=0)
        return statistics.median(np.diff(heap[10:]))

    assert mib_an_epoch(SafeTrainer) < 0.02
    if mib_an_epoch(lambda model: model) < 0.04:
        pytest.skip("model.fit no longer leaks here, so the cure for it can go")


@pytest.mark.skipif(live_heap() is None, reason="needs malloc's statistics")
def test_compiling_again_and_again_is_flat_and_grows_if_each_slot_has_its_own_kernel(monkeypatch):
    """The cure is handles.sharing_kernels."""
    model = keras.Sequential([keras.Input(X.shape[1:]), *(keras.layers.Dense(2) for _ in range(4))])
    trainer = SafeTrainer(model)

    def mib_a_round():
        heap = []
        for _ in range(6):
            model.compile(keras.optimizers.Adam(name=None), "mse")  # numbered, which in Keras 3.12 isn't the default
            trainer.fit(X[:4], np.ones((4, 2)), verbose=0)
            heap.append(heap_mib())
        return statistics.median(np.diff(heap[1:]))

    flat = mib_a_round()
    assert model.optimizer.variables[-1].value.name.startswith(f"{model.optimizer.name}/")
    monkeypatch.setattr(handles, "sharing_kernels", contextlib.nullcontext)
    assert flat < 0.12 < 0.25 < mib_a_round()


def test_repeated_calls_do_not_leak_and_keeping_their_results_does(trainer):
    def round_():
        trainer.fit(X, Y, batch_size=4, verbose=0)
        trainer.evaluate(tf.data.Dataset.from_tensor_slices((X, Y)).batch(100), verbose=0)
        return np.repeat(trainer.predict(X, batch_size=4, verbose=0), 500)

    assert_no_leak(round_)
    kept = []
    with pytest.raises(AssertionError):
        assert_no_leak(lambda: kept.append(round_()))
