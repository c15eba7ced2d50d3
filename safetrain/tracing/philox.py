"""The random bits of TensorFlow's Philox generator, spelled as elementwise ops.

XLA's own form gives the same bits, but on a CPU takes ten times as long as the graph. This one fuses with its reader.
"""

import tensorflow as tf

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def bits(count: int, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """Return `count` uint32s. Each counter value gives four, and each element works out all four to pick its own."""
    index = tf.range(count)
    a, b, c, d = words(tf.bitwise.right_shift(index, 2), key, counter)
    place = tf.bitwise.bitwise_and(index, 3)
    return tf.cast(tf.where(place < 2, tf.where(place < 1, a, b), tf.where(place < 3, c, d)), tf.uint32)


def words(offsets: tf.Tensor, key: tf.Tensor, counter: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Return the four 32-bit words of the counter at each of these offsets, as uint64s."""
    word, mask = tf.constant(32, tf.uint64), tf.constant(0xFFFFFFFF, tf.uint64)

    def low(x: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.BitwiseAnd(x=x, y=mask)

    def high(x: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.RightShift(x=x, y=word)

    def mixed(product: tf.Tensor, other: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.BitwiseXor(x=tf.raw_ops.BitwiseXor(x=high(product), y=other), y=key)

    first = counter[0] + tf.cast(offsets, tf.uint64)
    second = counter[1] + tf.cast(first < counter[0], tf.uint64)
    a, b, c, d = low(first), high(first), low(second), high(second)
    split = low(key[0]), high(key[0])
    for turn in range(_ROUNDS):
        keys = [low(half + turn * step) for half, step in zip(split, _KEY_STEPS, strict=True)]
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = mixed(right, b, keys[0]), low(right), mixed(left, d, keys[1]), low(left)
    return a, b, c, d
