"""Stands between the script's `tf.function`s and their caches, and hands each call to the cure that it needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from safetrain import costs
from safetrain._private import caches, functions, graphs
from safetrain._private.intercepts import intercepted
from safetrain.cures import paging

if TYPE_CHECKING:
    from safetrain.cures.compiled_functions import CompiledFunctions
    from safetrain.cures.general_traces import Generaliser

# A second trace is usual: for a short last batch, or for `training=False`.
_USUAL_TRACES = 2
_RECORD = "safetrain_record"


class _Record:
    """The cures of one `tf.function` that has had more traces than is usual."""

    def __init__(self) -> None:
        self.pager = paging.Pager()
        self.generaliser: Generaliser | None = None

    def signatures(self) -> Iterator[functions.Signature]:
        """Yield the calls that would each have a trace in the cache, but for these cures."""
        yield from self.pager.signatures()
        yield from self.generaliser.signatures if self.generaliser else ()


class BoundedTraces:
    """The cures for retracing and recompiling. Calls pass through them only once some function needs one."""

    def __init__(self) -> None:
        self._undo, self._sees_calls = contextlib.ExitStack(), False

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with (
            self._undo,
            intercepted("a trace is made", self._make_trace),
            intercepted("a traced graph is finished", _finish_graph),
        ):
            yield

    def _make_trace(self, original: Callable[..., Any], *args: Any) -> Any:
        trace, options = original(*args), args[-1]
        if not self._sees_calls and not costs.is_in("tracing"):
            earlier = [] if options.function_cache is None else functions.cached(options)
            if len(earlier) >= _USUAL_TRACES or functions.is_compiled(trace):
                self._see_calls()
        return trace

    def _see_calls(self) -> None:
        self._sees_calls = True
        self._undo.enter_context(intercepted("a function is called", _call_function))
        self._undo.enter_context(intercepted("a trace is looked for", _find_or_make_trace))
        self._undo.enter_context(intercepted("a function's traces are listed", _list_traces))
        self._undo.enter_context(intercepted("a trace is called", self._call_trace))

    @functools.cached_property
    def _compiled(self) -> "CompiledFunctions":
        from safetrain.cures.compiled_functions import CompiledFunctions

        return CompiledFunctions()

    def _call_trace(self, original: Callable[..., Any], trace: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        paging.note_use(trace)
        if (
            not (functions.is_compiled(trace) and _is_plain_eager())
            or graphs.is_taping()
            or graphs.is_claimed(trace, graphs.PROGRAM)
        ):
            return original(trace, tensor_inputs, captured_inputs)
        plain = functools.partial(original, trace, tensor_inputs, captured_inputs)
        return self._compiled.call(trace, tensor_inputs, captured_inputs, plain)


def _call_function(
    original: Callable[..., Any], args: Any = None, kwargs: Any = None, tracing_options: Any = None
) -> Any:
    record = functions.notes_of(tracing_options).get(_RECORD)
    if record and record.generaliser and record.generaliser.may_serve and _is_plain_eager():
        key = functions.key_of_call(tracing_options, args or (), kwargs or {})
        with tracing_options.lock or contextlib.nullcontext():
            is_new = functions.look_up(tracing_options, key) is None and not record.pager.has(key)
            found = record.generaliser.find(tracing_options, args or (), kwargs or {}) if is_new else None
        if found:
            return graphs.call_flat(*found)
    return original(args, kwargs, tracing_options)


def _find_or_make_trace(original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Any) -> Any:
    cache = options.function_cache
    is_usual = cache is None or (len(cache) < _USUAL_TRACES and _RECORD not in functions.notes_of(options))
    if is_usual or options.input_signature is not None:
        return original(args, kwargs, options)
    if found := functions.look_up(options, key := functions.key_of_call(options, args, kwargs)):
        return found
    record = functions.notes_of(options).setdefault(_RECORD, _Record())
    record.pager.make_room(options)
    if record.pager.has(key):
        return record.pager.page_in(options, key, functools.partial(original, args, kwargs))
    if not _is_plain_eager():
        return original(args, kwargs, options)
    from safetrain.cures.general_traces import Generaliser

    record.generaliser = record.generaliser or Generaliser()
    return record.generaliser.observe(options, args, kwargs, functools.partial(original, args, kwargs, options))


def _list_traces(original: Callable[[Any], Sequence[Any]], function: Any) -> Sequence[Any]:
    record = functions.notes_of(function).get(_RECORD)
    return [*original(function), *functions.listed_for_saving(record.signatures())] if record else original(function)


def _finish_graph(original: Callable[[tf.Graph], Any], graph: tf.Graph) -> Any:
    if not costs.is_in("tracing") and not tf.config.get_visible_devices("GPU"):  # a trainer's own plan decides
        caches.bound_fused_shapes(graph, None)
    return original(graph)


def _is_plain_eager() -> bool:
    return tf.executing_eagerly() and not tf.distribute.has_strategy()
