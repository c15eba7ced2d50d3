"""The programs that have been built on a step's traces."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.tracing import shared_programs
from safetrain.tracing.options import Jit
from safetrain.tracing.programs import Program, sharing_key
from safetrain.tracing.trace import Trace


class _Key(NamedTuple):
    """The key of one program among those of a trace."""

    xla: bool
    stacked: bool
    layout: Layout
    """XLA compiles for a chunk's exact shapes; on the graph one program serves all that its trace does."""


class ProgramCache:
    """The programs of a step's traces, made as chunks need them. They go when their trace does.

    Args:
        admit: Given how many XLA programs are kept, and whether XLA would have to compile the next, tells if it may.
        cap: The step's name and its cap on shapes, if that holds for all models of its architecture together.
        collect: Whether programs return every step's outputs, and not only the last's.
    """

    def __init__(
        self, admit: Callable[[int, bool], bool], cap: tuple[str, int] | None = None, *, collect: bool = False
    ) -> None:
        self._admit, self._cap, self._collect = admit, cap, collect
        self._by_trace: weakref.WeakKeyDictionary[Trace, dict[_Key, Program]] = weakref.WeakKeyDictionary()

    def get(self, trace: Trace, chunk: Chunk, *, xla: bool) -> Program | None:
        """Return the program for a chunk, or None if the trace itself will do."""
        if not (xla or chunk.stacked or trace.graph_guards):
            return None
        kept = self._by_trace.setdefault(trace, {})
        key = _Key(xla, chunk.stacked, chunk.layout if xla else trace.layout)
        if (program := kept.get(key)) is not None:
            return program
        if xla and not self._may_compile(trace, chunk):
            return self.get(trace, chunk, xla=False)
        guards = trace.guards if xla else trace.graph_guards
        kept[key] = Program(trace, chunk.layout, stacked=chunk.stacked, xla=xla, guards=guards, collect=self._collect)
        return kept[key]

    def compile_from(self, twin: Trace, trace: Trace, chunk: Chunk) -> Program:
        """Replace a trace's XLA program for this chunk with one built on another trace of the same step."""
        program = Program(
            twin, chunk.layout, stacked=chunk.stacked, xla=True, guards=trace.guards, collect=self._collect
        )
        self._by_trace[trace][_Key(True, chunk.stacked, chunk.layout)] = program
        return program

    def _may_compile(self, trace: Trace, chunk: Chunk) -> bool:
        kept = sum(each.xla for programs in self._by_trace.values() for each in programs)
        if self._cap and trace.jit.forced:
            kept = max(kept, count_layout(self._cap[0], trace, chunk.layout, self._cap[1]))
        key = sharing_key(trace, chunk.layout, chunk.stacked, trace.guards, self._collect)
        return self._admit(kept, not shared_programs.has(key))


def count_layout(name: str, trace: Trace, layout: Layout, most: int) -> int:
    """Count a layout against the cap of the trace's architecture, and return how many came before it.

    A trace whose random numbers only XLA can draw isn't counted.
    """
    if trace.jit is Jit.LIKE_KERAS and not trace.can_draw_as_xla_does:
        return 0
    architecture = name, *(tuple(variable.shape) for variable in trace.variables)
    return shared_programs.rank_of_layout(architecture, layout, most)
