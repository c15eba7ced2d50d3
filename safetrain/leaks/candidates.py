"""Turns the calls and the censuses of one window into candidate causes: what could have kept memory, and how much."""

import dataclasses
import math
import re
from collections.abc import Iterator

from safetrain._private import counters
from safetrain.leaks import buffers
from safetrain.leaks.calls import CallStats, RecentCalls
from safetrain.leaks.census import Census
from safetrain.leaks.holders import Holder
from safetrain.leaks.sites import SourceLine
from safetrain.memory import format_size
from safetrain.memory.sizes import MIB

# Candidates that are no leak: something that stops growing when it is full, and something that may stop.
BOUNDED, UNSURE = "bounded", "unsure"

_KERNEL_BYTES = 35 * 1024
_RECURRING = 3  # fewer calls than this in a window may be a late warm-up
_CLEANUP = "Call `safetrain.cleanup()` between runs, or wrap each run in `with safetrain.run_scope():`"


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A possible cause. It accounts for `least` bytes, and for up to `most` if nothing likelier does."""

    cause: str
    least: float
    most: float
    evidence: str
    fix: str
    line: SourceLine | None = None
    subject: str | None = None  # the argument or the holder
    patterns: tuple[str, ...] = ()  # regular expressions that find the line, if no hooked call gave one
    wastes_time: bool = False  # so that it is worth naming even where memory is flat

    @property
    def never_freed(self) -> bool:
        return self.cause in ("graph-growth", "xla-recompiling") or (self.cause == "retracing" and self.least > 0)


def gather(recent: RecentCalls, before: Census, after: Census, steps: int, *, has_waited: bool) -> list[Candidate]:
    """Return the candidates, the likeliest owner of unexplained growth first.

    Args:
        has_waited: Whether most of the window was spent in one call into TensorFlow.
    """
    holders = list(_holders(before, after))
    return [
        *_tapes(recent, before, after),
        *(_shuffle_buffers(before, after) if has_waited else ()),
        *_dataset_caches(before, after, steps),
        *_graph_growth(recent),
        *_xla(recent),
        *_retracing(recent),
        *_kernels(recent),
        *_py_functions(recent, before, after),
        *_gradients(recent, before, after),
        *holders,
        *_libraries(after),
        *_onednn(recent),
        *_new_functions(recent),
    ]


def _recurring(recent: RecentCalls, kind: str) -> CallStats | None:
    return stats if (stats := recent.kinds[kind]).count >= _RECURRING else None


def _retracing(recent: RecentCalls) -> Iterator[Candidate]:
    for stats in recent.retraces.values():
        if stats.count >= _RECURRING:
            argument, why, fix = stats.detail
            evidence = f"{why}. It gained {stats.count:,} traces, and keeps the graph of each"
            most, is_each_call = 4 * stats.nbytes + stats.count * MIB, bool(recent.traced_on_every_call())
            yield Candidate("retracing", stats.nbytes, most, evidence, fix, stats.line, argument, (), is_each_call)


def _new_functions(recent: RecentCalls) -> Iterator[Candidate]:
    if recent.retraces:
        return
    for name, each in recent.traced_on_every_call().items():
        evidence = (
            f"`{name}` is traced anew for each call, {each.count:,} times so far, as it is a new function each time"
        )
        fix = f"Make `{name}` a `tf.function` once, outside the loop, and pass what varies as a tensor"
        yield Candidate("retracing", 0, each.count * MIB / 4, evidence, fix, each.line, name, wastes_time=True)
        return
    if stats := _recurring(recent, "traces"):
        evidence = f"{stats.count:,} new functions were traced, such as `{stats.detail}`"
        fix = "Create each `tf.function`, model and dataset once, outside the loop"
        yield Candidate("retracing", 0, stats.count * MIB / 4, evidence, fix, stats.line)


def _xla(recent: RecentCalls) -> Iterator[Candidate]:
    if not (stats := _recurring(recent, "XLA compilations")):
        return
    name, inputs = stats.detail
    if inputs is None:
        why = "each for a new model or trace"
        fix = (
            "Compile one model and reset it between runs (`trainer.restore(snapshot)`), "
            "or pass `jit_compile=False`, or give each run a process: `safetrain.isolated(run)(...)`"
        )
    else:
        why = f"once for each new input size, lately {', '.join(map(str, inputs[:3]))}"
        fix = (
            "Pad to a few lengths: `tf.pad(x, [[0, 0], [0, -x.shape[1] % 64], ...])`, or "
            "`SafeTrainer(model, buckets=[32, 64, 128])`; or pass `jit_compile=False`"
        )
    evidence = f"XLA compiled `{name}` {stats.count:,} times, {why}, and it never frees a compiled program"
    yield Candidate("xla-recompiling", 0, stats.count * 64 * MIB, evidence, fix, stats.line)


def _graph_growth(recent: RecentCalls) -> Iterator[Candidate]:
    for graph, stats in recent.graphs.items():
        if stats and stats.count >= _RECURRING and graph.building_function:
            evidence = (
                f"The trace of `{graph.name}` hasn't ended, and has {graph.version:,} ops so far: a Python loop in it "
                "is being unrolled into one graph, so no step has run"
            )
            fix = (
                "Put `tf.function` on one step, and keep the loop outside it; or loop over the `tf.data.Dataset` "
                "itself, or `tf.range`, with no wrapper such as tqdm around it"
            )
            yield Candidate("graph-growth", stats.nbytes, math.inf, evidence, fix, stats.line, graph.name)
        elif stats and stats.count >= _RECURRING:
            evidence = (
                f"A graph gained {stats.count:,} ops while it was in use, such as {stats.detail}, "
                "and a session keeps a copy for each new set of fetches"
            )
            fix = (
                "Build the op once, before the loop, on a `tf.compat.v1.placeholder`, and run it with "
                "`feed_dict={placeholder: value}`. Then `graph.finalize()` makes any further op an error"
            )
            yield Candidate("graph-growth", stats.nbytes, math.inf, evidence, fix, stats.line)


def _kernels(recent: RecentCalls) -> Iterator[Candidate]:
    if stats := _recurring(recent, "seeded kernels"):
        evidence = f"{stats.count:,} eager random ops each had a new seed, and TensorFlow caches a kernel per seed"
        fix = "Create `rng = tf.random.Generator.from_seed(seed)` once, and draw with `rng.normal(shape)` and the like"
        nbytes = stats.count * _KERNEL_BYTES
        yield Candidate("kernel-cache", nbytes / 2, 2 * nbytes, evidence, fix, stats.line)


def _py_functions(recent: RecentCalls, before: Census, after: Census) -> Iterator[Candidate]:
    kept = max(0, after.py_functions.nbytes - before.py_functions.nbytes)
    if stats := _recurring(recent, "eager py_function calls"):
        evidence = (
            f"{stats.count:,} eager py_function calls each left a kernel behind, and their tensors if under a tape"
        )
        fix = "Call the function directly, `tf.convert_to_tensor(fn(x))`, or move the step into a `tf.function`"
        kept += stats.count * _KERNEL_BYTES / 2
    elif stats := _recurring(recent, "py_function ops"):
        evidence = (
            f"The default graph keeps {stats.count:,} more Python functions from `from_generator` or `py_function`, "
            "with all that they refer to"
        )
        fix = f"Build the dataset once, and have its generator load the next data. Or: {_CLEANUP}"
    else:
        return
    opaque = after.py_functions.opaque > before.py_functions.opaque
    yield Candidate("py-function", kept, math.inf if opaque else 2 * kept, evidence, fix, stats.line)


def _gradients(recent: RecentCalls, before: Census, after: Census) -> Iterator[Candidate]:
    kept = after.gradients.nbytes - before.gradients.nbytes
    if kept <= 0 or not (stats := _recurring(recent, "custom gradients")):
        return
    if stats.detail:
        source = f"`{stats.detail}` is a `tf.custom_gradient` that was traced {stats.count:,} times"
        fix = f"Define and trace `{stats.detail}` once, with what varies in a `tf.Variable`. Or: {_CLEANUP}"
    else:
        source, fix = f"Tracing new models registered {stats.count:,} custom gradients", _CLEANUP
    evidence = f"{source}. TensorFlow's gradient registry keeps each for good, with its graph and tensors"
    yield Candidate("gradient-registry", kept, 2 * kept, evidence, fix, stats.line)


def _onednn(recent: RecentCalls) -> Iterator[Candidate]:
    if counters.onednn_is_on() and (stats := _recurring(recent, "matrix shapes")):
        evidence = f"Matrix ops ran on {stats.count:,} new shapes, and oneDNN caches a primitive for each"
        fix = 'Set `os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"` before importing TensorFlow, or use fewer shapes'
        # A cached shape costs 0.7 MiB, and about one in three is cached. Retracing explains new shapes better.
        least = 0 if recent.retraces else stats.count * MIB / 5
        yield Candidate("onednn-cache", least, stats.count * 8 * MIB, evidence, fix, stats.line)


def _tapes(recent: RecentCalls, before: Census, after: Census) -> Iterator[Candidate]:
    for tape, stats in recent.tapes.items():
        if stats.count >= 2 * _RECURRING:
            name = next((holder.name for holder in after.names.values() if holder.identity == id(tape)), "tape")
            evidence = f"The GradientTape `{name}` is used step after step, and keeps the activations of all of them"
            fix = "Open a new tape in each step: `with tf.GradientTape() as tape:`"
            first_use = min(filter(None, stats.lines), default=None)  # `with tape:` rather than `tape.gradient`
            yield Candidate("retained-objects", 0, math.inf, evidence, fix, first_use, name)


def _dataset_caches(before: Census, after: Census, steps: int) -> Iterator[Candidate]:
    # A cache fills only while one iterator makes its first pass.
    for iterator in after.iterators & before.iterators:
        for length, spec, repeated in counters.memory_caches(iterator):
            if length is None and repeated:
                yield Candidate(UNSURE, 0, math.inf, "A dataset's `cache()` of unknown length may still be filling", "")
            elif length is None or length == counters.ENDLESS:
                ends = "endless input" if length else "input that has shown no end"
                evidence = f"A dataset calls `cache()` on {ends}, so it keeps storing new elements"
                fix = "Cache only what is finite: `dataset.cache().repeat()`, or on disk: `dataset.cache(filename)`"
                yield Candidate("dataset-cache", 0, math.inf, evidence, fix, patterns=(r"\.cache\(",))
            elif steps < length:
                evidence = f"A dataset's `cache()` is still filling, and stops at {length:,} elements"
                yield Candidate(BOUNDED, 0, 2 * length * buffers.element_bytes(spec), evidence, "")


def _shuffle_buffers(before: Census, after: Census) -> Iterator[Candidate]:
    # A shuffle gives nothing until it is full, and grows no more after that.
    for dataset in filter(lambda each: each is not None, map(counters.dataset_of, after.iterators | before.iterators)):
        for buffer in counters.buffers(dataset):
            if buffer.kind == "shuffle":
                cause = UNSURE if buffer.length is None else BOUNDED
                yield Candidate(cause, 0, 2 * buffers.bytes_when_full(buffer), buffers.filling(buffer), "")


def _holders(before: Census, after: Census) -> Iterator[Candidate]:
    gains = {
        path: [holder.nbytes - old.nbytes, holder.opaque - old.opaque]
        for path, holder in after.names.items()
        if (old := before.names.get(path))
    }
    # A child's gain is taken from its parent's, so that the most specific name gets the blame.
    for path, (nbytes, opaque) in [(path, tuple(gain)) for path, gain in gains.items()]:
        if (parent := after.names[path].parent) and parent.path in gains:
            gains[parent.path][0] -= nbytes
            gains[parent.path][1] -= opaque
    for path, (nbytes, opaque) in sorted(gains.items(), key=lambda item: -item[1][0]):
        if (nbytes > 2**16 or opaque >= _RECURRING) and _can_pile_up(after.names[path], before):
            yield _holder_candidate(before.names[path], after.names[path], max(nbytes, 0), opaque >= _RECURRING)


def _can_pile_up(holder: Holder | None, before: Census) -> bool:
    """Tell whether a holder's gain can be a leak of its own.

    That rules out graphs, which the hooked calls account for, and a new model under the name of the last one.
    """
    while holder is not None:
        replaced = holder.path not in before.names or before.names[holder.path].identity != holder.identity
        if issubclass(holder.kind, counters.tf_class("Function") | counters.tf_class("Graph")):
            return False
        if replaced and counters.belongs_to_a_model(holder.kind):
            return False
        holder = holder.parent
    return True


def _holder_candidate(old: Holder, holder: Holder, nbytes: float, opaque: bool) -> Candidate:
    name, most = holder.name, math.inf if opaque else 2 * nbytes
    if holder.kind is not old.kind and old.length is not None:
        evidence = f"`{name}` was a {old.kind.__name__} and is now a {holder.kind.__name__}, as when data is loaded"
        return Candidate(UNSURE, nbytes, math.inf, evidence, "")
    if holder.max_length is not None and holder.length and holder.length != old.length:
        full = format_size(int(holder.nbytes / holder.length * holder.max_length))
        return Candidate(
            BOUNDED, nbytes, most, f"`{name}` is filling, and stops at {holder.max_length:,} items ({full})", ""
        )
    is_longer = old.length and holder.length and holder.length != old.length
    items = f", from {old.length:,} to {holder.length:,} items" if is_longer else ""
    evidence = f"The {holder.kind.__name__} `{name}` keeps growing{items}"
    if issubclass(holder.kind, list):
        fix = f"Keep only numbers, `{name}.append(float(loss))`, or bound it: `collections.deque(maxlen=100)`"
    else:
        fix = f"Keep only numbers in `{name}`, such as `float(loss)`, or write its contents to disk and empty it"
    words = re.findall(r"[^\W\d]\w*", name)[::-1][:2]  # "rewards", then "memory", for memory["rewards"]
    return Candidate("retained-objects", nbytes, most, evidence, fix, None, name, tuple(map(_adds_to, words)))


def _adds_to(word: str) -> str:
    """Return a pattern for the lines that add to a variable, an attribute or a key."""
    methods = r"\.(append|appendleft|extend|add|insert|update|setdefault|put)\("
    return rf"\b{word}\b(['\"]\])?(\[.*\])?({methods}|(?<=\]) *=[^=]| *\+=| *=.*\b{word}\b)"


def _libraries(after: Census) -> Iterator[Candidate]:
    for holder in after.library_gains:
        most = math.inf if holder.opaque >= _RECURRING else 2 * holder.nbytes
        if holder.name.endswith("Gcf.figs"):
            evidence = f"pyplot holds {holder.length:,} more figures, since it keeps each until it is closed"
            fix, opens = "Call `plt.close(figure)` after saving each", r"\b(subplots|subplot_mosaic|figure)\("
            yield Candidate(
                "retained-objects", holder.nbytes, math.inf, evidence, fix, None, "pyplot's figures", (opens,)
            )
        else:
            evidence = f"A library's `{holder.name}` gained {holder.length:,} items"
            fix = f"Close or release what the line hands to that library, or empty it: `{holder.name}.clear()`"
            yield Candidate("retained-objects", holder.nbytes, most, evidence, fix, subject=holder.name)
