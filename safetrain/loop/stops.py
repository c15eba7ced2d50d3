"""What can stop a fit from outside, asked between blocks: a signal, or the memory limit."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from safetrain.data.feed import Feed
from safetrain.distribute.workers import Workers
from safetrain.errors import CheckpointError, MemoryLimitError
from safetrain.leaks import Baseline
from safetrain.loop.signals import HookEnded, Signals
from safetrain.memory import MemoryGuard
from safetrain.memory.causes import Named
from safetrain.memory.growth import roughly
from safetrain.memory.guard import check_with_cause
from safetrain.memory.watch import WaitEnded
from safetrain.messages import tell, warn
from safetrain.resume.checkpointer import Checkpointer
from safetrain.resume.position import Position
from safetrain.resume.run import Run
from safetrain.watching.progress import Progress
from safetrain.watching.stalls import Stalls

_SECONDS_BETWEEN_FORECASTS = 2.0
# A warm-up grows steadily too, so a forecast looks ahead only this many times as long as the fit has run.
_HORIZON = 20


class Stops:
    """The signals and the memory guard of one fit, and the saving and raising by which they end it."""

    def __init__(self, guard: MemoryGuard, signals: Signals, workers: Workers, checkpointer: Checkpointer) -> None:
        self._guard, self._signals, self._workers, self._checkpointer = guard, signals, workers, checkpointer
        self._baseline = Baseline()
        self._out_of_memory: MemoryLimitError | None = None
        self._start: tuple[float, int] | None = None
        self._next_forecast, self._has_ended_input = 0.0, False

    def check(self, at: Position) -> None:
        if self.must_stop():
            self.stop(at)

    def answer_signals(self) -> None:
        """End the fit if a signal has come, without saving. It is for the time before the first step."""
        if self._signals.received:
            raise self._signals.answer()

    @contextlib.contextmanager
    def ending_stalls(self, progress: Progress, feeds: Sequence[Feed]) -> Iterator[None]:
        """Name any stall in the block, and have a signal end it."""
        stalls = Stalls(
            progress, has_a_signal=lambda: self._signals.received, end_wait=functools.partial(self._end_wait, feeds)
        )
        try:
            with stalls.watching():
                yield
        except (WaitEnded, HookEnded):  # at a point where nothing can be saved
            if self._signals.received is None:
                raise
            raise self._signals.answer() from None

    def _end_wait(self, feeds: Sequence[Feed], kind: str, describe: Callable[[], str]) -> None:
        """End the wait of the loop's thread, from another."""
        assert self._signals.received is not None
        if kind == "callback":
            tell(f"{self._signals.received.name} ends the wait for {describe()}. That hook stays unfinished.")
            self._signals.interrupt(HookEnded, "callbacks")
        elif not self._has_ended_input:  # which a save may be waiting for too
            self._has_ended_input = True
            for feed in feeds:
                feed.source.end_wait()
        else:
            self._signals.interrupt(WaitEnded, "input")

    def stop(self, at: Position) -> NoReturn:
        """Save, and end the fit. This runs between blocks and never from `except`, where the state may be torn."""
        has_directory = self._checkpointer.is_saved
        if self._out_of_memory is None:
            if has_directory and (received := self._signals.received):
                tell(f"{received.name} stopped training {at}. It is saved in {self._checkpointer.save(at)}")
                self._checkpointer.turn.was_stopped = True
            raise self._signals.answer()
        try:
            path = self._checkpointer.save(at)
            where = "" if has_directory else f" with checkpoint_dir={str(path.parent)!r}"
            saved = f"The run is saved in {path}. " + (
                f"Run it again{where} to resume."
                if self._guard.restart_helps
                else f"As it is, it would stop again; under a higher limit it can go on{where}."
            )
        except CheckpointError as failure:
            saved = str(failure)
        raise MemoryLimitError(f"Training stopped {at}. {self._out_of_memory} {saved}")

    def must_stop(self) -> bool:
        """Tell whether any worker has had a signal or reached its limit. It is a collective."""
        if self._out_of_memory is None and self._signals.received is None:
            try:
                check_with_cause(self._guard, self._baseline.likely_cause)
            except MemoryLimitError as error:
                self._out_of_memory = error.with_traceback(None)
        # A signal may come at any moment, so only what all workers have been told counts.
        reasons = self._workers.exchange([self._out_of_memory and str(self._out_of_memory), self._signals.received])
        for worker, (memory, number) in enumerate(reasons):
            if memory and not self._out_of_memory:
                self._out_of_memory = MemoryLimitError(f"Worker {worker} has reached its limit. {memory}")
            if number and not self._signals.received:
                self._signals.received = signal.Signals(number)
        return any(any(reason) for reason in reasons)

    def forecast(self, at: Position, run: Run) -> None:
        """Warn once if steady growth will reach the limit before the run's last step."""
        if (
            (now := time.monotonic()) < self._next_forecast
            or run.feed.steps is None
            or Named.is_coming
            or Named.sentence
        ):
            return
        self._next_forecast = now + _SECONDS_BETWEEN_FORECASTS
        done, to_do = at.steps, run.feed.steps * (run.epochs.stop - at.epoch) - (at.step or 0)
        started, done_then = self._start = self._start or (now, done)
        if done == done_then or (left := self._guard.seconds_left()) is None:
            return
        needed = (now - started) / (done - done_then) * to_do
        if left < min(needed, _HORIZON * (now - started)):
            self._next_forecast = float("inf")
            cause = self._baseline.likely_cause() or "To find the leak, run the script under `safetrain doctor`."
            warn(
                f"Memory is growing steadily, and will reach its limit in about {roughly(left)}, while this fit needs "
                f"about {roughly(needed)} more. {cause} To finish anyway, see `safetrain run --restarts`."
            )
