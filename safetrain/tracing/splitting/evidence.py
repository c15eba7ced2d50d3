"""Whether a split step really gives what the whole batch gives, tried on a few made-up rows."""

import math

import numpy as np
import tensorflow as tf

from safetrain.tracing.devices import Device
from safetrain.tracing.splitting.assembly import Assembly
from safetrain.tracing.splitting.division import Division

_MOST_ELEMENTS_TO_VARY = 1 << 16
# A gradient that should be zero is all rounding, so each is also measured against this share of the largest.
_SHARE_OF_THE_LARGEST = 1e-2


def disagreement(division: Division) -> str | None:
    """Return why the parts can't be trusted, as the end of a sentence. No variable changes."""
    rows, results = division.rows, division.results
    count = 3 * rows.unit - 1  # 2 or 5

    def compare(*batch: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        assembly = Assembly(division, batch)
        assembly.begin_trial(count, _varied)
        sizes = tf.constant([count, (count + 1) // 2])  # one part, and then two
        both = tf.map_fn(
            assembly.results,
            sizes,
            fn_output_signature=[each.dtype for each in results],
            parallel_iterations=1,
            infer_shape=False,
        )
        return [_sizes(pair[0], pair[1]) for pair in both]

    if not results:
        return None
    gaps, sizes = np.array(rows.try_out(compare, [rows.made_up(count)])[0]).T
    if not np.isfinite([gaps, sizes]).all():
        return "it gives NaN or infinite values on made-up rows, so nothing shows that its rows are independent"
    is_gradient = np.array([each.op in division.backward for each in results])
    floor = _SHARE_OF_THE_LARGEST * is_gradient * sizes[is_gradient].max(initial=0) + 1e-6
    is_half = any(each.dtype in (tf.float16, tf.bfloat16) for op in division.in_loop for each in op.outputs)
    # A GPU multiplies float32 with fewer digits.
    tolerance = 5e-2 if is_half else 1e-2 if Device.current().is_gpu else 3e-4
    if (gaps > tolerance * (sizes + floor)).any():
        return "its rows depend on each other: a few rows gave another result in parts than together"
    return None


def _varied(value: tf.Tensor) -> tf.Tensor:
    """Return a variable's value for the trial. One that is still zero would hide whatever it multiplies."""
    if not value.dtype.is_floating or (value.shape.num_elements() or math.inf) > _MOST_ELEMENTS_TO_VARY:
        return value
    if value.shape.rank == 0:  # a loss scale may overflow on so few rows
        return tf.constant(0.9, value.dtype)
    noise = np.random.default_rng(0).uniform(0.01, 0.1, value.shape)
    return tf.where(tf.reduce_all(value == 0), tf.constant(noise, value.dtype), value)


def _sizes(whole: tf.Tensor, split: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the norms of the difference and of the whole. Whole numbers, such as an argmax, may differ at a tie."""
    if not whole.dtype.is_floating:
        return tf.zeros([]), tf.zeros([])
    whole, split = (tf.reshape(tf.cast(each, tf.float32), [-1]) for each in (whole, split))
    return tf.norm(whole - split), tf.norm(whole)
