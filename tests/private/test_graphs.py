import pytest
import tensorflow as tf

from safetrain._private import graphs


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_draws_only_for_its_own_dropout(dropout):
    with tf.Graph().as_default():
        state, parameters = tf.zeros((1, 1, 1)), tf.zeros(16)
        outputs = tf.raw_ops.CudnnRNN(input=state, input_h=state, input_c=state, params=parameters, dropout=dropout)
    assert graphs.draws_statefully(outputs[0].op) == bool(dropout)
