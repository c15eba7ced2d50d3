"""What TensorFlow keeps, read from its private names. Reading loads nothing, starts nothing and clears nothing."""

import math
import random
import sys
from typing import Any, NamedTuple

from safetrain._private.access import optional

ENDLESS = -1

_CLASSES = {
    "Function": "eager.polymorphic_function.polymorphic_function",
    "Graph": "framework.ops",
    "Operation": "framework.ops",
    "SymbolicTensor": "framework.ops",
    "EagerTensor": "framework.ops",
    "BaseResourceVariable": "ops.resource_variable_ops",
    "OwnedIterator": "data.ops.iterator_ops",
    "CacheDataset": "data.ops.cache_op",
    "_ShuffleDataset": "data.ops.shuffle_op",
    "_RepeatDataset": "data.ops.repeat_op",
    "_TakeDataset": "data.ops.take_op",
}


class _Absent:
    """A stand-in for a class that isn't loaded: nothing is an instance of it."""


def loaded(path: str) -> Any:
    """Return a module under `tensorflow.python`, or None if nothing has imported it."""
    return sys.modules.get(f"tensorflow.python.{path}")


def tf_class(name: str) -> Any:
    return getattr(loaded(_CLASSES[name]), name, _Absent)


def eager_context() -> Any:
    """Return the eager runtime's context, or None if nothing has made it."""
    return getattr(loaded("eager.context"), "_context", None)


@optional(0)
def function_count() -> int:
    """Return the number of graphs in the runtime's library: a few for each live trace."""
    context = eager_context()
    return len(context.list_function_names()) if context is not None and context._initialized else 0


@optional({})
def gradient_registry() -> dict[str, Any]:
    """Return TensorFlow's table of gradient functions by name."""
    ops = loaded("framework.ops")
    return ops._gradient_registry._registry if ops else {}


def custom_gradients() -> list[Any]:
    """Return the gradient functions that tracing a `tf.custom_gradient` has registered."""
    return [entry["type"] for name, entry in gradient_registry().copy().items() if name.startswith("CustomGradient-")]


@optional(None)
def global_graph() -> Any:
    """Return the graph that TF1 code builds in outside any `as_default()`, if it has been made."""
    ops = loaded("framework.ops")
    return ops and ops._default_graph_stack._global_default_graph


def default_graph_ops() -> int:
    graph = global_graph()
    return 0 if graph is None else graph.version


def py_functions() -> list[Any]:
    """Return the Python functions that the default graph keeps alive, and the tapes of `tf.py_function` calls."""
    tapes = getattr(loaded("ops.script_ops"), "tape_cache", {})
    return [*getattr(global_graph(), "_py_funcs_used_in_graph", ()), *list(tapes.values())]


def global_seed() -> Any:
    return getattr(eager_context(), "_seed", None)


@optional(None)
def seed_source() -> random.Random | None:
    """Return what gives each eager random op its own seed, once a global seed is set."""
    return None if global_seed() is None else eager_context()._rng


def next_op_seed(source: random.Random) -> int:
    """Advance a copy of `seed_source()` as one eager random op does."""
    return source.randint(0, 2**31 - 1)


@optional(None)
def trace_cache(function: Any) -> Any:
    return function._function_cache


@optional([])
def traces(cache: Any) -> list[Any]:
    """Return the concrete functions in a `tf.function`'s cache, oldest first."""
    return list(cache._primary.values())


@optional({})
def arguments(trace: Any) -> dict[str, Any]:
    """Return what a trace was specialised to, by argument: a TensorSpec, a Python value or a nest of them."""
    args, kwargs = trace.structured_input_signature
    return dict(zip(trace.function_type.parameters, args, strict=False)) | kwargs


@optional(False)
def onednn_is_on() -> bool:
    port = loaded("util._pywrap_util_port")
    return port is not None and port.IsMklEnabled()


class Cache(NamedTuple):
    """A description of one in-memory `Dataset.cache()`."""

    length: int | None  # None if unknown, or ENDLESS
    element_spec: Any
    repeated: bool  # a `repeat()` follows, so whoever wrote it expects the input to end


