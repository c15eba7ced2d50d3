"""A keras-hub Task preprocesses in its own `fit`, `evaluate` and `predict`."""

import keras
import keras_hub
import numpy as np
import pytest

from safetrain import SafeTrainer
from tests.zoo import assert_close, no_keras_loop, twins

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")

LABELS = np.arange(40) % 2
IMAGES = np.random.default_rng(0).uniform(0, 200, (40, 12, 12, 3)).astype("float32") + 50 * LABELS[:, None, None, None]


def tiny_vit():
    backbone = keras_hub.models.ViTBackbone((8, 8, 3), 4, num_layers=1, num_heads=2, hidden_dim=8, mlp_dim=8)
    converter = keras_hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = keras_hub.models.ViTImageClassifierPreprocessor(image_converter=converter)
    task = keras_hub.models.ViTImageClassifier(backbone, num_classes=2, preprocessor=preprocessor)
    task.compile(keras.optimizers.SGD(0.05), metrics=["accuracy"])
    return task


@pytest.mark.parametrize("held_out", [{"validation_data": (IMAGES, LABELS)}, {"validation_split": 0.2}])
def test_a_task_reaches_the_weights_and_predictions_of_its_own_fit(held_out):
    theirs, ours = twins(tiny_vit)
    trainer, results = SafeTrainer(ours), []
    for each in (trainer, theirs):
        history = each.fit(IMAGES, LABELS, batch_size=8, epochs=3, verbose=0, **held_out).history
        on_batch = each.train_on_batch(IMAGES[:8], LABELS[:8])
        results.append([history, on_batch, each.evaluate(IMAGES, LABELS, verbose=0), each.predict(IMAGES, verbose=0)])
    assert_close(*results)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert trainer.plan
    assert no_keras_loop(ours)


def test_a_task_resumes_exactly():
    def fit(directory, epochs):
        keras.utils.set_random_seed(0)
        trainer = SafeTrainer(task := tiny_vit(), checkpoint_dir=directory)
        trainer.fit(IMAGES, LABELS, batch_size=8, epochs=epochs, validation_data=(IMAGES, LABELS), verbose=0)
        return task.get_weights()

    fit("stopped", 1)
    assert_close(fit("stopped", 2), fit("whole", 2), tolerance=0)
