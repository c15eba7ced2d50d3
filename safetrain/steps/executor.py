"""Runs a trace on a chunk of batches: under XLA where the plan says so and its guards hold, or else on the graph."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from safetrain import costs
from safetrain._private import graphs
from safetrain.data.chunks import Chunk
from safetrain.steps.base import Step
from safetrain.tracing.devices import on_the_gpu
from safetrain.tracing.options import Jit
from safetrain.tracing.planner import Planner
from safetrain.tracing.program_cache import ProgramCache
from safetrain.tracing.programs import Program, Undone
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.trace import Trace
from safetrain.variables import remember

Outputs = Iterator[tuple[Any, int | None]]
"""Outputs, each with the number of steps that are stacked in it; or None, if it is one step's."""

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


class Executor:
    """The caller of one step's programs.

    Args:
        fuses: Tells whether a trace is to run many steps in one call.
        collect: Whether every step's outputs are wanted, as for predictions, and not only a block's last.
    """

    def __init__(self, step: Step, planner: Planner, fuses: Callable[[Trace], bool], *, collect: bool) -> None:
        self._step, self._planner, self._fuses, self._collect = step, planner, fuses, collect
        self._programs = ProgramCache(planner.admit, (step.name, step.options.max_traces), collect=collect)
        self._just_failed = False

    def run(self, trace: Trace, chunk: Chunk, xla: bool) -> Outputs:
        """Run all the chunk's steps, in as few calls as can be."""
        if chunk.stacked and not self._fuses(trace):
            if self._step.device.is_gpu:
                chunk.tensors[:] = map(on_the_gpu, chunk.tensors)
            for index in range(chunk.start, chunk.stop):
                yield from self.run(trace, Chunk(chunk.layout, chunk.batch(index)), xla)
            return
        rest: Chunk | None = chunk
        while rest is not None:
            try:
                block, outputs = self._run_block(trace, rest, xla)
            except _NeedsConstantsError:
                trace.compiles_only_alone = True
                yield from self.run(trace, rest, xla)
                return
            if xla:
                self._planner.advance(block.steps)
            yield trace.pack(outputs), block.steps if self._collect and block.stacked else None
            _, rest = rest.split(block.steps)
            xla = xla and self._planner.wants_xla(trace, chunk.layout)

    @contextlib.contextmanager
    def getting_ready(self, trace: Trace, chunk: Chunk, spare_bytes: float) -> Iterator[None]:
        """While the block runs, have another thread compile the trace's clusters, and optimize the chunk's program."""
        is_loop = chunk.stacked and self._fuses(trace) and self._planner.plan.choice != "xla"
        program, device = self._programs.get(trace, chunk, xla=False) if is_loop else None, graphs.requested_device()

        def get_ready() -> None:
            with tf.device(device or None):
                xla_clusters.compile_ahead(trace.graph, spare_bytes)
                if program and not program.has_run:
                    program(chunk._replace(stop=chunk.start))  # no step

        with ThreadPoolExecutor(1, "safetrain-start") as thread:
            thread.submit(get_ready)  # an error shows again in the first real call
            yield

    def _run_block(self, trace: Trace, chunk: Chunk, xla: bool) -> tuple[Chunk, list[Any]]:
        """Run the chunk's first steps, all under XLA or all on the graph. Return those steps and their outputs."""
        if xla and not self._planner.plan.fallback_steps and (done := self._try_xla(trace, chunk)):
            return done
        program = self._programs.get(trace, chunk, xla=False)
        if program is None:
            return chunk, trace(chunk.tensors)
        fallback_steps = self._planner.plan.fallback_steps if xla else 0
        block, _ = chunk.split(min(program.most_steps, fallback_steps or chunk.steps))
        outputs = _call(program, block)
        assert not isinstance(outputs, Undone)  # the graph has no guards
        return block, outputs

    def _try_xla(self, trace: Trace, chunk: Chunk) -> tuple[Chunk, list[Any]] | None:
        """Run steps up to the first that fails the guards. If that is the chunk's first, run none and return None.

        Which steps run under XLA thus follows from their values, wherever blocks end.
        """
        steps = 1 if self._just_failed else chunk.steps  # a variable that stays NaN shows only when a block ends
        while steps:
            program = self._programs.get(trace, chunk, xla=True)
            if program is None or not program.xla:
                return None
            block, _ = chunk.split(min(steps, program.most_steps))
            outputs = _call(program, block) if program.has_run else self._first_call(trace, program, block)
            if not isinstance(outputs, Undone):
                self._just_failed = False
                return None if outputs is None else (block, outputs)
            steps = outputs.retry
        self._just_failed = True
        self._planner.fall_back()
        return None

    def _first_call(self, trace: Trace, program: Program, block: Chunk) -> list[Any] | Undone | None:
        """Call a program that XLA has yet to compile. If that fails, the variables are as they were."""
        if self._planner.jit.forced:
            with contextlib.suppress(*_COMPILE_ERRORS if block.stacked else ()):
                return _call(program, block)
            raise _NeedsConstantsError
        undo = remember(trace.written_variables)
        try:
            with contextlib.suppress(*_COMPILE_ERRORS):
                return _call(program, block)
            undo()
            # Some gradients of loops compile only when traced for XLA, a form that is slower on the plain graph.
            return _call(self._programs.compile_from(self._step.trace(trace.layout, Jit.ON), trace, block), block)
        except _XLA_ERRORS as error:
            undo()
            self._planner.choose_graph(f"XLA couldn't compile the step ({type(error).__name__})")
            return None


def _call(program: Program, block: Chunk) -> list[Any] | Undone:
    if program.has_run:
        return program(block)
    with costs.part("tracing"):  # the first call optimizes or compiles the graph
        return program(block)
