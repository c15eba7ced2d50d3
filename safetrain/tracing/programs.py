"""A trace wrapped to run a block of steps in one call."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import graphs
from safetrain.data.buffers import padded
from safetrain.data.chunks import Chunk
from safetrain.data.layout import STACK_BATCHES, Form, Layout, stack_capacity
from safetrain.tracing.trace import Trace, components


class Program:
    """Runs batches `start` to `stop` of a stack through one `tf.while_loop`; or one batch, if not `stacked`.

    The bounds are a tensor and the stack has a fixed capacity, so XLA compiles once, and the weights don't depend on
    where blocks end. It returns the last step's outputs; or, to `collect`, every step's, stacked.
    """

    def __init__(self, trace: Trace, layout: Layout, *, stacked: bool, xla: bool, collect: bool = False) -> None:
        self._capacity = layout.capacity if stacked and xla else None
        self._guarded = trace.guarded and xla
        self.xla, self.has_run = xla, False
        self.most_steps = output_capacity(trace) if collect else STACK_BATCHES
        self._count = len(trace.output_specs)
        stack_size = min(self.most_steps, layout.capacity) if collect else None

        step: Any = weakref.proxy(trace)  # TensorFlow keeps this closure, and a program must not keep its trace

        def block(bounds: tf.Tensor, *tensors: Any) -> list[Any]:
            saved = [(variable, tf.identity(variable)) for variable in undone]
            outputs = _loop(step, bounds, tensors, xla, stack_size) if stacked else step(tensors)
            for variable, value in saved:
                variable.assign(tf.where(outputs[-1], variable, value), read_value=False)
            return outputs

        undone = trace.written_variables if self._guarded else []
        forms = (layout if xla else trace.layout).forms
        specs = [(form._replace(shape=(self._capacity, *form.shape)) if stacked else form).spec() for form in forms]
        function = tf.function(block, autograph=False, jit_compile=xla or None)
        self._function = function.get_concrete_function(tf.TensorSpec([2], tf.int32), *specs)

    def __call__(self, chunk: Chunk) -> list[Any] | None:
        """Return the outputs; or None, with every variable as it was, if the plain graph might have raised."""
        if self._capacity and chunk.tensors and len(chunk.tensors[0]) < self._capacity:
            # In place, for the chunk's other blocks too.
            chunk.tensors[:] = [graphs.adopt(padded(np.asarray(each), self._capacity)) for each in chunk.tensors]
        bounds = graphs.adopt(np.array([chunk.start, chunk.stop], np.int32))
        outputs = graphs.call_flat(self._function, [bounds, *components(chunk.tensors)])
        self.has_run = True
        return None if self._guarded and not outputs[-1].numpy() else outputs[: self._count]


def can_fuse(trace: Trace, collect: bool) -> bool:
    """Tell whether a loop can carry the step's outputs."""
    dense = all(isinstance(spec, tf.TensorSpec) for spec in trace.output_specs)
    return dense and (not collect or output_capacity(trace) > 1)


def output_capacity(trace: Trace) -> int:
    specs = trace.output_specs
    if not all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs):
        return 1
    return stack_capacity([Form(spec.dtype, tuple(spec.shape)) for spec in specs])


def _loop(trace: Trace, bounds: tf.Tensor, stacks: Sequence[tf.Tensor], xla: bool, stack_size: int | None) -> list[Any]:
    specs = trace.output_specs
    start, stop = tf.unstack(bounds)
    guarded = trace.guarded and xla

    def one_step(index: tf.Tensor, in_range: tf.Tensor, kept: list[Any]) -> tuple[Any, ...]:
        # On the graph, a slice shares the stack's memory.
        outputs = trace([tf.gather(stack, index) if xla else stack[index] for stack in stacks])
        latest = outputs[: len(specs)]
        if stack_size:
            latest = [array.write(index - start, output) for array, output in zip(kept, latest, strict=True)]
        return index + 1, outputs[-1] if guarded else in_range, latest

    if stack_size:
        size = stack_size if xla else stop - start
        kept, shapes = [tf.TensorArray(spec.dtype, size, element_shape=spec.shape) for spec in specs], None
    else:
        kept = [tf.zeros([size or 0 for size in spec.shape] if spec.shape.rank else [], spec.dtype) for spec in specs]
        shapes = (tf.TensorShape([]), tf.TensorShape([]), [spec.shape for spec in specs])
    _, in_range, kept = tf.while_loop(
        lambda index, in_range, _: (index < stop) & in_range if guarded else index < stop,
        one_step,
        (start, tf.constant(True), kept),
        shape_invariants=shapes,
        parallel_iterations=1,
    )
    return [*(array.stack() if stack_size else array for array in kept), in_range]
