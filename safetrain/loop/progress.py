"""A progress bar like Keras's, drawn by the clock, which also shows memory."""

import logging
import shutil
import sys
import time
from typing import Any

import numpy as np

from safetrain._private import editions
from safetrain.memory import format_size, gpu_memory, memory_usage

_WIDTH = 20
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 30.0


class ProgressBar(editions.EitherCallback):
    """The bar. It redraws one line in a terminal or a notebook, and in a log file writes whole lines, and few."""

    def __init__(self, verbose: int) -> None:
        super().__init__()
        self._verbose = verbose
        self._fitting = False
        self._total: int | None = None
        self._drawn_length = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitting = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start()
        if self.params["epochs"] > 1:
            self._write(f"Epoch {epoch + 1}/{self.params['epochs']}", final=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._advance(batch + 1, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._finish(logs)

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._fitting:
            self._start()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._fitting:
            self._advance(batch + 1, logs)

    def on_test_end(self, logs: Any = None) -> None:
        if not self._fitting:
            self._finish(logs)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._start()

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._advance(batch + 1, None)

    def on_predict_end(self, logs: Any = None) -> None:
        self._finish(None)

    def _start(self) -> None:
        self._started = time.monotonic()
        self._done = self._skipped = 0
        self._total = self.params["steps"] or self._total
        self._terminal = hasattr(sys.stdout, "isatty") and sys.stdout.isatty()
        self._live = (self._terminal or _in_a_notebook()) and self._is_interactive()
        self._next_draw = self._started + (0 if self._live else _LOG_SECONDS)

    def resume_at(self, step: int) -> None:
        """Leave the steps that an earlier process ran out of the time a step."""
        self._done = self._skipped = step

    def _advance(self, done: int, logs: Any) -> None:
        self._done = done
        if self._verbose == 1 and (now := time.monotonic()) >= self._next_draw:
            self._next_draw = now + (_REDRAW_SECONDS if self._live else _LOG_SECONDS)
            self._write(self._line(logs, final=False), final=not self._live)

    def _finish(self, logs: Any) -> None:
        self._total = self.params["steps"] or self._done
        self._write(self._line(logs, final=True), final=True)

    def _line(self, logs: Any, *, final: bool) -> str:
        done, total = self._done, self._total and max(self._total, self._done)
        elapsed = time.monotonic() - self._started
        step_time = elapsed / max(1, done - self._skipped)
        head = f"{done:>{len(str(total))}}/{total}" if total else f"{done}/Unknown"
        if total and self._verbose == 1:
            filled = _WIDTH * done // total
            full, empty = "━─" if "utf" in (getattr(sys.stdout, "encoding", None) or "utf").lower() else "=."
            head += f" {full * filled}{empty * (_WIDTH - filled)}"
        seconds = elapsed if final or not total else step_time * (total - done)
        head += f"{' -' * (self._verbose != 1)} {_duration(seconds)} {_step_time(step_time)}"
        values = [f"{name}: {text}" for name, value in (logs or {}).items() if (text := _number(value))]
        memory = f"memory: {format_size(memory_usage())}"
        if on_gpu := gpu_memory():
            memory += f" - gpu: {format_size(on_gpu)}"
        line = " - ".join([head, *values, memory])
        if self._terminal and not final:  # a line that wraps can't be redrawn
            columns = shutil.get_terminal_size().columns - 1
            while len(line) > columns and values:
                values.pop(0)
                line = " - ".join([head, *values, memory])
            return line[:columns]
        return line

    def _is_interactive(self) -> bool:
        return editions.of(self.model).keras.utils.is_interactive_logging_enabled()

    def _write(self, line: str, *, final: bool) -> None:
        if not self._is_interactive():
            logging.getLogger("absl").info(line)  # where Keras sends its own
            return
        wipe = f"\r{' ' * self._drawn_length}\r" if len(line) < self._drawn_length else "\r" * bool(self._drawn_length)
        self._drawn_length = 0 if final else len(line)
        sys.stdout.write(wipe + line + "\n" * final)
        sys.stdout.flush()


def _in_a_notebook() -> bool:
    """Tell whether a Jupyter kernel is running. Many libraries merely import IPython."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    return f"{minutes}:{rest:02}" if minutes else f"{rest}s"


def _step_time(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.0f}{unit}/step"


def _number(value: Any) -> str | None:
    if np.asarray(value).dtype.kind not in "biuf" or not np.size(value):
        return None
    mean = float(np.mean(value))
    return f"{mean:.4f}" if abs(mean) > 1e-3 else f"{mean:.4e}"
