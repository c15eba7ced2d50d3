"""A checksum of what a traced graph computes, whatever its ops are called and in whichever order they were made."""

import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.fingerprints.values import rounded_digest

_SUMS = ("Add", "AddV2", "AddN", "Identity")
_ONLY_LOOK = ("ReadVariableOp", "ResourceGather", "VariableShape", "Assert", "Print", "CheckNumerics", "Write")
# Most other text among an op's attributes is a generated name.
_MEANINGFUL_TEXT = ("equation", "pattern", "rewrite")
_SEEDS = ("seed", "seed2")


def digest(graph: tf.Graph) -> str:
    """Combine the graph's outputs and its effects. Each op counts with its settings and with all that it reads."""
    constants, numbers = graphs.captured_constants(graph), dict[str, int]()
    arguments = [each.op.name for each in graph.inputs if each.dtype != tf.resource and each.op.name not in constants]
    positions = {name: position for position, name in enumerate(arguments)}
    total = 0
    for op in graph.get_operations():
        inputs = [numbers.get(tensor.name, 0) for tensor in op.inputs]
        if op.type in _SUMS:  # Python may loop over a set, and so add in another order in each process
            number = sum(inputs)
        elif op.name in constants:
            number = _hash(_value(np.asarray(constants[op.name])))
        elif op.type == "Const":
            number = _hash(_value(np.asarray(tf.get_static_value(op.outputs[0]))))
        else:
            number = _hash(
                op.type, positions.get(op.name), _settings(op), inputs, list(map(digest, graphs.inner_graphs(op)))
            )
        numbers.update(
            {tensor.name: _hash(number, index) if index else number for index, tensor in enumerate(op.outputs)}
        )
        if op.op_def.is_stateful and not op.type.startswith(_ONLY_LOOK):
            total += number
    return f"{(total + sum(numbers[tensor.name] for tensor in graph.outputs)) % 2**64:016x}"


def _settings(op: tf.Operation) -> list[tuple[str, bytes]]:
    attributes = op.node_def.attr
    return [
        (each.name, attributes[each.name].SerializeToString(deterministic=True))
        for each in op.op_def.attr
        if each.name in attributes and each.name not in _SEEDS and "func" not in each.type
        if "string" not in each.type or each.HasField("allowed_values") or each.name in _MEANINGFUL_TEXT
    ]


def _value(array: np.ndarray) -> str:
    """Describe a constant. Text is left out, as it holds paths and messages with generated names."""
    return "text" if array.dtype.kind in "OS" else rounded_digest(array)


def _hash(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")
