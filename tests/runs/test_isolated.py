"""The functions here are local, so they travel by value and their processes need not import this module."""

import concurrent.futures
import ctypes
import io
import linecache
import os
import pathlib
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from safetrain import MemoryLimitError, SafeTrainer
from safetrain.memory import MemoryGuard, memory_usage, report_progress
from safetrain.runs import launch
from safetrain.runs.errors import ChildCrashedError, ChildKilledError, ChildTimeoutError, TransferError
from safetrain.runs.isolated import isolated
from tests.memory.processes import MIB, ends_soon, run_python, start_python, write_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks from a server")


@pytest.fixture(params=["forked", pytest.param("spawned", marks=pytest.mark.slow)])
def either_start(request, monkeypatch):
    if request.param == "spawned":
        monkeypatch.setattr(launch._servers, "fork", lambda limit: None)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files."""
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def without_tensorflow(folder, source=""):
    """Make the server in a script's folder start at once, for tests of processes alone."""
    for name in ("tensorflow", "keras"):
        (folder / f"{name}.py").write_text(source)


def test_each_call_gets_a_fresh_process_with_the_callers_surroundings(either_start, tmp_path, monkeypatch):
    seen = []

    @isolated
    def look(a, *, b):
        seen.append(a + b)
        return os.getpid(), np.random.random(), (seen, os.getcwd(), os.environ.get("FOLD"))

    first = look(1, b=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOLD", "2")
    second = look(3, b=4)
    assert len({os.getpid(), first[0], second[0]}) == 3
    assert first[1] != second[1]
    assert (second[2], seen, look.__name__) == (([7], str(tmp_path), "2"), [], "look")


@on_linux
def test_tensorflow_is_loaded_already_and_computes_after_the_fork():
    assert isolated(lambda: "tensorflow" in sys.modules)()
    assert isolated(lambda: int(tf.data.Dataset.range(5).prefetch(1).reduce(np.int64(0), tf.add)))() == 10


def test_arrays_go_both_ways_and_a_memory_map_is_shared(either_start, tmp_path):
    array, mapped = np.arange(MIB), np.memmap(tmp_path / "data", "int64", "w+", shape=(MIB,))
    doubled = isolated(lambda array, mapped: np.multiply(array, 2, out=mapped).copy())(array, mapped)
    assert np.array_equal(doubled, 2 * array)
    assert np.array_equal(mapped, 2 * array)


def test_a_model_with_custom_parts_goes_there_and_back_with_its_history():
    class Scale(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def cubic_error(y, prediction):
        return keras.ops.abs(y - prediction) ** 3

    def train(model):
        return model, model.fit(x, x, epochs=2, verbose=0), model(x).numpy()

    x, call = np.ones((8, 2), "float32"), Scale.call
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Scale()])
    model.compile("adam", cubic_error)
    trained, history, prediction = isolated(train)(model)
    np.testing.assert_allclose(trained(x), prediction, rtol=1e-6)
    assert (int(trained.optimizer.iterations), int(model.optimizer.iterations)) == (2, 0)
    assert (type(history), history.epoch, len(history.history["loss"])) == (keras.callbacks.History, [0, 1], 2)
    assert type(trained.layers[1]) is Scale
    assert Scale.call is call


def test_a_function_from_a_notebook_cell_keeps_its_source_for_autograph(monkeypatch):
    cell = "def magnitude(x):\n    if x < 0:\n        return -x\n    return x\n"
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(keepends=True), "<cell-1>"))
    notebook = {"__name__": "__main__"}
    exec(compile(cell, "<cell-1>", "exec"), notebook)
    assert isolated(lambda f: int(tf.function(f)(tf.constant(-2))))(notebook["magnitude"]) == 2


def test_an_error_keeps_its_type_and_its_traceback(either_start):
    def look_up():
        return {}["rate"]

    with pytest.raises(KeyError, match="rate") as caught:
        isolated(look_up)()
    assert 'return {}["rate"]' in str(caught.value.__cause__)


def test_an_error_that_defeats_pickle_keeps_its_type():
    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at step {step}")
            self.step, self.lock = step, threading.Lock()

    def train():
        raise Diverged(3, "nan")

    with pytest.raises(Diverged, match="loss nan at step 3") as caught:
        isolated(train)()
    assert caught.value.step == 3
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"indices\[0\] = 5"):
        isolated(lambda: tf.function(lambda i: tf.gather([1], i), autograph=False)(tf.constant([5])))()


def test_output_appears_while_the_call_runs(either_start, tmp_path, monkeypatch):
    seen = tmp_path / "seen"

    class Screen(io.StringIO):
        def flush(self):
            if self.getvalue() == "1/9 ━":
                seen.touch()

    def chat():
        print("1/9 ━", end="")
        os.write(2, b"native")
        while not seen.exists():
            time.sleep(0.01)

    monkeypatch.setattr(sys, "stdout", Screen())
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    isolated(chat, timeout=60)()
    assert sys.stderr.getvalue() == "native"


