"""Guesses the cause of memory growth from counters alone, for a program that the doctor wasn't watching."""

import copy
import random
import time

from safetrain._private import counters
from safetrain.leaks import retracing
from safetrain.leaks.counts import live_instances, read_counts
from safetrain.leaks.cure_log import CureLog
from safetrain.memory import allocators, format_size, live_heap, memory_usage

_MANY_TRACES = 10
_MANY_DRAWS = 2000  # each is a cached kernel of about 35 KiB

# A counter, the rise that a healthy run doesn't reach, and what that rise means. The most specific comes first.
_RULES = (
    (
        "open figures",
        10,
        "pyplot holds {:,} more open figures: call `plt.close(figure)` after saving each",
    ),
    (
        "py_function entries",
        50,
        "TensorFlow holds {:,} more Python functions from `tf.py_function` or `from_generator`: "
        "create them once, outside the loop, or call `safetrain.cleanup()` between runs",
    ),
    (
        "custom gradients",
        20,
        "TensorFlow's gradient registry has {:,} more entries, each holding a graph: "
        "call `safetrain.cleanup()` between models",
    ),
    (
        "ops in the default graph",
        5000,
        "the default graph has gained {:,} ops: build them before the loop, and call `graph.finalize()` to find them",
    ),
    (
        "traced graphs",
        500,
        "{:,} more traced graphs are alive: create models and `tf.function`s once, "
        "or call `safetrain.cleanup()` between them",
    ),
    (
        "Python objects",
        3_000_000,
        "{:,} more Python objects are alive: look for a list or dict that gains an item each step",
    ),
)


class Baseline:
    """A reading of the counters, from which to tell later what has grown. One costs well under a millisecond."""

    def __init__(self) -> None:
        self._counts = read_counts()
        self._slack = _RecentSlack.read()
        self._seeds = counters.seed_source()
        self._seeds_then = copy.copy(self._seeds)

    def likely_cause(self) -> str | None:
        """Return a sentence with the likely cause of the growth and its fix, or None if no counter points to one."""
        counts = {name: count - self._counts[name] for name, count in read_counts().items()}
        reseeded = self._seeds is not counters.seed_source()
        seeds_then = _first_seeds() if reseeded else copy.copy(self._seeds_then)
        return _sentence(_from_counters(counts, seeds_then) or _from_slack(_slack() - self._slack))


def likely_cause() -> str | None:
    """Return `Baseline.likely_cause()` for all that has happened since the process began."""
    counts = read_counts() | {"Python objects": 0}  # imports alone make millions
    return _sentence(_from_counters(counts, _first_seeds()))


def _sentence(cause: str | None) -> str | None:
    return cause and f"Likely cause: {cause}."


def _from_counters(counts: dict[str, int], seeds_then: random.Random | None) -> str | None:
    if counts["traced graphs"] >= _MANY_TRACES and (cause := _from_traces()):
        return cause
    for iterator in live_instances(counters.tf_class("OwnedIterator")):
        if any(cache.length == counters.ENDLESS for cache in counters.memory_caches(iterator)):
            return "a dataset calls `cache()` on endless input, and so stores every element: put it before `repeat()`"
    if CureLog.current is None and _many_seeded_draws(seeds_then):  # under a patch they leave no kernel
        return (
            "under a global seed TensorFlow caches a kernel for each eager `tf.random` call, and there have been "
            "thousands: draw from a `tf.random.Generator.from_seed(seed)` instead"
        )
    return next((text.format(counts[name]) for name, many, text in _RULES if counts[name] >= many), None)


def _from_traces() -> str | None:
    functions = live_instances(counters.tf_class("Function"))
    traces = max((counters.traces(counters.trace_cache(function)) for function in functions), key=len, default=[])
    if len(traces) < _MANY_TRACES:
        return None
    _, why, fix = retracing.explain(traces)
    return f"{why} ({len(traces):,} traces so far). {fix}"


def _first_seeds() -> random.Random | None:
    seed = counters.global_seed()
    return None if seed is None else random.Random(int(seed))


def _many_seeded_draws(then: random.Random | None) -> bool:
    """Tell whether TensorFlow has handed out `_MANY_DRAWS` op seeds since its seed generator was in the state `then`.

    It doesn't count the kernels that it caches for them, so this replays the generator.
    """
    now = copy.copy(counters.seed_source())
    if then is None or now is None:
        return False
    upcoming = counters.next_op_seed(now)
    return all(counters.next_op_seed(then) != upcoming for _ in range(_MANY_DRAWS))


class _RecentSlack:
    """A cache of `_slack()`, which takes 10 ms on a fragmented heap."""

    _value, _good_until = 0, 0.0

    @classmethod
    def read(cls) -> int:
        if (started := time.monotonic()) >= cls._good_until:
            cls._value = _slack()
            cls._good_until = started + 100 * (time.monotonic() - started)
        return cls._value


def _slack() -> int:
    """Return the bytes that the process holds beyond its live heap."""
    heap = live_heap()
    return 0 if heap is None else memory_usage() - heap


def _from_slack(growth: int) -> str | None:
    if growth < memory_usage() / 3 or allocators.preloaded():  # the advice applies only to glibc
        return None
    return (
        f"{format_size(growth)} of the growth is outside the live heap, so malloc may be holding freed memory: "
        "on Linux, start Python with `MALLOC_MMAP_THRESHOLD_=1048576 MALLOC_ARENA_MAX=2`"
    )
