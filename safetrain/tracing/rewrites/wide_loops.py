"""A recurrent layer's loops with all products inside, for inference or for a batch that makes each product large.

In those cases memory traffic takes the time, so the forward loop keeps only the states, and the backward loop
recomputes the rest. `weights` are the kernel, the bias, the recurrent kernel and the recurrent bias.
"""

from typing import Any

import tensorflow as tf

from safetrain.tracing.rewrites.cells import Simple
from safetrain.tracing.rewrites.context import Tensors
from safetrain.tracing.rewrites.time_loops import product, scan, where_kept


def forward(settings: tuple[Simple, int], x: tf.Tensor, keep: Any, drop_input: Any, drop: Any, *rest: Any) -> Any:
    """Return the last states, and those before each step.

    Args:
        settings: The cell, and how many of its states are wanted for each step.
        rest: The weights, and then the first states.
    """
    (cell, wanted), weights, first = settings, rest[:4], rest[4:]

    def step(slices: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        now, kept = slices
        after = _step(cell, now, drop_input, drop, weights, states)
        return where_kept(kept, after, states), states[:wanted]

    return scan(step, [x, keep], first, wanted, backwards=False)


def backward(cell: Simple, x: tf.Tensor, keep: Any, drop_input: Any, drop: Any, d_outputs: Any, *rest: Any) -> Any:
    """Return the gradients of `x`, the weights and the first states.

    Args:
        rest: The weights, the states before each step, and the gradients of the last states.
    """
    count = (len(rest) - 4) // 2
    weights, previous, d_last = rest[:4], rest[4:-count], rest[-count:]

    def step(slices: Tensors, carried: Tensors) -> tuple[Tensors, Tensors]:
        d_states, totals = list(carried[:count]), carried[count:]
        now, *states, kept, d_output = slices
        if d_output is not None:
            d_states[0] += d_output
        own = [None if each is None else tf.identity(each) for each in weights]  # tf.gradients stops at the loop's edge
        after = where_kept(kept, _step(cell, now, drop_input, drop, own, states), states)
        d_now, *found = tf.gradients(after, [now, *states, *(each for each in own if each is not None)], d_states)
        return [*found[:count], *map(tf.add, totals, found[count:])], [d_now]

    zeros = [tf.zeros_like(each) for each in weights if each is not None]
    carried, (d_x,) = scan(step, [x, *previous, keep, d_outputs], [*d_last, *zeros], 1, backwards=True)
    totals = iter(carried[count:])
    return d_x, [None if each is None else next(totals) for each in weights], carried[:count]


def _step(cell: Simple, x: tf.Tensor, drop_input: Any, drop: Any, weights: Tensors, states: Tensors) -> Tensors:
    kernel, bias, recurrent_kernel, recurrent_bias = weights
    sums = cell.sums(product(x, drop_input, kernel, bias), product(states[0], drop, recurrent_kernel, recurrent_bias))
    return cell.advance(sums, states)
