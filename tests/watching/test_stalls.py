"""A stall is named once, with its line; slow work isn't; and a signal ends the wait. The thresholds are scaled down."""

import inspect
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import safetrain
from safetrain import SafeTrainer
from safetrain.watching import stalls
from safetrain.watching.progress import Progress
from tests.fallback.programs import untraceable
from tests.zoo import assert_identical, data, linear, unseen

X, Y = data(8)
QUIET = {"verbose": 0, "shuffle": False}


@pytest.fixture(autouse=True)
def said(monkeypatch):
    """The messages so far."""
    scaled = {"_LEAST_SECONDS": 0.5, "_SECONDS_BETWEEN_LOOKS": 0.02, "_SECONDS_BEFORE_CPU_COUNTS": 0.1}
    for name, value in {**scaled, "_TIMES_FOR_A_FIRST": 200, "_MOST_GRACE": 0.3, "tell": (said := []).append}.items():
        monkeypatch.setattr(stalls, name, value)
    return said


def wait_for(said):
    deadline = time.monotonic() + 15
    while not any(WAITING in each for each in said) and time.monotonic() < deadline:
        time.sleep(0.2)  # this line is named


WAITING = f"test_stalls.py:{inspect.getsourcelines(wait_for)[1] + 3} (`time.sleep(0.2)"


def batches(at, wait):
    for number in range(6):
        if number == at:
            wait()
        yield X, Y


def pipeline(at, wait):
    signature = (tf.TensorSpec(X.shape), tf.TensorSpec(Y.shape))
    return tf.data.Dataset.from_generator(lambda: batches(at, wait), output_signature=signature)


@pytest.mark.parametrize("make", [batches, pipeline])
def test_a_stalled_input_is_named_once_with_its_line(said, make):
    SafeTrainer(linear()).fit(make(5, lambda: (wait_for(said), time.sleep(0.3))), **QUIET)
    [message] = [each for each in said if WAITING in each]  # at this scale, a busy machine may cause a stall of its own
    assert "waiting for its next batch, at " in message


@pytest.mark.parametrize("in_keras", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stalled_callback_is_named_with_its_line(said, in_keras):
    hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch and wait_for(said))
    with safetrain.patch(), untraceable() if in_keras else safetrain.patch():
        linear().fit(X, Y, epochs=2, callbacks=[hook], **QUIET)
    assert any("waiting for a callback, at " in each and WAITING in each for each in said)


def test_a_stalled_round_is_named_and_a_signal_ends_it(said):
    def loop(stalls_in):
        weight = tf.Variable(0.0)
        for number in safetrain.Checkpoint("run", track=[weight]).range(4):
            weight.assign_add(1.0)
            if number == stalls_in:
                wait_for(said)
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(15)
                pytest.fail("nothing has ended the wait")
        return float(weight)

    handled = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: handled.set())
    try:
        with pytest.raises(SystemExit) as ended:
            loop(stalls_in=2)
        assert handled.wait(15) and ended.value.code == 128 + signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, before)
    assert any(each.startswith("no round has ended") and WAITING in each for each in said)
    assert loop(stalls_in=None) == 4


def test_a_slow_first_batch_a_long_trace_and_a_steady_slow_input_are_no_stall(said):
    class Slow(keras.layers.Layer):
        def call(self, x):
            time.sleep(0.4)
            return x

    (model := keras.Sequential([keras.Input((5,)), Slow(), Slow(), keras.layers.Dense(1)])).compile("sgd", "mse")
    SafeTrainer(model).fit(batches(0, lambda: time.sleep(1)), **QUIET)
    assert said == []


def test_work_that_keeps_the_watcher_from_looking_is_no_stall(said, monkeypatch):
    watcher = stalls.Stalls(Progress(epochs=1))
    wait = stalls._Wait(pulse=0, kind="step", sort=0, is_first=False, began=time.monotonic() - 60)
    monkeypatch.setattr(watcher, "_present_wait", lambda: wait)
    monkeypatch.setattr(stalls.waits, "cpu_seconds", lambda: 1.0)
    watcher._look()
    assert said == []
    time.sleep(0.2)
    watcher._look()
    assert len(said) == 1  # now that it has been seen to stand idle


@pytest.mark.slow
def test_an_endless_validation_is_named(said):
    endless = itertools.takewhile(lambda _: not said, itertools.repeat((X, Y)))
    SafeTrainer(linear()).fit(X, Y, validation_data=(each for each in endless), **QUIET)
    assert "pass `validation_steps` at " in said[0] and "test_stalls.py" in said[0]


@pytest.mark.slow
def test_a_dead_worker_is_named(said):
    def wait_for_a_worker():
        (worker := multiprocessing.get_context("fork").Process(target=os._exit, args=(1,))).start()
        wait_for(said)
        worker.join()

    SafeTrainer(linear()).fit(batches(5, wait_for_a_worker), **QUIET)
    assert "a worker process that has died" in said[0]


FORKS = """
import multiprocessing, sys, keras, numpy as np, safetrain
from safetrain.watching import stalls
stalls._LEAST_SECONDS = 2
model = keras.Sequential([keras.Input((500,)), keras.layers.Dense(500), keras.layers.Dense(1)])
model.compile("sgd", "mse")
def fit():
    model.fit(np.ones((640, 500)), np.ones(640), verbose=0)
with safetrain.patch():
    fit()
    (child := multiprocessing.get_context("fork").Process(target=fit)).start()
    sys.stdin.read()
    child.kill()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only there is fork in common use.")
def test_tensorflow_after_a_fork_is_named():
    Path("train.py").write_text(FORKS)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "train.py"], env=environment, **pipes) as job:
        (giving_up := threading.Timer(90, job.stdin.close)).start()
        message = next((line for line in job.stderr if "no step has ended" in line), "")
        giving_up.cancel()
        job.stdin.close()
        job.stderr.read()
    assert "forked after its first use" in message and "train.py:8" in message


class Batches(keras.utils.PyDataset):
    def __init__(self, wait):
        super().__init__()
        self.wait = wait

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.wait(index)
        return X + index, Y


PLACES = [pytest.param(each, marks=pytest.mark.slow) for each in ("training", "validation", "a batch's hook")]


@pytest.mark.parametrize("where", ["an epoch's hook", *PLACES])
def test_a_signal_ends_the_wait_and_the_saved_run_resumes_exactly(where):
    released, is_armed = threading.Event(), [False]

    def stall(place, index, logs=None):
        if place == where and index == (4 if place != "an epoch's hook" else 0) and is_armed[0]:
            is_armed[0] = False
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGTERM)
            assert released.wait(15), "nothing has ended the wait"

    def fit(directory):
        keras.utils.set_random_seed(0)
        hooks = {
            "on_epoch_end": unseen(stall, "an epoch's hook"),
            "on_train_batch_end": unseen(stall, "a batch's hook"),
        }
        training, held_out = (Batches(unseen(stall, each)) for each in ("training", "validation"))
        trainer = SafeTrainer(model := linear(), checkpoint_dir=directory)
        callbacks = [keras.callbacks.LambdaCallback(**hooks)]
        history = trainer.fit(training, validation_data=held_out, epochs=2, callbacks=callbacks, **QUIET).history
        return history, model.get_weights()

    is_armed[0] = True
    with pytest.raises(SystemExit):
        fit("run")
    released.set()
    assert list(Path("run").glob("*.npz"))
    assert_identical(fit("run"), fit(None))
