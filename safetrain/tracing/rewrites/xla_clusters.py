"""XLA clusters: small compiled programs inside a step that runs on the graph.

On a CPU, XLA makes one pass over memory of many elementwise ops, but the graph has the faster products and
convolutions. A cluster takes only tensors, so layers of one shape share it, even across models.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs

# XLA never frees a program.
_MOST_CLUSTERS = 64

_clusters: dict[Hashable, Any] = {}
_compiled: set[bytes] = set()


def has_room() -> bool:
    """Tell whether this process may compile more clusters."""
    return len(_clusters) < _MOST_CLUSTERS


def call(function: Callable[..., Any], settings: Hashable, tensors: Sequence[Any]) -> Any:
    """Return `function(settings, *tensors)`, compiled. Each of `tensors` has a static shape, or is None."""
    given = [each for each in tensors if each is not None]
    specs = tuple(None if each is None else (each.dtype, tuple(each.shape)) for each in tensors)
    if (key := (function, settings, specs)) not in _clusters:
        body = functools.partial(_spread, function, settings, [spec is not None for spec in specs])
        with tf.init_scope():  # or it would keep the trace that first needed it
            compiled = tf.function(body, autograph=False, jit_compile=True)
            _clusters[key] = compiled.get_concrete_function(*[tf.TensorSpec(each.shape, each.dtype) for each in given])
    return _clusters[key](*given)


def compile_ahead(graph: tf.Graph, most_bytes: float) -> None:
    """Have XLA compile the clusters that a graph calls, by a call on zeros. It skips those that would take more."""
    by_name = {each.name: each for each in list(_clusters.values())}
    names = (op.get_attr("f").name.encode() for op in graph.get_operations() if op.type == "PartitionedCall")
    for cluster in filter(None, map(by_name.get, dict.fromkeys(names))):
        tensors = [*cluster.inputs, *cluster.outputs]
        if cluster.name not in _compiled and sum(x.shape.num_elements() * x.dtype.size for x in tensors) <= most_bytes:
            _compiled.add(cluster.name)
            # Only a call from a function shares its program with the step's.
            zeros = [tf.zeros(each.shape, each.dtype) for each in cluster.inputs]
            with graphs.unoptimized():
                tf.function(functools.partial(_call, cluster), autograph=False)(*zeros)


def _call(cluster: Any, *tensors: tf.Tensor) -> Any:
    return cluster(*tensors)


def _spread(function: Callable[..., Any], settings: Hashable, is_given: Sequence[bool], *given: tf.Tensor) -> Any:
    remaining = iter(given)
    return function(settings, *[next(remaining) if each else None for each in is_given])
