"""Turns the calls and the censuses of one window into clues: what could have kept memory, and how much."""

import dataclasses
import math
import re
from collections.abc import Iterator

from safetrain._private import counters
from safetrain.leaks import buffers
from safetrain.leaks.calls import Seen, Tally
from safetrain.leaks.census import Census
from safetrain.leaks.holders import Held
from safetrain.leaks.sites import Site
from safetrain.memory import format_size
from safetrain.memory.sizes import MIB

# Not causes: something that fills up and then stops, and something that may.
BOUNDED, UNSURE = "bounded", "unsure"

_KERNEL_BYTES = 35 * 1024
_RECURRING = 3  # fewer calls than this in a window may be a late warm-up
_CLEANUP = "Call `safetrain.cleanup()` between runs, or wrap each run in `with safetrain.run_scope():`"


@dataclasses.dataclass(frozen=True)
class Clue:
    """A possible cause. It accounts for `least` bytes, and for up to `most` if nothing likelier does."""

    cause: str
    least: float
    most: float
    evidence: str
    fix: str
    site: Site | None = None
    subject: str | None = None  # the argument or the holder
    patterns: tuple[str, ...] = ()  # what the line may look like, if no call gave it away

    @property
    def never_freed(self) -> bool:
        return self.cause in ("graph-growth", "xla-recompiling") or (self.cause == "retracing" and self.least > 0)


def gather(seen: Seen, before: Census, after: Census, steps: int, *, has_waited: bool) -> list[Clue]:
    """Return the clues, the likeliest owner of unexplained growth first.

    A window that `has_waited` went mostly on one call into TensorFlow.
    """
    holders = list(_holders(before, after))
    return [
        *_tapes(seen, before, after),
        *(_shuffle_buffers(before, after) if has_waited else ()),
        *_dataset_caches(before, after, steps),
        *_graph_growth(seen),
        *_xla(seen),
        *_retracing(seen),
        *_kernels(seen),
        *_py_functions(seen, before, after),
        *_gradients(seen, before, after),
        *holders,
        *_libraries(after),
        *_onednn(seen),
        *_new_functions(seen),
    ]


def _recurring(seen: Seen, kind: str) -> Tally | None:
    return tally if (tally := seen.kinds[kind]).count >= _RECURRING else None


def _retracing(seen: Seen) -> Iterator[Clue]:
    for tally in seen.retraces.values():
        if tally.count >= _RECURRING:
            argument, why, fix = tally.detail
            evidence = f"{why}. It gained {tally.count:,} traces, and keeps the graph of each"
            yield Clue(
                "retracing", tally.nbytes, 4 * tally.nbytes + tally.count * MIB, evidence, fix, tally.site, argument
            )


def _new_functions(seen: Seen) -> Iterator[Clue]:
    if (tally := _recurring(seen, "traces")) and not seen.retraces:
        evidence = f"{tally.count:,} new functions were traced, such as `{tally.detail}`"
        fix = "Create each `tf.function`, model and dataset once, outside the loop"
        yield Clue("retracing", 0, tally.count * MIB / 4, evidence, fix, tally.site)


def _xla(seen: Seen) -> Iterator[Clue]:
    if not (tally := _recurring(seen, "XLA compilations")):
        return
    name, inputs = tally.detail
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
    evidence = f"XLA compiled `{name}` {tally.count:,} times, {why}, and it never frees a compiled program"
    yield Clue("xla-recompiling", 0, tally.count * 64 * MIB, evidence, fix, tally.site)


def _graph_growth(seen: Seen) -> Iterator[Clue]:
    for tally in seen.graphs.values():
        if tally and tally.count >= _RECURRING:
            evidence = (
                f"A graph gained {tally.count:,} ops while it was in use, such as {tally.detail}, "
                "and a session keeps a copy for each new set of fetches"
            )
            fix = (
                "Build the op once, before the loop, on a `tf.compat.v1.placeholder`, and run it with "
                "`feed_dict={placeholder: value}`. Then `graph.finalize()` makes any further op an error"
            )
            yield Clue("graph-growth", tally.nbytes, math.inf, evidence, fix, tally.site)


def _kernels(seen: Seen) -> Iterator[Clue]:
    if tally := _recurring(seen, "seeded kernels"):
        evidence = f"{tally.count:,} eager random ops each had a new seed, and TensorFlow caches a kernel per seed"
        fix = "Create `rng = tf.random.Generator.from_seed(seed)` once, and draw with `rng.normal(shape)` and the like"
        nbytes = tally.count * _KERNEL_BYTES
        yield Clue("kernel-cache", nbytes / 2, 2 * nbytes, evidence, fix, tally.site)


