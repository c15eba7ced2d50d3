"""Keeps eager random ops flat under a seed.

TensorFlow keeps a kernel for each pair of seeds, and under a global seed each call has a new pair. The kernel holds
only its place in a stream. So the first call with a pair runs without leaving one. If the pair ever comes again, its
kernel is made then, and the first call is repeated on it, to bring it to the place where it would have been.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from safetrain._private import graphs, kernels
from safetrain._private.intercepts import intercepted
from safetrain.cures.tables import IntTable
from safetrain.leaks import cure_log

_KERNELS_OF_A_HEALTHY_SCRIPT = 256
_MOST_KINDS = 4096
_MOST_ELEMENTS_KEPT = 4096
_INPUTS_THAT_GIVE_SIZES = ("shape", "num_samples")
_HAS_A_KERNEL = -1
_DRAWN = cure_log.Cure("{count:,} seeded eager draws left no kernel behind", least=_KERNELS_OF_A_HEALTHY_SCRIPT)


class _Draw(NamedTuple):
    """A call that has left no kernel, but for its second seed. Any inputs of these sizes move a stream as far."""

    op: str
    outputs: int
    inputs: Sequence[tf.Tensor | tf.TensorSpec]
    attributes: dict[str, Any]
    device: str
    has_own_seed: bool

    def repeat(self, seed2: int) -> None:
        """Make its kernel, and move that on as the call would have."""
        inputs = [tf.ones(each.shape, each.dtype) if isinstance(each, tf.TensorSpec) else each for each in self.inputs]
        with tf.device(None), tf.device(self.device or None):
            kernels.run_cached(self.op, self.outputs, inputs, {**self.attributes, "seed2": seed2})


class SeededDraws:
    """The record of the seeds that eager random ops have used since TensorFlow last cleared its kernels."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._latest_op_seed: int | None = None
        self._forget_all()
        self._knows_all_kernels = not kernels.has_run_ops()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._make_the_kernels_that_may_be_missed)
            stack.enter_context(intercepted("the kernels are cleared", self._clear_kernels))
            stack.enter_context(intercepted("an op seed is drawn", self._draw_op_seed))
            converted = functools.cache(lambda original: kernels.with_own_execute(original, self._run))
            for place in kernels.RANDOM_OPS:
                stack.enter_context(intercepted(place, functools.partial(_call, converted)))
            yield

    def _forget_all(self) -> None:
        self._streams: dict[Hashable, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self._draws: list[_Draw] = []
        self._first_calls, self._kernels_made, self._knows_all_kernels = IntTable(), 0, True

    def _clear_kernels(self, original: Callable[..., Any], *args: Any) -> Any:
        with self._lock:
            self._forget_all()
            return original(*args)

    def _draw_op_seed(self, original: Callable[[], int]) -> int:
        self._latest_op_seed = seed = original()
        return seed

    def _run(self, op: str, outputs: int, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> Any:
        seed2, device = attributes["seed2"], graphs.requested_device()
        has_own_seed = seed2 != self._latest_op_seed
        # A seed of the program's own may have a kernel from before the patch.
        if not 0 <= seed2 < 2**32 or attributes["seed"] < 0 or (has_own_seed and not self._knows_all_kernels):
            return kernels.run_cached(op, outputs, inputs, attributes)
        with self._lock:
            stream = self._streams.setdefault((op, device, repr({**attributes, "seed2": 0})), len(self._streams))
            if (first := self._first_calls.get(key := stream << 32 | seed2)) is None and self._may_go_without():
                result = kernels.run_once(op, outputs, inputs, attributes)
                self._first_calls.set(
                    key, self._kind(stream, _Draw(op, outputs, inputs, attributes, device, has_own_seed))
                )
                cure_log.note(_DRAWN)
                return result
            if first not in (None, _HAS_A_KERNEL):
                self._draws[first or 0].repeat(seed2)
            self._kernels_made += first is None
            self._first_calls.set(key, _HAS_A_KERNEL)
            return kernels.run_cached(op, outputs, inputs, attributes)

    def _may_go_without(self) -> bool:
        return self._kernels_made >= _KERNELS_OF_A_HEALTHY_SCRIPT and len(self._draws) < _MOST_KINDS

    def _kind(self, stream: int, draw: _Draw) -> int:
        """Return the number of the draws that move their stream as this one does."""
        named = zip(kernels.input_names(draw.op), draw.inputs, strict=True)
        sizes = [
            each.numpy().tobytes() if name in _INPUTS_THAT_GIVE_SIZES else tuple(each.shape) for name, each in named
        ]
        if (key := (stream, draw.has_own_seed, *sizes)) not in self._kinds:
            self._kinds[key] = len(self._draws)
            self._draws.append(draw._replace(inputs=list(map(_kept, draw.inputs))))
        return self._kinds[key]

    def _make_the_kernels_that_may_be_missed(self) -> None:
        """Make the kernels of the program's own seeds, which it may use again after the patch."""
        if any(draw.has_own_seed for draw in self._draws):
            for key, first in self._first_calls.items():
                if first != _HAS_A_KERNEL and self._draws[first].has_own_seed:
                    self._draws[first].repeat(key % 2**32)


def _call(
    converted: Callable[[Any], Callable[..., Any]], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    is_seeded = kwargs.get("seed") or kwargs.get("seed2")
    return (converted(original) if is_seeded and tf.executing_eagerly() else original)(*args, **kwargs)


def _kept(tensor: tf.Tensor) -> tf.Tensor | tf.TensorSpec:
    is_small = tensor.shape.num_elements() <= _MOST_ELEMENTS_KEPT
    return tensor if is_small else tf.TensorSpec(tensor.shape, tensor.dtype)
