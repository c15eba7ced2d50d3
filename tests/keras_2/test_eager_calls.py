"""Eager calls of Keras 2's models and optimizers run as traces, and give the unpatched numbers."""

import pytest
import tf_keras

from tests.eager import test_differences as differences
from tests.eager.loops import LOOPS, dense
from tests.eager.test_loops import check_loop
from tests.eager.twins import same_with_the_patch


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_the_unpatched_numbers_from_traces(name):
    check_loop(name, tf_keras)


@pytest.mark.parametrize("name", ["counts", "keeps an activation", "draws under its own seed", "branches on a value"])
def test_a_call_that_does_more_than_run_ops_stays_eager(name):
    differences.check_stays_eager(name, tf_keras)


@pytest.mark.parametrize("name", differences.CHANGES)
def test_a_change_takes_effect_at_once(name):
    differences.check_change(name, tf_keras)


def test_a_dropout_with_a_seed_keeps_its_masks():
    def program(keras):
        model = keras.Sequential([keras.layers.Dropout(0.5, seed=3)])
        return [model(differences.X, training=True) for _ in range(9)]

    same_with_the_patch(program, tf_keras, 0)


@pytest.mark.parametrize("kind", ["Adam", "SGD", "RMSprop"])
def test_an_old_optimizer_follows_its_settings(kind):
    def program(keras):
        model, optimizer, counts = dense(keras, 3, 2), getattr(keras.optimizers.legacy, kind)(0.1), []
        for step in range(21):
            if step in (7, 14):
                setattr(optimizer, *(("learning_rate", 0.01) if step == 7 else ("clipvalue", 0.1)))
            pairs = zip(differences.gradients_of(model)[1], model.trainable_variables)
            counts.append(optimizer.apply_gradients(pairs).numpy())
        return model.get_weights(), counts

    assert same_with_the_patch(program, tf_keras)[kind].traced > 8


def test_an_optimizer_that_counts_in_python_stays_eager():
    def program(keras):
        model, optimizer = dense(keras, 3, 2), keras.optimizers.Nadam(0.1)
        for _ in range(9):
            optimizer.apply_gradients(zip(differences.gradients_of(model)[1], model.trainable_variables))
        return model.get_weights()

    assert same_with_the_patch(program, tf_keras, 0)["Nadam"].traced == 0
