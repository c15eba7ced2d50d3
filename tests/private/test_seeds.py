import sys

import pytest
import tensorflow as tf

from safetrain._private import seeds


@pytest.mark.parametrize("seed", [None, 0, 7])
def test_the_global_seed_is_read_back(seed):
    tf.random.set_seed(seed)
    assert seeds.tensorflow_seed() == seed
    assert (seeds.of_eager_ops() is None) == (seed is None)


def test_the_state_of_that_generator_decides_the_next_eager_draw():
    def draw_after(state):
        tf.random.set_seed(7)
        seeds.of_eager_ops().setstate(state)
        return float(tf.random.uniform([]))

    tf.random.set_seed(7)
    first, state, second = (
        float(tf.random.uniform([])),
        seeds.of_eager_ops().getstate(),
        float(tf.random.uniform([])),
    )
    assert draw_after(state) == second != first


def test_op_determinism_is_read_back():
    assert not seeds.is_deterministic()
    tf.config.experimental.enable_op_determinism()
    try:
        assert seeds.is_deterministic()
    finally:
        sys.modules["tensorflow.python.framework.config"].disable_op_determinism()


def test_keras_2_is_not_imported_for_its_generator(monkeypatch):
    monkeypatch.delitem(sys.modules, "tf_keras.src.backend", raising=False)
    assert seeds.of_keras_2() is None and "tf_keras.src.backend" not in sys.modules
