"""A tally of the calls that make TensorFlow keep something, with the user's line behind each."""

import dataclasses
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from safetrain._private import counters
from safetrain.leaks import retracing
from safetrain.leaks.holders import OP_BYTES, graph_bytes
from safetrain.leaks.sites import Site, definition, here


@dataclasses.dataclass
class Tally:
    """The count and the size of one kind of call, and the lines that made them."""

    count: int = 0
    nbytes: int = 0
    sites: Counter[Site | None] = dataclasses.field(default_factory=Counter)
    detail: Any = None

    def add(self, *, nbytes: int = 0, detail: Any = None, site: Site | None = None) -> None:
        self.count += 1
        self.nbytes += nbytes
        self.sites[site or here()] += 1
        self.detail = detail

    @property
    def site(self) -> Site | None:
        return next((site for site, _ in self.sites.most_common() if site), None)


@dataclasses.dataclass
class Seen:
    """The calls of one stretch of time. Whatever belongs to an object is forgotten with it."""

    kinds: defaultdict[str, Tally] = dataclasses.field(default_factory=lambda: defaultdict(Tally))
    retraces: weakref.WeakKeyDictionary[Any, Tally] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    graphs: weakref.WeakKeyDictionary[Any, Tally | None] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    tapes: weakref.WeakKeyDictionary[Any, Tally] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)


class Calls:
    """The tallies of all hooked calls. It refers to the program's objects only weakly, so it keeps nothing alive."""

    def __init__(self) -> None:
        self.totals = Counter({"steps": 0})
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # tallied here, so a census leaves them out
        self._seen = Seen()
        self._known: set[int] = set()
        self._op_seeds: set[int] = set()

    def take(self) -> Seen:
        """Return what was seen since the last time."""
        seen, self._seen = self._seen, Seen()
        return seen

    def saw_graphs_grow(self) -> bool:
        seen = self._seen
        return bool(seen.retraces or any(seen.graphs.values()) or seen.kinds["XLA compilations"].count > 2)

    def stepped(self) -> None:
        self.totals["steps"] += 1

    def traced(self, trace: Any, cache: Any) -> None:
        self._count("traces", detail=trace.graph.name)
        earlier = [] if cache is None else counters.traces(cache)
        if len(earlier) >= 2:  # a second trace is normal: for new variables, or a short last batch
            tally = self._seen.retraces.setdefault(earlier[0], Tally())
            tally.add(nbytes=graph_bytes(trace.graph), detail=retracing.explain([earlier[-1], trace]))
            self.graphs.add(trace.graph)

    def compiled(self, name: str, trace: Hashable, inputs: tuple[Hashable, ...]) -> None:
        if self._is_new((trace, inputs)):
            self._count("XLA compilations", detail=(name, None if self._is_new(trace) else inputs))

    def multiplied(self, shapes: Hashable) -> None:
        if self._is_new(shapes):
            self._count("matrix shapes")

    def added_op(self, graph: Any, op: Any) -> None:
        self.totals["graph ops"] += 1
        if graph not in self._seen.graphs:
            self._seen.graphs[graph] = Tally() if graph.version > 1 else None  # a new graph has to be built
        if tally := self._seen.graphs[graph]:
            tally.add(nbytes=OP_BYTES + counters.constant_bytes(op), detail=op.type)
            self.graphs.add(graph)

    def registered_gradient(self, function: Any) -> None:
        own = definition(function)
        self._seen.kinds["custom gradients"].add(site=own, detail=own and getattr(function, "__name__", None))

    def wrapped_py_function(self, eagerly: bool) -> None:
        self._count("eager py_function calls" if eagerly else "py_function ops")

    def seeded(self, op_seed: int | None) -> None:
        if op_seed is None or op_seed not in self._op_seeds:
            self._count("seeded kernels")
        if op_seed is not None:
            self._op_seeds.add(op_seed)

    def cleared_kernels(self) -> None:
        self._op_seeds.clear()
        self._seen.kinds.pop("seeded kernels", None)
        self._seen.kinds.pop("eager py_function calls", None)

    def used_tape(self, tape: Any) -> None:
        self.stepped()
        self._seen.tapes.setdefault(tape, Tally()).add()

    def _count(self, kind: str, detail: Any = None) -> None:
        self.totals[kind] += 1
        self._seen.kinds[kind].add(detail=detail)

    def _is_new(self, key: Hashable) -> bool:
        known = len(self._known)
        self._known.add(hash(key))
        return len(self._known) > known
