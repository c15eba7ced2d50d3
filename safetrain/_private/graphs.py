"""TensorFlow's private names for reading, copying and calling traced graphs."""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import counters
from safetrain._private.access import Module, needed, optional

ag_ctx = Module("tensorflow.python.autograph.core.ag_ctx")
autograph = Module("tensorflow.python.autograph.impl.api")
auto_control_deps_utils = Module("tensorflow.python.framework.auto_control_deps_utils")
context = Module("tensorflow.python.eager.context")
distribute_utils = Module("tensorflow.python.distribute.distribute_utils")
ops = Module("tensorflow.python.framework.ops")
polymorphic_function = Module("tensorflow.python.eager.polymorphic_function.polymorphic_function")
record = Module("tensorflow.python.eager.record")
script_ops = Module("tensorflow.python.ops.script_ops")
summary_ops_v2 = Module("tensorflow.python.ops.summary_ops_v2")
tf_method_target = Module("tensorflow.python.eager.polymorphic_function.tf_method_target")

_MOST_WRAPPERS = 6
_NEEDS_A_VALUE = re.compile(r"SymbolicTensor|[sS]ymbolic|eager execution|Graph execution")
_kinds_that_call: dict[str, bool] = {}

APART, PROGRAM = "safetrain_apart", "safetrain_program"
"""The marks of a graph whose tracing must leave nothing in any cache, and of a function that a trainer has built."""


def ancestors(
    roots: Iterable[tf.Operation], follow: Callable[[tf.Operation, tf.Tensor], bool] = lambda *_: True
) -> set[tf.Operation]:
    """Return these ops and all that they read, through the inputs that `follow(op, input)` accepts."""
    found = set(pending := list(roots))
    while pending:
        op = pending.pop()
        fresh = {tensor.op for tensor in op.inputs if follow(op, tensor)} - found
        found |= fresh
        pending += fresh
    return found


def claim(traced: Any, mark: str) -> None:
    """Put one of our marks on a graph or a concrete function."""
    setattr(traced, mark, True)


def is_claimed(traced: Any, mark: str) -> bool:
    return getattr(traced, mark, False)


def open_graphs() -> list[tf.Graph]:
    """Return the function bodies that this thread is tracing, the innermost first."""
    found, graph = [], tf.compat.v1.get_default_graph()
    while graph.building_function:
        found.append(graph)
        graph = graph.outer_graph
    return found


def is_inside(mark: str) -> bool:
    """Tell whether a graph that is being traced has this mark."""
    return any(is_claimed(graph, mark) for graph in open_graphs())


@needed
def call_flat(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Call a concrete function without binding arguments, which costs more than a small step does."""
    return function._call_flat(list(tensors), function.captured_inputs)


@needed
def adopt(array: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
    """Return a tensor that may share an array's memory, which `tf.constant` copies twice. Never write to it again."""
    eager = context.context()
    if not eager.executing_eagerly():
        return tf.constant(array, dtype)
    eager.ensure_initialized()
    return ops.EagerTensor(array, eager.device_name, dtype and dtype.as_datatype_enum)


@needed
def inner_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Return the branches, loop bodies or called function of an op."""
    if not _names_functions(op.type, op.op_def):
        return []
    names = []
    for _, attribute in sorted(op.node_def.attr.items()):  # the map's own order differs from call to call
        names += [function.name for function in (attribute.func, *attribute.list.func) if function.name]
    return [op.graph._get_function(name).graph for name in names]


def _names_functions(kind: str, definition: Any) -> bool:
    if kind not in _kinds_that_call:
        _kinds_that_call[kind] = any("func" in each.type for each in definition.attr)
    return _kinds_that_call[kind]


@needed
def inner_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    """Return the one that an attribute names, such as a loop's "body"."""
    return op.graph._get_function(op.get_attr(attribute).name).graph


@needed
def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor], *, with_marks: bool = False) -> list[tf.Tensor]:
    """Add an op like this one to the current graph, on other inputs, and return its outputs.

    Args:
        with_marks: Whether to keep what TensorFlow has noted on it, such as that XLA must compile it.
    """
    graph = tf.compat.v1.get_default_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if with_marks or not name.startswith("_")}
    for attribute in attributes.values():
        for function in (attribute.func, *attribute.list.func):
            if function.name:
                graph._add_function_recursive(op.graph._get_function(function.name))
    dtypes = [output.dtype for output in op.outputs]
    copy = graph._create_op_internal(op.type, list(inputs), dtypes, name=op.name, attrs=attributes)
    for new, old in zip(copy.outputs, op.outputs, strict=True):
        if new.shape != old.shape:
            new.set_shape(old.shape)
    return list(copy.outputs)


