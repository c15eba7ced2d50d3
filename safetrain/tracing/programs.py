"""A trace wrapped to run a block of steps in one call."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain import costs
from safetrain._private import graphs
from safetrain.data.buffers import padded
from safetrain.data.chunks import Chunk
from safetrain.data.layout import STACK_BATCHES, Layout, LeafSpec, stack_capacity
from safetrain.tracing import shared_programs
from safetrain.tracing.devices import on_the_gpu
from safetrain.tracing.prologue import PrologueSplit
from safetrain.tracing.trace import Trace, components
from safetrain.tracing.xla_copy import Guarded, all_finite, guarded_call
from safetrain.tracing.xla_guards import Guards

_MOST_STEPS_WITH_A_PROLOGUE = 64  # its results are padded for each call, so a short one mustn't cost much


@dataclass(frozen=True)
class Undone:
    """The result of a block in which a step failed the guards. Every variable is as it was before the block."""

    retry: int
    """How many steps to try again: those before the one that failed, or half if that one isn't known."""


class Program:
    """A function that runs batches `start` to `stop` of a stack in one loop; or one batch, if not `stacked`.

    The bounds are a tensor and the stack has a fixed capacity, so XLA compiles once, and the weights don't depend on
    where blocks end. It returns the last step's outputs; or, to `collect`, every step's, stacked.

    If a step fails the guards, its block is undone and has no outputs. Whether it fails never depends on its block.
    """

    @costs.timed("tracing")
    def __init__(
        self, trace: Trace, layout: Layout, *, stacked: bool, xla: bool, guards: Guards, collect: bool = False
    ) -> None:
        is_compiled_whole = xla and not trace.verdict.prologue
        self._capacity = layout.capacity if stacked and is_compiled_whole else None
        self._moves_stacks = stacked and trace.device.is_gpu
        self._can_fail = can_fail = Guards.ERRORS in guards
        self.xla, self.has_run = xla, False
        self._single_steps: dict[tuple[int, int], tf.Tensor] = {}
        self.most_steps = output_capacity(trace) if collect else STACK_BATCHES
        split = (
            PrologueSplit(trace.function, trace.verdict.prologue, layout.rows or 1)
            if xla and trace.verdict.prologue
            else None
        )
        if split:
            self.most_steps = min(self.most_steps, _MOST_STEPS_WITH_A_PROLOGUE, _capacity_for(split.specs))
        most = self.most_steps
        stack_size = min(self.most_steps, layout.capacity) if collect else None

        step: Any = weakref.proxy(trace)  # TensorFlow keeps this closure, and a program must not keep its trace

        def steps(run_step: Callable[[Sequence[Any]], Guarded], bounds: tf.Tensor, tensors: Any) -> tuple[Any, ...]:
            if stacked:
                return _loop(run_step, step.output_specs, bounds, tensors, xla, stack_size)
            return *run_step(tensors), tf.constant(0)

        def block(bounds: tf.Tensor, *tensors: Any) -> list[Any]:
            saved = [(variable, tf.identity(variable)) for variable in undone]
            if split:
                handed = _prologue_of_each(split, bounds, tensors, most) if stacked else split.prologue(tensors)
                compiled = tf.function(
                    functools.partial(steps, functools.partial(split.rest, guards)), autograph=False, jit_compile=True
                )
                outputs, sound, passed = compiled(bounds - bounds[0], handed)
            else:
                outputs, sound, passed = steps(functools.partial(_step, step, guards), bounds, tensors)
            if not can_fail:
                return outputs
            retry = tf.where(sound, (bounds[1] - bounds[0]) // 2, passed)
            if Guards.VALUES in guards:
                sound &= all_finite(undone)
            tf.cond(sound, lambda: None, functools.partial(_restore, saved))
            return [*outputs, tf.where(sound, -1, retry)]

        undone = trace.written_variables if can_fail else []
        specs = (layout if xla else trace.layout).specs
        specs = [
            (spec._replace(shape=(self._capacity, *spec.shape)) if stacked else spec).type_spec() for spec in specs
        ]
        key = sharing_key(trace, layout, stacked, guards, collect) if xla else None
        if (shared := key and shared_programs.find(key)) is None:
            function = tf.function(block, autograph=False, jit_compile=is_compiled_whole or None)
            self._function = function.get_concrete_function(tf.TensorSpec([2], tf.int32), *specs)
            graphs.claim(self._function, graphs.PROGRAM)
            shared = key and shared_programs.keep(key, self._function, trace.function.captured_inputs)
        self._shared: Any = shared
        self._captured = trace.function.captured_inputs if shared else []

    def __call__(self, chunk: Chunk) -> list[Any] | Undone:
        # In place, for the chunk's other blocks too.
        if self._moves_stacks:
            chunk.tensors[:] = [on_the_gpu(each, self._capacity) for each in chunk.tensors]
        elif self._capacity and chunk.tensors and len(chunk.tensors[0]) < self._capacity:
            chunk.tensors[:] = [graphs.adopt(padded(np.asarray(each), self._capacity)) for each in chunk.tensors]
        arguments = [self._bounds(chunk), *components(chunk.tensors)]
        if self._shared:
            outputs = self._shared.pack(self._shared(arguments, self._captured))
        else:
            outputs = graphs.call_flat(self._function, arguments)
        self.has_run = True
        if not self._can_fail:
            return outputs
        retry = int(outputs[-1].numpy())
        return outputs[:-1] if retry < 0 else Undone(retry)

    def _bounds(self, chunk: Chunk) -> tf.Tensor:
        """Return a chunk's range as a tensor. Making one takes a tenth of a small step, so single steps' are kept."""
        if (bounds := self._single_steps.get(ends := (chunk.start, chunk.stop))) is None:
            bounds = graphs.adopt(np.array(ends, np.int32))
            if chunk.steps == 1:
                self._single_steps[ends] = bounds
        return bounds


def sharing_key(trace: Trace, layout: Layout, stacked: bool, guards: Guards, collect: bool) -> Hashable:
    """Return all that decides what an XLA program computes; or None, if the trace's programs can't be shared."""
    how = tuple(layout.specs), repr(trace.output_specs), stacked, guards, collect, bool(trace.verdict.prologue)
    return trace.exact_digest and (trace.exact_digest, *how, trace.device, graphs.requested_device())


def can_fuse(trace: Trace, collect: bool) -> bool:
    """Tell whether a loop can carry the step's outputs, and would serve it."""
    if trace.is_ruined_by_xla:  # inside a loop, its convolutions are slower again
        return False
    dense = all(isinstance(spec, tf.TensorSpec) for spec in trace.output_specs)
    return dense and not trace.compiles_only_alone and (not collect or output_capacity(trace) > 1)


def output_capacity(trace: Trace) -> int:
    """Return how many steps' outputs go into one stack."""
    specs = trace.output_specs
    if not all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs):
        return 1
    return _capacity_for(specs)


