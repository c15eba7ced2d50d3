"""Serves the calls of a `tf.function` whose numbers or lengths keep changing with one trace, where that is provable.

The proof has four parts. Two of the function's own traces show that its body has no effect in Python. A watcher shows
that all that it reads is unchanged. A trace on `symbols` gives the very graph that the real numbers gave. And the
user's code never looks at an axis that is left open.
"""

import collections
import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain._private import caches, functions, graphs
from safetrain.cures.open_axes import OpenAxisWatch
from safetrain.cures.symbols import Recording
from safetrain.cures.tables import IntTable
from safetrain.fingerprints.programs import exact_digest
from safetrain.introspection import effects
from safetrain.introspection.authorship import packages_of
from safetrain.introspection.lookups import PLAIN
from safetrain.introspection.watcher import Watcher
from safetrain.leaks import cure_log

_TRACES_TO_OBSERVE = 2
_MOST_GENERAL_TRACES = _MOST_FAMILIES = 8
_MOST_FAILURES = 3
_MOST_SIGNATURES = 1024  # as traces, these would take some GiB
_SERVED = cure_log.Cure("{count:,} calls of a `tf.function` with new numbers or lengths shared one trace", least=8)

Axis = tuple[int, int]
"""A tensor's position among a call's tensors, and an axis of it."""


