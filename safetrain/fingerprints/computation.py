"""A checksum of what a traced graph computes, whatever its ops are called and in whichever order they were made.

`programs.exact_digest` tells whether two traces are interchangeable. This one leaves out what makes no other run: a
print, an assertion, a path, and whatever only a metric needs.
"""

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.fingerprints.values import checksum, sketch, unordered_digest

Fingerprint = dict[str, Any]
"""A `checksum`, and under `near` the sketches of the constants that may be rounded otherwise in another run."""

_SUMS = ("Add", "AddV2", "AddN")
_PASS_THROUGH = ("Identity", "CheckNumerics", "Print", "EnsureShape")
_ONLY_LOOK = (
    *("ReadVariableOp", "ResourceGather", "VariableShape", "LookupTableFind", "LookupTableSize"),
    *("Assert", "Print", "CheckNumerics", "Write", "Timestamp", "PyFunc", "EagerPyFunc"),
)
# These hold generated names, or follow from the number of ops before.
_NO_SETTINGS = frozenset(
    "seed seed2 container shared_name token metadata config config_proto executor_type message debug_name".split()  # noqa: SIM905
)
_MOST_STATISTICS, _MOST_SKETCHED = 4096, 1 << 16


class Computation:
    """What a graph computes: its effects, and each of its outputs.

    Args:
        labels: For the ids of captured variables' handles, which variable each is.
        logs_only: The ids of the handles whose variables serve the logs alone. A write to one is no effect.
    """

    def __init__(self, graph: tf.Graph, labels: Mapping[int, Any] = {}, logs_only: Collection[int] = ()) -> None:
        captured = {inner.op.name: outer for outer, inner in graph.captures if not tf.is_symbolic_tensor(outer)}
        arguments = [each.op.name for each in graph.inputs if each.op.name not in captured]
        self._graph, self._captured, self._labels = graph, captured, labels
        self._positions = {name: position for position, name in enumerate(arguments)}
        self._numbers: dict[str, int] = {}
        self._sketches: dict[tf.Operation, list[list[float]]] = {}
        self._effects: list[tf.Operation] = []
        self._log_writes: dict[str, list[tf.Operation]] = {}
        for op in graph.get_operations():
            if self._take(op):
                handles = [each.op.name for each in op.inputs if each.dtype == tf.resource]
                if handles and all(id(captured.get(name)) in logs_only for name in handles):
                    for name in handles:
                        self._log_writes.setdefault(name, []).append(op)
                else:
                    self._effects.append(op)

    def of_effects(self) -> Fingerprint:
        return self._fingerprint(self._effects, [])

    def of_output(self, tensor: tf.Tensor) -> Fingerprint:
        """Describe an output, with the writes to each metric's variable that it reads."""
        writes = {write for op in graphs.ancestors([tensor.op]) for write in self._log_writes.get(op.name, ())}
        return self._fingerprint(list(writes), [tensor])

    def of_all(self) -> Fingerprint:
        return self._fingerprint(self._effects, self._graph.outputs)

    def _fingerprint(self, ops: list[tf.Operation], outputs: list[tf.Tensor]) -> Fingerprint:
        total = _hash(sum(self._numbers[op.name] for op in ops), [self._numbers[each.name] for each in outputs])
        used = graphs.ancestors([*ops, *(each.op for each in outputs)]) if self._sketches else ()
        return {
            "checksum": f"{total:016x}",
            "near": [each for op, own in self._sketches.items() if op in used for each in own],
        }

    def _take(self, op: tf.Operation) -> bool:
        """Give an op and its outputs their numbers, and tell whether it has an effect."""
        inputs = [self._numbers.get(tensor.name, 0) for tensor in op.inputs]
        inner = [Computation(graph) for graph in graphs.inner_graphs(op)]
        if op.type in _SUMS:  # Python may loop over a set, and so add in another order in each process
            number = sum(inputs)
        elif op.type in _PASS_THROUGH:
            number = inputs[0]
        elif op.name in self._captured or op.type == "Const":
            number = _hash(self._constant(op))
        else:
            bodies = [each.of_all() for each in inner]
            if sketches := [each for body in bodies for each in body["near"]]:
                self._sketches[op] = sketches
            checksums = [body["checksum"] for body in bodies]
            number = _hash(op.type, self._positions.get(op.name), _settings(op), inputs, checksums)
        self._numbers[op.name] = number
        self._numbers |= {each.name: _hash(number, at) if at else number for at, each in enumerate(op.outputs)}
        if inner:
            return any(each._effects for each in inner)
        return op.op_def.is_stateful and not op.type.startswith(_ONLY_LOOK) and not graphs.draws_statefully(op)

    def _constant(self, op: tf.Operation) -> Any:
        value = self._captured[op.name] if op.name in self._captured else tf.get_static_value(op.outputs[0])
        if op.outputs[0].dtype == tf.resource:
            return self._labels[id(value)] if id(value) in self._labels else _table(value, self._graph)
        if op.outputs[0].dtype == tf.variant:
            return "a variant"
        array = np.asarray(value)
        if array.dtype.kind in "OS":
            return checksum(["a path" if _is_a_path(text) else text for text in array.astype(object).flat])
        if array.dtype.kind != "f" or array.size > _MOST_STATISTICS:
            return checksum(array)
        if not array.ndim:
            return f"{array:.7g}"
        self._sketches[op] = [sketch(array)]
        return array.shape