def most_turns(loop: tf.Operation) -> int | None:
    """Return the bound on a loop's turns, if it is a constant."""
    limit = loop.inputs[1]
    most = tf.get_static_value(limit.op.inputs[0] if limit.op.type == "Max" else limit)  # as Keras's RNNs give it
    return int(most.max()) if most is not None and most.max() > 0 else None


def is_differentiated_call(op: tf.Operation) -> bool:
    """Tell whether an op calls a `tf.function` in the form that also returns what its gradient needs."""
    return op.type.endswith("PartitionedCall") and op.get_attr("f").name.startswith("__forward")


def is_compiled_call(op: tf.Operation) -> bool:
    """Tell whether an op calls a `tf.function(jit_compile=True)`."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


@needed
def is_taping() -> bool:
    """Tell whether a GradientTape or a ForwardAccumulator is recording."""
    return bool(record.could_possibly_record())


@needed
def untaped() -> Any:
    """Return a scope in which no tape records."""
    return record.stop_recording()


@needed
def tape_as(tensor: tf.Tensor, equal: tf.Tensor) -> None:
    """Have the tapes take a tensor for a copy of an equal one. The graph gets no edge between them."""
    record.record_operation("Identity", [tensor], [equal], lambda upstream: [upstream], lambda tangent: [tangent])


@needed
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


@needed
def written_variables(function: Any) -> list[tf.Variable]:
    """Return the variables that a concrete function may assign to."""
    return written_among(function.graph, captured_variables(function))


@needed
def written_among(graph: Any, variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Return those of some variables that a function's graph may assign to."""
    if not variables:
        return []
    read_only = {id(graph.inputs[i]) for i in auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)}
    written = {id(outer) for outer, inner in graph.captures if id(inner) not in read_only}
    return [variable for variable in variables if is_among(variable, written)]


@needed
def may_write(op: tf.Operation) -> bool:
    """Tell whether an op may change a variable or a table that it is given."""
    return op.op_def.is_stateful and bool(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])


@needed
def written_inputs(op: tf.Operation) -> set[int]:
    """Return the ids of the handles among an op's inputs through which it may write."""
    return set(map(id, auto_control_deps_utils.get_read_write_resource_inputs(op)[1]))


@needed
def new_function_graph() -> tf.Graph:
    """Return an empty graph that captures whatever tensors it is given, even those of a finished trace."""
    return tf.__internal__.FuncGraph("safetrain_check")


@needed
def captured_handles(graph: tf.Graph) -> set[int]:
    """Return the ids of what a graph, even an unfinished one, has captured."""
    return {id(outer) for outer, _ in graph.captures}


@needed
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


@needed
def custom_gradient_functions(graph: tf.Graph) -> list[Any]:
    """Return the functions that `tf.custom_gradient` was given for a graph's ops, while they are still registered."""

    def closed_over(function: Any, name: str) -> Any:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents

    registry = counters.gradient_registry()
    names = (custom_gradient_name(op) for op in all_ops(graph) if op.type == "IdentityN")
    entries = [getattr(registry[name]["type"], "target", registry[name]["type"]) for name in names if name in registry]
    return [closed_over(closed_over(each, "tape_grad_fn"), "grad_fn") for each in entries if inspect.isfunction(each)]


def has_only_own_gradients(graph: tf.Graph) -> bool:
    """Tell whether each op's gradient is its usual one. An optimizer's sum over one replica changes none."""
    names = [op for op in all_ops(graph) if op.type == "IdentityN" and custom_gradient_name(op)]
    homes = [getattr(each, "__module__", "") for each in custom_gradient_functions(graph)]
    return len(names) == len(homes) and all(home == "tensorflow.python.distribute.distribute_lib" for home in homes)


@optional(None)
def drop_gradients(names: Sequence[str]) -> None:
    """Remove these entries from the gradient registry."""
    for name in names:
        counters.gradient_registry().pop(name, None)


