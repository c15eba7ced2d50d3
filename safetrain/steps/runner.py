"""The runner of one step: all that the loop and the checkpoints know of tracing, planning and TensorFlow."""

import contextlib
import dataclasses
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from safetrain import costs
from safetrain._private import graphs
from safetrain.data import nests
from safetrain.data.chunks import Chunk
from safetrain.data.layout import STACK_BATCHES, Layout
from safetrain.data.rules import BatchRules
from safetrain.errors import RetraceError
from safetrain.memory import MemoryGuard
from safetrain.steps.base import Logs, Moment, Step
from safetrain.steps.executor import Executor, Outputs
from safetrain.steps.sizing import Sizer
from safetrain.tracing.cache import TraceCache
from safetrain.tracing.options import Jit
from safetrain.tracing.planner import Planner
from safetrain.tracing.plans import Plan
from safetrain.tracing.program_cache import count_layout
from safetrain.tracing.programs import can_fuse
from safetrain.tracing.rewrites.catalogue import Choice
from safetrain.tracing.rewrites.check import failed_rewrites
from safetrain.tracing.signatures import Signatures
from safetrain.tracing.trace import Trace, is_static
from safetrain.variables import nbytes

TraceScope = Callable[[bool], contextlib.AbstractContextManager[Any]]
"""Returns the scope of one trace, given whether the step has no other."""

# Between blocks the bar is drawn, memory is read and signals are answered.
_BLOCK_SECONDS = 0.1
# A run this long repays a trace of its own, even if earlier runs had other shapes.
_STEPS_FOR_EXACT_SHAPES = 500
# A fit this long repays checking the rewrites on its own data, even if earlier calls have done so on theirs.
_STEPS_FOR_ANOTHER_CHECK = 1000
_CHEAP_TO_COPY = 64 << 20


