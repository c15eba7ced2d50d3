"""TensorFlow's private names for putting a traced function on a tape, with a gradient function of our own."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private.access import Module, needed

atomic_function = Module("tensorflow.python.eager.polymorphic_function.atomic_function")
concrete_function = Module("tensorflow.python.eager.polymorphic_function.concrete_function")
context = Module("tensorflow.python.eager.context")
execute = Module("tensorflow.python.eager.execute")
forwardprop_util = Module("tensorflow.python.eager.forwardprop_util")
func_graph = Module("tensorflow.python.framework.func_graph")
function_type = Module("tensorflow.core.function.polymorphism.function_type")
gradients_util = Module("tensorflow.python.ops.gradients_util")
record = Module("tensorflow.python.eager.record")
tape = Module("tensorflow.python.eager.tape")

# These fuse or reorder ops, which rounds differently from running them one by one.
_INEXACT_OPTIMIZERS = (
    *("remapping", "arithmetic_optimization", "constant_folding", "layout_optimizer"),
    *("auto_mixed_precision", "auto_mixed_precision_onednn_bfloat16"),
)

_names = itertools.count()


class ExactFunction:
    """A graph as a function that runs the very ops of eager mode, and that no tape sees.

    Args:
        outputs: Any of the graph's tensors.
    """

    @needed
    def __init__(self, graph: Any, outputs: Sequence[tf.Tensor]) -> None:
        own_outputs, graph.outputs = graph.outputs, list(outputs)
        try:
            self._function = atomic_function.from_func_graph(f"__exact_{graph.name}_{next(_names)}", graph, {})
        finally:
            graph.outputs = own_outputs
        self._run = functools.partial(execute.execute, self._function.name, len(outputs))
        self._options = ("executor_type", "", "config_proto", _exact_config()), context.context()

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Return the outputs, for the arguments followed by the captures."""
        return list(self._run(inputs, *self._options) or ())


@needed
def gradient_function(graph: Any, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor]) -> Any:
    """Trace the way from the gradients of a graph's outputs to those of its inputs. It captures the graph's tensors."""

    def body(*upstream: tf.Tensor) -> Any:
        with tf.device(None):
            return gradients_util._GradientsHelper(list(outputs), list(inputs), list(upstream), src_graph=graph)

    with graph.as_default():
        made = func_graph.FuncGraph(f"{graph.name}_gradient")
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in outputs]
        func_graph.func_graph_from_py_func(made.name, body, [], {}, signature=specs, func_graph=made)
    signature = function_type.from_structured_signature(
        ((), {}), made.structured_outputs, made.function_captures.capture_types
    )
    return concrete_function.ConcreteFunction.from_func_graph(made, signature, {})


@needed
def call_with(function: Any, arguments: Sequence[tf.Tensor], captured: Sequence[tf.Tensor]) -> Any:
    """Call a concrete function as TensorFlow does, under any tapes and in any graph, but with these captures."""
    return function._call_flat(list(arguments), list(captured))


@needed
def record_op(outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Callable[..., Any]) -> None:
    """Put an op on every tape that watches one of its inputs."""
    record.record_operation("TracedCall", list(outputs), list(inputs), gradient)


@needed
def watched(tensors: Sequence[tf.Tensor]) -> tuple[int, ...]:
    """Return the positions of the tensors that some tape watches."""
    is_watched = record.should_record_backprop
    return tuple(position for position, tensor in enumerate(tensors) if is_watched([tensor]))


@needed
def note_accesses(variables: Sequence[tf.Variable]) -> None:
    """Have the tapes watch these variables, as reading them would."""
    for variable in variables:
        if variable.trainable:
            tape.variable_accessed(variable)


@needed
def may_be_differentiated_twice(tensors: Sequence[tf.Tensor]) -> bool:
    """Tell whether several tapes, or a persistent one, watch any of these."""
    return gradients_util.PossibleTapeGradientTypes(tensors) == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


@needed
def have_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Tell whether a ForwardAccumulator watches any of these."""
    return bool(forwardprop_util.pack_tangents(tensors).tangents)


@needed
def paused() -> Any:
    """Return a scope in which no tape records."""
    return record.stop_recording()


@needed
def eager_mode() -> Any:
    """Return a scope that leaves the graph which is being traced, while the tapes go on recording."""
    return context.eager_mode()


@needed
def has_op_callbacks() -> bool:
    """Tell whether a debugging tool, such as `enable_check_numerics`, looks at each op."""
    return bool(context.context().op_callbacks)


def _exact_config() -> bytes:
    config = tf.compat.v1.ConfigProto.FromString(context.context().function_call_options.config_proto_serialized)
    config.graph_options.optimizer_options.global_jit_level = tf.compat.v1.OptimizerOptions.OFF
    for name in _INEXACT_OPTIMIZERS:
        setattr(options := config.graph_options.rewrite_options, name, options.OFF)
    return config.SerializeToString()
