"""The process in which the doctor runs a script. The report is rewritten often, so a killed script leaves one too."""

import _thread
import builtins
import contextlib
import importlib.util
import json
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Sequence
from pathlib import Path

import psutil

from safetrain.doctor.monitor import ScriptMonitor
from safetrain.doctor.report import DoctorReport
from safetrain.errors import MemoryLimitError
from safetrain.memory import MemoryGuard
from safetrain.memory.room import room
from safetrain.memory.sizes import MIB

# Never really sent, so no system call is interrupted: it only makes Python run a handler in the main thread.
_SAMPLE_SIGNAL = getattr(signal, "SIGURG", None) or signal.Signals["SIGBREAK"]
_MAX_POINTS = 400
_PATIENCE_SECONDS = 2  # for a main thread that is blocked, or deep in native code
_GRACE_SECONDS = 5


class _StopScript(BaseException):
    """The exception that unwinds the script once the doctor has its verdict."""


class Doctor:
    """Runs one script, monitors its memory meanwhile, and writes the report."""

    def __init__(self, script: str, report: Path, seconds: float, limit: int | None, *, is_module: bool) -> None:
        self._is_module = is_module
        self._script, self._report, self._seconds, self._limit = script, report, seconds, limit
        self._monitor = ScriptMonitor(seconds)
        self._guard = MemoryGuard()
        self._busy = threading.Lock()
        self._done = False
        self._stopped = False
        self._unwinding = False
        self._answered = self._next_sample = self._next_save = time.monotonic()

    def run(self) -> None:
        pid, frames, ending, error = os.getpid(), [], "finished", ""
        signal.signal(_SAMPLE_SIGNAL, self._sample)
        self._sample(0, None)
        threading.Thread(target=self._request_samples, name="safetrain-doctor", daemon=True).start()
        try:
            _execute(self._script, is_module=self._is_module)
        except BaseException as raised:
            self._unwinding = True
            self._busy.acquire()
            frames = [frame for frame, _ in traceback.walk_tb(raised.__traceback__)]
            ending, error = (ending, error) if self._done else _describe(raised)
        else:
            self._unwinding = True
            self._busy.acquire()
        if not self._done and os.getpid() == pid:
            self._finish(ending, error, frames)

    def _request_samples(self) -> None:
        """Make the main thread take samples, or take them in this thread while the main one is blocked."""
        while not self._done:
            time.sleep(max(0.005, self._next_sample - time.monotonic()))
            _thread.interrupt_main(_SAMPLE_SIGNAL)
            if time.monotonic() - self._answered > _PATIENCE_SECONDS:
                self._sample(0, None)
                self._next_sample = 0  # the main thread's own samples are better: they fall between steps
                time.sleep(0.1)
        if self._stopped:
            _thread.interrupt_main(_SAMPLE_SIGNAL)
            time.sleep(_GRACE_SECONDS)
            for worker in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    worker.kill()
            os._exit(0)

    def _sample(self, signal_number: int, frame: types.FrameType | None) -> None:
        """Take a sample if one is due, and stop the script once the doctor is done.

        This is a signal handler in the main thread, which is paused at `frame`. The doctor's own thread passes None.
        """
        if not self._done and time.monotonic() >= self._next_sample and self._busy.acquire(blocking=False):
            try:
                self._examine(frame)
            finally:
                self._busy.release()
            self._next_sample = time.monotonic() + self._monitor.pause
        if frame is not None:
            self._answered = time.monotonic()
        if self._done and frame is not None and not self._unwinding:
            self._unwinding = True
            raise _StopScript

    def _examine(self, frame: types.FrameType | None) -> None:
        try:
            self._monitor.sample(frame)
            self._guard.check()
        except MemoryLimitError as error:
            self._stop("memory", str(error).partition(". ")[0])
        except Exception:  # it must not surface in the script, which might handle it
            self._stopped = True
            self._give_up()
        else:
            if self._monitor.clock >= self._seconds:
                self._stop("time", "")
            elif time.monotonic() >= self._next_save:
                self._next_save = time.monotonic() + 0.25 + self._monitor.clock / 20
                self._save("running", "")

    def _stop(self, ending: str, error: str) -> None:
        self._stopped = True
        self._finish(ending, error, [])

    def _finish(self, ending: str, error: str, frames: Sequence[types.FrameType]) -> None:
        self._save(ending, error)
        try:
            self._monitor.conclude(frames, returned=ending == "finished")
        except Exception:
            self._give_up()
        else:
            self._save(ending, error)
            self._done = True

    def _give_up(self) -> None:
        traceback.print_exc()
        self._done = True
        self._save("failed", "the doctor itself did, with the traceback above")

    def _save(self, ending: str, error: str) -> None:
        samples = self._monitor.recorder.samples
        samples = samples[:: -(1 + len(samples) // _MAX_POINTS)][::-1]
        used = samples[-1].used if samples else 0
        report = DoctorReport(
            self._script,
            self._monitor.diagnosis(),
            ending,
            error,
            tensorflow=getattr(sys.modules.get("tensorflow"), "__version__", None),
            limit_mib=round(min(self._limit or sys.maxsize, used + room(used).left) / MIB),
            seconds=[round(sample.at, 2) for sample in samples],
            memory_mib=[round(sample.used / MIB, 1) for sample in samples],
            heap_mib=[round(sample.heap / MIB, 1) for sample in samples],
            counters={name: [sample.counts.get(name, 0) for sample in samples] for name in samples[-1].counts},
        )
        draft = self._report.with_suffix(".draft")
        draft.write_text(report.to_json())
        draft.replace(self._report)


def _execute(script: str, *, is_module: bool) -> None:
    """Run a script as `python` would, and wait for its threads. Unlike runpy, leave its globals in place."""
    spec = importlib.util.find_spec(script) if is_module else None
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{script}.__main__")
    path = str(spec.origin) if spec else os.path.abspath(script)
    if spec:
        sys.argv[0] = path
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=path, __builtins__=builtins, __spec__=spec, __package__=spec and spec.parent)
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    for thread in threading.enumerate():
        # Python itself dismisses the idle workers of a pool, but only as it exits.
        pooled = type(thread).__module__.startswith("concurrent") or thread.name.startswith("ThreadPoolExecutor")
        if not (thread.daemon or pooled or thread is threading.current_thread()):
            thread.join()


def _describe(raised: BaseException) -> tuple[str, str]:
    """Return the ending and the error for an exception, and print what Python would."""
    if isinstance(raised, KeyboardInterrupt):
        return "interrupted", ""
    if isinstance(raised, SystemExit):
        return ("finished", "") if raised.code in (0, None) else ("failed", f"it called exit({raised.code!r})")
    entry = raised.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename == __file__:
        entry = entry.tb_next
    traceback.print_exception(type(raised), raised, entry)
    summary = f"{type(raised).__name__}: {str(raised).strip()}".splitlines()[0].removesuffix(": ")
    return "memory" if isinstance(raised, MemoryError) else "failed", summary


def main() -> None:
    options, is_module = json.loads(sys.argv[1]), sys.argv[2] == "-m"
    sys.argv = sys.argv[2 + is_module :]
    if options["keep_stdout_clean"]:
        os.dup2(2, 1)
    Doctor(sys.argv[0], Path(options["report"]), options["seconds"], options["limit"], is_module=is_module).run()


if __name__ == "__main__":
    main()