class Call(NamedTuple):
    """One call's arguments, taken apart."""

    structure: Any
    leaves: list[Any]
    numbers: list[int | float]
    tensors: list[tf.Tensor]
    family: tuple[Hashable, ...]
    """All but the values of its numbers and the sizes of its tensors."""

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call | None":
        """Return None if an argument is of a kind that only TensorFlow can match, such as a variable."""
        leaves = tf.nest.flatten(structure := (tuple(args), kwargs))
        leaves = [tf.convert_to_tensor(each) if type(each) is np.ndarray else each for each in leaves]
        if None in (kinds := list(map(_kind, leaves))):
            return None
        structure = tf.nest.pack_sequence_as(structure, [None] * len(leaves))
        family = repr(structure), *kinds, id(graphs.default_summary_writer())
        return cls(structure, leaves, list(filter(_is_number, leaves)), list(filter(_is_tensor, leaves)), family)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in self.tensors]

    @property
    def checksum(self) -> int:
        text = repr((self.numbers, self.shapes)).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)

    @property
    def signature(self) -> functions.Signature | None:
        """None if an argument is an object, which a SavedModel can't hold."""
        if any(isinstance(kind, _Same) for kind in self.family):
            return None
        return self.with_values(self.numbers, list(map(tf.TensorSpec.from_tensor, self.tensors)))

    def with_values(self, numbers: Sequence[Any], tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """Return the arguments, with other numbers and tensors."""
        next_number, next_tensor = iter(numbers).__next__, iter(tensors).__next__
        leaves = [next_number() if _is_number(x) else next_tensor() if _is_tensor(x) else x for x in self.leaves]
        return tf.nest.pack_sequence_as(self.structure, leaves)


class _Observed(NamedTuple):
    """One of the function's own traces, with the numbers and the shapes of its call."""

    numbers: list[int | float]
    shapes: list[tuple[int, ...]]
    trace: Any


@dataclass
class _GeneralTrace:
    """A trace for the calls that differ from `example` only in some numbers and axes, while all else is unchanged."""

    trace: Any
    example: _Observed
    varying: list[int]
    open_axes: set[Axis]
    recording: Recording
    watcher: Watcher | None
    """None once something has changed. Like TensorFlow's own traces, it then goes on serving the calls it has had."""
    served: IntTable = field(default_factory=IntTable)

    def inputs(self, call: Call) -> list[tf.Tensor] | None:
        """Return the trace's inputs for a call, or None if it can't serve that."""
        pairs = enumerate(zip(call.numbers, self.example.numbers, strict=True))
        if any(position not in self.varying and repr(now) != repr(then) for position, (now, then) in pairs):
            return None
        if not _differing_axes(call.shapes, self.example.shapes) <= self.open_axes:
            return None
        # Libraries treat an axis of 1 differently, where they can see it.
        if any(call.tensors[position].shape[axis] <= 1 for position, axis in self.open_axes):
            return None
        constants = self.recording.replay([call.numbers[position] for position in self.varying])
        return None if constants is None else [*call.tensors, *constants]


@dataclass
class _Family:
    """The calls of one function that differ only in numbers and sizes."""

    general: list[_GeneralTrace] = field(default_factory=list)
    observed: list[_Observed] = field(default_factory=list)
    watcher: Watcher = field(default_factory=lambda: Watcher(strict=True))
    varying: set[int] = field(default_factory=set)
    open_axes: set[Axis] = field(default_factory=set)

    def observe_anew(self) -> None:
        self.observed, self.watcher = [], Watcher(strict=True)


class Generaliser:
    """The general traces of one `tf.function`."""

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}
        self._failures = 0
        self.signatures: list[functions.Signature] = []
        """The first calls that a general trace has served."""

    @property
    def may_serve(self) -> bool:
        return any(each.general or len(each.observed) == _TRACES_TO_OBSERVE for each in self._families.values())

    def observe(self, options: Any, args: Sequence[Any], kwargs: dict[str, Any], trace: Callable[[], Any]) -> Any:
        """Return `trace()`, which makes the function's own trace for a call, and learn what its body does."""
        call = Call.of(args, kwargs) if self._failures < _MOST_FAILURES else None
        is_tensorflows = "tensorflow" in packages_of([functions.users_body(options)])  # as a loaded function's body
        if call is None or is_tensorflows or (family := self._family_of(call)) is None:
            return trace()
        if family.watcher.change():
            self._give_up_on(family)
        made = family.watcher.observe(_roots(options, call), trace)
        family.observed = [*family.observed[1 - _TRACES_TO_OBSERVE :], _Observed(call.numbers, call.shapes, made)]
        if family.watcher.effect or any(map(caches.is_seeded, graphs.all_ops(made.graph))):
            self._failures = _MOST_FAILURES
            family.observe_anew()
        return made

    def find(self, options: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[tf.Tensor]] | None:
        """Return a general trace and its inputs, for a call that TensorFlow has no trace for; or None."""
        if (call := Call.of(args, kwargs)) is None or (family := self._families.get(call.family)) is None:
            return None
        found = self._serving(family, call)
        if found is None and len(family.observed) == _TRACES_TO_OBSERVE:
            self._generalise(options, family, call)
            found = self._serving(family, call)
        return found

    def _serving(self, family: _Family, call: Call) -> tuple[Any, list[tf.Tensor]] | None:
        """Return a general trace for a call, and its inputs. The one that first served such a call comes first."""
        checksum = call.checksum
        for general in family.general:
            if general.served.get(checksum) is not None and (inputs := general.inputs(call)) is not None:
                return general.trace, inputs
        for general in family.general:
            if general.watcher and general.watcher.change():
                general.watcher = None
            if general.watcher and (inputs := general.inputs(call)) is not None:
                general.served.set(checksum, 0)
                if len(self.signatures) < _MOST_SIGNATURES and (signature := call.signature):
                    self.signatures.append(signature)
                cure_log.note(_SERVED)
                return general.trace, inputs
        return None

    def _family_of(self, call: Call) -> _Family | None:
        if call.family not in self._families:
            self._families = {key: each for key, each in self._families.items() if not _names_the_dead(key)}
            if len(self._families) >= _MOST_FAMILIES:
                self._failures += 1
                return None
            self._families[call.family] = _Family()
        family = self._families[call.family]
        return family if len(family.general) < _MOST_GENERAL_TRACES else None

    def _generalise(self, options: Any, family: _Family, call: Call) -> None:
        for each in family.observed:
            family.varying |= {n for n, (a, b) in enumerate(zip(each.numbers, call.numbers, strict=True)) if a != b}
            family.open_axes |= _differing_axes(each.shapes, call.shapes)
        try:
            general = None if family.watcher.change() else _general_trace(options, family, call)
        except Exception:  # the function's own trace will raise it too, if it is the program's fault
            general = None
        if general is None:
            self._give_up_on(family)
        else:
            family.general.append(general)
            family.observe_anew()

    def _give_up_on(self, family: _Family) -> None:
        self._failures += 1
        family.observe_anew()


