"""What stands in for the user's objects while a step is traced."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safetrain.tracing.building import built_eagerly
from safetrain.tracing.inlining import inlined
from safetrain.tracing.options import Jit


@contextlib.contextmanager
def shadowed(
    owners: Mapping[str, Any], functions: Sequence[Any], jit: Jit, *, distributed: bool, own_function: Any = None
) -> Iterator[None]:
    """Inline these `tf.function`s in the block's trace, and build the optimizers among `owners` outside its graph.

    Args:
        distributed: Whether replicas run the step. They build optimizers their own way.
        own_function: The `tf.function` that is the step itself, if it is one.
    """
    with (
        inlined([*functions, *([own_function] if own_function else [])], compiled_too=jit.forced, always=own_function),
        built_eagerly(() if distributed else owners.values()),
    ):
        yield
