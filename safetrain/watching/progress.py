"""How far a loop has come, in a form that another thread can read at no cost to the loop."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class Counter(Protocol):
    """A count of the batches of the present epoch, such as a feed's."""

    step: int


@dataclass
class Progress:
    """The progress of one call."""

    epochs: int
    counters: Sequence[Counter] = ()
    """That of the call's own data, and then that of any validation data."""
    epoch: int = 0
    steps: int | None = None
    unit: str = "epoch"
    validation_may_be_endless: bool = False
    history: Callable[[], Mapping[str, Sequence[Any]]] = dict
    title: str = ""
    stall: str | None = None
    epochs_begun: int = 0
    has_read: bool = False
    """Whether the first batch has come, and a resumed run has found its place."""
    has_validated: bool = False

    def begin_epoch(self, epoch: int, steps: int | None) -> None:
        for counter in self.counters:
            counter.step = 0
        self.epoch, self.steps, self.epochs_begun = epoch, steps, self.epochs_begun + 1

    def end_validation(self) -> None:
        self.has_validated, self.validation_may_be_endless = True, False

    @property
    def step(self) -> int:
        return self.counters[0].step if self.counters else 0


def history_of(model: Any) -> Mapping[str, Sequence[Any]]:
    return getattr(getattr(model, "history", None), "history", {})


@contextlib.contextmanager
def every(seconds: float, job: Callable[[], None]) -> Iterator[None]:
    """Repeat a job in a thread of its own, for the length of the block."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            job()

    (thread := threading.Thread(target=repeat, name="safetrain-watching", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        if thread is not threading.current_thread():  # as when a collection ends a dropped loop
            thread.join()
