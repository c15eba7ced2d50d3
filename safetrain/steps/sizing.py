"""Whether a step's batch fits in memory, and in parts of how many rows it runs if it doesn't."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from safetrain import variables
from safetrain._private import counters
from safetrain.data.layout import Layout
from safetrain.errors import MemoryLimitError
from safetrain.memory import MemoryGuard, format_size
from safetrain.memory.usage import keep_for_reuse
from safetrain.messages import warn
from safetrain.steps.base import Step
from safetrain.tracing.footprint import Footprint, Need
from safetrain.tracing.options import Jit
from safetrain.tracing.plans import Split
from safetrain.tracing.splitting.rows import UnsplittableError, with_open_rows
from safetrain.tracing.splitting.splitter import Splitter
from safetrain.tracing.trace import Trace

_TOO_SMALL_TO_MATTER = 32 << 20
_MOST_COPIED_TO_THE_HOST = 1 << 30
# A peak may be a third above its estimate. Splitting changes no result, so it errs on the safe side.
# Refusing must be sure.
_MARGIN = 1.4
_SURE_OF_A_LIMIT, _SURE_OF_THE_MACHINE, _SURE_UNDER_XLA = 1.0, 0.7, 0.4
_REMEMBERED_LAYOUTS = 512
# A rough bound counts every tensor of a step, which is several times its peak.
_WORTH_KEEPING, _ROUGHNESS = 256 << 20, 4


@dataclass
class _Sized:
    """The memory needs and the splits of one trace of the whole batch."""

    footprint: Footprint
    splits: dict[Layout, Split | None] = field(default_factory=dict)
    traces: dict[int, Trace] = field(default_factory=dict)
    """The split traces, by the rows in a part."""
    largest_run: int = -1
    """The bytes of the largest batch that has run."""


class Sizer:
    """The keeper of one step's splits, which it chooses before a batch of a new layout runs.

    Args:
        make_trace: Traces the step, without rewrites.
        ask_jit: Returns how the step uses XLA.
    """

    def __init__(
        self, step: Step, guard: MemoryGuard, make_trace: Callable[[Layout], Trace], ask_jit: Callable[[], Jit]
    ) -> None:
        self._step, self._guard, self._make_trace, self._ask_jit = step, guard, make_trace, ask_jit
        self._wish = step.options.micro_batch_size
        self._sized: weakref.WeakKeyDictionary[Trace, _Sized] = weakref.WeakKeyDictionary()
        self._splitters: dict[Layout, Splitter | str] = {}
        self._pins: Mapping[str, int] | None = None
        self._chosen: dict[str, int] = {}
        self.latest: Split | None = None
        """The present run's split, if it has one."""

    def begin_run(self, layouts: Sequence[Layout], traces: Sequence[Trace]) -> None:
        """Choose for a run's first batches, or raise MemoryLimitError or ValueError before any has run."""
        self.latest = None
        for layout, whole in zip(layouts, traces, strict=True):
            self._trace_for(whole, layout)
            before, now = (sizes.get(_key(layout)) for sizes in (self._pins or {}, self._chosen))
            if self._pins is not None and before != now:
                warn(
                    f"The saved run took each batch {_manner(before)}, and this one takes it {_manner(now)}, so it "
                    "won't reach exactly the same weights. For that, give it the same memory and `micro_batch_size`."
                )

    def require_a_graph(self, eager_reason: str | None) -> None:
        """Raise ValueError if a split is forced on a step that has no graph to rearrange."""
        if isinstance(self._wish, int) and eager_reason:
            self._cannot_split(f"it runs eagerly ({eager_reason})")

    def run(self, whole: Trace, layout: Layout, steps: Callable[[Trace], Iterator[Any]]) -> Iterator[Any]:
        """Yield from `steps(trace)`, on the whole trace or a split one. If the device runs out, try smaller parts."""
        while True:
            trace, sized = self._trace_for(whole, layout), self._sized[whole]
            nbytes = sum(spec.nbytes for spec in layout.specs)
            undo = _back_up(whole, self._guard) if nbytes > sized.largest_run and not self._step.replicas else None
            try:
                yield from list(steps(trace)) if undo else steps(trace)
                sized.largest_run = max(sized.largest_run, nbytes)
                return
            except tf.errors.ResourceExhaustedError as error:
                self._after_exhaustion(whole, layout, undo, error)

    def running_for(self, whole: Trace) -> list[Trace]:
        """Return the traces that run this one's batches: its split ones, and itself unless all of them are split."""
        if (sized := self._sized.get(whole)) is None or not sized.traces:
            return [whole]
        return [*sized.traces.values(), *([whole] if None in sized.splits.values() else [])]

    def is_split(self, whole: Trace, layout: Layout) -> bool:
        return self._trace_for(whole, layout) is not whole

    def room(self, wanted: float) -> float:
        """Return the bytes that tensors may still take. If those are fewer than `wanted`, collect garbage first."""
        return self._guard.left(wanted - _pooled()) + _pooled()

    def forget(self) -> None:
        """Forget all about the traces, which have been dropped."""
        self._splitters.clear()
        self._sized.clear()

    def rows_in_a_part(self) -> dict[str, int]:
        """Return the rows in a part, for each layout that is split."""
        return {**(self._pins or {}), **self._chosen} if self._wish == "auto" else dict(self._chosen)

    @contextlib.contextmanager
    def pinned(self, stored: Mapping[str, int]) -> Iterator[None]:
        """For the length of a resumed fit, split as its checkpoint says, where that fits."""
        self._pins = stored
        for sized in self._sized.values():
            sized.splits.clear()
        try:
            yield
        finally:
            self._pins = None

    def _trace_for(self, whole: Trace, layout: Layout) -> Trace:
        if (sized := self._sized.get(whole)) is None:
            sized = self._sized[whole] = _Sized(Footprint(whole))
        if layout not in sized.splits:
            if len(sized.splits) >= _REMEMBERED_LAYOUTS:
                sized.splits.clear()
            self._note(sized, layout, self._choose(whole, layout))
            self._spare_page_faults(sized.footprint, layout)
        if (split := sized.splits[layout]) is None:
            return whole
        self.latest = self.latest if self.latest and self.latest.batch_size > split.batch_size else split
        if split.rows not in sized.traces:
            splitter = self._splitter(whole, layout)
            assert not isinstance(splitter, str)
            sized.traces[split.rows] = splitter.trace(whole.layout, split.rows, self._ask_jit())
        return sized.traces[split.rows]

    def _spare_page_faults(self, footprint: Footprint, layout: Layout) -> None:
        """Where there is room to spare, keep a large step's memory for the next step, as oneDNN's pool would."""
        if counters.onednn_is_on() or self._step.device.is_gpu or self._step.replicas:
            return
        if (bound := footprint.rough_bound(layout)) > _WORTH_KEEPING and 2 * bound < self.room(0):
            keep_for_reuse(bound / _ROUGHNESS)

    def _note(self, sized: _Sized, layout: Layout, split: Split | None) -> None:
        sized.splits[layout] = split
        self._chosen.pop(_key(layout), None)
        if split:
            self._chosen[_key(layout)] = split.rows

    def _choose(self, whole: Trace, layout: Layout) -> Split | None:
        rows = layout.rows or 1
        if isinstance(self._wish, int) and rows > self._wish:
            return self._forced(whole, layout, self._wish)
        pin = self._pins.get(_key(layout)) if self._pins and self._wish == "auto" else None
        need = self._need(whole, layout)
        fits = pin and (need is None or need.in_parts(pin) <= self.room(need.in_parts(pin)))
        if pin and fits and not self._obstacle(whole, layout, pin):
            return Split(rows, pin, "the checkpoint's run was split so")
        if need is None or need.total * _MARGIN <= (room := self.room(need.total * _MARGIN)):
            return None
        split = self._split_to_fit(whole, layout, need, room)
        if isinstance(split, Split):
            return split
        self._require(need, need.total, split)
        return None

    def _split_to_fit(self, whole: Trace, layout: Layout, need: Need, room: float) -> Split | str:
        """Return a split that fits and changes no result, or why there is none."""
        if need.in_parts(1) >= need.total or need.in_parts(2) > room:
            return "its parts wouldn't fit either"
        if self._wish != "auto":
            return f"micro_batch_size={self._wish}"
        if isinstance(splitter := self._splitter(whole, layout), str):
            return splitter
        room = self.room(need.total) - 2 * need.rows * splitter.bytes_joined  # tracing the step has taken some
        if need.in_parts(1) > room:
            return (
                splitter.dependence(layout, 1)
                or "what its parts leave behind, such as their outputs, wouldn't fit either"
            )
        size, reason = _part_for(need, room), f"a whole batch needs about {format_size(need.total)}"
        return splitter.dependence(layout, size) or Split(need.rows, size, reason)

    def _forced(self, whole: Trace, layout: Layout, size: int) -> Split:
        if need := self._need(whole, layout):
            self._require(need, need.in_parts(size), None)
        if isinstance(splitter := self._splitter(whole, layout), str):
            self._cannot_split(splitter)
        # The answer only goes into the plan's sentence, so the first batch speaks for those of other shapes.
        return Split(layout.rows or 1, size, f"micro_batch_size={size}", splitter.dependence(splitter.example, size))

    def _need(self, whole: Trace, layout: Layout) -> Need | None:
        """Return a step's need; or None if that is plainly small, or is a matter for a device with its own memory."""
        footprint = self._sized[whole].footprint
        if self._step.replicas or self._step.device.has_own_memory:
            return None
        bound = footprint.rough_bound(layout) * _MARGIN
        return None if bound < _TOO_SMALL_TO_MATTER or bound <= self.room(0) else footprint.need(layout)

    def _obstacle(self, whole: Trace, layout: Layout, size: int) -> str | None:
        """Return why "auto" may not split a batch."""
        if self._wish != "auto":
            return f"micro_batch_size={self._wish}"
        splitter = self._splitter(whole, layout)
        return splitter if isinstance(splitter, str) else splitter.dependence(layout, size)

    def _splitter(self, whole: Trace, layout: Layout) -> Splitter | str:
        """Return the splitter for such batches, or why there is none."""
        if self._step.replicas:
            return "it runs under a distribution strategy"
        if (opened := with_open_rows(whole.layout, layout)) not in self._splitters:
            try:
                self._splitters[opened] = Splitter(opened, layout, self._make_trace)
            except UnsplittableError as error:
                self._splitters[opened] = str(error)
        return self._splitters[opened]

    def _require(self, need: Need, nbytes: int, obstacle: str | None) -> None:
        """Raise MemoryLimitError if it is sure that `nbytes` don't fit. The obstacle is None for a forced part."""
        sure = _SURE_OF_THE_MACHINE if self._guard.limit is None else _SURE_OF_A_LIMIT
        if (nbytes - need.setup) * (_SURE_UNDER_XLA if self._ask_jit().forced else sure) <= (room := self.room(nbytes)):
            return
        rows = need.rows if obstacle else self._wish
        try:
            self._guard.require(nbytes - _pooled(), f"one `{self._step.name}` on {rows:,} rows")
        except MemoryLimitError as error:
            whole = _largest(need.rows, lambda size: need.of(size) * _MARGIN <= room)
            part = _largest(need.rows, lambda size: need.in_parts(size) * _MARGIN <= room)
            raise MemoryLimitError(f"{error} {self._advice(obstacle, whole, part)}") from None

    def _after_exhaustion(
        self, whole: Trace, layout: Layout, undo: Callable[[], None] | None, error: Exception
    ) -> None:
        """Halve the parts, or raise MemoryLimitError."""
        sized, rows = self._sized[whole], layout.rows or 1
        failed = split.rows if (split := sized.splits[layout]) else rows
        half = _largest(failed, lambda size: size <= (failed + 1) // 2)
        if undo is None:
            state, obstacle = "The weights may hold a part of that step, so go on from a checkpoint.", ""
        else:
            undo()
            state, obstacle = "The weights are as they were before it.", ""
            if half and (found := self._obstacle(whole, layout, half)):
                obstacle = found
            elif half:
                self.latest = None
                self._note(sized, layout, Split(rows, half, "the device ran out of memory on more"))
                return
        need = format_size(sized.footprint.need(layout).of(failed))
        raise MemoryLimitError(
            f"The device ran out of memory in one `{self._step.name}` on {failed:,} rows, which needs about {need}. "
            f"{state} {self._advice(None if split and self._wish != 'auto' else obstacle, half, half)}"
        ) from error

    def _advice(self, obstacle: str | None, batch_size: int | None, part: int | None) -> str:
        if batch_size is None or (obstacle is None and part is None):
            return "No smaller `batch_size` would do: make the model or its input smaller, or use mixed precision."
        if obstacle is None:
            return f"The step is too large: use micro_batch_size={part}, or batch_size={batch_size}."
        advice = f"The batch is too large: use batch_size={batch_size}."
        if obstacle:
            advice += f" It isn't split into parts, because {obstacle}."
        if part is None or obstacle in self._splitters.values() or self._step.replicas:
            return advice
        caveat = " all the same, with each part on its own" if obstacle and self._wish == "auto" else ""
        return f"{advice} To split it{caveat}, pass micro_batch_size={part} to SafeTrainer."

    def _cannot_split(self, reason: str) -> NoReturn:
        raise ValueError(
            f"micro_batch_size={self._wish} can't split `{self._step.name}`, because {reason}. "
            "Drop `micro_batch_size`, and use a smaller `batch_size`."
        )


def _largest(rows: int, fits: Callable[[int], bool]) -> int | None:
    """Return the largest power of two below `rows` that fits. Such coarse sizes rarely change from run to run."""
    return next(filter(fits, (1 << power for power in reversed(range(math.ceil(math.log2(rows)))))), None)


def _part_for(need: Need, room: float) -> int:
    """Return the rows in a part. Smaller parts cost little time, so there is room for twice as many."""
    return _largest(need.rows, lambda size: need.in_parts(2 * size) * _MARGIN <= room) or 1


def _pooled() -> int:
    """Return the bytes that earlier steps have left in TensorFlow's pool, where the next one will find them."""
    now, peak = counters.tensor_pool()
    return peak - now


def _back_up(trace: Trace, guard: MemoryGuard) -> Callable[[], None] | None:
    """Return what undoes a step that fails halfway; or None if the copy would itself take much memory."""
    written = trace.written_variables
    size = sum(map(variables.nbytes, written))
    if not trace.device.is_gpu:
        return variables.remember(written) if size < _TOO_SMALL_TO_MATTER else None
    if size > min(_MOST_COPIED_TO_THE_HOST, guard.left(2 * size) / 2):
        return None
    on_the_host = [np.array(variables.view(variable)) for variable in written]

    def undo() -> None:
        for variable, value in zip(written, on_the_host, strict=True):
            variables.assign(variable, value)

    return undo


def _key(layout: Layout) -> str:
    return " ".join(map(str, layout.leaves))


def _manner(rows: int | None) -> str:
    return "whole" if rows is None else f"in parts of {rows:,} rows"
