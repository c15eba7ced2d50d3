"""What the loop tells the memory guard: what it is doing at any moment, and what in it may hold much memory."""

import functools
import itertools
import os
import traceback
from collections.abc import Callable, Sequence
from types import FrameType

from safetrain import costs, packages
from safetrain._private.editions import kinds
from safetrain.data.feed import Feed
from safetrain.introspection.authorship import is_users
from safetrain.leaks import buffers
from safetrain.leaks.sites import variables
from safetrain.memory import format_size
from safetrain.memory.causes import Activity, Cause

_OUTPUTS_ADVICE = "Write them to a memory map with predict(out=...), or take them in batches from `iter_predict`."
# An allocator takes a few steps to find its size.
_FIRST_STEPS = 3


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
_RESTORING = Activity("while a checkpoint was restored", _more_room)
_SAVING = Activity("while a checkpoint was saved", _more_room)


class LoopStatus:
    """The loop of one call, as its guard sees it. Make it in the loop's thread, whose `costs.part` labels it reads."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = feeds
        self._sources, self._open_parts = [feed.source for feed in feeds], costs.follow_parts()
        self._wait = Activity("while a batch was awaited", functools.partial(_lighter_input, feeds), is_wait=True)
        self.has_workers = any(source.starts_processes for source in self._sources)
        self.output_bytes: Callable[[], int] = lambda: 0

    def activity(self, frame: FrameType | None) -> Activity:
        parts = self._open_parts()
        names = [part.name for part in parts]
        if "callbacks" in names and (hook := _running_hook(frame, parts[names.index("callbacks")])):
            return hook
        if "saving" in names:
            return _SAVING if self._feeds[0].steps_since_largest else _RESTORING
        if "input" in names:
            return self._wait
        feed, step = (self._feeds[-1], _VALIDATION_STEP) if "validation" in names else (self._feeds[0], _STEP)
        if not feed.steps_since_largest:
            return _PREPARING
        return step if feed.steps_since_largest <= _FIRST_STEPS else _LATER_STEPS

    def data_bytes(self) -> int:
        return sum({key: size for source in self._sources for key, size in source.memory().resident.items()}.values())

    def explain(self, growth: int) -> Cause | None:
        if (outputs := self.output_bytes()) > growth / 2:
            return Cause(f"The predictions so far take {format_size(outputs)}. {_OUTPUTS_ADVICE}", restart_helps=False)
        for feed in self._feeds:
            # Once a pass has ended, its cache is full.
            for cache in feed.source.memory().buffers if feed.counted is None else ():
                if cache.kind == "cache" and cache.length and buffers.bytes_when_full(cache) > growth / 2:
                    return Cause(buffers.advice(cache), restart_helps=False)
        return None

    def end_wait(self) -> None:
        for source in self._sources:
            source.end_wait()


def _lighter_input(feeds: Sequence[Feed], rise: int) -> str:
    memories = [feed.source.memory() for feed in feeds]
    # A shuffle fills before it gives anything, and so comes before a cache of the same size.
    found = sorted((each for memory in memories for each in memory.buffers), key=lambda each: each.kind != "shuffle")
    if found and buffers.bytes_when_full(largest := max(found, key=buffers.bytes_when_full)) > rise / 3:
        return buffers.advice(largest)
    return f"The input pipeline took it: {memories[0].advice}."


def _running_hook(innermost: FrameType | None, calling: costs.part) -> Activity | None:
    """Name the callback whose hook a thread is in, given its innermost frame and the part that calls the hooks."""
    stack = (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    for frame in reversed(list(itertools.takewhile(lambda frame: id(frame) != calling.frame, stack))):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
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
