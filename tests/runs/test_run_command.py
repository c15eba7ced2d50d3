"""`safetrain run`, with scripts that don't import TensorFlow: the supervisor treats all alike."""

import os
import pty
import signal
import sys

import psutil
import pytest

from safetrain.cli import main
from safetrain.memory.usage import usage_of
from tests.memory.processes import ENVIRONMENT, MIB, ends_soon, run_python, start_python, write_script

RUN = ("-m", "safetrain", "run")

# Counts to 200 and leaks 2 MiB a step. With "soft" it has a guard, and saves when that stops it.
LEAKING_JOB = """
    import pathlib, sys, time
    from safetrain.memory import MemoryGuard, report_progress

    saved = pathlib.Path(__file__).with_name("step")
    start = int(saved.read_text()) if saved.exists() and "forgetful" not in sys.argv else 0
    print("from", start, flush=True)

    def save(step):
        saved.with_suffix(".new").write_text(str(step))
        saved.with_suffix(".new").replace(saved)
        if "silent" not in sys.argv:
            report_progress(f"step {step}")

    guard, kept = MemoryGuard("auto" if "soft" in sys.argv else None), []
    for step in range(start, 200):
        try:
            guard.check()
        except MemoryError:
            save(step)
            raise
        if "soft" not in sys.argv and step % 50 == 0:
            save(step)
        kept.append(b"x" * 2**21)
        time.sleep(0.004 if len(kept) < 95 else 100)  # past the limit, wait even for a supervisor that is starved
    print("finished")
"""

WAITING_JOB = """
    import os, signal, sys, time
    from safetrain.memory import request_restart

    received = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: received.append(number))
    request_restart("a peer stopped")
    print(os.getpid(), flush=True)
    while not received:
        time.sleep(0.01)
    time.sleep(0.3)
    print("received", len(received), flush=True)
    sys.exit(128 + received[0])
"""


def run_job(folder, *args, restarts=9):
    script = write_script(folder, LEAKING_JOB)
    return run_python(*RUN, "--memory-limit", "170MiB", "--restarts", str(restarts), script, *args)


def test_arguments_streams_and_the_exit_code_pass_through(tmp_path):
    source = "import sys; print(__name__, sys.argv[1:], input()); print('oh', file=sys.stderr); sys.exit(7)"
    args = ["--", "--restarts", "x y", "-h", "--"]
    result = run_python(*RUN, "--restarts", "2", write_script(tmp_path, source), *args, input="typed\n")
    assert (result.returncode, result.stdout, result.stderr) == (7, f"__main__ {args} typed\n", "oh\n")


def test_a_folder_runs_as_it_does_under_python(tmp_path):
    (tmp_path / "__main__.py").write_text("print('ran')")
    result = run_python(*RUN, "--", str(tmp_path))
    assert (result.returncode, result.stdout) == (0, "ran\n")


def test_a_crash_is_reported_as_a_shell_would_and_is_not_restarted(tmp_path):
    script = write_script(tmp_path, "import os; print('once', flush=True); os.kill(os.getpid(), 9)")
    result = run_python(*RUN, "--restarts", "2", script)
    assert (result.returncode, result.stdout) == (137, "once\n")


def test_a_grandchilds_native_allocation_is_killed_and_nothing_is_left(tmp_path):
    source = """
        import os, subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", "b'x' * 2**31; print('survived')"], start_new_session=True)
        print(os.getpid(), child.pid, flush=True)
        child.wait()
    """
    (tmp_path / "temp").mkdir()
    environment = ENVIRONMENT | {"TMPDIR": str(tmp_path / "temp")}
    result = run_python(*RUN, "--memory-limit", "200m", write_script(tmp_path, source), env=environment)
    assert result.returncode == 137
    assert "over its limit of 200 MiB" in result.stderr
    assert "Raise the limit" in result.stderr
    assert all(ends_soon(int(pid)) for pid in result.stdout.split())
    assert not list((tmp_path / "temp").iterdir())


def test_a_guard_inside_learns_the_limit_and_saves_before_it(tmp_path):
    result = run_job(tmp_path, "soft")
    assert (result.returncode, result.stdout.split()[-1]) == (0, "finished")
    assert "would be killed at 170 MiB" in result.stderr
    assert "was killed" not in result.stderr


@pytest.mark.parametrize("args", [(), ("silent",)], ids=["reporting", "unmodified"])
def test_a_killed_job_finishes_through_restarts(tmp_path, args):
    result = run_job(tmp_path, *args)
    assert (result.returncode, result.stdout.split()[-1]) == (0, "finished")
    assert result.stdout.startswith("from 0\nfrom 50\nfrom 100\n")


def test_restarts_end_when_one_makes_no_progress(tmp_path):
    result = run_job(tmp_path, "forgetful")
    assert (result.returncode, result.stdout) == (137, "from 0\nfrom 0\n")
    assert "saved no new checkpoint" in result.stderr


def test_restarts_end_when_they_are_spent(tmp_path):
    result = run_job(tmp_path, restarts=1)
    assert (result.returncode, result.stdout) == (137, "from 0\nfrom 50\n")
    assert "run it again to resume" in result.stderr


def test_one_large_allocation_is_no_leak_and_is_not_restarted(tmp_path):
    source = "import time; print('once', flush=True); time.sleep(0.3); b'x' * 2**31; time.sleep(9)"
    result = run_python(*RUN, "--memory-limit", "400MiB", "--restarts", "3", write_script(tmp_path, source))
    assert (result.returncode, result.stdout) == (137, "once\n")
    assert "one large allocation" in result.stderr
    assert "leak" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("step", ["time.sleep(0.02)", "sum(range(10**6))"], ids=["waiting", "computing"])
