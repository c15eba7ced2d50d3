"""A checkpoint is taken up only by a run that computes the same thing, on the same data, from the same start."""

import shutil
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import Adam, schedules

from safetrain import CheckpointError, SafeTrainer
from safetrain._private import models
from safetrain.errors import SafeTrainWarning
from safetrain.fingerprints import computation
from safetrain.resume import fit_identity
from tests.zoo import FEATURES, assert_identical, data, linear, reseed

X, Y = (each.astype("float32") for each in data(8))


class Scale(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.by = factor

    def call(self, x):
        return x * self.by


class Ramp(schedules.LearningRateSchedule):
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, step):
        return 0.01 * tf.cast(step, "float32") / self.steps


class Pinball(keras.Loss):
    def __init__(self, quantile):
        super().__init__()
        self.quantile = quantile

    def call(self, y, predicted):
        return keras.ops.maximum(self.quantile * (y - predicted), (self.quantile - 1) * (y - predicted))


class WarmUp(keras.callbacks.Callback):
    def __init__(self, peak):
        super().__init__()
        self.peak = peak

    def on_epoch_begin(self, epoch, logs=None):
        self.model.optimizer.learning_rate = self.peak


def fit(layer=None, optimizer="sgd", loss="mse", *, x=X, callbacks=(), eagerly=False, start=None, **more):
    model = keras.Sequential([keras.Input((FEATURES,)), layer or layers.Identity(), layers.Dense(1)])
    model.compile(optimizer, loss, **more)
    if start is not None:
        model.layers[-1].kernel.assign(np.full((FEATURES, 1), start))
    trainer = SafeTrainer(model, checkpoint_dir="run", run_eagerly=eagerly)
    trainer.fit(x, Y if x is X else None, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model.get_weights()


def recurrent(dropout):
    return keras.Sequential([layers.Reshape((1, -1)), layers.Bidirectional(layers.GRU(1, dropout=dropout))])


SETTINGS = {
    "weight_decay is None": (lambda v: {"optimizer": Adam(weight_decay=v)}, None, 0.1),
    r"values\[1\] is 0.1": (lambda v: {"optimizer": Adam(schedules.PiecewiseConstantDecay([1], [1.0, v]))}, 0.1, 0.2),
    "Ramp.steps` is 10": (lambda v: {"optimizer": Adam(Ramp(v))}, 10, 20),
    "loss_weights": (lambda v: {"loss_weights": [v]}, 1.0, 0.1),
    "quantile` is 0.1": (lambda v: {"loss": Pinball(v)}, 0.1, 0.9),
    "`v` is 1": (lambda v: {"loss": lambda y, p: v * (y - p) ** 2}, 1, 2),
    "dropout is 0.1": (lambda v: {"layer": recurrent(v)}, 0.1, 0.5),
    "by` is 2": (lambda v: {"layer": Scale(v)}, 2.0, 3.0),
    "peak` is 0.1": (lambda v: {"callbacks": [WarmUp(v)]}, 0.1, 0.2),
    "`v` is 0.5.*in LearningRateScheduler": (
        lambda v: {"callbacks": [keras.callbacks.LearningRateScheduler(lambda e: v)]},
        0.5,
        0.1,
    ),
}


@pytest.mark.parametrize("named", SETTINGS)
def test_a_setting_that_differs_is_named_without_any_trace(named):
    make, first, second = SETTINGS[named]
    weights = fit(**make(first), eagerly=True)
    with pytest.raises(CheckpointError, match=f'(?s){named}.*resume="anyway".*resume=False'):
        fit(**make(second), eagerly=True)
    assert_identical(fit(**make(first), eagerly=True), weights)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: tf.sin(x), lambda x: tf.cos(x)),
        (lambda x: x * 2, lambda x: x * 3),
        (lambda x: x * tf.constant([1.0, 2, 1, 1, 1]), lambda x: x * tf.constant([2.0, 1, 1, 1, 1])),
        (lambda x: 2 * x + 3 * x**2, lambda x: 3 * x + 2 * x**2),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: -x), lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: x)),
    ],
)
def test_code_that_computes_something_else_is_refused_and_the_log_is_kept(first, second):
    def run(function):
        layer = type("Own", (layers.Layer,), {"call": lambda _, x: function(x)})()
        return fit(layer, callbacks=[keras.callbacks.CSVLogger("log.csv")])

    weights, log = run(first), Path("log.csv").read_text()
    with pytest.raises(CheckpointError, match="`train_step` computes something else"):
        run(second)
    assert Path("log.csv").read_text() == log
    assert_identical(run(first), weights)


def test_a_graphs_checksum_ignores_names_dead_ops_and_the_order_of_a_sum():
    def digest(function):
        return computation.Computation(tf.function(function).get_concrete_function(tf.TensorSpec([2])).graph).of_all()

    weights = tf.constant([1.0, 2.0])
    plain = digest(lambda x: tf.sin(x) + x * weights + tf.cos(x))
    assert plain == digest(lambda x: (tf.tan(x), tf.cos(x, name="other") + tf.sin(x) + x * weights)[1])
    assert plain != digest(lambda x: tf.sin(x) - x * weights + tf.cos(x))


def test_under_another_release_settings_and_code_are_compared_in_place_of_graphs(monkeypatch):
    weights = fit(layers.Lambda(lambda x: x * 2))
    assert_identical(fit(layers.Lambda(lambda x: x * (3 - 1) if x is not None else 0)), weights)
    monkeypatch.setattr(fit_identity, "__version__", "99")
    assert_identical(fit(layers.Lambda(lambda rows: rows * 2)), weights)
    with pytest.raises(CheckpointError, match="code in `function` is different"):
        fit(layers.Lambda(lambda x: x * 3))
    with pytest.raises(CheckpointError, match="is Lambda"):
        fit(layers.ReLU())


