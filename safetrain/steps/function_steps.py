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
from safetrain.state.closures import ClosureScan
from safetrain.state.variables import raw, variables_of, view
from safetrain.steps.base import Logs, Step
from safetrain.steps.function_logs import FunctionLogs
from safetrain.tracing.freezing import explained, trace_twice
from safetrain.tracing.options import Jit, Options
from safetrain.tracing.shadowing import shadowed
from safetrain.tracing.trace import Trace
from safetrain.tracing.watching import Reads

_WAY_OUT = "pass run_eagerly=True to SafeTrainer, which is slower"


class FunctionStep(Step):
    """The user's function of one batch. It is traced anew when a value that it reads from outside has changed."""

    is_function = traces_before_hooks = follows_python_values = True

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
        self._scan: ClosureScan | None = None
        self._generation = 0
        self._checked = False

    def parts(self) -> Sequence[Any]:
        owners = (self._scan or self.scan()).owners.values()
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
        with self._reads.listening():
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
                with shadowed(scan, jit, distributed=self.replicas is not None, also=functions):
                    return Trace(self, layout, jit, resumable=self.options.resumable, rewrites=self.rewrites)

            return self._reads.trace(self._roots, scan := self.scan(), inlining)

        if self._checked:
            with explained(self.name, _WAY_OUT):
                trace = make()
        else:
            trace = trace_twice(self.name, _WAY_OUT, make, self.scan)
        self._checked, self._scan = True, self.scan()
        self._reads.keep(self._scan)
        self._draws.settle()
        return trace

    def scan(self) -> ClosureScan:
        return ClosureScan(self._roots)

    def version(self, *, mid_run: bool, thorough: bool = False) -> Any:
        self._draws.follow_global_seed()
        watch = self._reads.change(thorough=thorough)
        if watch or self._scan is None or self._scan.changed():
            earlier, self._scan, self._reads, self._checked = self._scan, self.scan(), Reads(), False
            self.last_change = watch.describe() if watch else self._scan.describe_change(earlier) if earlier else ""
            self._generation += 1
            self._find_parts(None)
        return self._generation

    def metrics(self) -> Sequence[keras.Metric]:
        return self._logs.metrics()

    def optimizers(self) -> Sequence[keras.Optimizer]:
        return self._optimizers

    def finalize(self) -> None:
        if built := [each for each in map(editions.optimizer, self._optimizers) if each.is_built]:
            weights = [each for owner in self.scan().owners.values() for each in variables_of(owner)]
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
        """A named tuple is spread like any other, unless the function takes one argument."""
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

    def _find_parts(self, captured: set[int] | None) -> None:
        """Find the step's own metrics and optimizers: those that its trace has captured, or else that it names."""
        named = list(ClosureScan({self.name: self.function}).owners.values())
        found = [*named, *self.scan().owners.values()]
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
