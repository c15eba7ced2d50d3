"""A fit of Keras 2 that goes to its own loop keeps its checkpoints."""

import pytest
import tensorflow as tf
import tf_keras

import safetrain
from safetrain.errors import SafeTrainWarning
from tests.fallback.programs import X, Y, check_kill_and_resume, program, shuffled, untraceable
from tests.zoo import assert_close, assert_identical


def test_an_attempt_leaves_no_mark():
    expected = program(tf_keras, lambda: [shuffled()], dropout=0.0)
    with safetrain.patch(), untraceable():
        assert_identical(program(tf_keras, lambda: [shuffled()], dropout=0.0), expected)


def test_our_own_loop_reads_a_seeded_shuffle_in_the_same_orders():
    expected = program(tf_keras, lambda: [shuffled().shuffle(3)], dropout=0.0)
    with safetrain.patch():
        assert_close(program(tf_keras, lambda: [shuffled().shuffle(3)], dropout=0.0)[0][0], expected[0][0])


def test_under_a_strategy_it_resumes_to_the_result_of_plain_keras():
    scope = tf.distribute.OneDeviceStrategy("CPU:0").scope
    check_kill_and_resume(tf_keras, lambda: (X, Y), scope=scope, dropout=0.0, shuffle=False, built=False)


@pytest.mark.parametrize(("shuffle", "dropout", "words"), [(True, 0.0, "order"), (False, 0.5, "random ops")])
def test_what_cant_be_put_back_is_said(shuffle, dropout, words):
    with safetrain.patch(checkpoint_dir="run"), untraceable(), pytest.warns(SafeTrainWarning, match=words):
        program(tf_keras, lambda: (X, Y), dropout=dropout, shuffle=shuffle)
