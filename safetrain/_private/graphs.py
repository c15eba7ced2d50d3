"""TensorFlow's private names for reading, rewiring and calling traced graphs."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import polymorphic_function, tf_method_target
from tensorflow.python.framework import auto_control_deps_utils, ops
from tensorflow.python.ops import summary_ops_v2


def call_flat(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Call a concrete function without binding arguments, which costs more than a small step does."""
    return function._call_flat(list(tensors), function.captured_inputs)


def adopt(array: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
    """Return a tensor that may share an array's memory, which `tf.constant` copies twice. Never write to it again."""
    eager = context.context()
    if not eager.executing_eagerly():
        return tf.constant(array, dtype)
    eager.ensure_initialized()
    return ops.EagerTensor(array, eager.device_name, dtype and dtype.as_datatype_enum)


def inner_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Return the branches, loop bodies or called function of an op."""
    names = []
    for attribute in op.node_def.attr.values():
        names += [function.name for function in (attribute.func, *attribute.list.func) if function.name]
    return [op.graph._get_function(name).graph for name in names]


def is_compiled_call(op: tf.Operation) -> bool:
    """Tell whether an op calls a `tf.function(jit_compile=True)`."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def replace_uses(old: tf.Tensor, new: tf.Tensor) -> None:
    """Make every op that reads `old` read `new`."""
    for consumer in old.consumers():
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                consumer._update_input(index, new)


def captured_variables(function: Any) -> list[tf.Variable]:
    """Return the variables that a concrete function uses, in the order of first use, which `.variables` isn't in.

    A mirrored variable stands once, for all its copies.
    """
    by_handle = {}
    for variable in function.variables:
        whole = distribute_utils.value_container(variable)
        by_handle.update({id(copy.handle): whole for copy in local_copies(whole)})
    used = [by_handle[id(outer)] for outer, _ in function.graph.captures if id(outer) in by_handle]
    return list({id(variable): variable for variable in [*used, *by_handle.values()]}.values())


def local_copies(variable: tf.Variable) -> Sequence[tf.Variable]:
    """Return a mirrored variable's copies on this worker, or else the variable itself."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def written_variables(function: Any) -> list[tf.Variable]:
    """Return the variables that a concrete function may assign to."""
    graph = function.graph
    read_only = {id(graph.inputs[i]) for i in auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)}
    written = {id(outer) for outer, inner in graph.captures if id(inner) not in read_only}
    return [variable for variable in captured_variables(function) if is_among(variable, written)]


def captured_handles(graph: tf.Graph) -> set[int]:
    """Return the ids of what a graph, even an unfinished one, has captured."""
    return {id(outer) for outer, _ in graph.captures}


def captured_bytes(graph: tf.Graph) -> int:
    """Return the size of the variables that a graph, even an unfinished one, uses."""
    return sum((variable.shape.num_elements() or 0) * variable.dtype.size for variable in graph._watched_variables)


def is_among(variable: tf.Variable, handles: set[int]) -> bool:
    return any(id(copy.handle) in handles for copy in local_copies(variable))


def custom_gradient_name(op: tf.Operation) -> str | None:
    """Return the registry entry that `tf.custom_gradient` made for an op, if it made one."""
    attributes = op.node_def.attr
    name = attributes["_gradient_op_type"].s.decode() if "_gradient_op_type" in attributes else ""
    return name if name.startswith("CustomGradient-") else None


def drop_gradients(names: Sequence[str]) -> None:
    for name in names:
        ops._gradient_registry._registry.pop(name, None)


def xla_control_flow(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Trace loops, branches and their gradients in the form that XLA needs. The plain graph runs it too."""
    return polymorphic_function.OptionalXlaContext(enabled)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert Python control flow in `function` and its callees, as `tf.function` does."""
    enabled = ag_ctx.ControlStatusCtx(status=ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, user_requested=True, conversion_ctx=enabled)(function)


def default_summary_writer() -> Any:
    return summary_ops_v2._summary_state.writer


def is_traced(value: Any) -> bool:
    return isinstance(value, polymorphic_function.Function)


def body_of(function: Any) -> Callable[..., Any]:
    """Return a `tf.function`'s Python function. A method's comes bound to its instance, not to TensorFlow's proxy."""
    inner = getattr(function.python_function, "__wrapped__", None)
    if isinstance(inner, types.MethodType) and isinstance(inner.__self__, tf_method_target.TfMethodTarget):
        return types.MethodType(inner.__func__, inner.__self__.target)
    return function.python_function


def depends_on(tensor: tf.Tensor, variables: Sequence[tf.Variable]) -> bool:
    """Tell whether a tensor of an unfinished graph is computed from any of these variables."""
    handles = {id(copy.handle) for variable in variables for copy in local_copies(variable)}
    wanted = {inner.op for outer, inner in tensor.graph.captures if id(outer) in handles}
    pending, seen = [tensor.op], {tensor.op}
    while pending:
        pending += (fresh := {source.op for source in pending.pop().inputs} - seen)
        seen |= fresh
    return not wanted.isdisjoint(seen)


def asks_for_xla(function: Any) -> bool:
    """Tell whether a `tf.function` has jit_compile=True."""
    return bool(function._jit_compile)


def all_ops(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yield a graph's ops, with those of the functions that it calls."""
    for op in graph.get_operations():
        yield op
        for inner in inner_graphs(op):
            yield from all_ops(inner)


def draws_statefully(op: tf.Operation) -> bool:
    """Tell whether an op keeps its random state in its kernel, where no checkpoint reaches."""
    return op.op_def.is_stateful and "seed2" in op.node_def.attr and not op.type.endswith(("Dataset", "Generator"))
