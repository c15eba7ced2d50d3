"""The spelled-out generator gives TensorFlow's bits."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer
from safetrain.tracing import philox, xla_guards
from tests.zoo import assert_close, classifier, data, twins


@pytest.mark.parametrize("counter", [[0, 7], [2**32 - 2, 2**63], [2**64 - 2, 2**32 - 1]])
def test_the_bits_are_tensorflows_across_each_carry(counter):
    key, counter = tf.constant([0xFEDCBA9876543210], tf.uint64), tf.constant(np.array(counter, "uint64"))
    theirs = tf.raw_ops.StatelessRandomUniformFullIntV2(shape=[37], key=key, counter=counter, alg=1, dtype=tf.uint32)
    np.testing.assert_array_equal(tf.function(philox.bits, jit_compile=True)(37, key, counter), theirs)


def test_a_large_dropout_under_xla_draws_keras_masks(monkeypatch):
    counts, bits = [], philox.bits
    monkeypatch.setattr(philox, "bits", lambda count, *rest: counts.append(count) or bits(count, *rest))
    monkeypatch.setattr(xla_guards, "_LEAST_DRAWS_TO_SPELL_OUT", 1)
    ours, theirs = twins(lambda: classifier(layers.Dropout(0.5)))
    for owner in (SafeTrainer(ours, jit=True), theirs):
        owner.fit(*data(), batch_size=11, shuffle=False, verbose=0)
    assert counts
    assert_close(ours.get_weights(), theirs.get_weights())
