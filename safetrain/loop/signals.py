"""Signals as a flag, read between blocks, where the state is whole."""

import signal
import threading
from types import FrameType, TracebackType
from typing import Any


class Signals:
    """The handlers that hold a signal back until the state is whole.

    They take Ctrl-C, and with `terminations` also SIGTERM and SIGUSR1. A second Ctrl-C aborts at once.
    """

    def __init__(self, *, terminations: bool) -> None:
        self.received: signal.Signals | None = None
        self._names = ["SIGINT", *(["SIGTERM", "SIGUSR1"] if terminations else [])]
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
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

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.received is not None:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
