"""The private names by which a traced call goes on a tape, and draws as eager mode does."""

import numpy as np
import pytest
import tensorflow as tf

from safetrain._private import kernels, tapes

X = tf.constant([1.0, 2.0])


def test_a_graph_runs_unseen_and_its_gradient_takes_what_it_has_saved():
    graph = tf.function(lambda x: tf.exp(x) * 2).get_concrete_function(X).graph
    backward = tapes.gradient_function(graph, graph.outputs, graph.inputs)
    forward = tapes.ExactFunction(graph, [*graph.outputs, *backward.graph.external_captures])
    with tf.GradientTape() as tape:
        tape.watch(X)
        y, *saved = forward([X])
    assert tape.gradient(y, X) is None
    np.testing.assert_array_equal(tapes.call_with(backward, [tf.ones(2)], saved), [y])


def test_an_op_of_our_own_gives_its_gradient():
    with tf.GradientTape() as tape:
        tape.watch(X)
        with tapes.paused():
            y = X * 5
        tapes.record_op([y], [X], lambda upstream: [upstream * 7])
    assert tape.gradient(y, X).numpy().tolist() == [7, 7]


def test_what_the_tapes_watch():
    weights = [tf.Variable(1.0, trainable=False), tf.Variable(1.0)]
    handles = [each.handle for each in weights]
    with tf.GradientTape():
        assert tapes.watched(handles) == ()
        tapes.note_accesses(weights)
        assert (tapes.watched(handles), tapes.may_be_differentiated_twice(handles)) == ((1,), False)
        with tf.GradientTape():
            tapes.note_accesses(weights)
            assert tapes.may_be_differentiated_twice(handles)
    with tf.autodiff.ForwardAccumulator(X, X):
        assert (tapes.have_tangents([X]), tapes.have_tangents(handles)) == (True, False)


def test_a_trace_can_be_left():
    def body():
        with tapes.eager_mode():
            return tf.executing_eagerly()

    assert tf.function(body)()


def test_a_check_of_numerics_looks_at_each_op():
    tf.debugging.enable_check_numerics()
    try:
        assert tapes.has_op_callbacks()
    finally:
        tf.debugging.disable_check_numerics()
    assert not tapes.has_op_callbacks()


@pytest.mark.parametrize(
    ("op", "draw"), list(zip(kernels.PLAIN_DRAWS, (tf.random.uniform, tf.random.normal, tf.random.truncated_normal)))
)
def test_a_plain_draw_is_that_of_tf_random(op, draw):
    tf.random.set_seed(3)
    expected = draw([4])
    tf.random.set_seed(3)
    np.testing.assert_array_equal(kernels.plain_draw(op, [4], tf.float32, *tf.compat.v1.get_seed(None)), expected)


def test_sizes_are_a_shape_while_tracing():
    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def body(x):
        return kernels.shape_from([tf.shape(x)[0], 5]).as_list() == [None, 5]

    assert body(tf.ones((2, 3)))
