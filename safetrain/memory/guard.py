"""MemoryGuard: stops the program before memory stops the computer."""

import contextlib
import gc
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType

from safetrain.errors import MemoryLimitError
from safetrain.memory.causes import HOW_TO_FIND_A_LEAK, LARGE_RISE, UNKNOWN, Activity, Cause, Ledger, Named
from safetrain.memory.growth import Growth
from safetrain.memory.interrupter import Interrupter
from safetrain.memory.limits import KillLimit, Limit, MachineLimit, StatedLimit
from safetrain.memory.room import capacity
from safetrain.memory.sizes import Size, format_size, parse_limit
from safetrain.memory.supervision import Supervision, report_dead_end, request_restart_if_memory_ends_the_program
from safetrain.memory.tree import ProcessTree
from safetrain.memory.usage import memory_usage, trim
from safetrain.memory.watch import Status, WaitEnded, Watch
from safetrain.memory.watchdog import Watchdog
from safetrain.messages import warn

_SECONDS_BETWEEN_READINGS = 0.01
_SECONDS_BETWEEN_RUNS = 10.0
_NEARLY_FULL = 0.8

LikelyCause = Callable[[], str | None]


class MemoryGuard:
    """A guard that raises MemoryLimitError when this process passes `limit`, or is about to exhaust the machine.

    As a context manager it interrupts its block wherever that happens to be. Code that calls `check()` is
    stopped only there, where its state is whole and can be saved:

        with MemoryGuard("8GiB") as guard:
            for batch in batches:
                guard.check()
                train(batch)

    Under `safetrain run` or `isolated`, it also stops a growing job shortly before they would kill it.

    Args:
        limit: A size, which is strict; "auto", which stops only a process that keeps growing when the machine or
            the container is nearly out of memory; or None, for no guard.
        kill: While the block runs, have a separate process kill this one and its descendants at the limit,
            which works even inside a native call.

    Raises:
        MemoryLimitError: If the process is over the limit already.
    """

    _warned_of_full_machine = False

    def __init__(self, limit: Size | None = "auto", *, kill: bool = False) -> None:
        if limit is None and kill:
            raise ValueError('kill=True needs a limit, but limit=None turns the guard off. Pass a size or "auto".')
        self.limit = parse_limit(limit)
        self._machine = None if limit is None else MachineLimit()
        self._limits = [*_limits_around(self.limit), self._machine] if self._machine else []
        self._ledger = Ledger(memory_usage()) if self._machine else None
        self._watches: list[Watch] = []
        self._turn = threading.RLock()
        self.restart_helps = True
        """Whether a new process would get further than the one that this guard has last stopped."""
        self._kill = kill
        self._growth = Growth()
        self._next_reading = 0.0
        self._depth, self._fullness_judged_at = 0, -LARGE_RISE
        self._checked_by_hand = False
        self._interrupter: Interrupter | None = None
        self._watchdog: Watchdog | None = None
        self._watchdog_limit: list[Limit] = []
        if self.limit is not None and memory_usage() > self.limit and (used := _after_collecting()) > self.limit:
            _report_if_nothing_has_leaked(used, "The limit is below what the program needs to begin.")
            raise MemoryLimitError(
                f"The memory limit {limit!r} ({format_size(self.limit)}) is below the {format_size(used)} that this "
                'process already holds. The limit is for the whole process: raise it, or pass "auto".'
            )

    def __enter__(self) -> "MemoryGuard":
        if self._depth == 0 and self._limits:
            if time.monotonic() - self._growth.latest[0] > _SECONDS_BETWEEN_RUNS:
                self._growth = Growth()
            if self._kill:
                self._start_watchdog()
            if not self._checked_by_hand:
                self._interrupter = Interrupter(self._verdict)
        self._depth += 1
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        try:
            message = self._dismiss_interrupter()
        finally:
            if self._watchdog is not None:
                self._watchdog.stop()
                self._watchdog, self._watchdog_limit = None, []
        if message is not None and error is None:  # the block ended first, or swallowed the error
            raise MemoryLimitError(message)

    def check(self) -> None:
        """Raise MemoryLimitError if it is time to stop, even after collecting garbage. Cheap enough for every step."""
        self._check(None)

    def require(self, nbytes: int, what: str) -> None:
        """Raise MemoryLimitError now if `nbytes` more, for `what` ("the optimizer's state"), can't fit."""
        self._hand_over()
        if not self._limits:
            return
        used = memory_usage()
        if self._tightest(used).left(used) < nbytes:
            used = _after_collecting()
            limit = self._tightest(used)
            if (left := limit.left(used)) < nbytes:
                _report_if_nothing_has_leaked(used, f"There is no room for {what}.")
                raise MemoryLimitError(
                    f"There is no room for {what}: that takes {format_size(nbytes)}, this process already holds "
                    f"{format_size(used)}, and {format_size(max(0, left))} is left. {limit.remedy(nbytes - left)}"
                )
        if used > self._fullness_judged_at + LARGE_RISE:  # reading the machine's size takes a millisecond
            self._fullness_judged_at = used
            self._warn_once_if_machine_is_full(used)

    def left(self, wanted: float = 0) -> float:
        """Return the bytes that may still be taken. If those are fewer than `wanted`, collect garbage first."""
        if not self._limits:
            return math.inf
        used = memory_usage()
        if self._tightest(used).left(used) < wanted:
            used = _after_collecting()
        return self._tightest(used).left(used)

    def seconds_left(self) -> float | None:
        """Return the time until the limit at the present rate, or None unless `check()` has seen steady growth."""
        rate = self._growth.steady_rate()
        if rate is None:
            return None
        used = memory_usage()
        return max(0, self._tightest(used).left(used)) / rate

    def _check(self, likely_cause: LikelyCause | None) -> None:
        if not self._checked_by_hand:
            self._hand_over()
        if self._limits and time.monotonic() >= self._next_reading and (message := self._verdict(likely_cause)):
            raise MemoryLimitError(message)

    def _verdict(self, likely_cause: LikelyCause | None = None) -> str | None:
        with self._turn:
            now, used = time.monotonic(), memory_usage()
            self._next_reading = now + _SECONDS_BETWEEN_READINGS
            self._growth.add(now, used)
            watch = self._watches[-1] if self._watches else None
            if watch and watch.breach:
                return self._message(*watch.breach, likely_cause)
            ledger = watch.ledger if watch else self._ledger or Ledger(used)
            self._ledger = None if watch else ledger
            ledger.note(used, watch.status.activity(sys._getframe()) if watch else UNKNOWN)
            if reason := self._breach(used, self._limits + self._watchdog_limit):
                self._next_reading = 0.0
                return self._message(reason, self._cause(ledger, watch), likely_cause)
            ledger.close_stretch(used)
            report_dead_end("")
            return None

    def _breach(self, used: int, limits: list[Limit], *, collects: bool = True) -> str | None:
        for limit in limits:
            if limit.breach(used) and (
                reason := limit.breach(used := _after_collecting() if collects else _after_trimming(), again=True)
            ):
                return reason
        return None

    def _cause(self, ledger: Ledger, watch: Watch | None) -> Cause:
        if not self._checked_by_hand and not watch:  # no check marks a step, so only the pace tells anything
            return self._growth.cause()
        if self._machine and (in_workers := self._machine.in_workers) > ledger.rise + LARGE_RISE:
            return Cause(
                f"The worker processes of its input pipeline hold {format_size(in_workers)}. Look at what each keeps "
                "from batch to batch, or use fewer `workers`."
            )
        cause = ledger.cause(watch.status.data_bytes() if watch else 0)
        return (watch and cause.is_growth and watch.status.explain(ledger.rise)) or cause

    def _message(self, reason: str, cause: Cause, likely_cause: LikelyCause | None) -> str:
        self.restart_helps = cause.restart_helps
        _report(cause)
        if Supervision.current() is not None:
            request_restart_if_memory_ends_the_program()
        sentences = [cause.text]
        if cause.is_growth and Named.sentence:
            sentences = [self._growth.describe(), Named.sentence]
        elif cause.is_growth:
            sentences = [self._growth.describe(), cause.text, (likely_cause and likely_cause()) or HOW_TO_FIND_A_LEAK]
        return " ".join(filter(None, [f"{reason[0].upper()}{reason[1:]}.", *sentences]))

    def _look(self, watch: Watch, activity: Activity) -> int:
        """Take a reading between two checks, in the watch's thread. Return the bytes that are left."""
        if not self._turn.acquire(blocking=False):  # whoever has the turn may be waiting for this thread to end
            return 0
        try:
            used, ledger = memory_usage(), watch.ledger
            before = ledger.rise_during(activity)
            ledger.note(used, activity)
            rise = ledger.rise_during(activity)
            if rise.bit_length() > before.bit_length() and rise >= LARGE_RISE and Supervision.current():
                _report(self._cause(ledger, watch))  # the supervisor may kill this process before any check
            if watch.breach is None and rise >= LARGE_RISE and (activity.is_wait or activity.is_callback):
                # A callback's memory is gone by the next check. Only a stated limit minds that.
                stated = self._limits[:1] if self.limit is not None else []
                is_urgent = activity.is_wait and rise > 4 * LARGE_RISE  # a buffer fills on during a collection
                if reason := self._breach(used, self._limits if activity.is_wait else stated, collects=not is_urgent):
                    watch.breach, self._next_reading = (reason, self._cause(ledger, watch)), 0.0
                    if activity.is_wait:
                        watch.status.end_wait()
            return self._tightest(used).left(used)
        finally:
            self._turn.release()

    @contextlib.contextmanager
    def _watching(self, status: Status) -> Iterator[None]:
        if self._machine is None:
            yield
            return
        self._hand_over()
        used = memory_usage()
        if not self._watches:
            report_dead_end("")
        with self._machine.counting_workers(status.has_workers):
            self._watches.append(watch := Watch(status, used, self._tightest(used).left(used), self._look))
            try:
                yield
            except WaitEnded as ended:
                if watch.breach is None:  # it is that of a call around this one
                    raise
                raise MemoryLimitError(f"{self._message(*watch.breach, None)} {ended}".rstrip()) from None
            finally:
                watch.end()
                self._watches.remove(watch)
        if not self._watches:
            report_dead_end("")  # whatever comes after this call is none of its doing
        if watch.breach:
            warn(f"The limit was passed after the last step: {watch.breach[0]}. {watch.breach[1].text}")

    def _tightest(self, used: int) -> Limit:
        return min(self._limits + self._watchdog_limit, key=lambda limit: limit.left(used))

    def _hand_over(self) -> None:
        self._checked_by_hand = True
        self._dismiss_interrupter()

    def _dismiss_interrupter(self) -> str | None:
        interrupter, self._interrupter = self._interrupter, None
        if interrupter is None:
            return None
        interrupter.dismiss()
        return interrupter.message

    def _start_watchdog(self) -> None:
        self._watchdog = Watchdog(self.limit)
        if self.limit is not None:
            self._watchdog_limit = [KillLimit(self.limit, ProcessTree(os.getpid(), spare=[self._watchdog.pid]))]

    @classmethod
    def _warn_once_if_machine_is_full(cls, used: int) -> None:
        if cls._warned_of_full_machine or used < _NEARLY_FULL * (total := capacity()):
            return
        cls._warned_of_full_machine = True
        warn(
            f"Before training starts, this process holds {format_size(used)} of the {format_size(total)} of RAM "
            'that it may use. If that is your data, leave it on disk as a memory map, np.load(path, mmap_mode="r"), '
            "or store it as float32."
        )


