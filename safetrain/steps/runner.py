"""Runs one step on chunks of batches, by the fastest plan that gives the same result."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from safetrain import costs
from safetrain._private import graphs
from safetrain.data import nests
from safetrain.data.chunks import Chunk
from safetrain.data.layout import STACK_BATCHES, Layout
from safetrain.errors import RetraceError
from safetrain.memory import MemoryGuard
from safetrain.state.variables import nbytes, remember
from safetrain.steps.base import Step
from safetrain.steps.sizing import Sizer
from safetrain.tracing.cache import TraceCache
from safetrain.tracing.devices import has_gpu, moved
from safetrain.tracing.options import Jit
from safetrain.tracing.planner import Planner
from safetrain.tracing.plans import Plan
from safetrain.tracing.program_cache import ProgramCache
from safetrain.tracing.programs import Program, Undone, can_fuse
from safetrain.tracing.signatures import Signatures
from safetrain.tracing.trace import Trace, is_static

# Between blocks the bar is drawn, memory is read and signals are answered.
_BLOCK_SECONDS = 0.1
# A run this long repays a trace of its own, even if earlier runs had other shapes.
_STEPS_FOR_EXACT_SHAPES = 500
_CHEAP_TO_COPY = 64 << 20
_COMPILE_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
)
# On a GPU, XLA also fails for want of memory to tune its kernels, or of CUDA's own compiler.
_XLA_ERRORS = (
    *_COMPILE_ERRORS,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnknownError,
    tf.errors.FailedPreconditionError,
)


class _NeedsConstantsError(Exception):
    """The sign that XLA can't compile a forced step as the body of a loop."""


