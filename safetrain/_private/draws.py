"""Stateful random ops, traced with their state in variables.

Such an op keeps its place in a Philox stream inside its kernel. No checkpoint reaches that, and each trace of a step
would begin the stream anew. The stateless op gives the same numbers from a key and a counter.
"""

import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from safetrain._private import counters, graphs, scopes
from safetrain._private.access import Module, needed

gen_random_ops = Module("tensorflow.python.ops.gen_random_ops")

_STATELESS = {
    "random_uniform": "StatelessRandomUniformV2",
    "random_uniform_int": "StatelessRandomUniformIntV2",
    "random_standard_normal": "StatelessRandomNormalV2",
    "truncated_normal": "StatelessTruncatedNormalV2",
}
STATELESS = {name.title().replace("_", ""): stateless for name, stateless in _STATELESS.items()}
"""For each stateful op, the one that gives the same numbers from a key and a counter."""
PHILOX = 1
_RESERVED_FOR_A_NUMBER = 256  # as the kernels skip ahead


class Draws:
    """The streams of one step, which all its traces share: one for each random op, in the order of tracing."""

    def __init__(self) -> None:
        self._streams: list[tf.Variable] = []
        self._settled = 0
        self._global_seeds = counters.seed_source()

    @contextlib.contextmanager
    def in_variables(self) -> Iterator[None]:
        """Have the random ops of the graph that is being traced draw from these streams."""
        turn = tf.compat.v1.get_default_graph(), self, itertools.count()
        with scopes.patched(Draws, _install), scopes.marked(Draws, turn):
            yield

    def settle(self) -> None:
        """Keep the present seeds. A layer with a seed of its own gives another to each trace."""
        self._settled = len(self._streams)

    def follow_global_seed(self) -> None:
        """Begin each stream again if the global seed has been set since, as the kernels would."""
        if self._streams and (seeds := counters.seed_source()) is not self._global_seeds:
            self._global_seeds = seeds
            for stream in self._streams:
                stream.assign(stream * [1, 0, 1])

    def _take(self, number: int, count: tf.Tensor, seed: int | None, seed2: int | None) -> dict[str, Any]:
        """Return the key and the counter for `count` numbers from a stream, and move it on."""
        if number >= self._settled:
            first = [seed or 0, 0, seed2 or 0] if seed or seed2 else [secrets.randbits(63), 0, secrets.randbits(63)]
            with ThreadPoolExecutor(1) as thread:  # out of sight of the trace, and of a Lambda layer that forbids it
                thread.submit(self._begin, number, first).result()
        key, counter = tf.split(state := self._streams[number].read_value(), [1, 2])
        self._streams[number].assign(state + count * [0, _RESERVED_FOR_A_NUMBER, 0], read_value=False)
        return {"key": tf.bitcast(key, tf.uint64), "counter": tf.bitcast(counter, tf.uint64), "alg": PHILOX}

    def _begin(self, number: int, state: list[int]) -> None:
        if number == len(self._streams):
            self._streams.append(tf.Variable(state, trainable=False, name="stream", dtype=tf.int64))
        self._streams[number].assign(state)
        self._global_seeds = counters.seed_source()


@needed
def _install() -> Callable[[], None]:
    names = vars(gen_random_ops.imported)
    originals = {name: getattr(gen_random_ops, name) for name in _STATELESS}
    names.update({name: functools.partial(_draw, _STATELESS[name], each) for name, each in originals.items()})
    return lambda: names.update(originals)


def _draw(op: str, stateful: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (args and (turn := scopes.mark(Draws)) and graphs.is_building(turn[0])):
        return stateful(*args, **kwargs)
    (_, draws, numbers), (shape, *rest) = turn, args
    own = dict(zip(("minval", "maxval") if "Int" in op else ("dtype",), rest, strict=True))
    count = tf.reduce_prod(tf.cast(shape, tf.int64))
    place = draws._take(next(numbers), count, kwargs.get("seed"), kwargs.get("seed2"))
    return getattr(tf.raw_ops, op)(shape=shape, **own, **place)
