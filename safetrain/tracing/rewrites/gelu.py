"""GELU as one XLA cluster. On the graph, GELU and its gradient make twenty passes over the widest tensor."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, elements, is_large, is_plain

_NAME = "GELU"


def _apply(context: RewriteContext, original: Callable[..., Any], x: Any, approximate: Any = True) -> Any:
    if not (is_plain(x) and isinstance(approximate, bool) and context.can_compile(x) and is_large(elements(x), 2)):
        return NotImplemented
    return context.fused(_NAME, _gelu, (original, approximate), [x])


def _gelu(settings: tuple[Callable[..., Any], bool], x: tf.Tensor) -> tf.Tensor:
    original, approximate = settings
    return original(x, approximate)


REWRITE = Rewrite(_NAME, lambda: layers.in_the_back_end("gelu"), _apply, suits_xla=True)