def of_tensors(nest: Any) -> Fingerprint:
    """Describe some batches in a way that another machine's rounding leaves alone."""
    arrays = [np.asarray(each) for each in tf.nest.flatten(nest, expand_composites=True)]
    floats = [each.reshape(-1) for each in arrays if each.dtype.kind == "f"]
    exact = [
        each.shape if each.dtype.kind == "f" else unordered_digest([each.reshape(1, -1)])
        for each in arrays
        if each.size
    ]
    return {
        "checksum": f"{_hash(exact):016x}",
        "near": [sketch(each[:: len(each) // _MOST_SKETCHED + 1]) for each in floats],
    }


def combined(parts: Iterable[Fingerprint | str]) -> Fingerprint:
    """Return one fingerprint for several in order, and for any words between them."""
    listed: list[Fingerprint] = [{"checksum": each, "near": []} if isinstance(each, str) else each for each in parts]
    return {
        "checksum": f"{_hash([each['checksum'] for each in listed]):016x}",
        "near": [sketch for each in listed for sketch in each["near"]],
    }


def _settings(op: tf.Operation) -> list[tuple[str, bytes]]:
    attributes = op.node_def.attr
    return [
        (each.name, attributes[each.name].SerializeToString(deterministic=True))
        for each in op.op_def.attr
        if each.name in attributes and each.name not in _NO_SETTINGS and "func" not in each.type
    ]


def _table(handle: tf.Tensor, graph: tf.Graph) -> int | None:
    """Return a checksum of a lookup table's pairs; None for another resource, or a table that the graph fills."""
    if graphs.is_a_variables_handle(handle):
        return None
    ops = [op for op in graphs.all_ops(graph) if op.type.startswith("LookupTable")]
    if not all(op.type.startswith(_ONLY_LOOK) for op in ops):
        return None
    for key_type, value_type in {(op.get_attr("Tin"), op.get_attr("Tout")) for op in ops if "Find" in op.type}:
        with contextlib.suppress(tf.errors.OpError), tf.device("CPU:0"):  # it has other types, or is no table
            keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key_type, Tvalues=value_type)
            return checksum(sorted(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True)))
    return None


def _is_a_path(text: bytes) -> bool:
    folder = os.path.dirname(text)
    return len(folder) > 1 and b"\0" not in text and (os.path.isdir(folder) or b"://" in text)


def _hash(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")
