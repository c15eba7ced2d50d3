"""Keeps a traced call's stateful random numbers those of eager mode: they are drawn eagerly, and passed in."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from safetrain._private import graphs, kernels
from safetrain._private.intercepts import intercepted
from safetrain.eager.forms import Unsupported


class Draw(NamedTuple):
    """One call of a random op whose only input is a shape."""

    op: str
    shape: tuple[int, ...]
    dtype: tf.DType

    def make(self, *, is_seeded: bool = True) -> tf.Tensor:
        """Draw as eager mode does; or, leaving the program's seeds alone, any such numbers."""
        seeds = tf.compat.v1.get_seed(None) if is_seeded else (1, 1)
        return kernels.plain_draw(self.op, self.shape, self.dtype, *seeds)


class DrawLog:
    """The draws of one eager call."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self.has_own_seed = False

    def recording(self) -> contextlib.AbstractContextManager[None]:
        def seeds(original: Callable[..., Any], op_seed: Any) -> Any:
            self.has_own_seed |= op_seed is not None
            return original(op_seed)

        def draw(op: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> tf.Tensor:
            drawn = original(*args, **kwargs)
            self.draws.append(Draw(op, tuple(drawn.shape), drawn.dtype))
            return drawn

        return _in_this_thread(seeds, draw)


@contextlib.contextmanager
def replaced(draws: Sequence[Draw], tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    """Have the draws in the block give these tensors, and use up none of the program's seeds.

    Raises:
        Unsupported: If the block draws anything else, or inside a graph's loop or branch.
    """
    pending = list(zip(draws, tensors, strict=True))[::-1]

    def draw(op: str, _: Any, shape: Any, dtype: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        made = Draw(op, tuple(kernels.shape_from(shape)), tf.as_dtype(dtype))
        if not pending or pending[-1][0] != made or len(graphs.open_graphs()) > 1:
            raise Unsupported("random numbers that only an eager call draws alike")
        return pending.pop()[1]

    with _in_this_thread(lambda *_: (None, None), draw):
        yield
    if pending:
        raise Unsupported("random numbers that only an eager call draws alike")


@contextlib.contextmanager
def _in_this_thread(seeds: Callable[..., Any], draw: Callable[..., tf.Tensor]) -> Iterator[None]:
    thread = threading.get_ident()

    def only_here(handler: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(intercepted("an op's seeds are chosen", functools.partial(only_here, seeds)))
        for op, place in kernels.PLAIN_DRAWS.items():
            stack.enter_context(intercepted(place, functools.partial(only_here, functools.partial(draw, op))))
        yield
