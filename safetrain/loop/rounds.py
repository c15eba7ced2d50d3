"""The rounds of a loop that stays the user's: where it starts, and the saves and the stops between them."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from safetrain.distribute.workers import Workers
from safetrain.errors import MemoryLimitError
from safetrain.leaks import Baseline
from safetrain.loop.signals import Signals
from safetrain.memory import MemoryGuard, report_progress
from safetrain.memory.guard import check_with_cause
from safetrain.messages import tell
from safetrain.resume import identity, start_weights
from safetrain.resume.carried import Carried
from safetrain.resume.identity import Identity
from safetrain.resume.ledger import Ledger, Turn
from safetrain.resume.own_loop import LoopState, Passes
from safetrain.resume.schedule import Schedule
from safetrain.resume.taking_up import TakingUp
from safetrain.resume.untracked import Untracked
from safetrain.state.store import LOOP
from safetrain.watching.progress import Progress
from safetrain.watching.publishing import published
from safetrain.watching.stalls import Stalls

# A loop over single steps would spend its time on saving, so after its first rounds that gets a tenth at most.
_ALWAYS_SAVED, _TRAINING_FOR_EACH_SAVE = 100, 10


class Rounds:
    """One call of `Checkpoint.range`."""

    _passes: Passes
    _carried: Carried

    def __init__(self, state: LoopState, ledger: Ledger, guard: MemoryGuard, stop: int) -> None:
        self._state, self._ledger, self._guard, self._stop = state, ledger, guard, stop
        self._schedule = Schedule(ledger.options.schedule.steps, ledger.options.schedule.seconds)
        self._saves, self._next_save = 0, 0.0

    def __iter__(self) -> Iterator[int]:
        with self._ledger.turn(Workers(), LOOP) as turn:
            seeds, self._passes, self._carried = self._state.layer_seeds(), Passes(), Carried(self._state.ids())
            start = self._begin(turn)
            if start < self._stop:
                turn.note_training()
                untracked, baseline = Untracked(self._state.tracked(), seeds), Baseline()
                progress = Progress(self._stop, epoch=start, unit="round")
                watched = published(progress, turn.series.name, turn.own_directory, self._guard)
                signals = Signals(terminations=True)
                end_wait = functools.partial(_end_stalled_round, signals)
                stalls = Stalls(progress, has_a_signal=lambda: signals.received, end_wait=end_wait)
                with self._passes.counting(), watched, signals, stalls.watching():
                    for number in range(start, self._stop):
                        progress.begin_epoch(number, None)
                        try:
                            yield number
                        except GeneratorExit:  # a `break`, or an error in the round, whose state may be torn
                            turn.is_over = True
                            _pass_on(signals.received)
                            raise
                        self._end_round(turn, number + 1, untracked, signals, baseline)

    def _begin(self, turn: Turn) -> int:
        """Restore the loop's checkpoint, if it has one, and return the first round."""
        tracked = self._state.tracked()
        models = list(tracked.layers.values())
        if not turn.find(Identity(tracked, self._stop, identity.compiled(models[0]) if models else {})).resuming:
            return 0
        taking_up = TakingUp(turn)
        self._state.build(saved := taking_up.checkpoint)
        taking_up.check(self._state.tracked(), taking_up.match.doubts)
        taking_up.load(self._state.tracked())
        self._state.restore_randomness(saved)
        self._passes.restore(saved.state.get("passes", {}))
        self._carried.restore(saved.state.get("own generators", {}))
        self._note_trained(turn)
        done = int(saved.state["step"])
        doing = (
            "this loop has already finished, so its result is restored"
            if done >= self._stop
            else f"resuming after round {done:,}"
        )
        tell(f"{doing}, from {saved.path}")
        return done

    def _end_round(self, turn: Turn, done: int, untracked: Untracked, signals: Signals, baseline: Baseline) -> None:
        out_of_memory = None
        try:
            check_with_cause(self._guard, baseline.likely_cause)
        except MemoryLimitError as error:
            out_of_memory = str(error)
        received, is_last = signals.received, done == self._stop
        if not (out_of_memory or received or is_last or self._is_due(done)):
            return
        started = time.monotonic()
        untracked.check(self._state.tracked())
        self._carried.check()
        path = self._save(turn, done)
        self._saves, self._next_save = self._saves + 1, started + (time.monotonic() - started) * _TRAINING_FOR_EACH_SAVE
        if out_of_memory and not is_last:
            raise MemoryLimitError(
                f"Training stopped after round {done:,}. {out_of_memory} The run is saved in {path}. "
                "Run it again to resume."
            )
        if received and not is_last:
            tell(f"{received.name} stopped training after round {done:,}. It is saved in {path}")
            turn.was_stopped = True
            raise signals.answer()

    def _is_due(self, done: int) -> bool:
        if self._schedule.due_after_epoch:
            return self._saves < _ALWAYS_SAVED or time.monotonic() >= self._next_save
        return self._schedule.due_after_block(done)

    def _save(self, turn: Turn, done: int) -> Path:
        series = turn.series
        assert series.store is not None
        state = {"run": series.run, "step": done, "finished": done == self._stop}
        state |= {"passes": self._passes.to_stored(), "own generators": self._carried.to_stored()}
        path = self._state.save(series.store, state, alone=series.replaces and not turn.has_saved)
        self._schedule.saved()
        self._note_trained(turn)
        turn.note_saved(start_weights.mark(self._state.tracked()))
        report_progress(f"{path.parent}: {series.name} round {done}")
        return path

    def _note_trained(self, turn: Turn) -> None:
        identity.note_trained(self._state.tracked(), (turn.series.run or {})["id"])


def _end_stalled_round(signals: Signals, kind: str, describe: Callable[[], str]) -> None:
    """Raise in the user's loop, from another thread. The state is torn there, so the last round's checkpoint stands."""
    if kind == "round" and (received := signals.received):
        tell(f"{received.name} ends the wait for {describe()}. That round will be run again.")
        signals.interrupt(KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received))


def _pass_on(received: signal.Signals | None) -> None:
    """Send a held signal again in a moment, since Python ignores an error from a generator that it closes."""
    if received:
        threading.Timer(0.01, os.kill, (os.getpid(), received)).start()
