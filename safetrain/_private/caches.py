"""TensorFlow's private names for letting go of what it keeps for ended runs.

Its global tables pin Python closures for good. Emptying them would break whatever is still in use, so each entry
is handed to the graphs that use it instead, and then lives exactly as long as they do.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from safetrain._private import counters
from safetrain._private import graphs as graph_names
from safetrain._private.access import Module, optional
from safetrain.memory import collection

context = Module("tensorflow.python.eager.context")
ops = Module("tensorflow.python.framework.ops")
pywrap_tfe = Module("tensorflow.python.pywrap_tfe")
record = Module("tensorflow.python.eager.record")
script_ops = Module("tensorflow.python.ops.script_ops")

_PY_FUNCTION_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_MAX_FUSED_SHAPES = 32

_fused_shapes: set[str] = set()


class _WeakGradient:
    """A registry entry whose function belongs to the graphs that use it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = weakref.ref(function)

    @property
    def target(self) -> Callable[..., Any] | None:
        return self.function()

    def __call__(self, *args: Any) -> Any:
        function = self.function()
        if function is None:
            raise LookupError("safetrain.cleanup() has freed this custom gradient, since no graph was using it.")
        return function(*args)


def live_graphs() -> list[tf.Graph]:
    """Return every graph and traced function body that has not been collected."""
    classes = [tf.Graph]
    for cls in classes:
        classes += cls.__subclasses__()
    # An instance refers to its class. This search runs in C, and touches no lazy proxy as isinstance() would.
    return [found for found in collection.referrers(*classes) if issubclass(type(found), tf.Graph)]


@optional(None)
def hand_over_gradients(graphs: Iterable[tf.Graph]) -> None:
    """Make the graphs that use a `tf.custom_gradient` its only owners."""
    entries = {
        name: entry
        for name, entry in counters.gradient_registry().copy().items()
        if name.startswith("CustomGradient-") and not isinstance(entry["type"], _WeakGradient)
    }
    if not entries:
        return
    for op in _operations(graphs):
        if op.type == "IdentityN" and (entry := entries.get(_text_attribute(op, "_gradient_op_type"))):
            _keep_alive(op.graph, entry["type"])
    for entry in entries.values():
        entry["type"] = _WeakGradient(entry["type"])


@optional(None)
def hand_over_the_latest_gradient() -> None:
    """Make the graphs that are being traced the only owners of the `tf.custom_gradient` that was just registered."""
    registry = counters.gradient_registry()
    name = next(reversed(registry))
    if name.startswith("CustomGradient-") and not isinstance(function := registry[name]["type"], _WeakGradient):
        keep_with_the_present_graphs(function)
        registry[name]["type"] = _WeakGradient(function)
        weakref.finalize(function, registry.pop, name, None).atexit = False


def keep_with_the_present_graphs(function: object) -> None:
    """Keep a Python function alive for as long as any of the graphs that this thread is tracing lives."""
    for graph in graph_names.open_graphs():
        _keep_alive(graph, function)


def calls_python(op: tf.Operation) -> bool:
    return op.type in _PY_FUNCTION_OPS


@optional(0)
def drop_dead_gradients() -> int:
    """Remove the entries whose graphs have been collected, and return their number."""
    registry = counters.gradient_registry()
    dead = [
        name
        for name, entry in list(registry.items())
        if isinstance(entry["type"], _WeakGradient) and entry["type"].function() is None
    ]
    for name in dead:
        registry.pop(name, None)
    return len(dead)


@optional(None)
def hand_over_py_functions(graphs: Iterable[tf.Graph]) -> None:
    """Make the graphs that call a `tf.py_function` or a generator its only owners, and drop its recorded tapes."""
    if record.could_possibly_record():  # an open tape may yet ask for a gradient through one
        return
    script_ops.tape_cache.clear()
    pinned = getattr(counters.global_graph(), "_py_funcs_used_in_graph", None)
    if not pinned:
        return
    count = len(pinned)
    identities = set(map(id, pinned[:count]))
    for op in _operations(graphs):
        if op.type in _PY_FUNCTION_OPS:
            function = script_ops._py_funcs.get(_text_attribute(op, "token"))
            if id(function) in identities:
                _keep_alive(op.graph, function)
    del pinned[:count]


@optional(0)
def py_function_count() -> int:
    return script_ops._py_funcs.size()


@optional(False)
def inside_a_graph() -> bool:
    """Tell whether this thread is in a graph's `as_default()`, or is tracing."""
    return bool(ops._default_graph_stack.stack)


@optional(False)
def clear_kernel_cache(graphs: Iterable[tf.Graph]) -> bool:
    """Free the kernels cached for each op and variable name, unless that would rewind a graph's random numbers."""
    if any(map(is_seeded, _operations(graph for graph in graphs if graph.building_function))):
        return False
    context.context().clear_kernel_cache()
    return True


@optional(None)
def clear_scalar_cache() -> None:
    """Free the tensor that is kept for each Python number ever converted, such as each value that TensorBoard logs."""
    pywrap_tfe.TFE_ClearScalarCache()


@optional(True)
def bound_fused_shapes(graph: tf.Graph, fuses: bool | None) -> bool:
    """Keep a sweep over layer widths from filling oneDNN's cache. Call it last in a body that is being traced.

    On a CPU, TensorFlow fuses a MatMul with the bias after it, and keeps a primitive for each fused shape that
    nothing can free. A plain MatMul keeps none. So the first shapes of a process are fused as usual, which covers
    any program but such a sweep. A graph with later ones is marked so that the graph optimizer leaves them apart.

    Args:
        fuses: What an earlier call returned, for a graph that must round as that one did; or None.

    Returns:
        Whether the graph's products are fused.
    """
    products = [
        op
        for op in (graph.get_operations() if counters.onednn_is_on() else ())
        if op.type == "MatMul" and any(user.type in ("BiasAdd", "AddV2") for user in op.outputs[0].consumers())
    ]
    shapes = {str(op.inputs[1].shape) for op in products}  # the kernel's alone, so that all traces of a model agree
    if fuses is None:
        fuses = len(_fused_shapes) < _MAX_FUSED_SHAPES or shapes <= _fused_shapes
    if fuses:
        _fused_shapes.update(shapes)
    for op in () if fuses else products:
        op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    return fuses


def _operations(graphs: Iterable[tf.Graph]) -> Iterator[tf.Operation]:
    for graph in graphs:
        yield from graph.get_operations()


def _keep_alive(graph: tf.Graph, function: object) -> None:
    graph._safetrain_keeps = [*getattr(graph, "_safetrain_keeps", ()), function]


def _text_attribute(op: tf.Operation, name: str) -> str:
    attributes = op.node_def.attr
    return attributes[name].s.decode() if name in attributes else ""


def is_seeded(op: tf.Operation) -> bool:
    """Tell whether an op's kernel holds the position in a seeded stream of random numbers."""
    has_seeds = op._is_stateful and any(attribute.name == "seed2" for attribute in op.op_def.attr)
    return has_seeds and bool(op.get_attr("seed") or op.get_attr("seed2"))
