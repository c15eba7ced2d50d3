"""The traces of one step, never more than its cap."""

from collections.abc import Callable, Iterator, Sequence

from safetrain.data.layout import Layout
from safetrain.errors import RetraceError
from safetrain.tracing.signatures import Signatures, describe_change
from safetrain.tracing.trace import Trace

_REMEMBERED_LAYOUTS = 512


class TraceCache:
    """The traces of one step, by layout. Those that the present run hasn't used make way for new ones."""

    def __init__(self, name: str, max_traces: int, signatures: Signatures) -> None:
        self._name, self._max_traces, self.signatures = name, max_traces, signatures
        self.count = 0
        """How many traces were ever made."""
        self._kept: dict[Layout, Trace] = {}
        self._in_use: dict[Layout, Trace] = {}
        self._served: dict[Layout, Trace] = {}
        self._needs_exact = False

    def __iter__(self) -> Iterator[Trace]:
        return iter(self._kept.values())

    def begin_run(self, *, afresh: bool) -> None:
        """Mark all traces as unused. With `afresh`, also forget what has varied, so that this run gets exact shapes."""
        self._in_use.clear()
        self._served.clear()
        if afresh:
            self.signatures.clear()

    def clear(self) -> None:
        self._kept.clear()
        self._needs_exact = False
        self.begin_run(afresh=True)

    def get(self, layout: Layout, make: Callable[[Layout], Trace], names: Callable[[Layout], Sequence[str]]) -> Trace:
        if trace := self._served.get(layout):
            return trace
        signature = layout if self._needs_exact else self.signatures.relax(layout)
        if signature not in self._in_use and len(self._in_use) >= self._max_traces - 1 and not self._needs_exact:
            signature = self.signatures.relax(layout, fully=True)
        try:
            trace = self._trace(signature, make, names)
        except RetraceError:
            raise
        except Exception:
            if signature == layout:
                raise
            trace = self._trace(layout, make, names)  # a body that reads a size as a Python number
            self._needs_exact = True
        if len(self._served) >= _REMEMBERED_LAYOUTS:
            self._served.clear()
        self._served[layout] = trace
        return trace

    def _trace(
        self, signature: Layout, make: Callable[[Layout], Trace], names: Callable[[Layout], Sequence[str]]
    ) -> Trace:
        if signature not in self._in_use and len(self._in_use) >= self._max_traces:
            raise RetraceError(self._explain(signature, names(signature)))
        if signature not in self._kept:
            trace = make(signature)
            self.count += 1
            if len(self._kept) >= self._max_traces:
                del self._kept[next(old for old in self._kept if old not in self._in_use)]
            self._kept[signature] = trace
        return self._in_use.setdefault(signature, self._kept[signature])

    def _explain(self, signature: Layout, names: Sequence[str]) -> str:
        change = describe_change(next(reversed(self._in_use)), signature, names)
        fix = (
            "The body reads a size as a Python number: use tf.shape(x) in place of x.shape, or pad to a few lengths"
            if self._needs_exact
            else "Keep its dtype and rank fixed, and pass what must vary as a tensor or hold it in a tf.Variable"
        )
        return (
            f"`{self._name}` needs more than {self._max_traces} traces, because {change}. "
            f"Each trace takes time and keeps its memory. {fix}; or raise `max_traces`."
        )
