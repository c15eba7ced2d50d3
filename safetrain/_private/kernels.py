"""TensorFlow's private names for running eager ops without leaving a kernel, or a Python function, behind."""

import contextlib
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import counters
from safetrain._private.access import Module, needed, optional
from safetrain._private.draws import PHILOX, STATELESS

context = Module("tensorflow.python.eager.context")
execute = Module("tensorflow.python.eager.execute")
function_pb2 = Module("tensorflow.core.framework.function_pb2")
gen_random_ops = Module("tensorflow.python.ops.gen_random_ops")
op_def_library = Module("tensorflow.python.framework.op_def_library")
op_def_registry = Module("tensorflow.python.framework.op_def_registry")
script_ops = Module("tensorflow.python.ops.script_ops")
tensor_util = Module("tensorflow.python.framework.tensor_util")

RANDOM_OPS = tuple(
    f"tensorflow.python.ops.{module}:{name}"
    for module, names in {
        "gen_random_ops": "random_uniform random_uniform_int random_standard_normal truncated_normal multinomial "
        "random_shuffle random_gamma random_poisson_v2 parameterized_truncated_normal",
        "gen_image_ops": "sample_distorted_bounding_box_v2",
        "gen_candidate_sampling_ops": "uniform_candidate_sampler log_uniform_candidate_sampler",
    }.items()
    for name in names.split()
)
"""The functions of the random ops whose kernels keep nothing but their place in a stream."""

PLAIN_DRAWS = {
    name: f"tensorflow.python.ops.gen_random_ops:{name}"
    for name in ("random_uniform", "random_standard_normal", "truncated_normal")
}
"""Those of them whose only input is a shape, by their names."""

Execute = Callable[[str, int, Sequence[tf.Tensor], dict[str, Any]], Sequence[tf.Tensor]]
"""A function that runs an op, given its name, its number of outputs, its inputs and its attributes."""

_names = itertools.count()


@needed
def with_own_execute(op_function: Callable[..., Any], run: Execute) -> Callable[..., Any]:
    """Return an op's eager function with `run` in the runtime's place. It still converts inputs, and tapes see it."""
    op_function = inspect.unwrap(op_function)
    slow_path = op_function.__globals__[f"{op_function.__name__}_eager_fallback"]
    signature = inspect.signature(op_function)

    def execute_op(op: bytes, outputs: int, inputs: Any, attrs: Sequence[Any], **_: Any) -> Sequence[tf.Tensor]:
        return run(op.decode(), outputs, inputs, dict(zip(attrs[::2], attrs[1::2], strict=True)))

    executor = types.SimpleNamespace(**{**vars(execute.imported), "execute": execute_op})
    copy = types.FunctionType(slow_path.__code__, {**slow_path.__globals__, "_execute": executor})

    def call(*args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        return copy(**bound.arguments, ctx=context.context())

    return call


@needed
def run_cached(op: str, outputs: int, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> Sequence[tf.Tensor]:
    """Run an op as TensorFlow does, which keeps its kernel."""
    flat = tuple(itertools.chain(*attributes.items()))
    return execute.execute(op.encode(), outputs, inputs=list(inputs), attrs=flat, ctx=context.context())


def run_like(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Run a graph's op eagerly, on other inputs. It must call no function."""
    attributes = {each.name: op.get_attr(each.name) for each in op.op_def.attr}
    for name in (each.name for each in op.op_def.attr if each.type == "shape"):
        attributes[name] = tf.TensorShape(attributes[name])
    return run_cached(op.type, len(op.outputs), inputs, attributes) or ()


@needed
def run_once(op: str, outputs: int, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> Sequence[tf.Tensor]:
    """Return what a seeded random op gives on its first call, and keep no kernel."""
    if stateless := STATELESS.get(op):
        key, counter = (tf.constant(each, tf.uint64) for each in ([attributes["seed"]], [0, attributes["seed2"]]))
        shape, *bounds = inputs
        types_ = {"dtype": attributes.get("dtype") or attributes["Tout"], "Tshape": attributes["T"]}
        return run_cached(stateless, 1, [shape, key, counter, tf.constant(PHILOX), *bounds], types_)
    # A function's kernels go when it does.
    definition, eager = _function_of(op, inputs, attributes), context.context()
    eager.add_function_def(definition)
    try:
        return eager.call_function(definition.signature.name.encode(), list(inputs), outputs)
    finally:
        eager.remove_function(definition.signature.name)


@needed
def plain_draw(op: str, shape: Sequence[int], dtype: tf.DType, seed: int | None, seed2: int | None) -> tf.Tensor:
    """Run one of the `PLAIN_DRAWS` as `tf.random` does."""
    return getattr(gen_random_ops, op)(tf.constant(shape, tf.int32), dtype, seed=seed, seed2=seed2)


@needed
def shape_from(sizes: tf.Tensor) -> tf.TensorShape:
    """Return the shape that a tensor of sizes stands for, as far as that is known while tracing."""
    return tensor_util.constant_value_as_shape(tf.convert_to_tensor(sizes))


@needed
def input_names(op: str) -> list[str]:
    return [argument.name for argument in op_def_registry.get(op).input_arg]


@needed
def has_run_ops() -> bool:
    """Tell whether the eager runtime has started, so that there may be kernels, tensors and models."""
    return context.context()._initialized


@needed
def is_async() -> bool:
    return context.is_async()


@needed
def take_py_function(token: str) -> Callable[..., Any]:
    """Return the function that was just registered under a token, and free it from the outermost graph's list."""
    function = script_ops._py_funcs.get(token)
    pinned = getattr(counters.global_graph(), "_py_funcs_used_in_graph", [])
    if pinned and pinned[-1] is function:
        with contextlib.suppress(ValueError):
            pinned.remove(function)
    return function


@needed
def register_py_function(token: str, function: Callable[..., Any]) -> None:
    """Have the ops with this token call `function`, for as long as that lives."""
    script_ops._py_funcs._funcs[token] = function


@optional(None)
def drop_py_function_tape(token: str) -> None:
    """Free the inputs and outputs that a `tf.py_function` has kept for its gradient."""
    script_ops.tape_cache.pop(token.encode(), None)


def _function_of(op: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> Any:
    described, definition = op_def_registry.get(op), function_pb2.FunctionDef()
    definition.signature.name, definition.signature.is_stateful = f"safetrain_draw_{next(_names)}", True
    node = definition.node_def.add(name="draw", op=op)
    for each in described.attr:
        if each.name in attributes:
            node.attr[each.name].CopyFrom(op_def_library.value_to_attr_value(attributes[each.name], each.type, op))
    for number, tensor in enumerate(inputs):
        definition.signature.input_arg.add(name=f"input_{number}", type=tensor.dtype.as_datatype_enum)
        node.input.append(f"input_{number}")
    for output in described.output_arg:
        definition.signature.output_arg.add(name=output.name, type=output.type or node.attr[output.type_attr].type)
        definition.ret[output.name] = f"draw:{output.name}:0"
    return definition