def _general_trace(options: Any, family: _Family, call: Call) -> _GeneralTrace | None:
    """Trace the body for any values of what has varied, and return that if it is shown to compute the same."""
    example, varying, open_axes = family.observed[-1], sorted(family.varying), set(family.open_axes)
    if any(example.shapes[position][axis] <= 1 for position, axis in open_axes):
        return None
    if varying and any(map(effects.compares_identities, family.watcher.codes)):  # which no symbol can answer
        return None

    def trace(axes: set[Axis], constants: Sequence[tf.TensorSpec] | None) -> tuple[Any, Recording]:
        recording = Recording([example.numbers[position] for position in varying])
        numbers: list[Any] = list(example.numbers)
        for position, symbol in zip(varying, recording.symbols, strict=True):
            numbers[position] = symbol

        def body(*inputs: tf.Tensor) -> Any:
            args, kwargs = call.with_values(numbers, inputs)
            with recording.making_constants(None if constants is None else iter(inputs[len(call.tensors) :])):
                return options.python_function(*args, **kwargs)

        specs = [
            tf.TensorSpec([None if (position, axis) in axes else size for axis, size in enumerate(shape)], tensor.dtype)
            for position, (shape, tensor) in enumerate(zip(example.shapes, call.tensors, strict=True))
        ]
        made = functions.trace_apart(body, [*specs, *(constants or ())], like=options)
        if recording.has_failed or recording.specs != list(recording.specs if constants is None else constants):
            raise ValueError("The body needs the numbers themselves.")
        return made, recording

    made, recording = example.trace, Recording([])
    if varying:
        twin, recording = trace(set(), None)
        if exact_digest(twin) != exact_digest(example.trace):
            return None
        made, recording = trace(set(), recording.specs)
        if _computed(made) != _computed(twin):  # some op has read a number for a shape
            return None
    if open_axes:
        with (watch := OpenAxisWatch(packages_of(_roots(options, call).values()))).watching():
            made, recording = trace(open_axes, recording.specs)
        if watch.was_seen or (watch.gave_a_tensor and any(map(effects.asks_for_types, family.watcher.codes))):
            return None
    if _outline(made) != _outline(example.trace) or family.watcher.change():
        return None
    return _GeneralTrace(made, example._replace(trace=None), varying, open_axes, recording, family.watcher)


def _computed(trace: Any) -> collections.Counter[tuple[str, str]]:
    """Count a trace's ops with the shapes of their results, but for those that only bring values in."""
    ops = graphs.all_ops(trace.graph)
    inputs = ("Const", "Placeholder", "Identity")
    return collections.Counter(
        (op.type, "" if graphs.is_control_flow(op) else str([each.shape for each in op.outputs]))
        for op in ops
        if op.type not in inputs
    )


def _outline(trace: Any) -> tuple[Any, ...]:
    """Return the variables that a trace uses and writes, and the structure and the dtypes of its result."""
    result = tf.nest.map_structure(lambda each: getattr(each, "dtype", None), trace.structured_outputs)
    return set(map(id, trace.variables)), set(map(id, graphs.written_variables(trace))), repr(result)


def _roots(options: Any, call: Call) -> dict[str, Any]:
    objects = [each for each in call.leaves if not (_is_tensor(each) or isinstance(each, PLAIN))]
    return {options.name: functions.users_body(options), **{f"argument {n}": each for n, each in enumerate(objects)}}


def _differing_axes(shapes: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> set[Axis]:
    pairs = enumerate(zip(shapes, others, strict=True))
    return {(position, axis) for position, (a, b) in pairs for axis in range(len(a)) if a[axis] != b[axis]}


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float)


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor)


class _Same(weakref.ref[Any]):
    """An argument that is compared by identity, and not kept alive."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self() is other() is not None

    def __hash__(self) -> int:
        return 0


def _kind(leaf: Any) -> Hashable:
    """Return what of an argument all calls of a family share; None for an argument that isn't understood."""
    if _is_number(leaf):
        return type(leaf).__name__
    if _is_tensor(leaf):
        return None if leaf.dtype in (tf.resource, tf.variant) else (leaf.dtype, leaf.shape.rank)
    if leaf is None or type(leaf) in (bool, str, bytes):
        return (repr(leaf),)
    is_tensorflows = isinstance(leaf, (tf.__internal__.CompositeTensor, tf.TypeSpec)) or tf.is_tensor(leaf)
    is_opaque = is_tensorflows or hasattr(type(leaf), "__tf_tracing_type__") or hasattr(type(leaf), "__array__")
    return None if is_opaque or not type(leaf).__weakrefoffset__ else _Same(leaf)


def _names_the_dead(family: Any) -> bool:
    return any(isinstance(kind, _Same) and kind() is None for kind in family)
