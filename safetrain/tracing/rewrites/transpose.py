"""A transpose that moves the last axis, as an XLA cluster. Without oneDNN, TensorFlow's takes several times as long."""

from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import layers
from safetrain._private.counters import onednn_is_on
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.context import Rewrite, RewriteContext, Tensors, elements, is_large, is_plain

_NAME = "transposes"


def _apply(context: RewriteContext, _: Any, x: Any, axes: Any = None) -> Any:
    if onednn_is_on() or not (
        is_plain(x)
        and context.can_compile(x)
        and is_large(elements(x), 2)
        and isinstance(axes, list | tuple)
        and all(type(axis) is int for axis in axes)
        and x.shape.rank > 2  # TensorFlow folds a matrix's transpose into its product
        and sorted(axes) == list(range(x.shape.rank))
        and axes[-1] != x.shape.rank - 1
    ):
        return NotImplemented

    def forward(tensor: tf.Tensor) -> tuple[Tensors, Tensors]:
        return [xla_clusters.call(_transposed, tuple(axes), [tensor])], []

    def backward(_: Tensors, __: Tensors, upstream: Tensors) -> Tensors:
        return [xla_clusters.call(_transposed, tuple(np.argsort(axes).tolist()), upstream)]

    return context.with_gradient(_NAME, forward, backward, [x])[0]


def _transposed(axes: tuple[int, ...], x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, axes)


REWRITE = Rewrite(_NAME, lambda: layers.in_the_back_end("transpose", "numpy"), _apply, suits_xla=True)