def _py_functions(seen: Seen, before: Census, after: Census) -> Iterator[Clue]:
    held = max(0, after.py_functions.nbytes - before.py_functions.nbytes)
    if tally := _recurring(seen, "eager py_function calls"):
        evidence = (
            f"{tally.count:,} eager py_function calls each left a kernel behind, and their tensors if under a tape"
        )
        fix = "Call the function directly, `tf.convert_to_tensor(fn(x))`, or move the step into a `tf.function`"
        held += tally.count * _KERNEL_BYTES / 2
    elif tally := _recurring(seen, "py_function ops"):
        evidence = (
            f"The default graph keeps {tally.count:,} more Python functions from `from_generator` or `py_function`, "
            "with all that they refer to"
        )
        fix = f"Build the dataset once, and have its generator load the next data. Or: {_CLEANUP}"
    else:
        return
    opaque = after.py_functions.opaque > before.py_functions.opaque
    yield Clue("py-function", held, math.inf if opaque else 2 * held, evidence, fix, tally.site)


def _gradients(seen: Seen, before: Census, after: Census) -> Iterator[Clue]:
    held = after.gradients.nbytes - before.gradients.nbytes
    if held <= 0 or not (tally := _recurring(seen, "custom gradients")):
        return
    if tally.detail:
        source = f"`{tally.detail}` is a `tf.custom_gradient` that was traced {tally.count:,} times"
        fix = f"Define and trace `{tally.detail}` once, with what varies in a `tf.Variable`. Or: {_CLEANUP}"
    else:
        source, fix = f"Tracing new models registered {tally.count:,} custom gradients", _CLEANUP
    evidence = f"{source}. TensorFlow's gradient registry keeps each for good, with its graph and tensors"
    yield Clue("gradient-registry", held, 2 * held, evidence, fix, tally.site)


def _onednn(seen: Seen) -> Iterator[Clue]:
    if counters.onednn_is_on() and (tally := _recurring(seen, "matrix shapes")):
        evidence = f"Matrix ops ran on {tally.count:,} new shapes, and oneDNN caches a primitive for each"
        fix = 'Set `os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"` before importing TensorFlow, or use fewer shapes'
        # A cached shape costs 0.7 MiB, and about one in three is cached. Retracing explains new shapes better.
        least = 0 if seen.retraces else tally.count * MIB / 5
        yield Clue("onednn-cache", least, tally.count * 8 * MIB, evidence, fix, tally.site)


def _tapes(seen: Seen, before: Census, after: Census) -> Iterator[Clue]:
    for tape, tally in seen.tapes.items():
        if tally.count >= 2 * _RECURRING:
            name = next((held.name for held in after.names.values() if held.identity == id(tape)), "tape")
            evidence = f"The GradientTape `{name}` is used step after step, and keeps the activations of all of them"
            fix = "Open a new tape in each step: `with tf.GradientTape() as tape:`"
            first_use = min(filter(None, tally.sites), default=None)  # `with tape:` rather than `tape.gradient`
            yield Clue("retained-objects", 0, math.inf, evidence, fix, first_use, name)


def _dataset_caches(before: Census, after: Census, steps: int) -> Iterator[Clue]:
    # A cache fills only while one iterator makes its first pass.
    for iterator in after.iterators & before.iterators:
        for length, spec, repeated in counters.memory_caches(iterator):
            if length is None and repeated:
                yield Clue(UNSURE, 0, math.inf, "A dataset's `cache()` of unknown length may still be filling", "")
            elif length is None or length == counters.ENDLESS:
                ends = "endless input" if length else "input that has shown no end"
                evidence = f"A dataset calls `cache()` on {ends}, so it keeps storing new elements"
                fix = "Cache only what is finite: `dataset.cache().repeat()`, or on disk: `dataset.cache(filename)`"
                yield Clue("dataset-cache", 0, math.inf, evidence, fix, patterns=(r"\.cache\(",))
            elif steps < length:
                evidence = f"A dataset's `cache()` is still filling, and stops at {length:,} elements"
                yield Clue(BOUNDED, 0, 2 * length * buffers.element_bytes(spec), evidence, "")


