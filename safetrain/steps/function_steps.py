"""The body of a hand-written loop as a step."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import editions, graphs
from safetrain._private.editions import kinds
from safetrain.data import nests
from safetrain.data.layout import Layout
from safetrain.distribute.replicas import Replicas
from safetrain.introspection.owners import OwnerScan
from safetrain.introspection.watcher import Watcher
from safetrain.steps.base import Logs, Moment, Step
from safetrain.steps.function_logs import FunctionLogs
from safetrain.tracing.freezing import explained, trace_twice
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.shadowing import shadowed
from safetrain.tracing.trace import Trace
from safetrain.variables import raw, variables_of, view

_WAY_OUT = "pass run_eagerly=True to SafeTrainer, which is slower"


class FunctionStep(Step):
    """The user's function of one batch. It is traced anew when a value that it reads from outside has changed."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        roots: Mapping[str, Any],
        options: Options,
        replicas: Replicas | None,
    ) -> None:
        super().__init__(name, options, replicas)
        if not callable(function):
            raise TypeError(
                f"`{name}` must be a function of one batch, but is {function!r}. Pass it without calling it."
            )
        self._asks_for_xla = graphs.is_traced(function) and graphs.asks_for_xla(function)
        self.function = graphs.body_of(function) if graphs.is_traced(function) else function
        self._roots = {name: self.function, **roots}
        self._logs = FunctionLogs(name)
        self._accepted_counts: set[int] = set()
        self._optimizers: list[keras.Optimizer] = []
        self._owners: list[Any] | None = None
        self._watcher, self._generation = Watcher(), 0
        self._checked = False

    def parts(self) -> Sequence[Any]:
        owners = self._find_owners() if self._owners is None else self._owners
        ranks = kinds.Optimizer, kinds.Layer, kinds.Metric
        return [self._roots.get("model"), *(owner for kind in ranks for owner in owners if isinstance(owner, kind))]

    def check_ready(self, method: str) -> None:
        if not self._checked:
            parts = self.parts()
            layers = [part for part in parts if isinstance(part, kinds.Layer)]
            editions.require_match([part for part in parts if isinstance(part, kinds.Optimizer)], layers)

    def body(self, batch: Any) -> Logs:
        values = batch if type(batch) is tuple else self._spread(batch)
        self._check_arguments(len(values))
        eager = tf.executing_eagerly()
        function = self.function if eager else graphs.with_autograph(self.function)
        with self._watcher.listening():
            result = function(*values)
        scalars = self._logs.scalars(result)
        if not eager:
            self._find_parts(graphs.captured_handles(tf.compat.v1.get_default_graph()))
        elif not self._checked:  # the first step has built what it needs
            self._find_parts(None)
            self._checked = True
        return self._logs.add(scalars, batch)

    def trace(self, layout: Layout, jit: Jit) -> Trace:
        def make() -> Trace:
            def inlining(functions: Sequence[Any]) -> Trace:
                with shadowed(scan.owners, functions, jit, distributed=self.replicas is not None):
                    return self._new_trace(layout, jit)

            scan = self._scan()
            return self._watcher.trace(self._roots, scan.traced, inlining)

        if self._checked:
            with explained(self.name, _WAY_OUT):
                trace = make()
        else:
            trace = trace_twice(self.name, _WAY_OUT, make, self._scan)
        self._checked, self._owners = True, self._find_owners()
        self._watcher.keep()
        self._draws.settle()
        return trace

    def version(self, moment: Moment) -> Any:
        self._draws.follow_global_seed()
        watch = self._watcher.change()
        if watch or self._has_other_owners():
            self._owners, self._watcher, self._checked = self._find_owners(), Watcher(), False
            self.last_change = watch.describe() if watch else ""
            self._generation += 1
            self._find_parts(None)
        return self._generation

    def metrics(self) -> Sequence[keras.Metric]:
        return self._logs.metrics()

    def optimizers(self) -> Sequence[keras.Optimizer]:
        return self._optimizers

    def finalize(self) -> None:
        if built := [each for each in map(editions.optimizer, self._optimizers) if each.is_built]:
            weights = [each for owner in self._find_owners() for each in variables_of(owner)]
            for optimizer in built:
                optimizer.finalize(optimizer.optimized(weights))

    def in_order(self, logs: Logs) -> Any:
        values = [logs[name] for name in sorted(logs, key=lambda name: (name != "loss", name))]
        return values[0] if len(values) == 1 else values

    def final_logs(self, latest: Logs) -> Logs:
        return latest if self.replicas is None else self._logs.across_replicas(latest)

    def leaf_names(self, layout: Layout) -> list[str]:
        children = layout.tree.children if layout.tree and layout.tree.kind is tuple else [layout.tree]
        parameters = list(self._signature.parameters)
        if len(parameters) < len(children) or self.replicas:
            return nests.leaf_names(layout.tree, "batch")
        return [
            name for child, root in zip(children, parameters, strict=False) for name in nests.leaf_names(child, root)
        ]

    def jit(self) -> tuple[Jit, str]:
        jit, reason = super().jit()
        if jit is Jit.AUTO and self._asks_for_xla:
            return Jit.ON, "its tf.function has jit_compile=True"
        return jit, reason

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def _spread(self, batch: Any) -> tuple[Any, ...]:
        """Return the arguments for a batch that is no plain tuple. A named one is spread, if there are several."""
        is_spread = isinstance(batch, tuple) and len(self._signature.parameters) > 1
        return tuple(batch) if is_spread else (batch,)

    def _check_arguments(self, count: int) -> None:
        if count in self._accepted_counts:
            return
        signature = self._signature
        try:
            signature.bind(*range(count))
        except TypeError:
            wanted = ", ".join(["x", "y", "sample_weight"][:count]) if count <= 3 else "*batch"
            raise TypeError(
                f"`{self.name}{signature}` can't take the {count} argument{'s' * (count != 1)} that each batch has. "
                f"A tuple batch is spread over the arguments, so write `def {self.name}({wanted})`, or change the data."
            ) from None
        self._accepted_counts.add(count)

    def _scan(self) -> OwnerScan:
        return OwnerScan(self._roots)

    def _find_owners(self) -> list[Any]:
        return list(self._scan().owners.values())

    def _has_other_owners(self) -> bool:
        """Tell whether a step that runs eagerly, and so has no watches, now names other layers or optimizers."""
        if self._owners is None:
            return True
        return bool(self.eager_reason()) and list(map(id, self._find_owners())) != list(map(id, self._owners))

    def _find_parts(self, captured: set[int] | None) -> None:
        """Find the step's own metrics and optimizers: those that its trace has captured, or else that it names."""
        named = list(OwnerScan({self.name: self.function}).owners.values())
        found = [*named, *self._find_owners()]
        layers = [owner for owner in found if isinstance(owner, kinds.Layer)]
        found += [part for layer in layers for part in (*layer.metrics, getattr(layer, "optimizer", None))]

        def is_own(part: Any) -> bool:
            if captured is not None:
                return any(graphs.is_among(raw(variable), captured) for variable in variables_of(part))
            is_updated = isinstance(part, kinds.Metric) and any(view(each).any() for each in variables_of(part))
            return is_updated or any(part is owner for owner in named)

        parts = {id(part): part for part in found if isinstance(part, (kinds.Metric, kinds.Optimizer)) and is_own(part)}
        self._logs.updated = [part for part in parts.values() if isinstance(part, kinds.Metric)]
        self._optimizers = [part for part in parts.values() if isinstance(part, kinds.Optimizer)]
