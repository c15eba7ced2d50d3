import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain import StateBuffer


@settings(max_examples=20)
@given(st.integers(1, 4), st.lists(st.integers(-9, 9), max_size=7))
def test_it_holds_the_last_values_newest_first(length, values):
    buffer, expected = StateBuffer((2,), length=length, dtype="int64"), collections.deque([[0, 0]] * length, length)
    for value in values:
        buffer.push([value, -value])
        expected.appendleft([value, -value])
    assert buffer.read().numpy().tolist() == list(expected)
    buffer.reset()
    assert not buffer.read().numpy().any()


@pytest.mark.parametrize("jit", [False, True])
def test_it_is_updated_in_a_range_loop_under_a_tape_and_passes_no_gradient(jit):
    buffer, weight = StateBuffer((), length=2), tf.Variable(2.0)

    @tf.function(jit_compile=jit)
    def walk():
        with tf.GradientTape() as tape:
            output = 0.0
            for _ in tf.range(3):
                output = weight * (1 + buffer.read()[0])
                buffer.push(output)
        return tape.gradient(output, weight)

    assert float(walk()) == 7
    assert buffer.read().numpy().tolist() == [14, 6]


def test_it_is_saved_and_loaded_with_its_model():
    inputs = keras.Input((2,), batch_size=1)
    model = keras.Model(inputs, StateBuffer((1, 2), length=3, name="past")(inputs))
    model(np.array([[1.0, 2.0]]))
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    assert loaded(np.array([[3.0, 4.0]])).numpy().tolist() == [[[3, 4]], [[1, 2]], [[0, 0]]]
    assert not loaded.trainable_weights


def test_a_value_of_the_wrong_shape_is_refused_and_never_broadcast():
    buffer = StateBuffer((1, 3), length=2)
    for value in (1.0, tf.ones(3), tf.ones((2, 3))):
        with pytest.raises(ValueError, match=r"shape \(1, 3\).*Reshape"):
            buffer.push(value)
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(buffer.push, input_signature=[tf.TensorSpec([None, 3])])(tf.ones((2, 3)))
    assert not buffer.read().numpy().any()
    with pytest.raises(ValueError, match="length"):
        StateBuffer(3, length=0)