def _capacity_for(specs: Sequence[tf.TensorSpec]) -> int:
    return stack_capacity([LeafSpec(spec.dtype, tuple(spec.shape)) for spec in specs])


def _prologue_of_each(
    split: PrologueSplit, bounds: tf.Tensor, stacks: Sequence[tf.Tensor], capacity: int
) -> list[tf.Tensor]:
    """Run the prologue of each of a block's steps, and return its results as stacks of one length."""
    handed, *_ = _loop(lambda batch: (split.prologue(batch), tf.constant(True)), split.specs, bounds, stacks, False, 1)
    paddings = [[[0, capacity - (bounds[1] - bounds[0])], *[[0, 0]] * spec.shape.rank] for spec in split.specs]
    return [
        tf.ensure_shape(tf.pad(stack, padding), [capacity, *spec.shape])
        for stack, padding, spec in zip(handed, paddings, split.specs, strict=True)
    ]


def _restore(saved: Sequence[tuple[tf.Variable, tf.Tensor]]) -> None:
    for variable, value in saved:
        variable.assign(value, read_value=False)


def _step(trace: Trace, guards: Guards, tensors: Sequence[Any]) -> Guarded:
    if guards:
        return guarded_call(trace.function, components(tensors), guards)
    return trace(tensors), tf.constant(True)


def _loop(
    run_step: Callable[[Sequence[Any]], Guarded],
    specs: Sequence[Any],
    bounds: tf.Tensor,
    stacks: Sequence[tf.Tensor],
    xla: bool,
    stack_size: int | None,
) -> tuple[list[Any], tf.Tensor, tf.Tensor]:
    """Return the outputs, whether every step was sound, and how many steps came before the last one that ran."""
    start, stop = tf.unstack(bounds)

    def one_step(index: tf.Tensor, _: tf.Tensor, kept: list[Any]) -> tuple[Any, ...]:
        # On the graph, a slice shares the stack's memory.
        latest, sound = run_step([tf.gather(stack, index) if xla else stack[index] for stack in stacks])
        if stack_size:
            latest = [array.write(index - start, output) for array, output in zip(kept, latest, strict=True)]
        return index + 1, sound, list(latest)

    if stack_size:
        size = stack_size if xla else stop - start
        kept, shapes = [tf.TensorArray(spec.dtype, size, element_shape=spec.shape) for spec in specs], None
    else:
        kept = [tf.zeros([size or 0 for size in spec.shape] if spec.shape.rank else [], spec.dtype) for spec in specs]
        shapes = (tf.TensorShape([]), tf.TensorShape([]), [spec.shape for spec in specs])
    end, sound, kept = tf.while_loop(
        lambda index, sound, _: (index < stop) & sound if xla else index < stop,
        one_step,
        (start, tf.constant(True), kept),
        shape_invariants=shapes,
        parallel_iterations=1,
    )
    return [array.stack() if stack_size else array for array in kept], sound, end - 1 - start