def test_calls_can_run_side_by_side():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(isolated(lambda i: i * i), range(8))) == [i * i for i in range(8)]


def test_what_cannot_be_sent_is_named_before_a_process_starts(monkeypatch):
    monkeypatch.setattr("safetrain.runs.isolated.start_child", lambda limit: pytest.fail("a process was started"))
    lock, dataset = threading.Lock(), tf.data.Dataset.range(3)
    with pytest.raises(TransferError, match=r"argument 2 \(a lock\) can't be sent"):
        isolated(print)(1, lock)
    with pytest.raises(TransferError, match=r"argument `data` .*Create it inside"):
        isolated(dict)(data=dataset)
    with pytest.raises(TransferError, match="its variable `lock`"):
        isolated(lambda: lock.locked())()


def test_a_result_that_cannot_travel_suggests_a_snapshot():
    class Sized(keras.Model):
        def __init__(self, width):
            super().__init__()

        def get_config(self):
            return {}

    with pytest.raises(TransferError, match=r"a generator, can't be sent.*snapshot"):
        isolated(lambda: (i for i in range(3)))()
    with pytest.raises(TransferError, match=r"(?s)can't be rebuilt here.*width.*snapshot"):
        isolated(lambda: Sized(3))()


@pytest.mark.parametrize(
    ("end", "options", "error", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {}, ChildKilledError, "SIGKILL from outside"),
        (lambda: ctypes.string_at(0), {}, ChildCrashedError, "native code, with SIGSEGV"),
        (lambda: os._exit(3), {}, ChildCrashedError, "code 3 and no result"),
        (lambda: time.sleep(100), {"timeout": 1.5}, ChildTimeoutError, "timeout"),
        (lambda: b"x" * 2**31, {"memory_limit": "500MiB"}, MemoryLimitError, "over its limit of 500 MiB"),
    ],
    ids=["killed", "crashed", "exited", "timed out", "over the limit"],
)
def test_each_end_has_its_error_and_leaves_nothing(either_start, scratch, tmp_path, end, options, error, message):
    def doomed():
        (tmp_path / "pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}")
        end()

    (tmp_path / "pids").touch()
    with pytest.raises(error, match=rf"doomed\(\).*{message}"):
        isolated(doomed, **options)()
    assert all(ends_soon(int(pid)) for pid in (tmp_path / "pids").read_text().split())
    assert not list(scratch.iterdir())


def test_a_call_with_a_guard_finishes_through_restarts(tmp_path, capsys):
    def count(path, *, resume):
        guard, kept = MemoryGuard(), []
        for step in range(int(path.read_text()) if resume else 0, 100):
            try:
                guard.check()
            except MemoryLimitError:
                path.write_text(str(step))
                report_progress(f"step {step}" if resume else "the start")
                raise
            kept.append(b"x" * 4 * MIB)
            time.sleep(0.011)
        return "finished"

    (path := tmp_path / "step").write_text("0")
    limit = isolated(memory_usage)() + 200 * MIB
    assert isolated(count, memory_limit=limit, restarts=9)(path, resume=True) == "finished"
    assert "would be killed at" in capsys.readouterr().err
    with pytest.raises(MemoryLimitError):
        isolated(count, memory_limit=limit, restarts=9)(path, resume=False)
    assert capsys.readouterr().err.count("Restart") == 1


def test_a_leaking_fit_resumes_through_restarts_to_the_same_weights(tmp_path, capsys):
    def train(directory, leak):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.2), keras.layers.Dense(2)])
        model.compile("adam", "mse")
        x, kept = np.arange(160, dtype="float32").reshape(80, 2), []
        leaking = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: kept.append(b"x" * leak))
        SafeTrainer(model, checkpoint_dir=directory).fit(x, x, batch_size=1, callbacks=[leaking], verbose=0)
        return model.get_weights()[0], memory_usage()

    undisturbed, size = isolated(train)(tmp_path / "a", leak=0)
    resumed, _ = isolated(train, memory_limit=size + 300 * MIB, restarts=5)(tmp_path / "b", leak=5 * MIB)
    assert "Restart 1 of 5" in capsys.readouterr().err
    assert np.array_equal(resumed, undisturbed)


def test_a_default_socket_timeout_does_not_end_a_call(either_start):
    socket.setdefaulttimeout(0.01)
    try:
        assert isolated(lambda: time.sleep(0.1) or "slept")() == "slept"
    finally:
        socket.setdefaulttimeout(None)


def test_another_error_is_not_restarted(tmp_path):
    with pytest.raises(FileNotFoundError):
        isolated(lambda: [(tmp_path / "once").mkdir(), open(tmp_path / "missing")], restarts=3)()  # noqa: SIM115


