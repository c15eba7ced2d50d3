"""A thread that interrupts code which never calls `MemoryGuard.check()`."""

import ctypes
import threading
from collections.abc import Callable

from safetrain.errors import MemoryLimitError

_PAUSE = 0.02


class Interrupter:
    """A thread that raises MemoryLimitError once, in the thread that started it, when `verdict` returns a message.

    Like Ctrl-C, the error arrives between two bytecodes, so it waits for a native call to return.
    """

    def __init__(self, verdict: Callable[[], str | None]) -> None:
        self.message: str | None = None
        self._verdict = verdict
        self._target = threading.get_ident()
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="safetrain-guard", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        self._dismissed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._dismissed.wait(_PAUSE):
            self.message = self._verdict()
            if self.message is not None:
                if not self._dismissed.is_set():
                    raise_in(self._target, _error_class(self.message))
                return


def raise_in(thread: int, error: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


def _error_class(message: str) -> type[MemoryLimitError]:
    """Return a subclass of MemoryLimitError with a fixed message. Python can send another thread only a class."""

    class Interruption(MemoryLimitError):
        def __init__(self, *_: object) -> None:
            super().__init__(message)

        def __reduce__(self) -> tuple[type[MemoryLimitError], tuple[str]]:
            return MemoryLimitError, (message,)

    Interruption.__module__ = MemoryLimitError.__module__
    Interruption.__name__ = Interruption.__qualname__ = MemoryLimitError.__name__
    return Interruption
