"""The places at which rewrites have acted in a trace, kept so that they can be checked on a real batch."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from safetrain._private import graphs

if TYPE_CHECKING:
    from safetrain.tracing.rewrites.context import Rewrite

_NAMES = ("name", "_path", "_parent_path")


class Site:
    """One call of Keras's function that a rewrite has answered. Make it before that call returns.

    Args:
        ops: Those that the rewrite has added, which show the form that it chose.
    """

    def __init__(
        self, rewrite: "Rewrite", original: Callable[..., Any], args: Any, kwargs: Any, ops: Sequence[tf.Operation]
    ) -> None:
        self.rewrite, self.original, self.args, self.kwargs = rewrite, original, args, kwargs
        self.ops = ops
        self.is_taped = graphs.is_taping()
        self.scope = rewrite.scope_of(*args[:1])
        described = [self.is_taped, original.__name__, *kwargs, *map(_describe, tf.nest.flatten((args, kwargs)))]
        described += sorted({op.type for op in ops} - {"Const", "Placeholder"})
        self.kind = f"{rewrite.name} {zlib.crc32(repr(described).encode()):08x}"
        """What sites share that differ only in their shapes and values. It is the same in another process."""


def _describe(value: Any, depth: int = 2) -> Any:
    """Describe an argument by all that Python could branch on, but for shapes."""
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return value
    if tf.is_symbolic_tensor(value):
        return value.dtype.name, value.shape.rank, value.op.type, sorted(key for key in vars(value) if "keras" in key)
    if inspect.isroutine(value):
        return getattr(value, "__qualname__", "")
    if depth and isinstance(value, (keras.Layer, keras.Optimizer)):
        settings = ((name, each) for name, each in vars(value).items() if name not in _NAMES and "_self_" not in name)
        return type(value).__name__, [(name, _describe(each, depth - 1)) for name, each in settings]
    if isinstance(value, (list, tuple)) and all(isinstance(each, (int, float, str)) for each in value):
        return list(value)
    return type(value).__name__