@on_linux
def test_a_limit_below_a_fresh_process_fails_before_the_call(tmp_path):
    with pytest.raises(MemoryLimitError, match=r"10 MiB is below the .* before the call"):
        isolated(pathlib.Path.touch, memory_limit="10MiB", restarts=3)(tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "error", "fault"),
    [
        ({"memory_limit": "8"}, ValueError, "no unit"),
        ({"timeout": 0}, ValueError, "timeout must be positive"),
        ({"timeout": "1h"}, TypeError, "number of seconds"),
        ({"restarts": -1}, ValueError, "0 or more"),
        ({"restarts": 1.5}, TypeError, "whole number"),
        ({"fn": "8GiB"}, TypeError, "wraps a function"),
    ],
)
def test_bad_options_fail_at_once(options, error, fault):
    with pytest.raises(error, match=fault):
        isolated(**options)


@pytest.mark.parametrize("threaded", [False, True], ids=["safe to fork", "not safe"])
def test_a_script_needs_no_main_guard_and_a_threaded_server_is_not_forked(tmp_path, threaded):
    without_tensorflow(tmp_path, "import threading; threading.Timer(100, print).start()" * threaded)
    source = """
        import dataclasses, os, sys
        from safetrain.runs.isolated import isolated

        @dataclasses.dataclass
        class Score:
            value: int

        @isolated
        def trial(score):
            return Score(score.value + 1), os.getppid()

        score, parent = trial(Score(1))
        print(score == Score(2), "tensorflow" in sys.modules, parent == os.getpid())
    """
    spawned = threaded or sys.platform != "linux"
    result = run_python(write_script(tmp_path, source))
    assert (result.stdout, result.stderr) == (f"True False {spawned}\n", "")


@on_linux
def test_the_server_is_replaced_when_it_dies_or_an_import_time_setting_changes(tmp_path):
    without_tensorflow(tmp_path, "import os; ONEDNN = os.environ.get('TF_ENABLE_ONEDNN_OPTS')")
    source = """
        import os, time
        from safetrain.runs.isolated import isolated

        setting = isolated(lambda: __import__("tensorflow").ONEDNN)
        for value in "10":
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = value
            print(setting())
        try:
            isolated(lambda: [os.kill(os.getppid(), 9), time.sleep(100)])()
        except Exception as error:
            print(type(error).__name__)
        print(setting())
    """
    assert run_python(write_script(tmp_path, source)).stdout.split() == ["1", "0", "ChildKilledError", "0"]


WAITING_CALL = """
    import ctypes, os, sys, tempfile, time
    from safetrain.runs.isolated import isolated

    @isolated
    def wait():
        try:
            print(os.getpid(), os.getppid())
            ctypes.PyDLL(None).sleep(100) if "native" in sys.argv else time.sleep(100)
        except KeyboardInterrupt:
            time.sleep(0.2)
            print("saved")

    tempfile.tempdir = sys.argv[1]
    wait()
"""


@pytest.mark.parametrize("state", ["forked", "spawned", pytest.param("native", marks=on_linux)])
def test_the_child_dies_with_its_parent(tmp_path, scratch, state):
    without_tensorflow(tmp_path, "raise ImportError" * (state == "spawned"))
    with start_python(write_script(tmp_path, WAITING_CALL), str(scratch), state) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        assert psutil.pid_exists(pids[0])
        time.sleep(0.1)
        parent.kill()
        assert all(map(ends_soon, pids))
    assert state == "native" or not list(scratch.iterdir())


def test_ctrl_c_lets_the_call_save_and_then_stops_the_caller(tmp_path, scratch):
    without_tensorflow(tmp_path)
    script = write_script(tmp_path, WAITING_CALL)
    with start_python(script, str(scratch), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as parent:
        parent.stdout.readline()
        parent.send_signal(signal.SIGINT)
        output, errors = parent.communicate()
    assert (output, errors.split()[-1]) == ("saved\n", "KeyboardInterrupt")


def test_a_call_has_the_programs_settings_and_seeds_and_the_next_call_draws_on():
    import keras
    import tensorflow as tf

    def trial():
        layer = keras.layers.Dense(1)
        layer.build((1, 1))
        draws = layer.kernel.numpy().item(), np.random.random(), float(tf.random.uniform(()))
        return layer.compute_dtype, keras.config.image_data_format(), *draws

    def twice(call):
        keras.utils.set_random_seed(3)
        return call(), call()

    keras.config.set_dtype_policy("float64")
    keras.config.set_image_data_format("channels_first")
    try:
        (here, _), (first, second), again = twice(trial), twice(isolated(trial)), twice(isolated(trial))
    finally:
        keras.config.set_dtype_policy("float32")
        keras.config.set_image_data_format("channels_last")
    assert first == here and (first, second) == again
    assert second[:2] == here[:2] and not set(second[2:]) & set(here)