@needed
def xla_control_flow(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Trace loops, branches and their gradients in the form that XLA needs. The plain graph runs it too."""
    return polymorphic_function.OptionalXlaContext(enabled)


@needed
def unoptimized() -> contextlib.AbstractContextManager[Any]:
    """Have this thread call functions without the graph optimizer, which takes longer than a few small runs do."""
    eager, scope = context.context(), contextlib.ExitStack()
    usual, config = eager.function_call_options, eager.config
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.allow_soft_placement = True
    eager.function_call_options = context.FunctionCallOptions(usual.executor_type, config)
    scope.callback(setattr, eager, "function_call_options", usual)
    return scope


@needed
def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert Python control flow in `function` and its callees, as `tf.function` does."""
    enabled = ag_ctx.ControlStatusCtx(status=ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, user_requested=True, conversion_ctx=enabled)(function)


@needed
def autograph_enabled() -> contextlib.AbstractContextManager[Any]:
    """Have the libraries that ask whether AutoGraph is on, as Keras 2 does for a layer's `call`, hear that it is."""
    return ag_ctx.ControlStatusCtx(status=ag_ctx.Status.ENABLED)


@needed
def default_summary_writer() -> Any:
    return summary_ops_v2._summary_state.writer


@needed
def is_traced(value: Any) -> bool:
    return isinstance(value, polymorphic_function.Function)


@needed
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


@needed
def asks_for_xla(function: Any) -> bool:
    """Tell whether a `tf.function` has jit_compile=True."""
    return bool(function._jit_compile)


def all_ops(graph: tf.Graph, enter: Callable[[tf.Operation], bool] = lambda _: True) -> Iterator[tf.Operation]:
    """Yield a graph's ops, with those inside each loop, branch or call that `enter` accepts."""
    for op in graph.get_operations():
        yield op
        for inner in inner_graphs(op) if enter(op) else ():
            yield from all_ops(inner, enter)


def is_control_flow(op: tf.Operation) -> bool:
    return op.type.endswith(("While", "If"))


def draws_statefully(op: tf.Operation) -> bool:
    """Tell whether an op keeps its random state in its kernel, where no checkpoint reaches."""
    if op.type.startswith("CudnnRNN") and not op.get_attr("dropout"):  # which Keras never passes
        return False
    return op.op_def.is_stateful and "seed2" in op.node_def.attr and not op.type.endswith(("Dataset", "Generator"))


def wanted_a_value(error: Exception) -> bool:
    """Tell whether an error is one of the many that mean "a traced tensor has no value". Only its text shows that."""
    return bool(_NEEDS_A_VALUE.search(str(error)))


def made_variables_again(error: Exception) -> bool:
    """Tell whether an error is `tf.function`'s refusal of a body that makes variables on every call."""
    return "singleton tf.Variables" in str(error)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run eagerly in the middle of a trace, and make variables without `tf.function` tracing again for them."""

    def unlifted(create: Callable[..., Any], **arguments: Any) -> Any:
        return create(**{**arguments, "experimental_enable_variable_lifting": False})

    with tf.init_scope(), tf.variable_creator_scope(unlifted):
        yield


def is_building(graph: tf.Graph) -> bool:
    """Tell whether new ops go into this graph: not into a `tf.function` that outlives it, nor to be vectorised."""
    present = tf.compat.v1.get_default_graph()
    while present is not graph and getattr(present, "is_control_flow_graph", False):
        present = present.outer_graph
    return present is graph and not tf.executing_eagerly() and not is_vectorised()


def is_vectorised() -> bool:
    """Tell whether `tf.vectorized_map` or `tape.jacobian` is tracing a body, which it will convert op by op."""
    return "loop_body" in tf.get_current_name_scope()


@needed
def requested_device() -> str:
    """Return what the `tf.device` scopes of this thread ask for, or ""."""
    return context.context().device_name


@needed
def captured(tensor: tf.Tensor) -> tf.Tensor:
    """Return an eager tensor, or one of an outer graph, as one of the function that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    return tensor if tf.is_symbolic_tensor(tensor) and tensor.graph is graph else graph.capture(tensor)


def is_a_variables_handle(handle: tf.Tensor) -> bool:
    """Tell a variable's handle from a table's, where it can be told: only the former knows a shape."""
    return bool(getattr(getattr(handle, "_handle_data", None), "is_set", False))


@optional([])
def python_functions(graph: tf.Graph, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Return the wanted callables behind a graph's `tf.py_function` ops and its kin, which TensorFlow has wrapped."""
    tokens = [op.get_attr("token").decode() for op in all_ops(graph) if "PyFunc" in op.type]
    pending, found = [(script_ops._py_funcs._funcs.get(token), 0) for token in tokens], []
    for value, depth in pending:  # which grows as the loop goes
        if isinstance(value, functools.partial) or (callable(value) and is_wanted(getattr(value, "__func__", value))):
            found.append(value)
        elif depth < _MOST_WRAPPERS and inspect.isfunction(value):
            pending += [(cell.cell_contents, depth + 1) for cell in value.__closure__ or ()]
        elif depth < _MOST_WRAPPERS and type(value).__module__.startswith("tensorflow"):
            pending += [(getattr(value, name, None), depth + 1) for name in ("_func", "_generator")]
    return found
