"""The private names by which a checkpoint looks into graphs, pipelines and Keras 2's random layers."""

import numpy as np
import tensorflow as tf
import tf_keras

from safetrain._private import datasets, graphs, legacy_generators


def test_a_variables_handle_is_told_from_a_tables():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
    assert list(map(graphs.is_a_variables_handle, [tf.Variable(1.0).handle, table.resource_handle])) == [True, False]


def test_the_users_function_is_found_behind_each_op_that_calls_python():
    def own(*_):
        yield 1

    pipelines = [
        tf.data.Dataset.from_generator(own, output_signature=tf.TensorSpec([], "int32")),
        tf.data.Dataset.range(1).map(lambda at: tf.py_function(own, [at], "int32")),
        tf.data.Dataset.range(1).map(lambda at: tf.numpy_function(own, [at], "int32")),
    ]
    for pipeline in pipelines:
        assert own in graphs.python_functions(datasets.functions(pipeline)[0].graph, lambda each: each is own)


def test_a_stages_data_and_settings_leave_out_its_tuning():
    rows = tf.data.Dataset.from_tensor_slices(np.arange(3))
    assert [each.numpy().tolist() for each in datasets.given_tensors(rows)] == [[0, 1, 2]]
    assert set(datasets.settings(rows.batch(2, num_parallel_calls=2))) == {"_batch_size", "_drop_remainder"}


def test_keras_2s_dropout_gets_a_state_that_repeats_its_draws():
    layer, ones = tf_keras.layers.Dropout(0.5), tf.ones(64)
    (state,) = legacy_generators.of([layer])
    before, first, second = state.numpy(), layer(ones, training=True), layer(ones, training=True)
    state.assign(before)
    assert np.array_equal(layer(ones, training=True), first) and not np.array_equal(first, second)
