"""Between the runs of a sweep: free what ended runs left behind, and nothing else."""

import collections
import contextlib
import dataclasses
import gc
import itertools
import statistics
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

from safetrain import activity, leaks, packages
from safetrain._private import counters
from safetrain.errors import SafeTrainError, SafeTrainWarning
from safetrain.memory import format_size, live_heap, memory_usage, trim
from safetrain.memory.sizes import MIB

_Function = TypeVar("_Function", bound=Callable[..., Any])

_RUNS_TO_JUDGE = 20
_RISE_TO_MENTION = MIB // 2
_NOISE = MIB // 16
_KERAS_RUNS = ("fit", "evaluate", "predict")


@dataclasses.dataclass(frozen=True)
class Freed:
    """What a clean-up let go of."""

    memory: int = 0  # bytes returned to the system
    graphs: int = 0
    custom_gradients: int = 0
    py_functions: int = 0
    kernel_cache: bool = False

    def __str__(self) -> str:
        counts = {"graph": self.graphs, "custom gradient": self.custom_gradients, "Python function": self.py_functions}
        things = [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
        things += ["the kernel cache"] * self.kernel_cache
        return f"Freed {format_size(self.memory)}{': ' * bool(things)}{', '.join(things)}."


def cleanup() -> Freed:
    """Free the graphs, sessions and cached state of ended runs, and return the memory to the system.

    Unlike `keras.utils.clear_session()`, it keeps the dtype policy, the seeds and every other setting. Models,
    functions and datasets that are still referred to keep working, and their random ops keep their place.

    Raises:
        SafeTrainError: If it is called during a `fit`, or while a function is being traced.
    """
    _refuse_during_a_run("cleanup()")
    before = memory_usage()
    if "tensorflow" in sys.modules:
        freed = _clean_tensorflow()
    else:
        gc.collect()
        freed = Freed()
    trim()
    return dataclasses.replace(freed, memory=max(0, before - memory_usage()))


class RunScope(contextlib.ContextDecorator):
    """What `run_scope()` returns. After a run, `freed` is what its clean-up returned."""

    # What was in use after the latest runs of each scope in the source. None once the warning has been given.
    _levels: dict[tuple[str, int], collections.deque[int]] | None = {}  # noqa: RUF012

    def __init__(self, line: tuple[str, int]) -> None:
        self.freed: Freed | None = None
        self._line = line

    def __enter__(self) -> "RunScope":
        _refuse_during_a_run("run_scope()")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.freed = cleanup()
        if kind is None:  # a traceback holds on to the failed run
            self._warn_once_if_rising()

    def _warn_once_if_rising(self) -> None:
        if RunScope._levels is None:
            return
        levels = RunScope._levels.setdefault(self._line, collections.deque(maxlen=_RUNS_TO_JUDGE))
        levels.append(live_heap() or memory_usage())
        rises = sorted(after - before for before, after in itertools.pairwise(levels))
        # All runs but two must add something, so that an uneven leak counts, and a cache that fills and stops doesn't.
        if len(levels) < _RUNS_TO_JUDGE or rises[2] < _NOISE or (rise := statistics.median(rises)) < _RISE_TO_MENTION:
            return
        RunScope._levels = None
        cause = leaks.likely_cause() or (
            "Unless your code keeps each run's model or data, TensorFlow is keeping a program for each XLA model "
            "(jit_compile=False avoids that) or a oneDNN primitive for each layer width (TF_ENABLE_ONEDNN_OPTS=0)."
        )
        warnings.warn_explicit(
            f"Memory rises by {format_size(int(rise))} a run in spite of run_scope. {cause} Whatever TensorFlow keeps, "
            "safetrain.isolated frees: it gives each run a process of its own.",
            SafeTrainWarning,
            *self._line,
        )


@overload
def run_scope() -> RunScope: ...
@overload
def run_scope(fn: _Function) -> _Function: ...
def run_scope(fn: Callable[..., Any] | None = None) -> Any:
    """Call `cleanup()` when a block or a function ends, and warn once if memory still rises from run to run.

    As a decorator it frees the most, since the function's variables are gone by then:

        @run_scope
        def trial(width): ...
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"run_scope takes a function or nothing, not {fn!r}. Write `with run_scope():`.")
    caller = sys._getframe(1)
    scope = RunScope((caller.f_code.co_filename, caller.f_lineno))
    return scope if fn is None else scope(fn)


def _refuse_during_a_run(what: str) -> None:
    if run := activity.current() or _keras_run():
        raise SafeTrainError(
            f"{what} is for the time between runs, and a `{run}` is under way, whose graphs are in use. Call it after "
            f"`{run}` returns. For runs side by side in threads, use safetrain.isolated."
        )
    tf = sys.modules.get("tensorflow")
    if tf is not None and tf.inside_function():
        raise SafeTrainError(f"{what} inside a tf.function would run only once, while tracing. Call it outside.")


def _keras_run() -> str | None:
    """Return "fit", "evaluate" or "predict" if that method of Keras's is on this thread's stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in _KERAS_RUNS and packages.is_keras(frame.f_globals.get("__name__")):
            return frame.f_code.co_name
    return None


def _clean_tensorflow() -> Freed:
    from safetrain._private import caches
    from safetrain.introspection import seeded_ops

    py_functions = caches.py_function_count()
    _reset_default_graph()
    graphs = weakref.WeakSet(caches.live_graphs())
    graph_count = len(graphs)
    caches.hand_over_gradients(graphs)
    caches.hand_over_py_functions(graphs)
    gc.collect()
    return Freed(
        graphs=graph_count - len(graphs),
        custom_gradients=caches.drop_dead_gradients(),
        py_functions=max(0, py_functions - caches.py_function_count()),
        kernel_cache=not seeded_ops.are_in_use() and caches.clear_kernel_cache(graphs),
    )


def _reset_default_graph() -> None:
    """Give TF1 code an empty default graph with the same seed, unless something that is open depends on the old."""
    import tensorflow as tf

    from safetrain._private import caches

    graph, v1 = counters.global_graph(), tf.compat.v1
    if graph is None or not graph.version:
        return
    if caches.inside_a_graph() or v1.get_default_session() is not None or tf.distribute.has_strategy():
        return
    v1.reset_default_graph()
    v1.get_default_graph().seed = graph.seed
