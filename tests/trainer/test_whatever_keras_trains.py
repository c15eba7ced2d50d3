"""Programs that are unusual but sound, and what is said about those that aren't."""

import warnings
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain import SafeTrainer
from safetrain._private import editions
from safetrain.loop import room
from tests.zoo import FEATURES, assert_identical, classifier, data, linear

X, Y = data()


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 * tf.minimum(1.0, tf.cast(step + 1, "float32") / 4)


class Demanding(keras.optimizers.SGD):
    def __init__(self, needed):
        super().__init__(0.1 * needed)


OPTIMIZERS = {
    "schedule": lambda: keras.optimizers.Adam(WarmUp()),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adagrad(WarmUp())),
}


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), lambda: Demanding(1)], ids=[*OPTIMIZERS, "constructor"])
def test_a_large_model_trains_with_an_optimizer_that_has_no_config(make, monkeypatch):
    monkeypatch.setattr(room, "_WORTH_ESTIMATING", 0)
    losses = SafeTrainer(classifier(optimizer=make())).fit(X, Y, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_snapshot_from_before_such_an_optimizer_was_built(make):
    trainer = SafeTrainer(model := classifier(optimizer=make()), seed=0)
    assert not editions.optimizer(model.optimizer).unbuilt_twin().is_built
    start, ends = trainer.snapshot(), []
    for _ in range(2):
        trainer.restore(start)
        trainer.fit(X, Y, verbose=0)
        ends.append(model.get_weights())
    assert_identical(*ends)


def module_trainer():
    net = tf.Module()
    net.w = tf.Variable(tf.zeros(FEATURES))

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.linalg.matvec(x, net.w) - tf.cast(y, "float32")) ** 2)
        net.w.assign_sub(0.1 * tape.gradient(loss, net.w))
        return loss

    return SafeTrainer(net, train_step=train_step)


def test_model_checkpoint_saves_the_variables_of_a_module():
    trainer, save = module_trainer(), keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True)
    trainer.fit(X, Y, verbose=0, callbacks=[save])
    with h5py.File("last.weights.h5") as file:
        assert_identical([array[()] for array in file["vars"].values()], [trainer.model.w.numpy()])
    assert np.any(trainer.model.w)


def test_backup_and_restore_brings_back_the_variables_of_a_module():
    def fit(epochs, directory):
        backup = keras.callbacks.BackupAndRestore(directory, delete_checkpoint=False)
        (trainer := module_trainer()).fit(X, Y, epochs=epochs, shuffle=False, verbose=0, callbacks=[backup])
        return trainer.model.w.numpy()

    fit(1, "stopped")
    assert_identical(fit(3, "stopped"), fit(3, "whole"))


def test_a_whole_model_file_holds_them_too():
    (trainer := module_trainer()).fit(X, Y, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint("last.keras")])
    with h5py.File(zipfile.ZipFile("last.keras").open("model.weights.h5")) as file:
        assert_identical([array[()] for array in file["vars"].values()], [trainer.model.w.numpy()])


@pytest.mark.parametrize(
    ("make", "passed", "count"),
    [(lambda: SafeTrainer(linear()), {}, 1), (module_trainer, {}, 0), (module_trainer, {"shuffle": True}, 1)],
)
def test_the_shuffle_warning_points_at_the_user_and_spares_a_ported_loop(make, passed, count):
    batches = tf.data.Dataset.from_tensor_slices((X.astype("float32"), Y)).batch(16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make().fit(batches, verbose=0, **passed)
    assert [each.filename for each in caught if "shuffle" in str(each.message)] == [__file__] * count


@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch"])
@pytest.mark.parametrize("eagerly", [False, True])
def test_missing_targets_are_named(method, eagerly):
    with pytest.raises(ValueError, match=r"no targets.*Pass `y`"):
        getattr(SafeTrainer(linear(), run_eagerly=eagerly), method)(X)


def test_a_model_with_a_loss_of_its_own_needs_no_targets():
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1, activity_regularizer="l2")])
    model.compile("sgd")
    assert SafeTrainer(model).fit(X, verbose=0).history["loss"][0] > 0
