"""Models of one architecture share an XLA program, and models that differ in anything don't."""

import gc
import weakref

import keras
import numpy as np
import pytest

from safetrain import SafeTrainer
from safetrain.tracing import shared_programs
from tests.zoo import assert_close, classifier, data, twins

X, Y = data(16)


def programs_after(*models, x=X, **options):
    for model in models:
        SafeTrainer(model, jit=True, **options).fit(x, Y, batch_size=8, shuffle=False, verbose=0)
    return len(shared_programs._programs)


def test_a_later_model_trains_its_own_weights_on_the_first_ones_program():
    first = classifier(keras.layers.BatchNormalization())
    count, before = programs_after(first), first.get_weights()
    ours, theirs = twins(lambda: classifier(keras.layers.BatchNormalization(), optimizer=keras.optimizers.Adam(0.05)))
    assert programs_after(ours) == count > 0
    theirs.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert_close(first.get_weights(), before, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda other: classifier(keras.layers.Rescaling(1 + other * 1e-6)),
        lambda other: classifier(keras.layers.Lambda(lambda x: x + np.eye(x.shape[1], dtype="float32")[int(other)])),
        lambda other: classifier(keras.layers.Activation("tanh" if other else "sigmoid")),
        lambda other: classifier(optimizer=keras.optimizers.Adam(beta_1=0.8 if other else 0.9)),
    ],
    ids=["a number", "an array", "an op", "a setting"],
)
def test_models_that_differ_get_a_program_each(make):
    assert 2 * programs_after(make(False)) == programs_after(make(True))


def test_a_program_keeps_no_models_weights():
    programs_after(model := classifier())
    weights = [weakref.ref(each.value.handle) for each in model.weights]
    del model
    for _ in range(3):
        gc.collect()
    assert shared_programs._programs and not any(each() is not None for each in weights)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::safetrain.errors.SafeTrainWarning")
def test_the_cap_on_shapes_holds_across_fits():
    def trial(length):
        model = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return programs_after(model, x=np.ones((16, length, 1)))

    counts = list(map(trial, range(2, 14)))
    assert counts[0] < counts[-3] == counts[-1]
