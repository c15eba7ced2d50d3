"""What stands in for the user's objects while a step is traced."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from safetrain.state.closures import ClosureScan
from safetrain.tracing.building import built_eagerly
from safetrain.tracing.inlining import inlined
from safetrain.tracing.options import Jit


@contextlib.contextmanager
def shadowed(
    scan: ClosureScan, jit: Jit, *, distributed: bool, own_function: Any = None, also: Sequence[Any] = ()
) -> Iterator[None]:
    """Around a trace: inline the `tf.function`s that the scan found, and build its optimizers outside the graph.

    Args:
        distributed: Whether replicas run the step. They build optimizers their own way.
        own_function: The `tf.function` that is the step itself, if it is one.
        also: More `tf.function`s to inline.
    """
    functions = [*scan.traced, *also, *([own_function] if own_function else [])]
    with (
        inlined(functions, compiled_too=jit.forced, always=own_function),
        built_eagerly(() if distributed else scan.owners.values()),
    ):
        yield
