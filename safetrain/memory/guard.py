"""MemoryGuard: stops the program before memory stops the computer."""

import gc
import math
import os
import time
from collections.abc import Callable
from types import TracebackType

from safetrain.errors import MemoryLimitError
from safetrain.memory.growth import Growth
from safetrain.memory.interrupter import Interrupter
from safetrain.memory.limits import KillLimit, Limit, MachineLimit, StatedLimit
from safetrain.memory.room import capacity
from safetrain.memory.sizes import Size, format_size, parse_limit
from safetrain.memory.supervision import Supervision, request_restart_if_memory_ends_the_program
from safetrain.memory.tree import ProcessTree
from safetrain.memory.usage import memory_usage, trim
from safetrain.memory.watchdog import Watchdog
from safetrain.messages import warn

_SECONDS_BETWEEN_READINGS = 0.01
_SECONDS_BETWEEN_RUNS = 10.0
_NEARLY_FULL = 0.8
_HOW_TO_FIND_A_LEAK = "To find a leak, use `safetrain doctor` or `safetrain.diagnose`."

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
        self._limits = [] if limit is None else _limits_around(self.limit)
        self._kill = kill
        self._growth = Growth()
        self._next_reading = 0.0
        self._depth = 0
        self._checked_by_hand = False
        self._interrupter: Interrupter | None = None
        self._watchdog: Watchdog | None = None
        self._watchdog_limit: list[Limit] = []
        if self.limit is not None and memory_usage() > self.limit and (used := _after_collecting()) > self.limit:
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
                raise MemoryLimitError(
                    f"There is no room for {what}: that takes {format_size(nbytes)}, this process already holds "
                    f"{format_size(used)}, and {format_size(max(0, left))} is left. {limit.remedy(nbytes - left)}"
                )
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
        now, used = time.monotonic(), memory_usage()
        self._next_reading = now + _SECONDS_BETWEEN_READINGS
        self._growth.add(now, used)
        for limit in self._limits + self._watchdog_limit:
            if limit.breach(used) and (reason := limit.breach(used := _after_collecting(), again=True)):
                self._next_reading = 0.0
                if Supervision.current() is not None:
                    request_restart_if_memory_ends_the_program()
                advice = (likely_cause and likely_cause()) or _HOW_TO_FIND_A_LEAK
                return " ".join(filter(None, [f"{reason[0].upper()}{reason[1:]}.", self._growth.describe(), advice]))
        return None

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
    """As `guard.check()`, with this function's sentence in the error. The parts that know TensorFlow have one."""
    guard._check(likely_cause)


def _limits_around(stated: int | None) -> list[Limit]:
    limits: list[Limit] = [] if stated is None else [StatedLimit(stated)]
    supervision = Supervision.current()
    if supervision is not None and supervision.limit is not None:
        limits.append(KillLimit(supervision.limit, ProcessTree(supervision.root, spare=supervision.spare)))
    return [*limits, MachineLimit()]


def _after_collecting() -> int:
    gc.collect()
    trim()
    return memory_usage()
