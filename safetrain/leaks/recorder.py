"""Records a program's memory: frequent cheap samples, the hooked calls between them, and an occasional census."""

import gc
import sys
from collections.abc import Iterable
from types import FrameType, TracebackType

import psutil

from safetrain._private import counters
from safetrain._private.hooks import Hooks
from safetrain.leaks import candidates
from safetrain.leaks.calls import CallLog
from safetrain.leaks.census import Census, take_census
from safetrain.leaks.counts import read_counts
from safetrain.leaks.waits import WaitTimer
from safetrain.leaks.window import BLOCK_BYTES, Sample, Window
from safetrain.memory import live_heap, memory_usage, trim


def is_importing(package: str) -> bool:
    return getattr(getattr(sys.modules.get(package), "__spec__", None), "_initializing", False)


class MemoryRecorder:
    """A recorder of samples, which it groups into windows.

    Args:
        root: The function between whose calls the samples are taken. Without one, they fall anywhere in the program.
    """

    def __init__(self, root: object = None) -> None:
        self.calls = CallLog()
        self.samples: list[Sample] = []
        self.windows: list[Window] = []
        self.current: Window | None = None
        self.census: Census | None = None
        self._root = root
        self._hooks: Hooks | None = None
        self._process = psutil.Process()
        self._waits = WaitTimer()

    def __enter__(self) -> "MemoryRecorder":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._hooks is not None:
            self._hooks.remove()

    def sample(self, at: float) -> None:
        """Record the memory, and start listening to TensorFlow if it has been imported by now."""
        if self._hooks is None and counters.loaded("framework.ops") and not is_importing("tensorflow"):
            self._hooks = Hooks(self.calls)
        self._waits.sample(at)
        self.samples.append(self._measure(at))
        if self.current is not None:
            self.current.samples.append(self.samples[-1])

    def worth_a_census(self) -> bool:
        """Tell whether memory or a graph has grown enough in the current window to be worth the pause of a census."""
        return self.current is None or self.current.moved() or self.calls.saw_graphs_grow()

    def start_window(self, frames: Iterable[FrameType] = ()) -> None:
        """Collect garbage and take a census, which ends the current window and starts the next.

        Args:
            frames: Frames that have ended but still hold their variables, as those of a traceback do.
        """
        at, window, before = self.samples[-1].at, self.current, self.census
        self.current = None  # if Ctrl-C comes now, a half-finished window is not judged
        gc.collect()
        if window is not None:
            window.collected = self._measure(at)
            if window.gauge() == "used":
                trim()
                window.trimmed = window.collected.used - memory_usage()
        recent, longest_wait = self.calls.take(), self._waits.take_longest()
        self.census = take_census(self._root, frames, before, skip=self.calls.graphs)
        if window is not None and before is not None:
            has_waited = longest_wait > window.span / 2
            window.candidates = candidates.gather(
                recent, before, self.census, self.calls.totals["steps"], has_waited=has_waited
            )
            self.windows.append(window)
        del before, recent  # or the next window would start with them, and end without
        self.current = Window([self._measure(at)], aligned=self._root is not None)

    def _measure(self, at: float) -> Sample:
        counts = read_counts() | self.calls.totals
        space = self._process.memory_info()
        tensors, tensors_peak = counters.tensor_pool()
        return Sample(
            at=at,
            used=memory_usage(),
            heap=(live_heap() or 0) + counts["Python objects"] * BLOCK_BYTES,
            tensors=tensors,
            tensors_peak=tensors_peak,
            reserved=space.vms + getattr(space, "data", 0),  # an arena of malloc grows only the second
            full_collections=gc.get_stats()[-1]["collections"],
            counts=counts,
        )
