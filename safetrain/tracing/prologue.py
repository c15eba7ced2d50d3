"""The prologue of a step: lookups, augmentation and whatever else needs only the batch, and no weight.

Where XLA can't take those ops, they run on the graph, for a whole block of steps, and hand their results to the
compiled rest.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from safetrain._private import graphs
from safetrain.tracing import xla_copy
from safetrain.tracing.copying import Values, arguments_of, copies, copy_ops, running_ops
from safetrain.tracing.xla_guards import Guards

_ON_SEEDS = ("ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp")
_ON_TABLES = ("LookupTableFindV2", "LookupTableSizeV2")


def find(blocked: Iterable[tf.Operation]) -> frozenset[str]:
    """Name the ops that must run before the `blocked` ones can, and those too; or none, if any may not run ahead."""
    prologue: set[tf.Operation] = set()
    pending = list(blocked)
    while pending:
        if (op := pending.pop()) in prologue or op.type == "Const":
            continue
        if not _may_run_ahead(op):
            return frozenset()
        prologue.add(op)
        pending += [*op.control_inputs, *(each.op for each in op.inputs)]
        # So the users of one seed keep their order, too.
        pending += [user for each in op.outputs if not _suits_xla(each) for user in each.consumers()]
    return frozenset(op.name for op in prologue if op.type != "Placeholder")


class PrologueSplit:
    """A trace as its prologue and its rest, for batches of so many `rows`."""

    def __init__(self, function: Any, prologue: Collection[str], rows: int) -> None:
        self._function = function
        ops = running_ops(function.graph)
        self._prologue = [op for op in ops if op.name in prologue]
        self._rest = [op for op in ops if op.name not in prologue]
        self._batch = function.graph.inputs[: len(function.graph.inputs) - len(function.captured_inputs)]
        sources = {*self._prologue, *(each.op for each in self._batch)}
        self._handed = list({each.name: each for op in self._rest for each in op.inputs if each.op in sources}.values())
        shapes = [[rows if size is None else size for size in each.shape] for each in self._handed]
        self.specs = [*map(tf.TensorSpec, shapes, [each.dtype for each in self._handed]), tf.TensorSpec([], tf.bool)]
        """The specs of what the prologue hands on. The last tensor says whether the others truly had these shapes."""

    def prologue(self, batch: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Copy the prologue into the present graph, and return what it hands on."""
        values = self._arguments(batch)
        constants = {each.op: None for op in self._prologue for each in op.inputs if each.op.type == "Const"}
        copy_ops([*constants, *self._prologue], values)
        shaped = [_shaped(*pair) for pair in zip(copies(values, self._handed), self.specs, strict=False)]
        return [*(tensor for tensor, _ in shaped), tf.reduce_all([fits for _, fits in shaped])]

    def rest(self, guards: Guards, handed: Sequence[tf.Tensor]) -> xla_copy.Guarded:
        """Copy the rest into the present graph, with its guards, and return the step's outputs."""
        values = self._arguments([None] * len(self._batch))
        values |= {original.name: tensor for original, tensor in zip(self._handed, handed, strict=False)}
        outputs, sound = xla_copy.finish(self._function, self._rest, values, guards)
        return outputs, sound & handed[-1]

    def _arguments(self, batch: Sequence[Any]) -> Values:
        return arguments_of(self._function.graph, [*batch, *self._function.captured_inputs])


def _shaped(tensor: tf.Tensor, spec: tf.TensorSpec) -> tuple[tf.Tensor, Any]:
    if tensor.shape.is_fully_defined():
        return tensor, True
    fits = tf.shape(tensor)[0] == spec.shape[0]
    return tf.cond(fits, lambda: tf.reshape(tensor, spec.shape), lambda: tf.zeros(spec.shape, spec.dtype)), fits


def _may_run_ahead(op: tf.Operation) -> bool:
    """Tell whether an op is sure to give the same before the block's earlier steps as after them."""
    if any(each.dtype == tf.resource for each in op.inputs):
        return _uses_no_weight(op)
    if op.type.startswith(("PyFunc", "EagerPyFunc")):  # Python may read the weights, with no input to show it
        return False
    if inner := list(graphs.inner_graphs(op)):
        return all(_may_run_ahead(each) for graph in inner for each in graph.get_operations())
    return not op.op_def.is_stateful or op.type == "Assert" or graphs.draws_statefully(op)


def _uses_no_weight(op: tf.Operation) -> bool:
    return op.type in (*_ON_TABLES, "RngReadAndSkip") or (op.type in _ON_SEEDS and op.get_attr("dtype").is_integer)


def _suits_xla(tensor: tf.Tensor) -> bool:
    """Tell whether a tensor holds numbers, and has one shape but for its rows. XLA compiles anew for each shape."""
    shape = tensor.shape[1:] if (tensor.shape.rank or 0) > 1 else tensor.shape
    return tensor.dtype not in (tf.string, tf.variant, tf.resource) and shape.is_fully_defined()