def write_fold(folder, shift):
    Path(folder).mkdir()
    for name in "ab":
        np.savetxt(f"{folder}/{name}.csv", np.c_[X + shift, Y], delimiter=",", fmt="%.3f")


def parse(line):
    *features, label = tf.io.decode_csv(line, [0.0] * (FEATURES + 1))
    return tf.stack(features), label


class Files(keras.utils.PyDataset):
    def __init__(self, folder):
        super().__init__()
        self.paths = [f"{folder}/a.csv", f"{folder}/b.csv"]
        np.random.shuffle(self.paths)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        rows = np.loadtxt(self.paths[index], delimiter=",", dtype="float32")
        return rows[:, :-1], rows[:, -1]


class Held(keras.utils.PyDataset):
    def __init__(self, folder):
        super().__init__()
        self.rows = np.random.permutation(np.loadtxt(f"{folder}/a.csv", delimiter=",", dtype="float32"))

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.rows[:, :-1], self.rows[:, -1]


def joined_in_a_map(folder):
    names = tf.data.Dataset.from_tensor_slices(["a.csv"])
    return names.flat_map(lambda name: tf.data.TextLineDataset(f"{folder}/" + name)).map(parse).batch(4)


@pytest.mark.parametrize(
    "read",
    [
        lambda folder: tf.data.TextLineDataset([f"{folder}/a.csv"]).map(parse).batch(4),
        lambda folder: (
            tf.data.Dataset.list_files(f"{folder}/*", seed=1).flat_map(tf.data.TextLineDataset).map(parse).batch(4)
        ),
        joined_in_a_map,
        Files,
        Held,
    ],
    ids=["reader", "list_files", "joined", "PyDataset of files", "PyDataset of arrays"],
)
def test_files_that_share_a_name_are_told_apart_and_files_that_moved_are_not(read):
    write_fold("first", 0)
    write_fold("second", 1)
    weights = fit(x=read("first"))
    with pytest.raises(CheckpointError, match="its data"):
        fit(x=read("second"))
    shutil.move("first", "moved")
    assert_identical(fit(x=read("moved")), weights)


def test_a_pipeline_that_maps_otherwise_is_refused_and_one_that_is_only_tuned_is_not():
    def pipeline(scale, **tuning):
        return tf.data.Dataset.from_tensor_slices((X, Y)).map(lambda x, y: (x / scale, y), **tuning).batch(4)

    weights = fit(x=pipeline(255))
    with pytest.raises(CheckpointError, match="data pipeline is different"):
        fit(x=pipeline(127.5))
    assert_identical(fit(x=pipeline(255, num_parallel_calls=2).cache().prefetch(1)), weights)


def test_other_loaded_weights_are_another_start_and_other_random_ones_are_not():
    weights = fit(start=1.0)
    assert models.global_seed() == 0
    for start in (2.0, None):
        with pytest.raises(CheckpointError, match=r"started from other weights.*kernel"):
            fit(start=start)
    assert_identical(fit(start=1.0), weights)

    shutil.rmtree("run")
    assert_identical(fit(), fit())


def test_another_bias_or_another_global_seed_is_another_start():
    def program(bias):
        tf.random.set_seed(None)
        (model := linear()).layers[0].bias.assign([bias])
        SafeTrainer(model, checkpoint_dir="biased").fit(X, Y, verbose=0)

    fit()
    keras.utils.set_random_seed(5)
    with pytest.raises(CheckpointError, match="global seed is 0, and this run's is 5"):
        fit()
    program(np.log(0.3))
    with pytest.raises(CheckpointError, match=r"other weights.*bias"):
        program(np.log(0.4))


def test_a_later_fit_is_trained_again_once_the_earlier_one_has_moved_on():
    def program(epochs, directory="run"):
        reseed()
        trainer = SafeTrainer(model := linear(), checkpoint_dir=directory)
        trainer.fit(X, Y, epochs=epochs, verbose=0)
        trainer.fit(X, Y, verbose=0)
        return model.get_weights()

    program(1)
    assert_identical([program(3), program(3)], [program(3, None)] * 2)
    assert {path.name.split("-")[1] for path in Path("run").glob("*.npz")} == {"fit1", "fit2", "fit3"}


def test_a_model_of_many_kinds_of_layer_resumes_without_a_seed_or_a_word():
    def program(epochs):
        tf.random.set_seed(None)
        np.random.seed()
        (normalize := layers.Normalization()).adapt(np.random.permutation(X))
        inputs = keras.Input((FEATURES,))
        x = layers.Reshape((FEATURES, 1))(normalize(inputs))
        x = layers.BatchNormalization()(layers.Conv1D(2, 2, kernel_regularizer="l2")(layers.GaussianNoise(0.1)(x)))
        x = layers.LSTM(2, dropout=0.1)(layers.MultiHeadAttention(1, 2, dropout=0.1)(x, x) + x)
        model = keras.Model(inputs, layers.Dense(1)(x))
        model.compile(keras.optimizers.AdamW(schedules.CosineDecay(0.1, 9)), keras.losses.Huber(), metrics=["mae"])
        SafeTrainer(model, checkpoint_dir="run").fit(X, Y, epochs=epochs, validation_split=0.5, verbose=0)
        return int(model.optimizer.iterations)

    with warnings.catch_warnings():
        warnings.simplefilter("error", SafeTrainWarning)
        assert [program(1), program(2)] == [1, 2]