class Runner:
    """A runner of one step on chunks of batches, by the fastest plan that gives the same result.

    Args:
        collect: Whether every step's outputs are wanted, as for predictions, and not only a block's last.
    """

    def __init__(self, step: Step, guard: MemoryGuard, *, collect: bool = False) -> None:
        self.model = step.model
        """The Keras model whose own step this is; None for a step function."""
        self.workers, self.device = step.workers, step.device
        self._step, self._options, self._collect = step, step.options, collect
        self._planner = Planner(step.name, step.options, step.jit)
        signatures = Signatures(max(2, step.options.max_traces // 2), bucketed=bool(step.options.buckets))
        self._traces = TraceCache(step.name, step.options.max_traces, signatures)
        this = weakref.proxy(self)  # so that a dropped trainer goes at once
        self._sizer = Sizer(step, guard, lambda layout: this._make_plain_trace(layout), lambda: this._planner.jit)
        self._executor = Executor(step, self._planner, lambda trace: this._fuses(trace), collect=collect)
        self._eager_reason: str | None = None
        self._watcher: str | None = None
        self._version: Any = None
        self._saved_plan: Plan | None = None
        self._checked_sites: frozenset[str] | None = frozenset()
        self._capacity = self._pace = 1
        self._stale_after_hooks = 0
        self._layouts: Sequence[Layout] = ()
        self._last_alone: Layout | None = None
        """The layout of the latest `run_alone`, if no run has begun since. Calls like it count as one run."""
        self._trace_scope: TraceScope = contextlib.nullcontext

    # Before the steps

    @property
    def batch_rules(self) -> BatchRules:
        return self._step.batch_rules

    def as_compiled(self) -> contextlib.AbstractContextManager[Any]:
        """Return the scope of a call that trains."""
        return self._step.as_compiled()

    def begin_call(self) -> None:
        """Start a `fit` or an `evaluate`, before its first hook."""
        self._step.restart_count()

    def prepare(self, layouts: Sequence[Layout], steps: int | None) -> None:
        """Trace and plan a run of `steps` steps on such batches. No variable changes, though some may be made."""
        self.refresh(Moment.CALL)
        self._pace, self._layouts, self._watcher = 1, layouts, None
        if self._eager_reason:
            return
        self._begin_run(layouts[0], is_long=steps is None or steps >= _STEPS_FOR_EXACT_SHAPES)
        if self._step.name == "train_step" and not self._saved_plan and (steps or 0) >= _STEPS_FOR_ANOTHER_CHECK:
            self._checked_sites = frozenset()
        for layout in layouts:
            self._traces.signatures.relax(layout)
        with self._building_layers():
            main, *_ = traces = [self._trace(layout) for layout in layouts]
            self._planner.decide(main, layouts[0], steps)
            self._sizer.begin_run(layouts, traces)
        if self._sizer.latest and self._planner.jit is Jit.AUTO:
            self._planner.choose_graph("XLA isn't tried on a batch that is split")
        if self._saved_plan:
            self._planner.pin(self._saved_plan)
        for trace, layout in zip(traces, layouts, strict=True):  # now, so that a restored fit counts as it did
            if self._planner.jit.forced:
                count_layout(self._step.name, trace, layout, self._options.max_traces)
        self._capacity = layouts[0].capacity if self._fuses(main) else 1

    def refresh(self, moment: Moment) -> None:
        """Drop the traces if a value that they read has changed. The plan stays.

        Raises:
            RetraceError: If batch hooks have made a step function stale `max_traces` times in one pass.
        """
        if moment is Moment.STEP and self._eager_reason:
            return
        if (version := self._present_version(moment)) == self._version:
            return
        self._stale_after_hooks += moment is Moment.STEP
        if moment is Moment.STEP and self.model is None and self._stale_after_hooks >= self._options.max_traces:
            raise RetraceError(
                f"`{self._step.name}` needs more than {self._options.max_traces} traces in one epoch, because "
                f"{self._step.last_change}. Hold it in a tf.Variable, and have the callback assign to that."
            )
        self.close()
        self._eager_reason = self._step.eager_reason()
        self._sizer.require_a_graph(self._eager_reason)
        self._version = version

    # The steps

    def begin_pass(self, watcher: str | None) -> None:
        """Start on an epoch's blocks. `watcher` names the callback that has them cut short, for the plan to mention."""
        self._watcher, self._stale_after_hooks = watcher, 0
        if self._step.name != "train_step":  # so that a validation which is stopped and run again rounds alike
            self._planner.forget_failures()

    @property
    def pace(self) -> int:
        """How many steps the next block should hold. The clock sets it, so it must never affect a result."""
        return min(self._pace, self._planner.plan.countdown or self._pace)

    def run(self, chunk: Chunk) -> Logs:
        """Run the chunk's steps, and return the last one's logs. Among workers it is a collective."""
        *_, (logs, _) = self.outputs(chunk)
        return self.workers.total(self.plain(logs))

    def outputs(self, chunk: Chunk) -> Outputs:
        """Run the chunk's steps, and yield their outputs."""
        started = time.perf_counter()
        costs.count_steps(chunk.steps)
        if self._eager_reason:
            tree, fill = chunk.layout.tree, chunk.layout.fill
            for index in range(chunk.start, chunk.stop):
                yield self._step(nests.unflatten(tree, fill(chunk.batch(index)))), None
        else:
            trace = self._checked(self._trace(chunk.layout), chunk)
            yield from self._run_sized(trace, chunk, self._planner.wants_xla(trace, chunk.layout))
            self._planner.count_down(chunk.steps)
        # The pace rises at most 16-fold a block, since a GPU returns before its work is done and so looks fast.
        fitting = int(_BLOCK_SECONDS * chunk.steps / max(time.perf_counter() - started, 1e-9))
        self._pace = max(1, min(fitting, 16 * self._pace, STACK_BATCHES))

    def run_alone(self, chunk: Chunk) -> Any:
        """Run one batch outside any plan, as the `*_on_batch` methods do. Return its logs, or its predictions."""
        self.refresh(Moment.BATCH_CALL)
        if self._eager_reason:
            ((outputs, _),) = self.outputs(chunk)
        else:
            if chunk.layout != self._last_alone:
                self._begin_run(chunk.layout, is_long=False)
                self._last_alone = chunk.layout
            with self._building_layers():
                trace = self._checked(self._trace(chunk.layout), chunk)
            self._planner.forget_failures()
            costs.count_steps(1)
            ((outputs, _),) = self._run_sized(trace, chunk, self._planner.jit.forced)
        if self._collect:
            return outputs
        logs = self.workers.total(self.plain(outputs))
        return self.plain(self.final_logs(logs)) if self._step.replicas else logs

    def finalize(self) -> None:
        """End a fit: have each optimizer that averages the weights write its averages to them."""
        self._step.finalize()

    def close(self) -> None:
        """Drop the traces and their programs. The next call makes new ones."""
        self._traces.clear()
        self._planner.forget()
        self._sizer.forget()
        self._version = None

    # Logs

    def reset_metrics(self) -> None:
        self._step.reset_metrics()

    def final_logs(self, latest: Logs) -> Logs:
        """Return a pass's logs, given its last step's."""
        return self._step.final_logs(latest)

    def plain(self, logs: Any) -> Logs:
        """Return logs as callbacks get them: flat, and as Python floats where they can be."""
        return self._step.plain(logs)

    def in_order(self, logs: Logs) -> Any:
        """Return logs as `evaluate` does without `return_dict`."""
        return self._step.in_order(logs)

    # State

    def metrics(self) -> Sequence[keras.Metric]:
        return self._step.metrics()

    def optimizers(self) -> Sequence[keras.Optimizer]:
        return self._step.optimizers()

    def variables(self, *, written: bool = False) -> list[tf.Variable]:
        """Return the variables that the traces use, or only those that they may assign to."""
        return [each for trace in self._traces for each in (trace.written_variables if written else trace.variables)]

    def can_undo_blocks(self) -> bool:
        """Tell whether a bad loss would still show at a block's end, and a copy of the state for each is cheap."""
        step = self._step
        if not any(self._traces) or not step.logs_a_running_loss or step.steps_per_execution > 1 or step.replicas:
            return False
        return sum(map(nbytes, self.variables(written=True))) <= _CHEAP_TO_COPY

    # For reports and checkpoints

    @property
    def is_eager(self) -> bool:
        return self._step.eager_reason() is not None

    @property
    def trace_count(self) -> int:
        return self._traces.count

    @property
    def plan(self) -> Plan:
        """How the step runs now. It has no reason until a run has been prepared."""
        allowed, watcher = self._step.rewrites, self._watcher
        if self._eager_reason:
            return Plan("eager", self._eager_reason, allowed_rewrites=allowed)
        running = [each for whole in self._traces for each in self._sizer.running_for(whole)]
        most = 1 if any(each.compiles_only_alone for each in running) else self._capacity
        return dataclasses.replace(
            self._planner.plan,
            steps_per_call=min(most, self._step.steps_per_execution) if watcher else most,
            watcher=watcher,
            split=self._sizer.latest,
            rewrites=tuple(name for name in allowed.names if any(name in each.rewrites for each in running)),
            allowed_rewrites=allowed,
            checked_sites=self._checked_sites,
            fuses_products=self._step.fuses_products is not False,
            rows_in_a_part=self._sizer.rows_in_a_part(),
        )

    @contextlib.contextmanager
    def following(self, saved: Plan) -> Iterator[None]:
        """Follow a checkpoint's plan for the length of a resumed fit. Enter this before anything is traced."""
        self._step.pin(saved)
        self._saved_plan, self._checked_sites = saved, saved.checked_sites
        try:
            with self._sizer.pinned(saved.rows_in_a_part):
                yield
        finally:
            self._saved_plan = None

    def trace_now(self, *, anew: bool = False) -> None:
        """Make the trace that the next step would, so that any new variables exist. With `anew`, drop the old ones."""
        if anew:
            self.close()
        self.refresh(Moment.CALL if anew else Moment.EPOCH)
        if self._layouts and not self._eager_reason and not any(self._traces):
            self._trace(self._layouts[0])

    @contextlib.contextmanager
    def tracing_within(self, scope: TraceScope) -> Iterator[None]:
        """For the length of the block, make each trace inside `scope`."""
        before, self._trace_scope = self._trace_scope, scope
        try:
            yield
        finally:
            self._trace_scope = before

    def first_trace(self) -> tuple[str, tf.Graph, dict[str, tf.Tensor]] | None:
        """Return a name that says how the first trace was made, its graph, and its logs by name."""
        for trace in self._traces:
            layout = " ".join(map(str, trace.layout.leaves))
            how, rewrites = f"forced={self._planner.jit.forced}", self._step.rewrites
            if rewrites.names:
                how += f", rewrites={' '.join(rewrites.names)}, compiled={rewrites.compiles}"
            logs = trace.pack(trace.graph.structured_outputs)
            named = (
                {name: each for name, each in logs.items() if isinstance(each, tf.Tensor)}
                if isinstance(logs, dict)
                else {}
            )
            return f"`{self._step.name}` on {layout}, {how}", trace.graph, named
        return None

    def why_inexact(self) -> str | None:
        """Say why the step wouldn't give the same numbers in a resumed run, and the fix."""
        ops = (op for trace in self._traces for op in graphs.all_ops(trace.graph))
        if drawing := next(filter(graphs.draws_statefully, ops), None):
            return (
                f"its step draws with the stateful op {drawing.type}, whose state no checkpoint can hold. "
                "Draw with keras.random or a tf.random.Generator"
            )
        return None

    def _present_version(self, moment: Moment) -> Any:
        # Summaries go to the writer that was the default when the step was traced.
        step = self._step
        return step.eager_reason(), graphs.default_summary_writer(), step.rewrites, step.version(moment)

    @contextlib.contextmanager
    def _building_layers(self) -> Iterator[None]:
        """Keep the traces that the block makes from going stale through the layers that they build."""
        count = self._traces.count
        yield
        if self._traces.count != count:
            self._version = self._present_version(Moment.BATCH_CALL)

    def _begin_run(self, layout: Layout, *, is_long: bool) -> None:
        """Choose whether this run gets traces for its exact shapes, or shares the open ones of earlier runs."""
        self._last_alone = None
        # A new shape is more often a mistake than a varying length, and only an exact trace lets Keras name it.
        is_early = self._traces.count < self._options.max_traces // 2
        self._traces.begin_run(afresh=is_long or (is_early and self._traces.signatures.has_new_inner_shape(layout)))

    def _trace(self, layout: Layout) -> Trace:
        return self._traces.get(layout, self._make_trace, self._step.leaf_names)

    def _checked(self, trace: Trace, chunk: Chunk) -> Trace:
        """Return a trace whose rewrites have agreed with Keras: this one, or a new one without those that don't."""
        if (checked := self._checked_sites) is None or trace.kinds_of_site <= checked:
            return trace
        if self._sizer.is_split(trace, chunk.layout):  # its parts have no rewrites
            return trace
        spare = min(_CHEAP_TO_COPY, self._sizer.room(0) / 16)
        with costs.part("tracing"), self._executor.getting_ready(trace, chunk, spare):
            sites = [site for site in trace.sites if site.kind not in checked]
            failed = failed_rewrites(trace, sites, chunk.batch(chunk.start), self._sizer.room)
        self._checked_sites = checked | {site.kind for site in sites if site.rewrite.name not in failed}
        if not failed:
            return trace
        self._step.rewrites = self._step.rewrites.without(failed)
        self._traces.clear()
        self._sizer.forget()
        with self._building_layers():
            return self._checked(self._trace(chunk.layout), chunk)

    def _make_trace(self, layout: Layout) -> Trace:
        with costs.part("tracing"), self._trace_scope(not any(self._traces)):
            return self._step.trace(layout, self._planner.jit)

    def _make_plain_trace(self, layout: Layout) -> Trace:
        """Trace the step with Keras's own ops, of which it is known what they do with rows."""
        chosen, self._step.rewrites = self._step.rewrites, Choice()
        try:
            return self._make_trace(layout)
        finally:
            self._step.rewrites = chosen

    def _run_sized(self, whole: Trace, chunk: Chunk, xla: bool) -> Outputs:
        def steps(trace: Trace) -> Outputs:
            return self._executor.run(trace, chunk, xla and (trace is whole or self._planner.jit.forced))

        self._saved_plan = None  # the plan moves on with the steps
        return self._sizer.run(whole, chunk.layout, steps)

    def _fuses(self, trace: Trace) -> bool:
        """Tell whether a trace is to run many steps in one call."""
        if not can_fuse(trace, self._collect):
            return False
        if not self.device.is_gpu:
            return True
        # A GPU would be handed a whole stack for each step, if hooks or changing shapes keep the blocks short.
        varies = self._options.buckets or not all(is_static(each.layout) for each in self._traces)
        return not (self._watcher or varies)