@optional([])
def memory_caches(iterator: Any) -> list[Cache]:
    """Return each `cache()` in memory that feeds an iterator."""
    caches = []
    pending = [(iterator._dataset, False)] if hasattr(iterator, "_dataset") else []
    while pending:
        dataset, repeated = pending.pop()
        repeated |= isinstance(dataset, tf_class("_RepeatDataset"))
        pending += [(source, repeated) for source in dataset._inputs()]
        if isinstance(dataset, tf_class("CacheDataset")) and _is_eager(dataset) and not dataset._filename.numpy():
            with loaded("eager.context").eager_mode():
                length = _length(dataset)
            caches.append(Cache(length, dataset.element_spec, repeated))
    return caches


class Buffer(NamedTuple):
    """A stage of a pipeline that keeps elements in memory."""

    kind: str  # "shuffle" or "cache"
    length: int | None  # at most, if that is known
    element_spec: Any


@optional([])
def buffers(dataset: Any) -> list[Buffer]:
    """Return each `shuffle()`, and each `cache()` in memory, of a pipeline."""
    found = [buffer for source in dataset._inputs() for buffer in buffers(source)]
    is_shuffle = isinstance(dataset, tf_class("_ShuffleDataset"))
    if (is_shuffle or isinstance(dataset, tf_class("CacheDataset"))) and _is_eager(dataset):
        with loaded("eager.context").eager_mode():
            bounds = [int(dataset.cardinality()), int(dataset._buffer_size) if is_shuffle else -1]
        if is_shuffle or not dataset._filename.numpy():
            length = min((bound for bound in bounds if bound >= 0), default=None)
            found.append(Buffer("shuffle" if is_shuffle else "cache", length, dataset.element_spec))
    return found


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def _is_eager(dataset: Any) -> bool:
    return isinstance(dataset._variant_tensor, tf_class("EagerTensor"))


def _length(dataset: Any) -> int | None:
    length = int(dataset.cardinality())
    if length >= ENDLESS:
        return length
    # A filter hides the length, but what it reads may still be endless.
    inputs = [] if isinstance(dataset, tf_class("_TakeDataset")) else dataset._inputs()
    return ENDLESS if inputs and all(_length(source) == ENDLESS for source in inputs) else None


@optional((0, 0))
def tensor_pool() -> tuple[int, int]:
    """Return the bytes of the tensors in oneDNN's pool, now and at the peak.

    malloc sees only the pool itself, which doubles when it is full and never shrinks.
    """
    context = eager_context()
    if context is None or not context._initialized or not onednn_is_on():
        return 0, 0
    try:
        info = context.get_memory_info("CPU:0")
    except ValueError:  # this allocator keeps no statistics
        return 0, 0
    return info["current"], info["peak"]


def variable_handle(variable: Any) -> Any:
    return getattr(variable, "_handle", None)


@optional(None)
def tensor_bytes(tensor: Any) -> int | None:
    """Return the bytes behind an eager tensor or a variable's handle; None for a dataset, an iterator and the like."""
    dtype = tensor.dtype
    if dtype.name not in ("resource", "variant", "string"):
        return tensor._num_elements() * dtype.size
    held: Any = getattr(tensor._handle_data, "shape_and_type", ()) if dtype.name == "resource" else ()
    if len(held) != 1:
        return None
    item_size = loaded("framework.dtypes").as_dtype(held[0].dtype).size
    return math.prod(max(dim.size, 0) for dim in held[0].shape.dim) * item_size


def constant_bytes(op: Any) -> int:
    """Return the bytes of the array that an op embeds in its graph."""
    if op.type != "Const":
        return 0
    return (op.outputs[0].shape.num_elements() or 0) * op.outputs[0].dtype.size


@optional([])
def held_by_graph(graph: Any) -> list[Any]:
    """Return what a function's graph keeps alive: captured tensors, Python functions and the graph around it."""
    if not graph.building_function or not hasattr(graph, "_function_captures"):
        return []
    outer = [graph.outer_graph] if graph.outer_graph.building_function else []
    return [*graph.external_captures, *getattr(graph, "_py_funcs_used_in_graph", ()), *outer]


def belongs_to_a_model(kind: type) -> bool:
    """Tell whether a class is a layer, an optimizer, a metric, a callback or a module, without importing Keras."""
    return any(base.__name__ in ("KerasSaveable", "Callback", "Module") for base in kind.__mro__)
