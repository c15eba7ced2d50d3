"""What the loop tells the memory guard: what it is doing at any moment, and what in it may hold much memory."""

import functools
import os
import traceback
from collections.abc import Callable, Sequence
from types import FrameType

from safetrain import packages
from safetrain._private import counters
from safetrain._private.editions import kinds
from safetrain.data.datasets import DatasetSource
from safetrain.data.feed import Feed
from safetrain.data.py_datasets import PyDatasetSource
from safetrain.leaks import buffers
from safetrain.leaks.sites import is_users, variables
from safetrain.memory import format_size
from safetrain.memory.causes import UNKNOWN, Activity, Cause

_OUTPUTS_ADVICE = "Write them to a memory map with predict(out=...), or take them in batches from `iter_predict`."
# An allocator takes a few steps to find its size.
_FIRST_STEPS = 3
_CALLERS_OF_HOOKS = ("safetrain.loop.callback_list", "safetrain.loop.batch_hooks")


def _smaller_batch(rise: int) -> str:
    return "A step needs that much: pass a smaller `batch_size`, or have `micro_batch_size` split each batch."


def _smaller_validation_batch(rise: int) -> str:
    return "A step needs that much: pass a smaller `validation_batch_size`."


def _more_room(rise: int) -> str:
    return "The model needs that much: raise the limit, or use a smaller model or an optimizer with less state."


def _lighter_callback(rise: int) -> str:
    return "Have it work on less at a time, remove it, or raise the limit."


def _no_histograms(rise: int) -> str:
    return "Its histograms take many times the size of each weight: pass histogram_freq=0, or raise the limit."


_STEP = Activity("in one step", _smaller_batch)
_VALIDATION_STEP = Activity("in one step of validation", _smaller_validation_batch)
_LATER_STEPS = Activity("over many steps")
_PREPARING = Activity("while the steps were traced and their variables made", _more_room)
_SAVING = Activity("while a checkpoint was saved", _more_room)


class LoopStatus:
    """The loop of one call, as its guard sees it. It reads the loop's stack, so the loop itself does nothing for it."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = feeds
        self._sources = [feed.source for feed in feeds]
        self._wait = Activity("while a batch was awaited", functools.partial(_lighter_input, feeds), is_wait=True)
        self.has_workers = any(source.starts_processes for source in self._sources)
        self.output_bytes: Callable[[], int] = lambda: 0

    def activity(self, frame: FrameType | None) -> Activity:
        frames = [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []
        modules = [each.f_globals.get("__name__", "") for each in frames]
        activity, feed = UNKNOWN, self._feeds[0]
        for position, module in enumerate(modules):
            if module in _CALLERS_OF_HOOKS and (hook := _hook_among(frames[position:], modules[position:])):
                return hook
            if module.startswith("safetrain.data.") and activity is not _SAVING:
                return self._wait
            if module == "safetrain.loop.validation":
                feed = self._feeds[-1]
            elif module == "safetrain.loop.start" or frames[position].f_code.co_name == "prepare":
                activity = _PREPARING if module.startswith("safetrain.") else activity
            elif module == "safetrain.state.checkpoints":
                activity = _SAVING
            elif module in ("safetrain.loop.blocks", "safetrain.memory.guard"):
                first = _STEP if feed is self._feeds[0] else _VALIDATION_STEP
                activity = first if feed.steps_since_largest <= _FIRST_STEPS else _LATER_STEPS
            elif module == "safetrain.steps.runner":
                break  # a step makes its tensors with the help of `data`, and that is no wait
        return activity

    def data_bytes(self) -> int:
        return sum({source.resident_bytes for source in self._sources})  # `validation_split` shares its arrays

    def explain(self, growth: int) -> Cause | None:
        if (outputs := self.output_bytes()) > growth / 2:
            return Cause(f"The predictions so far take {format_size(outputs)}. {_OUTPUTS_ADVICE}", restart_helps=False)
        for feed in self._feeds:
            # Once a pass has ended, its cache is full.
            for cache in _buffers(feed, "cache") if feed.counted is None else ():
                if cache.length and buffers.bytes_when_full(cache) > growth / 2:
                    return Cause(buffers.advice(cache), restart_helps=False)
        return None

    def end_wait(self) -> None:
        for source in self._sources:
            source.end_wait()


def _lighter_input(feeds: Sequence[Feed], rise: int) -> str:
    # A shuffle fills before it gives anything, and so comes before a cache of the same size.
    found = [buffer for kind in ("shuffle", "cache") for feed in feeds for buffer in _buffers(feed, kind)]
    if found and buffers.bytes_when_full(largest := max(found, key=buffers.bytes_when_full)) > rise / 3:
        return buffers.advice(largest)
    if any(isinstance(feed.source, PyDatasetSource) for feed in feeds):
        return "The input pipeline took it: lower the PyDataset's `max_queue_size`, or have it load less at a time."
    return "The input pipeline took it: have it load less at a time, or make its batches or its buffers smaller."


def _buffers(feed: Feed, kind: str) -> list[counters.Buffer]:
    if not isinstance(feed.source, DatasetSource):
        return []
    return [buffer for buffer in counters.buffers(feed.source.given) if buffer.kind == kind]


def _hook_among(frames: Sequence[FrameType], modules: Sequence[str]) -> Activity | None:
    """Name the callback whose hook these frames, outermost first, are in."""
    for frame, module in zip(frames, modules, strict=True):
        code = frame.f_code
        is_method = code.co_argcount and code.co_varnames[0] == "self"
        owner = variables(frame).get("self") if is_method else None
        is_between = isinstance(owner, kinds.callback("CallbackList", "LambdaCallback")) and packages.is_keras(module)
        if is_between or module.startswith(("safetrain.", "concurrent.", "threading")):
            continue
        if packages.is_keras(module) and not isinstance(owner, kinds.Callback):
            continue
        name = type(owner).__name__ if is_method else f"`{code.co_name}`"
        line = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if is_users(code.co_filename) else ""
        is_board = isinstance(owner, kinds.callback("TensorBoard")) and code.co_name == "on_epoch_end"
        hook = f", in {code.co_name}" if is_method else ""
        advice = _no_histograms if is_board else _lighter_callback
        return Activity(f"in the callback {name}{hook}{line}", advice, is_callback=True)
    return None
