"""The marks that a call leaves before its first step, so that a patched call can leave none if it goes to Keras."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass
class Marks:
    """Those of one call."""

    undos: list[Callable[[], object]] = field(default_factory=list)
    """Each puts back something that reading the first batches has moved, such as a shuffle."""
    hooks: set[str] = field(default_factory=set)
    """The callbacks' hooks that have fired."""

    def undo(self) -> None:
        while self.undos:
            self.undos.pop()()


_current: contextvars.ContextVar[Marks | None] = contextvars.ContextVar("marks", default=None)


def current() -> Marks | None:
    return _current.get()


@contextlib.contextmanager
def collected(marks: Marks) -> Iterator[None]:
    token = _current.set(marks)
    try:
        yield
    finally:
        _current.reset(token)
