"""Bounds the traces of one `tf.function` by paging out those that were used least recently.

A trace takes some MiB, and its compressed definition some KiB. Paging one in runs none of the user's Python. So its
body's prints and counters stay as they were, and so do the values that it read when it was first traced.
"""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from safetrain._private import caches, functions, graphs
from safetrain._private.functions import Key, PagedTrace, Signature
from safetrain.leaks import cure_log

_FIRST_CAPACITY, _MOST_CAPACITY = 20, 160
_PAGED = cure_log.Cure("{count:,} old traces of a `tf.function` were freed, or kept only in compressed form", least=4)
_LAST_USE, _STAYS = "safetrain_last_use", "safetrain_stays"

_clock = itertools.count(1)


def note_use(trace: Any) -> None:
    vars(trace)[_LAST_USE] = next(_clock)


class Pager:
    """The paged-out traces of one `tf.function`. It makes more room for live ones when their arguments come again."""

    def __init__(self) -> None:
        self._capacity = _FIRST_CAPACITY
        self._paged: dict[tuple[Any, ...], list[tuple[Key, PagedTrace]]] = collections.defaultdict(list)

    def has(self, call: Key) -> bool:
        return self._find(call) is not None

    def signatures(self) -> Iterator[Signature]:
        return (trace.signature for alike in self._paged.values() for _, trace in alike)

    def page_in(self, options: Any, call: Key, trace: Callable[[Any], Any]) -> Any:
        """Return `trace(options)`, for options whose body is that of the paged-out trace for this call."""
        found = self._find(call)
        assert found is not None
        self._capacity = min(self._capacity + _FIRST_CAPACITY // 2, _MOST_CAPACITY)
        made = trace(functions.with_body(options, found[1].body))
        if functions.without_captures(call) == found[0]:  # or else it serves other shapes too
            self._paged[functions.python_values(call)].remove(found)
        return made

    def make_room(self, options: Any) -> None:
        """Before a new trace, free those that no call can reach, and page out those beyond the capacity."""
        live = []
        for key, trace in functions.cached(options):
            if functions.is_unreachable(key):
                functions.forget(options, key)
                cure_log.note(_PAGED)
            elif _STAYS not in vars(trace):
                live.append((key, trace))
        live.sort(key=lambda each: vars(each[1]).get(_LAST_USE, 0))
        for key, trace in live[: max(0, len(live) + 1 - self._capacity)]:
            if _can_be_paged(key, trace):
                self._paged[functions.python_values(key)].append((functions.without_captures(key), PagedTrace(trace)))
                functions.forget(options, key)
                cure_log.note(_PAGED)
            else:
                vars(trace)[_STAYS] = True

    def _find(self, call: Key) -> tuple[Key, PagedTrace] | None:
        alike = self._paged.get(functions.python_values(call), ()) if self._paged else ()
        return next((each for each in alike if functions.serves(each[0], call)), None)


def _can_be_paged(key: Key, trace: Any) -> bool:
    """Tell whether a trace's definition is all of it: no kernel holds a stream or a table, and no op calls Python."""
    if functions.has_late_captures(trace) or not graphs.has_only_own_gradients(trace.graph):
        return False
    ops = graphs.all_ops(trace.graph)
    return not any(caches.is_seeded(op) or caches.calls_python(op) or "shared_name" in op.node_def.attr for op in ops)
