"""The traces behind one `safetrain.step`, and the way from a call's arguments to one of them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.data import nests
from safetrain.data.batches import as_tensor, own_copy
from safetrain.data.chunks import Chunk
from safetrain.data.layout import Layout, LeafSpec, StaticLeaf
from safetrain.errors import RetraceError
from safetrain.introspection.lookups import PLAIN, Identity
from safetrain.introspection.owners import OwnerScan
from safetrain.introspection.watcher import Watcher
from safetrain.steps.numbers import Numbers, repeats_a_list
from safetrain.tracing.cache import TraceCache
from safetrain.tracing.devices import Device
from safetrain.tracing.freezing import trace_twice
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.planner import Planner
from safetrain.tracing.program_cache import ProgramCache
from safetrain.tracing.shadowing import shadowed
from safetrain.tracing.signatures import Signatures
from safetrain.tracing.trace import Trace

_TENSORS = (tf.Tensor, tf.SparseTensor, tf.RaggedTensor)
_WAY_OUT = "remove `safetrain.step`, so that it runs eagerly"


@dataclass(frozen=True)
class Settings:
    """The checked arguments of `safetrain.step`, and the signature of its function."""

    signature: inspect.Signature
    specs: dict[str, Any]
    static: frozenset[str]
    max_traces: int
    jit: bool


class _OutsideValues:
    """One state of the Python values that the body reads from outside. It travels as a last, hidden argument."""

    def __init__(self, objects: tuple[Any, ...]) -> None:
        self.objects, self.watcher = objects, Watcher()

    def describe_change(self, earlier: "_OutsideValues") -> str:
        watch = earlier.watcher.change()
        return watch.describe() if watch else "a value that it reads from outside keeps changing"


class Dispatcher:
    """The traces of one `safetrain.step`, and the choice among them for each call.

    It is handed the function on each call, so that it holds no reference to a method's owner.
    """

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        self.traces = TraceCache(name, settings.max_traces, Signatures(batch_sizes=2))
        self._jit = jit = Jit.ON if settings.jit and not Device.current().is_metal else Jit.OFF
        planner = Planner(name, Options(settings.jit, False, settings.max_traces, None), lambda: (jit, ""))
        self._programs = ProgramCache(planner.admit)
        self._numbers = Numbers()
        self._known: dict[_OutsideValues, None] = {}
        self._latest: dict[tuple[Any, ...], _OutsideValues] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self._name, self._settings)  # a copy of the owner starts without traces

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, so that all ways to spell one call share a trace."""
        bound = self._settings.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def __call__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        leaves, tree, numbers = self._take_apart(arguments)
        places = self._numbers.newly_varying(numbers) if numbers else []
        *hopeful, last = self._numbers.attempts(numbers, places) if places else [{}]
        for way in hopeful:
            counts = any(dtype is not None and isinstance(numbers[place], int) for place, dtype in way.items())
            try:
                trace, chunk = self._find(function, leaves, tree, {**self._numbers.dtypes, **way}, counts)
            except RetraceError:
                raise
            except Exception:  # the body can't be traced with these as tensors
                continue
            break
        else:
            way = last
            trace, chunk = self._find(function, leaves, tree, {**self._numbers.dtypes, **way})
        self._numbers.dtypes.update(way)
        return trace.pack(self._run(trace, chunk))

    def _take_apart(self, arguments: dict[str, Any]) -> tuple[dict[Any, Any], nests.Tree, dict[Any, Any]]:
        """Return the leaves by place, the tree, and those leaves that are numbers and may become tensors."""
        leaves, numbers, children = {}, {}, []
        for name, argument in arguments.items():
            if name in self._settings.specs:
                argument = _conform(name, argument, self._settings.specs[name])
            values, child = nests.flatten(argument)
            children.append(child)
            is_static = name in self._settings.static
            for index, value in enumerate(values):
                if isinstance(value, np.generic) and is_static:
                    value = value.item()
                elif isinstance(value, (np.ndarray, np.generic)) or hasattr(value, "iloc"):
                    value = as_tensor(own_copy(value, cast=True))
                elif type(value) in (int, float) and not is_static:
                    numbers[name, index] = value
                leaves[name, index] = value
        return leaves, nests.Branch(dict, (*arguments, None), (*children, None)), numbers

    def _find(
        self,
        function: Callable[..., Any],
        leaves: dict[Any, Any],
        tree: nests.Tree,
        dtypes: dict[Any, Any],
        counts: bool = False,
    ) -> tuple[Trace, Chunk]:
        """Return the trace for these arguments. With `counts`, an int among them is being tried as a tensor."""
        values = [
            tf.constant(value, dtypes[place])
            if type(value) in (int, float) and dtypes.get(place) is not None
            else value
            for place, value in leaves.items()
        ]
        described = [LeafSpec.of(value) if isinstance(value, _TENSORS) else _fixed(value) for value in values]
        objects = {
            f"{place[0]}[{place[1]}]" if place[1] else place[0]: leaf
            for place, leaf in zip(leaves, described, strict=True)
            if isinstance(leaf, StaticLeaf) and not issubclass(leaf.kind, PLAIN)
        }

        def roots() -> dict[str, Any]:
            own = "self" if inspect.ismethod(function) else self._name
            return {own: function, **{name: _unwrapped(leaf.value) for name, leaf in objects.items()}}

        outside = self._outside_values(tuple(objects.values()))
        layout = Layout(tree, (*described, StaticLeaf(_OutsideValues, outside)))
        trace = self.traces.get(
            self._declared(layout, leaves),
            lambda signature: self._trace(function, signature, roots(), counts),
            _leaf_names,
        )
        self._latest[outside.objects], self._known[outside] = outside, None
        return trace, Chunk(layout, [value for value in values if isinstance(value, _TENSORS)])

    def _outside_values(self, objects: tuple[Any, ...]) -> _OutsideValues:
        """Return the present state for a call with these objects among its arguments: an earlier one, or a new one."""
        if (latest := self._latest.get(objects)) and not latest.watcher.change():
            return latest
        alike = (each for each in self._known if each.objects == objects)
        return next((each for each in alike if not each.watcher.change()), _OutsideValues(objects))

    def _declared(self, layout: Layout, leaves: dict[Any, Any]) -> Layout:
        """Open the axes that `signature` leaves open."""
        if not self._settings.specs:
            return layout
        described = list(layout.leaves)
        for position, (name, index) in enumerate(leaves):
            leaf, specs = described[position], nests.flatten(self._settings.specs.get(name))[0]
            if name in self._settings.specs and isinstance(leaf, LeafSpec) and specs[index].shape.rank is not None:
                described[position] = leaf._replace(shape=tuple(specs[index].shape))
        return layout._replace(leaves=tuple(described))

    def _trace(self, function: Callable[..., Any], signature: Layout, roots: dict[str, Any], counts: bool) -> Trace:
        hidden: Any = signature.leaves[-1]
        watcher, scan = hidden.value.watcher, functools.partial(OwnerScan, roots)

        def body(arguments: dict[Any, Any]) -> Any:
            del arguments[None]
            bound = inspect.BoundArguments(self._settings.signature, nests.map_leaves(_unwrapped, arguments))
            with watcher.listening():
                return graphs.with_autograph(function)(*bound.args, **bound.kwargs)

        def make() -> Trace:
            def inlining(functions: Sequence[Any]) -> Trace:
                with shadowed(scanned.owners, functions, self._jit, distributed=tf.distribute.has_strategy()):
                    return Trace(body, signature, self._jit, Device.current(), differentiable=True)

            scanned = scan()
            return watcher.trace(roots, scanned.traced, inlining)

        trace = trace_twice(self._name, _WAY_OUT, make, scan)
        if counts and repeats_a_list(trace.function.graph):
            raise TypeError("A list can only be repeated by a Python int.")
        watcher.keep()
        return trace

    def _run(self, trace: Trace, chunk: Chunk) -> Sequence[Any]:
        # An XLA program is a copy of the trace, and has none of its custom gradients.
        program = self._programs.get(trace, chunk, xla=self._jit is Jit.ON and not graphs.is_taping())
        outputs = program(chunk) if program else None
        return outputs if isinstance(outputs, list) else trace(chunk.tensors)


def _leaf_names(layout: Layout) -> list[str]:
    tree: Any = layout.tree
    return [
        name
        for root, child in zip(tree.keys, tree.children, strict=True)
        for name in nests.leaf_names(child, str(root))
    ]


def _fixed(value: Any) -> StaticLeaf:
    try:
        hash(value)
    except TypeError:
        return StaticLeaf(type(value), Identity(value))
    return StaticLeaf(type(value), value)


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, Identity) else value


def _conform(name: str, argument: Any, spec: Any) -> Any:
    """Convert an argument to the tensors that `signature` declares."""
    if isinstance(spec, dict):
        return {key: _conform(f"{name}[{key!r}]", argument[key], part) for key, part in spec.items()}
    if isinstance(spec, (tuple, list)):
        return tuple(_conform(f"{name}[{i}]", *pair) for i, pair in enumerate(zip(argument, spec, strict=True)))
    tensor = argument if isinstance(argument, _TENSORS) else tf.convert_to_tensor(argument, spec.dtype)
    if not spec.is_compatible_with(tensor):
        raise TypeError(
            f"`{name}` is {LeafSpec.of(tensor)}, which doesn't fit its `signature`, {spec}. Change one of them."
        )
    return tensor
