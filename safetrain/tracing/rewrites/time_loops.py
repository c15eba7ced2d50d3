"""A recurrent layer's loop over time, and the backward loop that gives its gradient. Time is the first axis.

Each step has one product, with the recurrent kernel. `keep` is a mask over time and rows, and `drop` holds the
recurrent dropout masks, one a gate; each may be None.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from safetrain.tracing.rewrites.cells import Simple
from safetrain.tracing.rewrites.context import Tensors


def product(x: tf.Tensor, drop: tf.Tensor | None, kernel: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    """Return `x @ kernel + bias`, where each gate's columns see `x` through that gate's dropout mask."""
    if bias is not None:
        return tf.nn.bias_add(product(x, drop, kernel), bias)
    if drop is None:
        return _rows_times(x, kernel)
    gates = zip(tf.unstack(drop), tf.split(kernel, drop.shape[0], 1), strict=True)
    return tf.concat([_rows_times(x * mask, columns) for mask, columns in gates], -1)


def kernel_gradient(x: tf.Tensor, drop: tf.Tensor | None, upstream: tf.Tensor) -> tf.Tensor:
    """Return the gradient of `product` for its kernel, over all of time at once."""
    if drop is None:
        return tf.matmul(_rows(x), _rows(upstream), transpose_a=True)
    gates = zip(tf.unstack(drop), tf.split(upstream, drop.shape[0], -1), strict=True)
    return tf.concat([kernel_gradient(x * mask, None, columns) for mask, columns in gates], -1)


def forward(
    cell: Simple, given: tf.Tensor, kernel: tf.Tensor, bias: Any, keep: Any, drop: Any, *first: tf.Tensor
) -> Any:
    """Return the last states; and for each step, its sums and the states before it."""

    def step(slices: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        now, kept = slices
        sums = cell.sums(now, product(states[0], drop, kernel, bias))
        return where_kept(kept, cell.advance(sums, states), states), [sums, *states]

    return scan(step, [given, keep], first, 1 + len(first), backwards=False)


def backward(
    cell: Simple, sums: tf.Tensor, kernel: tf.Tensor, keep: Any, drop: Any, d_outputs: Any, *rest: tf.Tensor
) -> Any:
    """Return the gradients of the first states, and of each step's sums.

    Args:
        d_outputs: The gradient of each step's output, or None.
        rest: The states before each step, and then the gradients of the last states.
    """
    previous, d_last = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    transposed = [tf.transpose(columns) for columns in tf.split(kernel, 1 if drop is None else drop.shape[0], 1)]

    def step(slices: Tensors, d_states: Tensors) -> tuple[Tensors, Tensors]:
        *sources, kept, d_output = slices
        if d_output is not None:
            d_states = [d_states[0] + d_output, *d_states[1:]]
        after = cell.advance(sources[0], sources[1:])
        nothing = [tf.zeros_like(each) for each in d_states]
        d_sums, d_hidden, *d_others = tf.gradients(after, sources, where_kept(kept, d_states, nothing))
        for gate, columns in enumerate(tf.split(cell.to_recurrent(d_sums), len(transposed), -1)):
            part = columns @ transposed[gate] if drop is None else columns @ transposed[gate] * drop[gate]
            d_hidden = part if d_hidden is None else d_hidden + part
        return where_kept(kept, [d_hidden, *d_others], d_states), [d_sums]

    return scan(step, [sums, *previous, keep, d_outputs], d_last, 1, backwards=True)


def scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    timed: Tensors,
    first: Tensors,
    count: int,
    *,
    backwards: bool,
) -> tuple[Tensors, Tensors]:
    """Run `step(slices, states)` for each time. Return its last states, and its `count` other results stacked.

    Args:
        timed: The tensors of which each step gets a slice. Any but the first may be None.
    """
    steps = timed[0].shape[0] or tf.shape(timed[0])[0]
    shapes: list[tf.TensorShape] = []

    def time_of(done: Any) -> Any:
        return steps - 1 - done if backwards else done

    def slices_for(done: Any) -> list[tf.Tensor]:
        time = time_of(tf.minimum(done, steps - 1))
        return [tf.gather(each, time) for each in timed if each is not None]

    # Each step fetches the next one's slices. XLA would fuse a step's own into their readers, which halves their speed.
    def body(done: tf.Tensor, slices: Tensors, states: Tensors, stacks: Tensors) -> Any:
        remaining = iter(slices)
        after, results = step([None if each is None else next(remaining) for each in timed], states)
        shapes[:] = [each.shape for each in results]
        written = [stack.write(time_of(done), each) for stack, each in zip(stacks, results, strict=True)]
        return done + 1, slices_for(done + 1), list(after), written

    start = tf.constant(0), slices_for(0), list(first), [tf.TensorArray(tf.float32, steps) for _ in range(count)]
    *_, last, stacks = tf.while_loop(lambda done, *_: done < steps, body, start, maximum_iterations=steps)
    stacked = [stack.stack() for stack in stacks]
    for each, shape in zip(stacked, shapes, strict=True):
        each.set_shape([timed[0].shape[0], *shape])
    return last, stacked


def where_kept(kept: tf.Tensor | None, these: Tensors, those: Tensors) -> Tensors:
    """Return `these` in the rows that the mask keeps, and `those` in the others."""
    return these if kept is None else [tf.where(kept, this, that) for this, that in zip(these, those, strict=True)]


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


def _rows_times(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 2:
        return x @ kernel
    sizes = [size or tf.shape(x)[axis] for axis, size in enumerate(x.shape[:-1])]
    return tf.reshape(_rows(x) @ kernel, [*sizes, kernel.shape[1]])