def test_a_steady_leak_of_the_same_size_is_restarted(tmp_path, step):
    source = f"""
        import pathlib, time
        print("started", flush=True)
        if not (mark := pathlib.Path(__file__).with_name("leaked")).exists():
            mark.touch()
            kept = [(b"x" * 2**20, {step}) for _ in range(1000)]
    """
    result = run_python(*RUN, "--memory-limit", "400MiB", "--restarts", "1", write_script(tmp_path, source))
    assert (result.returncode, result.stdout) == (0, "started\nstarted\n")
    assert "Memory grew by" in result.stderr


def test_a_guard_inside_tells_the_supervisor_what_took_the_memory(tmp_path):
    source = """
        import time, numpy as np, keras, safetrain
        class Plots(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                kept = [(np.ones(2**21), time.sleep(0.02), print(end="", flush=True)) for _ in range(200)]
        print("once", flush=True)
        trainer = safetrain.SafeTrainer(train_step=lambda x: None, checkpoint_dir=__file__ + ".run")
        trainer.fit(np.ones((4, 1)), epochs=3, verbose=0, callbacks=[Plots()])
    """
    result = run_python(*RUN, "--memory-limit", "1GiB", "--restarts", "3", write_script(tmp_path, source))
    assert (result.returncode, result.stdout) == (137, "once\n")
    assert "in the callback Plots" in result.stderr
    assert "none is made" in result.stderr


def test_a_guard_inside_counts_the_whole_tree(tmp_path):
    source = """
        import subprocess, sys, time
        from safetrain.memory import MemoryGuard
        leak = "import time\\nk = [b'x' * 170 * 2**20]\\nwhile True: k.append(b'x' * 2**20); time.sleep(0.04)"
        guard, child = MemoryGuard(), subprocess.Popen([sys.executable, "-c", leak], stdout=subprocess.DEVNULL)
        print(child.pid, flush=True)
        while True:
            guard.check()
            time.sleep(0.01)
    """
    result = run_python(*RUN, "--memory-limit", "250MiB", write_script(tmp_path, source))
    assert result.returncode == 1
    assert "MemoryLimitError: This job holds" in result.stderr
    assert ends_soon(int(result.stdout))


def test_an_error_after_a_caught_memory_stop_is_not_restarted(tmp_path):
    source = """
        from safetrain.memory import MemoryGuard
        guard, data = MemoryGuard("50MiB"), b"x" * 2**26
        try:
            guard.check()
        except MemoryError:
            print("caught")
        1 / 0
    """
    result = run_python(*RUN, "--restarts", "2", write_script(tmp_path, source))
    assert (result.returncode, result.stdout) == (1, "caught\n")


@pytest.mark.parametrize(("code", "attempts"), [(0, 1), (1, 3), (143, 1)])
def test_a_requested_restart_follows_only_a_failure(tmp_path, code, attempts):
    source = f"from safetrain.memory import request_restart; request_restart('a peer died'); print('.'); exit({code})"
    result = run_python(*RUN, "--restarts", "2", write_script(tmp_path, source))
    assert (result.returncode, result.stdout.count(".")) == (code, attempts)
    assert ("a peer died" in result.stderr) == bool(code)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_is_forwarded_once_and_ends_the_restarts(tmp_path, number):
    with start_python(*RUN, "--restarts", "2", write_script(tmp_path, WAITING_JOB), start_new_session=True) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.communicate()[0] == "received 1\n"
    assert run.returncode == 128 + number


def test_ctrl_c_at_a_terminal_arrives_once(tmp_path):
    keyboard, terminal = pty.openpty()
    take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); import safetrain.__main__"
    script = write_script(tmp_path, WAITING_JOB)
    with start_python("-c", take_terminal, "run", script, stdin=terminal, start_new_session=True) as run:
        run.stdout.readline()
        os.write(keyboard, b"\x03")
        assert run.communicate()[0] == "received 1\n"
    os.close(keyboard)
    os.close(terminal)
    assert run.returncode == 130


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its parent's death")
def test_the_supervisor_is_small_and_its_script_does_not_outlive_it(tmp_path):
    environment = ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    with start_python(*RUN, write_script(tmp_path, WAITING_JOB), env=environment) as run:
        script = int(run.stdout.readline())
        assert usage_of(run.pid) < psutil.Process(run.pid).memory_info().rss < 50 * MIB
        run.kill()
        assert ends_soon(script)


@pytest.mark.parametrize(
    ("args", "fault"),
    [
        (["--memory-limit", "8", __file__], "'8' has no unit"),
        (["--memory-limit=-1G", __file__], "must be positive"),
        (["--memory-limit", "plenty", __file__], "'plenty' is not a memory size"),
        (["--memory-limit", "1MiB", __file__], "'1MiB' is below"),
        (["--restarts", "-1", __file__], "'-1' is not a whole number"),
        (["missing.py"], "no script 'missing.py'"),
        (["python", __file__], "Leave out the interpreter"),
        ([], "name the script"),
    ],
)
def test_bad_input_fails_at_once_by_name(capsys, args, fault):
    with pytest.raises(SystemExit) as caught:
        main(["run", *args])
    assert caught.value.code == 2
    assert fault in capsys.readouterr().err
