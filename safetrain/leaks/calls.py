"""Statistics of the calls that make TensorFlow keep something, with the user's line behind each."""

import dataclasses
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from safetrain._private import counters
from safetrain.leaks import retracing
from safetrain.leaks.holders import OP_BYTES, graph_bytes
from safetrain.leaks.sites import SourceLine, current_line, definition, line_of_op

_MANY = 8


@dataclasses.dataclass
class CallStats:
    """The count and the size of one kind of call, and the lines that made them."""

    count: int = 0
    nbytes: int = 0
    lines: Counter[SourceLine | None] = dataclasses.field(default_factory=Counter)
    detail: Any = None

    def add(self, *, nbytes: int = 0, detail: Any = None, line: SourceLine | None = None) -> None:
        self.count += 1
        self.nbytes += nbytes
        self.lines[line or current_line()] += 1
        self.detail = detail

    @property
    def line(self) -> SourceLine | None:
        """The line that made the most calls."""
        return next((line for line, _ in self.lines.most_common() if line), None)


@dataclasses.dataclass
class RecentCalls:
    """The calls of one window: by kind, and by the function, graph or tape concerned, for as long as that lives."""

    kinds: defaultdict[str, CallStats] = dataclasses.field(default_factory=lambda: defaultdict(CallStats))
    retraces: weakref.WeakKeyDictionary[Any, CallStats] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    graphs: weakref.WeakKeyDictionary[Any, CallStats | None] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    tapes: weakref.WeakKeyDictionary[Any, CallStats] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    traces: defaultdict[str, CallStats] = dataclasses.field(default_factory=lambda: defaultdict(CallStats))
    """The traces of the user's functions, by name."""
    calls: Counter[str] = dataclasses.field(default_factory=Counter)

    def traced_on_every_call(self) -> dict[str, CallStats]:
        traced = self.traces.items()
        return {name: each for name, each in traced if each.count >= _MANY and 0 < self.calls[name] < 1.25 * each.count}


class CallLog:
    """The listener of `Hooks`, which counts the hooked calls. It refers to the program's objects only weakly."""

    def __init__(self) -> None:
        self.totals = Counter({"steps": 0})
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # counted here, so a census leaves them out
        self._recent = RecentCalls()
        self._known: set[int] = set()
        self._op_seeds: set[int] = set()

    def take(self) -> RecentCalls:
        """Return the calls since the last `take`, and start counting anew."""
        recent, self._recent = self._recent, RecentCalls()
        return recent

    def saw_graphs_grow(self) -> bool:
        recent = self._recent
        has_traced = recent.retraces or recent.traced_on_every_call()
        return bool(has_traced or any(recent.graphs.values()) or recent.kinds["XLA compilations"].count > 2)

    def stepped(self) -> None:
        self.totals["steps"] += 1

    def called(self, name: str) -> None:
        self.stepped()
        self._recent.calls[name] += 1

    def traced(self, trace: Any, cache: Any, body: Any) -> None:
        self._count("traces", detail=trace.graph.name)
        self._recent.graphs.pop(trace.graph, None)  # it has ended after all
        if definition(body):
            self._recent.traces[trace.graph.name].add()
        earlier = [] if cache is None else counters.traces(cache)
        if len(earlier) >= 2:  # a second trace is normal: for new variables, or a short last batch
            stats = self._recent.retraces.setdefault(earlier[0], CallStats())
            stats.add(nbytes=graph_bytes(trace.graph), detail=retracing.explain([earlier[-1], trace]))
            self.graphs.add(trace.graph)

    def compiled(self, name: str, trace: Hashable, inputs: tuple[Hashable, ...]) -> None:
        if self._is_new((trace, inputs)):
            self._count("XLA compilations", detail=(name, None if self._is_new(trace) else inputs))

    def multiplied(self, shapes: Hashable) -> None:
        if self._is_new(shapes):
            self._count("matrix shapes")

    def added_op(self, graph: Any, op: Any) -> None:
        self.totals["graph ops"] += 1
        if graph.building_function and graph.version % _MANY**2:  # a sample will do, as finding an op's line is slow
            return
        if graph not in self._recent.graphs:
            self._recent.graphs[graph] = CallStats() if graph.version > 1 else None  # a new graph has to be built
        if stats := self._recent.graphs[graph]:
            line = line_of_op(op) if graph.building_function else None
            stats.add(nbytes=OP_BYTES + counters.constant_bytes(op), detail=op.type, line=line)
            self.graphs.add(graph)

    def registered_gradient(self, function: Any) -> None:
        own = definition(function)
        self._recent.kinds["custom gradients"].add(line=own, detail=own and getattr(function, "__name__", None))

    def wrapped_py_function(self, eagerly: bool) -> None:
        self._count("eager py_function calls" if eagerly else "py_function ops")

    def seeded(self, op_seed: int | None) -> None:
        if op_seed is None or op_seed not in self._op_seeds:
            self._count("seeded kernels")
        if op_seed is not None:
            self._op_seeds.add(op_seed)

    def cleared_kernels(self) -> None:
        self._op_seeds.clear()
        self._recent.kinds.pop("seeded kernels", None)
        self._recent.kinds.pop("eager py_function calls", None)

    def used_tape(self, tape: Any) -> None:
        self.stepped()
        self._recent.tapes.setdefault(tape, CallStats()).add()

    def _count(self, kind: str, detail: Any = None) -> None:
        self.totals[kind] += 1
        self._recent.kinds[kind].add(detail=detail)

    def _is_new(self, key: Hashable) -> bool:
        known = len(self._known)
        self._known.add(hash(key))
        return len(self._known) > known
