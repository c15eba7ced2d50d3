"""Signals as a flag, read between blocks, where the state is whole."""

import os
import signal
import sys
import threading
from types import FrameType, TracebackType
from typing import Any

from safetrain import costs

_holding: list["Signals"] = []
_forking = threading.local()


class HookEnded(BaseException):
    """The error by which a signal ends a callback's hook that has stalled. A hook's own `except` doesn't catch it."""


class Signals:
    """The handlers that hold a signal back until the state is whole.

    They take Ctrl-C, and with `terminations` also SIGTERM and SIGUSR1. A second Ctrl-C aborts at once. A process
    that is forked meanwhile gets the program's own handlers back.
    """

    def __init__(self, *, terminations: bool) -> None:
        self.received: signal.Signals | None = None
        self._names = ["SIGINT", *(["SIGTERM", "SIGUSR1"] if terminations else [])]
        self._previous: dict[signal.Signals, Any] = {}
        self._interruption: tuple[type[BaseException] | BaseException, costs.Part | None] | None = None

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            _holding.append(self)
            for number in (getattr(signal, name) for name in self._names if hasattr(signal, name)):
                handler = signal.getsignal(number)
                # A program that handles Ctrl-C itself, or ignores a signal, keeps its way.
                if handler is signal.default_int_handler or (
                    number != signal.SIGINT and handler not in (None, signal.SIG_IGN)
                ):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self in _holding:
            _holding.remove(self)
        if self.received and error is None:  # it came after the last block
            raise self.answer()

    def answer(self) -> BaseException:
        """Run the program's own handler for the signal received, and return what ends the fit."""
        assert self.received is not None
        if self.received == signal.SIGINT:
            return KeyboardInterrupt()
        if callable(handler := self._previous.get(self.received)):
            handler(self.received, None)
        return SystemExit(128 + self.received)

    def interrupt(self, error: type[BaseException] | BaseException, part: costs.Part | None = None) -> None:
        """From another thread: raise an error in the loop's, if that is still in `part`. It ends a system call too."""
        if sys.platform != "win32" and self.received in self._previous:
            self._interruption = error, part
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if interruption := self._interruption:
            self._interruption = None
            if interruption[1] is None or costs.is_in(interruption[1]):
                raise interruption[0]
            return
        if number == signal.SIGINT and self.received is not None:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)


def _block_for_fork() -> None:
    """Block the held signals during a fork. Python drops one that reaches a child before its first line."""
    held = {number for each in _holding for number in each._previous}
    _forking.blocked = held and held - signal.pthread_sigmask(signal.SIG_BLOCK, held)


def _unblock() -> None:
    if blocked := getattr(_forking, "blocked", None):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)


def _let_go_in_child() -> None:
    """Give a forked child the program's own handlers back, as no loop there would ever read the flag."""
    while _holding:
        holder = _holding.pop()
        for number, handler in holder._previous.items():
            if signal.getsignal(number) == holder._note:
                signal.signal(number, handler)
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_let_go_in_child)