def _shuffle_buffers(before: Census, after: Census) -> Iterator[Clue]:
    # A shuffle gives nothing until it is full, and grows no more after that.
    for dataset in filter(lambda each: each is not None, map(counters.dataset_of, after.iterators | before.iterators)):
        for buffer in counters.buffers(dataset):
            if buffer.kind == "shuffle":
                cause = UNSURE if buffer.length is None else BOUNDED
                yield Clue(cause, 0, 2 * buffers.bytes_when_full(buffer), buffers.filling(buffer), "")


def _holders(before: Census, after: Census) -> Iterator[Clue]:
    gains = {
        path: [held.nbytes - old.nbytes, held.opaque - old.opaque]
        for path, held in after.names.items()
        if (old := before.names.get(path))
    }
    # Leave each name only what no longer name explains.
    for path, (nbytes, opaque) in [(path, tuple(gain)) for path, gain in gains.items()]:
        if (parent := after.names[path].parent) and parent.path in gains:
            gains[parent.path][0] -= nbytes
            gains[parent.path][1] -= opaque
    for path, (nbytes, opaque) in sorted(gains.items(), key=lambda item: -item[1][0]):
        if (nbytes > 2**16 or opaque >= _RECURRING) and _can_pile_up(after.names[path], before):
            yield _holder_clue(before.names[path], after.names[path], max(nbytes, 0), opaque >= _RECURRING)


def _can_pile_up(held: Held | None, before: Census) -> bool:
    """Rule out graphs, which the calls account for, and a new model that took the name of the last one."""
    while held is not None:
        replaced = held.path not in before.names or before.names[held.path].identity != held.identity
        if issubclass(held.kind, counters.tf_class("Function") | counters.tf_class("Graph")):
            return False
        if replaced and counters.belongs_to_a_model(held.kind):
            return False
        held = held.parent
    return True


def _holder_clue(old: Held, held: Held, nbytes: float, opaque: bool) -> Clue:
    name, most = held.name, math.inf if opaque else 2 * nbytes
    if held.kind is not old.kind and old.length is not None:
        evidence = f"`{name}` was a {old.kind.__name__} and is now a {held.kind.__name__}, as when data is loaded"
        return Clue(UNSURE, nbytes, math.inf, evidence, "")
    if held.max_length is not None and held.length and held.length != old.length:
        full = format_size(int(held.nbytes / held.length * held.max_length))
        return Clue(BOUNDED, nbytes, most, f"`{name}` is filling, and stops at {held.max_length:,} items ({full})", "")
    is_longer = old.length and held.length and held.length != old.length
    items = f", from {old.length:,} to {held.length:,} items" if is_longer else ""
    evidence = f"The {held.kind.__name__} `{name}` keeps growing{items}"
    if issubclass(held.kind, list):
        fix = f"Keep only numbers, `{name}.append(float(loss))`, or bound it: `collections.deque(maxlen=100)`"
    else:
        fix = f"Keep only numbers in `{name}`, such as `float(loss)`, or write its contents to disk and empty it"
    words = re.findall(r"[^\W\d]\w*", name)[::-1][:2]  # "rewards", then "memory", for memory["rewards"]
    return Clue("retained-objects", nbytes, most, evidence, fix, None, name, tuple(map(_adds_to, words)))


def _adds_to(word: str) -> str:
    """Return a pattern for the lines that add to a variable, an attribute or a key."""
    methods = r"\.(append|appendleft|extend|add|insert|update|setdefault|put)\("
    return rf"\b{word}\b(['\"]\])?(\[.*\])?({methods}|(?<=\]) *=[^=]| *\+=| *=.*\b{word}\b)"


def _libraries(after: Census) -> Iterator[Clue]:
    for held in after.library_gains:
        most = math.inf if held.opaque >= _RECURRING else 2 * held.nbytes
        if held.name.endswith("Gcf.figs"):
            evidence = f"pyplot holds {held.length:,} more figures, since it keeps each until it is closed"
            fix, opens = "Call `plt.close(figure)` after saving each", r"\b(subplots|subplot_mosaic|figure)\("
            yield Clue("retained-objects", held.nbytes, math.inf, evidence, fix, None, "pyplot's figures", (opens,))
        else:
            evidence = f"A library's `{held.name}` gained {held.length:,} items"
            fix = f"Close or release what the line hands to that library, or empty it: `{held.name}.clear()`"
            yield Clue("retained-objects", held.nbytes, most, evidence, fix, subject=held.name)
