"""What can stop a fit from outside, asked between blocks: a signal, or the memory limit."""

import signal
import time
from collections.abc import Sequence
from typing import Any

import keras

from safetrain.distribute.workers import Workers
from safetrain.errors import MemoryLimitError
from safetrain.leaks import Baseline
from safetrain.loop.signals import Signals
from safetrain.memory import MemoryGuard
from safetrain.messages import warn
from safetrain.state.variables import nbytes
from safetrain.tracing.devices import has_gpu

_SECONDS_BETWEEN_FORECASTS = 2.0
_WORTH_ESTIMATING = 16 << 20


class Stops:
    def __init__(self, guard: MemoryGuard, signals: Signals, workers: Workers) -> None:
        self._workers = workers
        self._baseline = Baseline()
        self.guard, self.signals = guard._explain_with(self._baseline.likely_cause), signals
        self.out_of_memory: MemoryLimitError | None = None
        self._start: tuple[float, int] | None = None
        self._next_forecast = 0.0

    def must_stop(self) -> bool:
        if self.out_of_memory is None and self.signals.received is None:
            try:
                self.guard.check()
            except MemoryLimitError as error:
                self.out_of_memory = error.with_traceback(None)
        # A signal may come at any moment, so only what all workers have been told counts.
        reasons = self._workers.exchange([self.out_of_memory and str(self.out_of_memory), self.signals.received])
        for worker, (memory, number) in enumerate(reasons):
            if memory and not self.out_of_memory:
                self.out_of_memory = MemoryLimitError(f"Worker {worker} has reached its limit. {memory}")
            if number and not self.signals.received:
                self.signals.received = signal.Signals(number)
        return any(any(reason) for reason in reasons)

    def forecast(self, done: int, total: int | None) -> None:
        """Warn once if steady growth will reach the limit before the run's last step."""
        if total is None or (now := time.monotonic()) < self._next_forecast:
            return
        self._next_forecast = now + _SECONDS_BETWEEN_FORECASTS
        started, done_then = self._start = self._start or (now, done)
        if done == done_then or (left := self.guard.seconds_left()) is None:
            return
        if left < (needed := (now - started) / (done - done_then) * (total - done)):
            self._next_forecast = float("inf")
            cause = self._baseline.likely_cause() or "To find the leak, run the script under `safetrain doctor`."
            warn(
                f"Memory is growing steadily, and will reach its limit in about {_roughly(left)}, while this fit needs "
                f"about {_roughly(needed)} more. {cause} To finish anyway, see `safetrain run --restarts`."
            )


def require_room(guard: MemoryGuard, batch_bytes: int, model: Any, optimizers: Sequence[keras.Optimizer]) -> None:
    """Refuse a fit whose batches and optimizer state can't fit. It counts only what is certain to be allocated."""
    weights = 0 if has_gpu() else sum(map(nbytes, getattr(model, "trainable_weights", ())))
    unbuilt = [optimizer for optimizer in optimizers if not optimizer.built]
    slots = (
        weights * _slots_a_weight(unbuilt[0])
        if weights > _WORTH_ESTIMATING and len(optimizers) == len(unbuilt) == 1
        else 0
    )
    what = "the batches and the optimizer's state" if slots else "the batches (a smaller `batch_size` needs less)"
    guard.require(batch_bytes + slots, what)


def _slots_a_weight(optimizer: keras.Optimizer) -> int:
    twin, weight = type(optimizer).from_config(optimizer.get_config()), keras.Variable("zeros", (3, 5), name="weight")
    twin.build([weight])
    return sum(slot.shape == weight.shape for slot in twin.variables)


def _roughly(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 100
        else f"{seconds / 60:.0f} min"
        if seconds < 6000
        else f"{seconds / 3600:.1f} h"
    )
