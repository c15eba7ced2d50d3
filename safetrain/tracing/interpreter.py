"""Runs the ops of a finished graph one by one, eagerly, and leaves no mark on the program.

It frees each tensor after its last reader, and writes to copies of the variables. A stateful random op gets a kernel of
its own, and so moves no stream.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from safetrain._private import graphs, kernels
from safetrain.tracing import footprint
from safetrain.tracing.copying import Values

_PASSING = ("EnsureShape", "Identity", "IdentityN", "PreventGradient", "StopGradient")
_HARMLESS = ("Assert", "LookupTableFind", "LookupTableSize", "ReadVariableOp", "ResourceGather", "VariableShape")
_WRITING = ("Assign", "ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign", "RngReadAndSkip")
_WORTH_ASKING = 4 << 20


class Stop(NamedTuple):
    """A function to call in the midst of a run, with the values of some tensors."""

    inputs: Sequence[tf.Tensor]
    call: Callable[[list[tf.Tensor]], None]


def is_repeatable(op: tf.Operation) -> bool:
    """Tell whether an op does nothing outside the graph but use variables. A call into Python may do anything."""
    if inner := graphs.inner_graphs(op):
        return all(is_repeatable(each) for graph in inner for each in graph.get_operations())
    if op.op_def.is_stateful:
        return op.type.startswith(_HARMLESS + _WRITING) or graphs.draws_statefully(op)
    return op.type != "PyFuncStateless"


class Interpreter:
    """A runner of ops that are all `is_repeatable`.

    Args:
        variables: Those that the ops may write to, by the ids of their handles.
        room: Given the bytes that are wanted, returns those that may still be taken.
        functions: The functions that run the ops which can't run alone. Runs may share this cache.
    """

    def __init__(
        self, variables: Mapping[int, tf.Variable], room: Callable[[float], float], functions: dict[Any, Any]
    ) -> None:
        self._variables, self._room, self._functions = variables, room, functions
        self.written: dict[int, tf.Variable] = {}
        """The copy of each variable that an op has written to, by the id of the original's handle."""

    def run(self, steps: Sequence[tf.Operation | Stop], values: Values) -> None:
        """Run these in order. Raises MemoryError before an op that wouldn't fit."""
        readers = collections.Counter(each.name for step in steps for each in step.inputs)
        for step in steps:
            inputs = [values[each.name] for each in step.inputs]
            for each in step.inputs:
                readers[each.name] -= 1
                if not readers[each.name]:
                    del values[each.name]
            if isinstance(step, Stop):
                step.call(inputs)
            else:
                outputs = zip(step.outputs, self._run(step, inputs), strict=False)
                values.update((old.name, new) for old, new in outputs if readers[old.name])

    def _run(self, op: tf.Operation, inputs: list[tf.Tensor]) -> Iterable[tf.Tensor]:
        if op.type in _PASSING:
            return inputs
        if op.type == "Const":
            return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
        largest = max((_nbytes(each) for each in (*inputs, *op.outputs)), default=0)
        is_call = bool(graphs.inner_graphs(op))
        if is_call or largest >= _WORTH_ASKING:
            wanted = max(largest, footprint.bytes_of_op(op))
            if self._room(wanted) < wanted:
                raise MemoryError
        if op.op_def.is_stateful:
            written = graphs.written_inputs(op)
            inputs = [self._handle(new, old in written) for old, new in zip(map(id, op.inputs), inputs, strict=True)]
        if not (is_call or graphs.draws_statefully(op)):
            return kernels.run_like(op, inputs)
        # Called from a function, as in the step, an XLA cluster is compiled once for both.
        is_compiled = graphs.is_compiled_call(op)
        if (key := op.get_attr("f").name if is_compiled else op) not in self._functions:
            alone = tf.function(lambda *tensors: graphs.copy_op(op, tensors, with_marks=is_compiled), autograph=False)
            self._functions[key] = alone.get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in op.inputs))
        with graphs.unoptimized():
            return graphs.call_flat(self._functions[key], inputs)

    def _handle(self, tensor: tf.Tensor, is_written: bool) -> tf.Tensor:
        if is_written and id(tensor) not in self.written:
            self.written[id(tensor)] = tf.Variable(self._variables[id(tensor)].read_value())
        return self.written[id(tensor)].handle if id(tensor) in self.written else tensor


def _nbytes(tensor: tf.Tensor) -> int:
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size
