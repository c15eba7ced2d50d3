"""What TensorFlow keeps, read from its private names. Reading loads nothing, starts nothing and clears nothing."""

import random
import sys
from collections.abc import Iterator
from typing import Any

_CLASSES = {
    "Function": "eager.polymorphic_function.polymorphic_function",
    "Graph": "framework.ops",
    "Operation": "framework.ops",
    "SymbolicTensor": "framework.ops",
    "EagerTensor": "framework.ops",
    "BaseResourceVariable": "ops.resource_variable_ops",
    "OwnedIterator": "data.ops.iterator_ops",
    "CacheDataset": "data.ops.cache_op",
    "TakeDataset": "data.ops.take_op._TakeDataset",
}


class _Absent:
    """Stands in for a class that isn't loaded: nothing is an instance of it."""


def loaded(path: str) -> Any:
    """Return a module under `tensorflow.python`, or None if nothing has imported it."""
    return sys.modules.get(f"tensorflow.python.{path}")


def tf_class(name: str) -> type:
    module, _, private_name = _CLASSES[name].partition("._")
    return getattr(loaded(module), f"_{private_name}" if private_name else name, _Absent)


def _context() -> Any:
    return getattr(loaded("eager.context"), "_context", None)


def function_count() -> int:
    """Return the number of graphs in the runtime's library: a few for each live trace."""
    context = _context()
    return len(context.list_function_names()) if context is not None and context._initialized else 0


def custom_gradients() -> list[Any]:
    """Return the gradient functions that tracing a `tf.custom_gradient` has registered."""
    registry = getattr(loaded("framework.ops"), "_gradient_registry", None)
    entries = list(registry._registry.items()) if registry is not None else []
    return [entry["type"] for name, entry in entries if name.startswith("CustomGradient-")]


def _default_graph() -> Any:
    stack = getattr(loaded("framework.ops"), "_default_graph_stack", None)
    return stack and stack._global_default_graph


def default_graph_ops() -> int:
    graph = _default_graph()
    return 0 if graph is None else graph.version


def py_functions() -> list[Any]:
    """Return the Python functions that the default graph keeps alive, and the tapes of `tf.py_function` calls."""
    tapes = getattr(loaded("ops.script_ops"), "tape_cache", {})
    return [*getattr(_default_graph(), "_py_funcs_used_in_graph", ()), *list(tapes.values())]


def global_seed() -> Any:
    return getattr(_context(), "_seed", None)


def seed_source() -> random.Random | None:
    """Return what gives each eager random op its own seed, once a global seed is set."""
    return None if global_seed() is None else _context()._rng


def next_op_seed(source: random.Random) -> int:
    """Advance a copy of `seed_source()` as one eager random op does."""
    return source.randint(0, 2**31 - 1)


def trace_cache(function: Any) -> Any:
    return function._function_cache


def traces(cache: Any) -> list[Any]:
    """Return the concrete functions in a `tf.function`'s cache, oldest first."""
    return list(cache._primary.values())


def arguments(trace: Any) -> dict[str, Any]:
    """Return what a trace was specialised to, by argument: a TensorSpec, a Python value or a nest of them."""
    args, kwargs = trace.structured_input_signature
    return dict(zip(trace.function_type.parameters, args, strict=False)) | kwargs


def onednn_is_on() -> bool:
    port = loaded("util._pywrap_util_port")
    return port is not None and port.IsMklEnabled()


def memory_caches(iterator: Any) -> Iterator[tuple[int | None, Any]]:
    """Yield the length and element spec of each `cache()` in memory that feeds an iterator.

    The length is None if it is unknown, and -1 if it is endless.
    """
    pending = [iterator._dataset] if hasattr(iterator, "_dataset") else []
    while pending:
        dataset = pending.pop()
        pending += dataset._inputs()
        if isinstance(dataset, tf_class("CacheDataset")) and _is_eager(dataset) and not dataset._filename.numpy():
            with loaded("eager.context").eager_mode():
                length = _length(dataset)
            yield length, dataset.element_spec


def _is_eager(dataset: Any) -> bool:
    return isinstance(dataset._variant_tensor, tf_class("EagerTensor"))


def _length(dataset: Any) -> int | None:
    length = int(dataset.cardinality())
    if length >= -1:
        return length
    # A filter hides the length, but what it reads may still be endless.
    inputs = [] if isinstance(dataset, tf_class("TakeDataset")) else dataset._inputs()
    return -1 if inputs and all(_length(source) == -1 for source in inputs) else None
