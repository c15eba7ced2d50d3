"""Checkpoints, snapshots and step functions over Keras 2's objects."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from tf_keras import callbacks, layers, optimizers

import safetrain
from safetrain import Checkpoint, CheckpointError, SafeTrainer, StateBuffer
from tests.keras_2.zoo import Rows, X, Y, classifier, custom, seeded, tape_step
from tests.zoo import FEATURES, assert_close, assert_identical

OPTIMIZERS = {
    "newer": lambda: optimizers.Nadam(use_ema=True),
    "legacy": lambda: optimizers.legacy.Adagrad(0.1),
    "scaled": lambda: keras.mixed_precision.LossScaleOptimizer(optimizers.Adam(), dynamic_growth_steps=3),
}


class Crash(callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.__dict__["at"] = epoch

    def get_state(self):
        return {}

    def set_state(self, state):
        pass

    def on_epoch_end(self, epoch, logs):
        if epoch == self.at:
            raise ZeroDivisionError


def compiled(kind, **options):
    model = classifier(layers.Dropout(0.3), layers.BatchNormalization(), optimizer=OPTIMIZERS[kind]())
    return model, SafeTrainer(model, **options), {"x": X, "y": Y, "batch_size": 10, "validation_split": 0.2}


def on_a_sequence(kind, **options):
    return *compiled(kind, **options)[:2], {"x": Rows()}


def across_passes(kind, **options):
    return (
        (model := custom()),
        SafeTrainer(model, **options),
        {"x": X, "y": X[:, :1], "steps_per_epoch": 4, "batch_size": 10},
    )


def with_a_function(kind, **options):
    model, _, train_step = tape_step(OPTIMIZERS[kind]())
    return model, SafeTrainer(train_step=train_step, **options), {"x": X, "y": Y, "batch_size": 10}


@pytest.mark.parametrize(
    ("program", "kind"),
    [(compiled, "scaled"), (on_a_sequence, "legacy"), (across_passes, None), (with_a_function, "newer")],
)
def test_a_fit_resumes_bit_for_bit(program, kind):
    def fit(directory, crash_in=None):
        model, trainer, data = seeded(lambda: program(kind, checkpoint_dir=directory, checkpoint_every=3))
        slower = callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
        history = trainer.fit(**data, epochs=4, verbose=0, callbacks=[slower, Crash(crash_in)])
        return history.history, model.get_weights()

    with pytest.raises(ZeroDivisionError):
        fit("run", crash_in=2)
    assert_identical(fit("run"), fit("calm"))


def test_another_setting_or_other_weights_are_another_run():
    def fit(beta=0.9, shift=0):
        model = seeded(lambda: classifier(optimizer=optimizers.legacy.Adam(beta_1=beta)))
        model.layers[0].kernel.assign_add(shift * tf.ones((FEATURES, 8)))
        SafeTrainer(model, checkpoint_dir="run").fit(X, Y, 48, verbose=0)

    fit()
    with pytest.raises(CheckpointError, match="beta_1"):
        fit(beta=0.5)
    with pytest.raises(CheckpointError, match="other weights"):
        fit(shift=1)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_snapshot_from_before_the_first_step_repeats_the_fit(kind):
    model, trainer, _ = compiled(kind, seed=1)
    snapshot, results = pickle.loads(pickle.dumps(trainer.snapshot())), []
    for _ in range(2):
        results.append((trainer.fit(X, Y, 16, epochs=2, verbose=0).history, model.get_weights()))
        model.layers[2].trainable = False  # which reorders nothing
        trainer.restore(snapshot)
    assert_identical(*results)


@pytest.mark.parametrize("kind", ["newer", "legacy"])
def test_load_weights_gives_what_the_fit_ended_with(kind, capsys):
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.parts = [layers.BatchNormalization(), layers.BatchNormalization()]

        def call(self, x):
            return self.parts[1](self.parts[0](x))

    trained, fresh = (classifier(Block(), optimizer=OPTIMIZERS[kind]()) for _ in range(2))
    best = [callbacks.EarlyStopping("loss", min_delta=9, patience=1, restore_best_weights=True)] * (kind == "legacy")
    SafeTrainer(trained, checkpoint_dir="run").fit(X, Y, 16, epochs=3, verbose=0, callbacks=best)
    safetrain.load_weights(fresh, "run")
    assert_identical(fresh.get_weights(), trained.get_weights())
    assert int(fresh.optimizer.iterations) == int(trained.optimizer.iterations) > 0
    with pytest.raises(CheckpointError, match="can't be loaded"):
        safetrain.load_weights(classifier(), "run")


@pytest.mark.parametrize("kind", ["newer", "legacy"])
def test_a_loop_of_ones_own_resumes(kind):
    def loop(directory, steps):
        model, optimizer, train_step = seeded(lambda: tape_step(OPTIMIZERS[kind]()))
        checkpoint, step = Checkpoint(directory, [model, optimizer]), safetrain.step(train_step)
        for number in range(checkpoint.restore(), steps):
            step(X, Y)
            checkpoint.save(number + 1)
        return model.get_weights()

    loop("run", 2)
    assert_identical(loop("run", 4), loop("calm", 4))


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "tf.function"])
def test_a_range_resumes_dropout_and_builds_the_model(wrap):
    def loop(directory, stop):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.Dense(4), layers.Dropout(0.5, seed=1), layers.Dense(1)])
        optimizer = optimizers.Adam()

        @wrap
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(X, training=True) ** 2)
            optimizer.minimize(loss, model.trainable_variables, tape)

        for _ in Checkpoint(directory, [model, optimizer]).range(stop):
            step()
        return model.get_weights()

    loop("run", 2)
    assert_identical(loop("run", 4), loop("calm", 4))


def test_a_restored_fit_puts_back_weights_in_tensorflows_own_format_and_its_log():
    def script():
        saver = callbacks.ModelCheckpoint("out/best", "loss", save_best_only=True, save_weights_only=True)
        Path("out").mkdir()
        listed = [saver, callbacks.CSVLogger("out/log.csv")]
        SafeTrainer(seeded(classifier), checkpoint_dir="run").fit(X, Y, 48, epochs=2, verbose=0, callbacks=listed)
        return {path.name: path.read_bytes() for path in Path("out").iterdir()}

    files = script()
    shutil.rmtree("out")
    assert script() == files and len(files) == 4


def test_a_loops_checkpoint_from_0_1_0_opens():
    shutil.copytree(Path(__file__).parent / "format-1", "run")
    model = classifier(layers.BatchNormalization())
    assert Checkpoint("run", [model]).restore() == 7
    assert [weight.mean() for weight in model.get_weights()] == list(range(8))


def test_a_step_function_trains_as_a_tf_function_does_and_its_callbacks_save_it():
    (ours, _, train_step), (theirs, _, plain) = seeded(tape_step), seeded(tape_step)
    save = callbacks.ModelCheckpoint("saved", save_weights_only=True)
    history = SafeTrainer(train_step=train_step).fit(X, Y, 16, shuffle=False, verbose=0, callbacks=[save])
    for at, traced in zip(range(0, 48, 16), [tf.function(plain)] * 3):
        traced(X[at : at + 16].astype("float32"), Y[at : at + 16])
    assert_close(ours.get_weights(), theirs.get_weights())
    assert set(history.history) == {"loss", "accuracy"}
    reader = tf.train.load_checkpoint("saved")
    stored = [reader.get_tensor(name) for name in reader.get_variable_to_shape_map()]
    assert all(any(np.array_equal(weight, each) for each in stored) for weight in ours.get_weights())


def test_a_state_buffer_is_saved_with_its_model():
    class Delay(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.past = StateBuffer(FEATURES, length=2)

        def call(self, x):
            self.past.push(x[0])
            return x + self.past.read()[1]

    inputs, outer = keras.Input((FEATURES,)), StateBuffer((48, FEATURES), length=1)
    model = keras.Model(inputs, outer(Delay()(inputs)))
    SafeTrainer(model).predict(X, 48, verbose=0)
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras", custom_objects={"Delay": Delay})
    assert_close(loaded.layers[1].past.read()[0], X[0])
    assert_close((loaded.layers[2].read(), outer.read()), (X[None], X[None]))