class Runner:
    """What runs one step: it owns the step's traces, the programs built on them, and the choice between them.

    Args:
        collect: Whether every step's outputs are wanted, as for predictions, and not only a block's last.
    """

    def __init__(self, step: Step, guard: MemoryGuard, *, collect: bool = False) -> None:
        options = step.options
        self.step, self._options, self._collect = step, options, collect
        self.planner = Planner(step.name, options, step.jit)
        self._programs = ProgramCache(self.planner.admit, collect=collect)
        signatures = Signatures(max(2, options.max_traces // 2), bucketed=bool(options.buckets))
        self.traces = TraceCache(step.name, options.max_traces, signatures)
        this = weakref.proxy(self)  # so that a dropped trainer goes at once
        self.sizer = Sizer(step, guard, lambda layout: this._make_trace(layout), lambda: this.planner.jit)
        self.eager_reason: str | None = None
        self._watcher: str | None = None
        self._settings: Any = None
        self._version: Any = None
        self._capacity = self._pace = 1
        self._stale_after_hooks = 0
        self._just_tripped = False
        self._has_gpu = has_gpu()  # another device gets another runner
        self._layouts: Sequence[Layout] = ()
        self._around_tracing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def prepare(self, layouts: Sequence[Layout], steps: int | None) -> None:
        """Trace and plan a run of `steps` steps on such batches. No variable changes, though some may be made."""
        self._drop_if_stale(mid_run=False, thorough=True)
        self._pace, self._stale_after_hooks, self._layouts, self._watcher = 1, 0, layouts, None
        if self.eager_reason:
            return
        self._begin_run(layouts[0], is_long=steps is None or steps >= _STEPS_FOR_EXACT_SHAPES)
        for layout in layouts:
            self.traces.signatures.relax(layout)
        traced = self.traces.count
        main, *_ = traces = [self._trace(layout) for layout in layouts]
        self.planner.decide(main, layouts[0], steps)
        self.sizer.begin_run(layouts, traces)
        if self.sizer.latest and self.planner.jit is Jit.AUTO:
            self.planner.give_up("XLA isn't tried on a batch that is split")
        self._capacity = layouts[0].capacity if self._fuses(main) else 1
        self._note_built_layers(traced)

    def run_alone(self, chunk: Chunk) -> Any:
        """Run one batch outside any plan, as the `*_on_batch` methods do."""
        self._drop_if_stale(mid_run=False)
        if self.eager_reason:
            return self.run(chunk)
        traced = self.traces.count
        self._begin_run(chunk.layout, is_long=False)
        trace = self._trace(chunk.layout)
        self._note_built_layers(traced)
        self.planner.forget_trips()
        costs.count_steps(1)
        (outputs, _), *_ = self._run_sized(trace, chunk, self.planner.jit.forced)
        return outputs

    def begin_pass(self, watcher: str | None) -> None:
        """Start on an epoch's blocks. `watcher` names the callback that has them cut short, for the plan to mention."""
        self._watcher = watcher

    def refresh(self) -> None:
        """Drop the traces if a callback has made them stale. The plan stays."""
        self._drop_if_stale(mid_run=True, thorough=True)
        self._stale_after_hooks = 0

    def trace_if_stale(self) -> None:
        """The same, and trace now what the next step would, so that any new variables exist."""
        self._drop_if_stale(mid_run=True, thorough=True)
        if self._layouts and not self.eager_reason and not any(self.traces):
            self._trace(self._layouts[0])

    def trace_anew(self) -> None:
        """Drop the traces, stale or not, and make the first again."""
        self._version = None
        self._drop_if_stale(mid_run=False)
        self.trace_if_stale()

    @contextlib.contextmanager
    def tracing_within(self, scope: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
        """For the length of the block, make each trace inside `scope()`."""
        before, self._around_tracing = self._around_tracing, scope
        try:
            yield
        finally:
            self._around_tracing = before

    def refresh_after_hook(self) -> None:
        """The same between steps, where a value that a batch hook keeps changing would mean a trace for each."""
        if self.eager_reason or self.step.version(mid_run=True) == self._version:
            return
        self._stale_after_hooks += 1
        if self.step.follows_python_values and self._stale_after_hooks >= self._options.max_traces:
            raise RetraceError(
                f"`{self.step.name}` needs more than {self._options.max_traces} traces in one epoch, because "
                f"{self.step.last_change}. Hold it in a tf.Variable, and have the callback assign to that."
            )
        self._drop_if_stale(mid_run=True)

    def plan(self) -> Plan | None:
        if self.eager_reason:
            return Plan("eager", self.eager_reason)
        if not self.planner.decision.reason:
            return None
        watcher = self._watcher
        most = min(self._capacity, self.step.steps_per_execution) if watcher else self._capacity
        running = [each for whole in self.traces for each in self.sizer.running_for(whole)]
        used = tuple(name for name in self.step.rewrites.names if any(name in each.rewrites for each in running))
        decision, split = self.planner.decision, self.sizer.latest
        if self.planner.keeps_tripping:
            reason = "they keep meeting NaN or infinite values, which XLA treats differently"
            return Plan("graph", reason, most, watcher, split, used)
        return Plan("xla" if decision.xla else "graph", decision.reason, most, watcher, split, used)

    @property
    def pace(self) -> int:
        """How many steps the next block should hold. The clock sets it, so it must never affect a result."""
        return min(self._pace, self.planner.decision.countdown or self._pace)

    def run(self, chunk: Chunk) -> Any:
        """Run the chunk's steps, and return the last one's outputs."""
        *_, (outputs, _) = self.outputs(chunk)
        return outputs

    def outputs(self, chunk: Chunk) -> Iterator[tuple[Any, int | None]]:
        """Run the chunk's steps. Yield outputs, each with the number of steps stacked in it, if they are."""
        started = time.perf_counter()
        costs.count_steps(chunk.steps)
        if self.eager_reason:
            tree, fill = chunk.layout.tree, chunk.layout.fill
            for index in range(chunk.start, chunk.stop):
                yield self.step(nests.unflatten(tree, fill(chunk.batch(index)))), None
        else:
            trace = self._trace(chunk.layout)
            yield from self._run_sized(trace, chunk, self.planner.wants_xla(trace, chunk.layout))
            self.planner.count(chunk.steps)
        # The pace rises at most 16-fold a block, since a GPU returns before its work is done and so looks fast.
        fitting = int(_BLOCK_SECONDS * chunk.steps / max(time.perf_counter() - started, 1e-9))
        self._pace = max(1, min(fitting, 16 * self._pace, STACK_BATCHES))

    def can_undo_blocks(self) -> bool:
        """Tell whether a bad loss would still show at a block's end, and a copy of the state for each is cheap."""
        if self.eager_reason or not self.step.logs_a_running_loss or self.step.steps_per_execution > 1:
            return False
        return (
            not self.step.replicas and any(self.traces) and sum(map(nbytes, self.written_variables())) <= _CHEAP_TO_COPY
        )

    def written_variables(self) -> list[tf.Variable]:
        return [variable for trace in self.traces for variable in trace.written_variables]

    def close(self) -> None:
        self.traces.clear()
        self.planner.forget()
        self.sizer.forget()
        self._version = self._settings = None

    def _drop_if_stale(self, *, mid_run: bool, thorough: bool = False) -> None:
        # Summaries go to the writer that was the default when the step was traced.
        settings = self.step.eager_reason(), graphs.default_summary_writer(), self.step.rewrites
        version = self.step.version(mid_run=mid_run, thorough=thorough)
        if (settings, version) != (self._settings, self._version):
            self.traces.clear()
            self.planner.forget()
            self.sizer.forget()
            self.sizer.require_a_graph(settings[0])
            self._settings, self._version, self.eager_reason = settings, version, settings[0]

    def _begin_run(self, layout: Layout, *, is_long: bool) -> None:
        """Choose whether this run gets traces for its exact shapes, or shares the open ones of earlier runs."""
        # A new shape is more often a mistake than a varying length, and only an exact trace lets Keras name it.
        is_early = self.traces.count < self._options.max_traces // 2
        self.traces.begin_run(afresh=is_long or (is_early and self.traces.signatures.has_new_inner_shape(layout)))

    def _note_built_layers(self, earlier_count: int) -> None:
        if self.traces.count != earlier_count:
            self._version = self.step.version(mid_run=False)

    def _trace(self, layout: Layout) -> Trace:
        return self.traces.get(layout, self._make_trace, self.step.leaf_names)

    def _make_trace(self, layout: Layout) -> Trace:
        with costs.part("tracing"), self._around_tracing():
            return self.step.trace(layout, self.planner.jit)

    def _run_sized(self, whole: Trace, chunk: Chunk, xla: bool) -> Iterator[tuple[Any, int | None]]:
        def steps(trace: Trace) -> Iterator[tuple[Any, int | None]]:
            return self._run_traced(trace, chunk, xla and (trace is whole or self.planner.jit.forced))

        return self.sizer.run(whole, chunk.layout, steps)

    def _run_traced(self, trace: Trace, chunk: Chunk, xla: bool) -> Iterator[tuple[Any, int | None]]:
        if chunk.stacked and not self._fuses(trace):
            if self._has_gpu:
                chunk.tensors[:] = map(moved, chunk.tensors)
            for index in range(chunk.start, chunk.stop):
                yield from self._run_traced(trace, Chunk(chunk.layout, chunk.batch(index)), xla)
            return
        rest: Chunk | None = chunk
        while rest is not None:
            try:
                block, outputs = self._run_block(trace, rest, xla)
            except _NeedsConstantsError:
                trace.compiles_only_alone, self._capacity = True, 1
                yield from self._run_traced(trace, rest, xla)
                return
            if xla:
                self.planner.advance(block.steps)
            yield trace.pack(outputs), block.steps if self._collect and block.stacked else None
            _, rest = rest.split(block.steps)
            xla = xla and self.planner.wants_xla(trace, chunk.layout)

    def _fuses(self, trace: Trace) -> bool:
        """A GPU would be handed a whole stack for each step, if hooks or changing shapes keep the blocks short."""
        if not can_fuse(trace, self._collect):
            return False
        if not self._has_gpu:
            return True
        varies = self._options.buckets or not all(is_static(each.layout) for each in self.traces)
        return not (self._watcher or varies)

    def _run_block(self, trace: Trace, chunk: Chunk, xla: bool) -> tuple[Chunk, list[Any]]:
        """Run the chunk's first steps, all under XLA or all on the graph. Return those steps and their outputs."""
        if xla and not self.planner.decision.fallback_steps and (done := self._try_xla(trace, chunk)):
            return done
        program = self._programs.get(trace, chunk, xla=False)
        if program is None:
            return chunk, trace(chunk.tensors)
        fallback_steps = self.planner.decision.fallback_steps if xla else 0
        block, _ = chunk.split(min(program.most_steps, fallback_steps or chunk.steps))
        outputs = _call(program, block)
        assert not isinstance(outputs, Undone)  # the graph has no guards
        return block, outputs

    def _try_xla(self, trace: Trace, chunk: Chunk) -> tuple[Chunk, list[Any]] | None:
        """Run steps up to the first that trips the guards. If that is the chunk's first, run none and return None.

        Which steps run under XLA thus follows from their values, wherever blocks end.
        """
        steps = 1 if self._just_tripped else chunk.steps  # a variable that stays NaN shows only when a block ends
        while steps:
            program = self._programs.get(trace, chunk, xla=True)
            if program is None or not program.xla:
                return None
            block, _ = chunk.split(min(steps, program.most_steps))
            outputs = _call(program, block) if program.has_run else self._first_call(trace, program, block)
            if not isinstance(outputs, Undone):
                self._just_tripped = False
                return None if outputs is None else (block, outputs)
            steps = outputs.retry
        self._just_tripped = True
        self.planner.trip()
        return None

    def _first_call(self, trace: Trace, program: Program, block: Chunk) -> list[Any] | Undone | None:
        """Call a program that XLA has yet to compile. If that fails, the variables are as they were."""
        if self.planner.jit.forced:
            with contextlib.suppress(*_COMPILE_ERRORS if block.stacked else ()):
                return _call(program, block)
            raise _NeedsConstantsError
        undo = remember(trace.written_variables)
        try:
            with contextlib.suppress(*_COMPILE_ERRORS):
                return _call(program, block)
            undo()
            # Some gradients of loops compile only when traced for XLA, a form that is slower on the plain graph.
            return _call(self._programs.compile_from(self.step.trace(trace.layout, Jit.ON), trace, block), block)
        except _XLA_ERRORS as error:
            undo()
            self.planner.give_up(f"XLA couldn't compile the step ({type(error).__name__})")
            return None


def _call(program: Program, block: Chunk) -> list[Any] | Undone:
    if program.has_run:
        return program(block)
    with costs.part("tracing"):  # the first call optimizes or compiles the graph
        return program(block)
