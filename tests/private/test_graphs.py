import pytest
import tensorflow as tf

from safetrain._private import graphs


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_draws_only_for_its_own_dropout(dropout):
    with tf.Graph().as_default():
        state, parameters = tf.zeros((1, 1, 1)), tf.zeros(16)
        outputs = tf.raw_ops.CudnnRNN(input=state, input_h=state, input_c=state, params=parameters, dropout=dropout)
    assert graphs.draws_statefully(outputs[0].op) == bool(dropout)


def test_a_library_that_asks_hears_that_autograph_is_on():
    def larger(x):
        if x > 0:
            return x
        return -x

    def as_keras_2_calls_a_layer(x):
        autograph = tf.__internal__.autograph
        return autograph.tf_convert(larger, autograph.control_status_ctx())(x)

    def with_autograph_on(x):
        with graphs.autograph_enabled():
            return as_keras_2_calls_a_layer(x)

    assert tf.function(with_autograph_on, autograph=False)(tf.constant(-2)) == 2
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(as_keras_2_calls_a_layer, autograph=False)(tf.constant(-2))


def test_ancestors_are_what_an_op_reads_through_the_inputs_that_are_followed():
    with tf.Graph().as_default():
        left, right = tf.constant(1.0), tf.constant(2.0)
        negated = -right
        total = left + negated
        tf.square(total)
    assert graphs.ancestors([total.op]) == {total.op, left.op, negated.op, right.op}
    assert graphs.ancestors([total.op], lambda _, tensor: tensor is not negated) == {total.op, left.op}
