"""`safetrain doctor` on real scripts. Most leave TensorFlow out, since importing it is what takes the time."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from safetrain import cli
from tests.doctor import programs

LEAKING = """
import time

def main():
    frames = []
    for step in range({steps}):
        frames.append(b"x" * 2**18)
        time.sleep(0.005)
        if step == 500:
            {then}

main()
"""
FLAT = "import time\nfor _ in range(200): time.sleep(0.01)"


def leaking(then="pass", steps=2000):
    return LEAKING.format(then=then, steps=steps)


@pytest.fixture
def start(tmp_path):
    def start(source, *options, args=()):
        script = tmp_path / "train.py"
        script.write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "safetrain", "doctor", *options, str(script), *args]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


@pytest.fixture
def doctor(start):
    def doctor(source, *options, args=()):
        process = start(source, "--json", *options, args=args)
        out, err = process.communicate()
        return process.returncode, json.loads(out), err

    return doctor


@pytest.mark.slow
def test_an_unmodified_tensorflow_script_gets_a_verdict_and_a_page(tmp_path):
    page, leak = tmp_path / "leak.html", programs.LEAKS["score_clips_of_any_length"]
    command = ["doctor", "--seconds", "4", "--report", str(page), programs.__file__, "score_clips_of_any_length"]
    result = subprocess.run([sys.executable, "-m", "safetrain", *command], capture_output=True, text=True)
    assert result.returncode == 1, result
    for part in ("retracing", leak.where, "reduce_retracing=True", "It would reach"):
        assert part in result.stdout
    assert leak.where in page.read_text()


def test_a_healthy_fit_exits_with_0(doctor):
    source = """
        import keras, numpy as np
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=False)
        model.fit(np.ones((512, 8)), np.ones(512), validation_split=0.2, epochs=10**6, verbose=0)
        """
    code, report, _ = doctor(source, "--seconds=6")
    if report["leaking"] is None:  # a slow machine is still warming up, and the doctor asks for longer
        code, report, _ = doctor(source, "--seconds=40")
    assert (code, report["leaking"], report["ending"]) == (0, False, "time"), report["note"]
    assert report["counters"]["steps"][-1] > 10


@pytest.mark.parametrize(
    ("source", "options", "ending"),
    [
        pytest.param(leaking(), ["--seconds=3"], "time", id="time is up"),
        pytest.param(leaking(steps=700), [], "finished", id="main returns"),
        pytest.param(leaking("1 / 0"), [], "failed", id="crash"),
        pytest.param(leaking("import os; os.kill(os.getpid(), 9)"), [], "memory", id="killed"),
        pytest.param(leaking(), ["--memory-limit=200MiB"], "memory", id="guard"),
    ],
)
def test_a_leak_is_named_however_the_script_ends(doctor, source, options, ending):
    code, report, _ = doctor(source, *options)
    assert (code, report["ending"], report["cause"], report["subject"]) == (1, ending, "retained-objects", "frames")
    assert report["where"].endswith("train.py:7")
    assert report["seconds_left"] > 0


def test_a_script_that_is_killed_at_the_limit_is_not_sent_to_the_doctor(doctor):
    code, report, err = doctor("import time; data = b'x' * 2**28; time.sleep(20)", "--memory-limit=100MiB")
    assert (code, report["ending"]) == (2, "memory")
    assert "over its limit of 100 MiB" in err
    assert "safetrain doctor" not in err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows can't send SIGINT to one process")
def test_ctrl_c_still_gets_a_report(start):
    process = start(leaking("print('now', flush=True)"))
    assert process.stdout.readline() == "now\n"
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate()
    assert process.returncode == 1
    assert "interrupted" in out
    assert "`frames`" in out


@pytest.mark.parametrize(
    ("source", "code", "leaks", "error"),
    [
        (FLAT, 0, False, ""),
        ("", 3, None, ""),
        ("raise SystemExit", 3, None, ""),
        ("raise SystemExit(7)", 2, None, "it called exit(7)"),
        ("import os; os._exit(5)", 2, None, "its exit code was 5"),
        ("raise ValueError('bad shard')", 2, None, "ValueError: bad shard"),
        ("def (", 2, None, "SyntaxError"),
    ],
)
def test_the_exit_code_tells_no_leak_from_failure_from_cant_tell(doctor, source, code, leaks, error):
    exit_code, report, _ = doctor(source)
    assert (exit_code, report["leaking"], report["tensorflow"]) == (code, leaks, None)
    assert report["error"].startswith(error)


def test_a_script_that_has_not_begun_to_train_is_not_called_healthy(doctor):
    code, report, _ = doctor("import time; time.sleep(0.01)\nwhile True: time.sleep(0.01)", "--seconds=2")
    assert (code, report["ending"]) == (3, "time")


@pytest.mark.slow
def test_a_leak_in_worker_threads_is_named_while_the_main_thread_waits(doctor):
    source = """
        import threading, time
        def work():
            kept = []
            while True:
                kept.append(b"x" * 2**16); time.sleep(0.005)
        for _ in range(2):
            threading.Thread(target=work).start()
    """
    code, report, _ = doctor(source, "--seconds=6")
    assert (code, report["ending"], report["subject"]) == (1, "time", "kept"), report["note"]


def test_the_script_runs_as_under_python_and_its_cleanup_runs_when_it_is_stopped(doctor, tmp_path):
    (tmp_path / "sibling.py").write_text("NAME = 'sibling'")
    source = """
        import sys, time, sibling
        try:
            while True: time.sleep(0.01)
        finally:
            print(__name__, sibling.NAME, sys.argv[1:])
    """
    _, _, err = doctor(source, "--seconds=0.2", args=["--json", "--", "a b"])
    assert err == "__main__ sibling ['--json', '--', 'a b']\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "there is no script 'absent.py'"),
        (["."], "'.' is not a file"),
        (["python", __file__], "Leave out the interpreter"),
        (["--seconds", "0", __file__], "not a positive number"),
        (["--seconds", "nan", __file__], "not a positive number"),
        (["--memory-limit", "8", __file__], "has no unit"),
        (["--report", "absent/leak.html", __file__], "can't write"),
        (["--report", __file__], "looks like the script"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["doctor", *arguments])
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("after", ["", "time.sleep(1)"])
def test_a_list_that_becomes_an_array_is_loading_and_no_leak(doctor, after):
    source = f"""
        import time, numpy as np
        x = []
        for _ in range(300):
            x.append(np.ones(200_000, "uint8"))
            time.sleep(0.01)
        x = np.stack(x)
        {after}
    """
    code, _, err = doctor(source)
    assert code in (0, 3)
    assert "Traceback" not in err


@pytest.mark.slow
def test_a_shuffle_buffer_that_is_filling_is_called_that(doctor):
    source = """
        import time, numpy as np, tensorflow as tf
        def read():
            while True:
                time.sleep(0.005)
                yield np.ones((128, 128), "float32")
        next(iter(tf.data.Dataset.from_generator(read, output_signature=tf.TensorSpec((128, 128))).shuffle(1800)))
        time.sleep(99)
    """
    _, report, _ = doctor(source, "--seconds", "9")
    assert not report["leaking"]
    assert "`shuffle` buffer is filling, and stops at 1,800 elements" in report["note"]


ENDLESS_TRACE = """
import tensorflow as tf
total = tf.Variable(0.0)

@tf.function
def train(batches):
    for batch in (each for each in iter(lambda: 1.0, None)):
        total.assign_add(tf.tanh(total * batch))

train(None)
"""
A_TRACE_A_STEP = """
import tensorflow as tf

while True:
    step = tf.function(lambda x: x + 1, autograph=False)
    step(tf.ones(2))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause", "words", "line"),
    [(ENDLESS_TRACE, "graph-growth", "hasn't ended", 8), (A_TRACE_A_STEP, "retracing", "anew for each call", 6)],
    ids=["a trace that never ends", "a trace on every step"],
)
def test_tracing_that_takes_the_place_of_training_is_named(doctor, source, cause, words, line):
    _, report, _ = doctor(source, "--seconds", "12")
    assert (report["cause"], report["where"].rpartition(":")[2]) == (cause, str(line))
    assert words in report["findings"][0]["evidence"]
