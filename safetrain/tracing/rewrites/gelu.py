"""GELU as one XLA cluster. On the graph, GELU and its gradient make twenty passes over the widest tensor."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain._private import layers
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, elements, is_large, is_plain, vjp

_NAME = "GELU"


def _apply(context: RewriteContext, original: Callable[..., Any], x: Any, approximate: Any = True) -> Any:
    if not (is_plain(x) and isinstance(approximate, bool) and context.can_compile(x) and is_large(elements(x), 2)):
        return NotImplemented
    settings = original, approximate

    def forward(tensor: tf.Tensor) -> tuple[Tensors, Tensors]:
        return [xla_clusters.call(_gelu, settings, [tensor])], []

    def backward(inputs: Tensors, _: Tensors, upstream: Tensors) -> Tensors:
        return xla_clusters.call(vjp, (_gelu, settings), [*upstream, *inputs])

    return context.with_gradient(_NAME, forward, backward, [x])[0]


def _gelu(settings: tuple[Callable[..., Any], bool], x: tf.Tensor) -> tf.Tensor:
    original, approximate = settings
    return original(x, approximate)


REWRITE = Rewrite(_NAME, lambda: layers.in_the_back_end("gelu"), _apply, suits_xla=True)
