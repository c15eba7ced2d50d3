"""The programs that have been built on a step's traces."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout
from safetrain.tracing.programs import Program
from safetrain.tracing.trace import Trace
from safetrain.tracing.xla_guards import Guards


class _Key(NamedTuple):
    """The key of one program among those of a trace."""

    xla: bool
    stacked: bool
    layout: Layout
    """XLA compiles for a chunk's exact shapes; on the graph one program serves all that its trace does."""


class ProgramCache:
    """The programs of a step's traces, made as chunks need them. They go when their trace does.

    Args:
        admit: Given how many XLA programs are kept, tells whether one more may be compiled.
        collect: Whether programs return every step's outputs, and not only the last's.
    """

    def __init__(self, admit: Callable[[int], bool], *, collect: bool = False) -> None:
        self._admit, self._collect = admit, collect
        self._by_trace: weakref.WeakKeyDictionary[Trace, dict[_Key, Program]] = weakref.WeakKeyDictionary()

    def get(self, trace: Trace, chunk: Chunk, *, xla: bool) -> Program | None:
        """Return the program for a chunk, or None if the trace itself will do."""
        if not xla and not chunk.stacked:
            return None
        kept = self._by_trace.setdefault(trace, {})
        key = _Key(xla, chunk.stacked, chunk.layout if xla else trace.layout)
        if (program := kept.get(key)) is not None:
            return program
        if xla and not self._admit(sum(each.xla for programs in self._by_trace.values() for each in programs)):
            return self.get(trace, chunk, xla=False)
        guards = trace.guards if xla else Guards.NONE
        kept[key] = Program(trace, chunk.layout, stacked=chunk.stacked, xla=xla, guards=guards, collect=self._collect)
        return kept[key]

    def compile_from(self, twin: Trace, trace: Trace, chunk: Chunk) -> Program:
        """Replace a trace's XLA program for this chunk with one built on another trace of the same step."""
        program = Program(
            twin, chunk.layout, stacked=chunk.stacked, xla=True, guards=trace.guards, collect=self._collect
        )
        self._by_trace[trace][_Key(True, chunk.stacked, chunk.layout)] = program
        return program
