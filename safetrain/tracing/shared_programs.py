"""The XLA programs of this process, which graphs that are the same share. XLA never frees one."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import functions, graphs
from safetrain.leaks import cure_log

_MOST_KEPT = 64
_SHARED = cure_log.Cure("{count:,} models or functions ran on an XLA program that had been compiled before", least=2)

_programs: collections.OrderedDict[Hashable, "SharedProgram"] = collections.OrderedDict()
_layouts: dict[Hashable, list[Hashable]] = collections.defaultdict(list)


class SharedProgram:
    """A compiled function that any trace with the same graph can call with its own variables.

    Args:
        function: The concrete function to share.
        captured: What the trace behind it has captured. Each caller passes its own in that order.
    """

    def __init__(self, function: Any, captured: Sequence[tf.Tensor]) -> None:
        self._run, self.pack = functions.RuntimeFunction(function), function.function_type.pack_output
        positions = {id(tensor): position for position, tensor in enumerate(captured)}
        self._positions = [positions[id(tensor)] for tensor in function.captured_inputs]

    def __call__(self, arguments: Sequence[tf.Tensor], captured: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Return the flat outputs."""
        return self._run([*arguments, *map(captured.__getitem__, self._positions)])


def can_be_shared(function: Any) -> bool:
    """Tell whether a trace's program would hold no state. That of a stateful random op holds its place."""
    ops = graphs.all_ops(function.graph)
    return not functions.has_late_captures(function) and not any(map(graphs.draws_statefully, ops))


def has(key: Hashable) -> bool:
    return key in _programs


def find(key: Hashable) -> SharedProgram | None:
    """Return the program that was kept under a key, if any."""
    if (program := _programs.get(key)) is not None:
        _programs.move_to_end(key)
        cure_log.note(_SHARED)
    return program


def keep(key: Hashable, function: Any, captured: Sequence[tf.Tensor]) -> SharedProgram | None:
    """Keep a compiled function for others, unless it has captured anything but `captured`."""
    if not set(map(id, function.captured_inputs)) <= set(map(id, captured)):
        return None
    program = _programs[key] = SharedProgram(function, captured)
    if len(_programs) > _MOST_KEPT:
        _programs.popitem(last=False)
    return program


def rank_of_layout(architecture: Hashable, layout: Hashable, most: int) -> int:
    """Return how many other layouts this process has compiled for one architecture before this one, up to `most`."""
    if layout not in (known := _layouts[architecture]) and len(known) < most:
        known.append(layout)
    return known.index(layout) if layout in known else most
