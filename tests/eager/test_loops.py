"""Loops in the styles of public tutorials give the numbers that they give without the patch."""

import keras
import pytest
import tensorflow as tf

from tests.eager.loops import LOOPS, descend, rows
from tests.eager.twins import same_with_the_patch

QUICK = ["classifier", "gradient_penalty_that_begins_late", "grad_cam"]
# Under a tape, these models can't run as traces.
EAGER_MODELS = {"style_transfer": "another of its results", "grad_cam": "another of its results", "maml": "twice"}


def check_loop(name, keras):
    rows = same_with_the_patch(LOOPS[name], keras)
    left = {model: row.reason for model, row in rows.items() if not row.traced}
    assert [name in EAGER_MODELS and EAGER_MODELS[name] in why for why in left.values()] == [True] * (
        name in EAGER_MODELS
    ), left


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in LOOPS]
)
def test_a_loop_gives_the_unpatched_numbers_from_traces(name):
    check_loop(name, keras)


@pytest.mark.slow
def test_the_gap_that_adam_makes_behind_a_normalisation_is_rounding():
    """A bias before a normalisation has a gradient of pure noise, which Adam scales up. In float64 the gap is gone."""

    def program(keras):
        hidden = [keras.layers.Conv2D(4, 3, dtype="float64"), keras.layers.BatchNormalization(dtype="float64")]
        model, optimizer = keras.Sequential(hidden, name="net"), keras.optimizers.Adam()
        x, y = rows(8, 6, 6, 1).astype("float64"), rows(8, 4, 4, 4).astype("float64")
        for _ in range(30):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
            descend(optimizer, tape, loss, model.trainable_variables)
        return model.get_weights()

    assert same_with_the_patch(program, keras, 1e-10)["net"].traced > 20