def check_with_cause(guard: MemoryGuard, likely_cause: LikelyCause) -> None:
    """Call `guard.check()`, and put the sentence that `likely_cause` returns in its error."""
    guard._check(likely_cause)


def ceiling_of(guard: MemoryGuard) -> int | None:
    """Return the bytes at which the guard would stop this process, as things stand."""
    return None if math.isinf(left := guard.left(-math.inf)) else guard.limit or memory_usage() + int(left)


def watching(guard: MemoryGuard, status: Status) -> contextlib.AbstractContextManager[None]:
    """Watch a loop that calls `guard.check()`, to see where memory rises, and to act while it waits for a batch."""
    return guard._watching(status)


def _report(cause: Cause) -> None:
    report_dead_end("" if cause.restart_helps else cause.text)


def _report_if_nothing_has_leaked(used: int, cause: str) -> None:
    if Ledger(used).inherited < LARGE_RISE:
        report_dead_end(cause)


def _limits_around(stated: int | None) -> list[Limit]:
    limits: list[Limit] = [] if stated is None else [StatedLimit(stated)]
    supervision = Supervision.current()
    if supervision is not None and supervision.limit is not None:
        limits.append(KillLimit(supervision.limit, ProcessTree(supervision.root, spare=supervision.spare)))
    return limits


def _after_collecting() -> int:
    gc.collect()
    return _after_trimming()


def _after_trimming() -> int:
    trim()
    return memory_usage()
