"""Given the same batches, SafeTrainer learns what model.fit learns: one table of models × inputs × plans."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer, safe_dataset
from tests.zoo import CLASSES, FEATURES, ROWS, assert_close, classifier, data

X, Y = data()
X32 = X.astype("float32")
TOKENS = np.random.default_rng(1).integers(1, 20, (ROWS, 6))
WEIGHTS = np.random.default_rng(2).random(ROWS)
SPARSE_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def keras_mended(version, fault):
    """Python 3.10 gets no Keras after 3.12, and a fault in the peer leaves nothing to compare with."""
    installed = tuple(map(int, keras.__version__.split(".")[:2]))
    return pytest.mark.skipif(installed < version, reason=f"this Keras {fault}")


def compiled(model, optimizer="adam", loss=SPARSE_LOSS, **others):
    model.compile(optimizer, loss, **others)
    return model


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [layers.Dense(8, "tanh", kernel_regularizer="l2"), layers.Dense(CLASSES)]

    def call(self, x):
        assert x.shape[0] is not None or not STATIC_BATCHES
        return self.stack[1](self.stack[0](x))


class OwnStep(Unbuilt):
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"last_loss": loss, "nested": {"doubled": 2 * loss}}


class OwnLoss(Unbuilt):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(y_pred**2)


STATIC_BATCHES = False


def two_by_two():
    inputs = {"numbers": keras.Input((FEATURES,), name="numbers"), "ids": keras.Input((6,), dtype="int32", name="ids")}
    embedded = layers.GlobalAveragePooling1D()(layers.Embedding(20, 4)(inputs["ids"]))
    both = layers.Concatenate()([inputs["numbers"], embedded])
    model = keras.Model(inputs, [layers.Dense(CLASSES, name="kind")(both), layers.Dense(1, name="size")(both)])
    return compiled(model, loss=[SPARSE_LOSS, "mse"], metrics=[["accuracy"], ["mae"]])


def sequence(*middle):
    return compiled(keras.Sequential([keras.Input((None,), dtype="int32"), *middle, layers.Dense(CLASSES)]))


def mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return classifier(optimizer="sgd")
    finally:
        keras.config.set_dtype_policy("float32")


class RaggedMean(keras.Model):
    def __init__(self):
        super().__init__()
        self.out = layers.Dense(CLASSES)

    def call(self, x):
        return self.out(tf.reduce_sum(x, axis=1)[:, None])


def text():
    lookup = layers.StringLookup(vocabulary=["a", "b", "c"], output_mode="one_hot")
    return compiled(keras.Sequential([keras.Input((1,), dtype="string"), lookup, layers.Dense(CLASSES)]))


MODELS = {
    "plain": classifier,
    "dropout and batch norm": lambda: classifier(layers.BatchNormalization(), layers.Dropout(0.3), optimizer="sgd"),
    "gaussian noise": lambda: classifier(layers.GaussianNoise(0.1)),
    "unbuilt": lambda: compiled(Unbuilt()),
    "own train_step": lambda: compiled(OwnStep()),
    "own compute_loss": lambda: compiled(OwnLoss()),
    "two by two": two_by_two,
    "lstm": lambda: sequence(layers.Embedding(20, 4), layers.LSTM(4, dropout=0.2)),
    "conv": lambda: sequence(layers.Embedding(20, 4), layers.Conv1D(4, 3), layers.GlobalMaxPooling1D()),
    "mixed precision": mixed_precision,
    "accumulation": lambda: classifier(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=4)),
    "ema": lambda: classifier(optimizer=keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)),
    "jit_compile": lambda: classifier(layers.Dropout(0.3), jit_compile=True),
    "run_eagerly": lambda: classifier(run_eagerly=True),
    "4 an execution": lambda: classifier(steps_per_execution=4),
    "sparse": lambda: compiled(keras.Sequential([keras.Input((FEATURES,), sparse=True), layers.Dense(CLASSES)])),
    "ragged": lambda: compiled(RaggedMean()),
    "text": text,
}


class Pages(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X32[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]


def batches(x=X32):
    return tf.data.Dataset.from_tensor_slices((x, Y)).batch(8)


def generator(of):
    while True:
        yield from of


INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "validation_split": 0.25},
    "tokens": lambda: {"x": TOKENS, "y": Y},
    "nests": lambda: {
        "x": {"numbers": X[:40], "ids": TOKENS[:40]},
        "y": [Y[:40], X[:40, :1]],
        "sample_weight": WEIGHTS[:40],
    },
    "class weights": lambda: {"x": X, "y": Y, "class_weight": {0: 3.0, 2: 0.5}, "validation_data": (X, Y, WEIGHTS)},
    "data frame": lambda: {"x": pd.DataFrame(X).astype({0: "float32"}), "y": pd.Series(Y), "validation_split": 0.25},
    "tensors": lambda: {"x": tf.constant(X), "y": tf.constant(Y), "steps_per_epoch": 4, "epochs": 3},
    "scipy": lambda: {"x": scipy.sparse.coo_matrix(X * (X > 0)), "y": Y, "validation_split": 0.25},
    "sparse tensor": lambda: {"x": tf.sparse.from_dense(X32 * (X > 0)), "y": Y},
    "ragged tensor": lambda: {"x": tf.RaggedTensor.from_tensor(X, lengths=Y + 1), "y": Y},
    "strings": lambda: {"x": np.array(["a", "b", "z"], object)[Y], "y": Y},
    "dataset": lambda: {"x": batches(), "validation_data": batches(), "validation_steps": 2, "class_weight": {1: 2.0}},
    "dataset of unknown length": lambda: {"x": batches().filter(lambda *_: True), "validation_freq": [2]},
    "repeated dataset": lambda: {"x": batches().repeat(), "steps_per_epoch": 5},
    "safe_dataset": lambda: {"x": safe_dataset(X, Y, batch_size=8)},
    "PyDataset": lambda: {"x": Pages(), "validation_data": Pages(), "class_weight": {1: 2.0}},
    "PyDataset on threads": lambda: {"x": Pages(workers=2)},
    "generator": lambda: {"x": generator([Pages()[i] for i in range(6)]), "steps_per_epoch": 4},
    "varying lengths": lambda: {"x": generator([(TOKENS[:8, :n], Y[:8]) for n in (3, 4, 5, 6)]), "steps_per_epoch": 5},
}

PLANS = {"graph": {"jit": False}, "xla": {"jit": True}, "auto": {}, "eager": {"run_eagerly": True}}

# model, input, plan, and the mode that the plan must come to
TABLE = [
    ("plain", "arrays", "graph", "graph"),
    ("plain", "arrays", "auto", "xla"),
    ("plain", "arrays", "eager", "eager"),
    ("plain", "class weights", "xla", "xla"),
    ("plain", "data frame", "graph", "graph"),
    ("plain", "tensors", "graph", "graph"),
    pytest.param("plain", "dataset", "auto", "xla", marks=keras_mended((3, 16), "needs a weight for the last class")),
    pytest.param(
        "plain", "dataset of unknown length", "auto", "xla", marks=keras_mended((3, 16), "miscounts the steps")
    ),
    ("plain", "safe_dataset", "graph", "graph"),
    ("plain", "PyDataset", "graph", "graph"),
    ("plain", "PyDataset on threads", "graph", "graph"),
    ("plain", "generator", "auto", "xla"),
    ("dropout and batch norm", "arrays", "auto", "xla"),
    ("dropout and batch norm", "repeated dataset", "graph", "graph"),
    ("gaussian noise", "arrays", "auto", "xla"),
    ("unbuilt", "arrays", "auto", "xla"),
    ("own train_step", "repeated dataset", "auto", "xla"),
    ("own compute_loss", "arrays", "graph", "graph"),
    ("two by two", "nests", "auto", "xla"),
    ("lstm", "tokens", "auto", "xla"),
    ("conv", "tokens", "auto", "graph"),
    ("conv", "varying lengths", "auto", "graph"),
    ("mixed precision", "repeated dataset", "auto", "graph"),
    ("accumulation", "repeated dataset", "auto", "xla"),
    ("ema", "repeated dataset", "auto", "xla"),
    ("jit_compile", "repeated dataset", "auto", "xla"),
    ("run_eagerly", "tensors", "auto", "eager"),
    ("4 an execution", "repeated dataset", "graph", "graph"),
    ("sparse", "scipy", "auto", "graph"),
    ("sparse", "sparse tensor", "auto", "graph"),
    ("ragged", "ragged tensor", "auto", "graph"),
    ("text", "strings", "auto", "xla"),
]


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(("model", "given", "plan", "mode"), TABLE)
def test_fit_learns_the_weights_and_history_of_keras(model, given, plan, mode, long_runs):
    def train(fit_of):
        keras.utils.set_random_seed(0)
        trained = MODELS[model]()
        owner = fit_of(trained)
        history = owner.fit(**{"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0, **INPUTS[given]()})
        return owner, trained, history

    _, theirs, their_history = train(lambda model: model)
    trainer, ours, our_history = train(lambda model: SafeTrainer(model, **PLANS[plan]))

    assert trainer.plan.mode == mode, trainer.plan
    assert our_history is ours.history
    assert our_history.epoch == their_history.epoch
    assert_close(our_history.history, their_history.history)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert int(ours.optimizer.iterations) == int(theirs.optimizer.iterations) > 0


@keras_mended((3, 15), "carries metrics over from one train_on_batch to the next")
@pytest.mark.parametrize("plan", ["graph", "xla", "eager"])
def test_evaluate_predict_and_the_batch_methods_return_what_keras_does(plan):
    x, y = {"numbers": X32[:40], "ids": TOKENS[:40].astype("int32")}, [Y[:40], X32[:40, :1]]

    def results(owner_of):
        keras.utils.set_random_seed(0)
        owner = owner_of(two_by_two())
        return [
            owner.train_on_batch(x, y),
            owner.train_on_batch(x, y, return_dict=True),
            owner.test_on_batch(x, y),
            owner.evaluate(x, y, batch_size=8, verbose=0),
            owner.evaluate(x, y, batch_size=8, steps=2, verbose=0, return_dict=True),
            owner.predict(x, batch_size=7, verbose=0),
            owner.predict_on_batch(x),
        ]

    ours, theirs = results(lambda model: SafeTrainer(model, **PLANS[plan])), results(lambda model: model)
    assert_close(ours, theirs)
    assert [type(leaf) for leaf in tf.nest.flatten(ours)] == [type(leaf) for leaf in tf.nest.flatten(theirs)]


@keras_mended((3, 14), "returns arrays from train_on_batch")
def test_a_lone_metric_is_a_bare_float_and_class_weight_works_on_a_batch():
    def results(owner):
        return owner.train_on_batch(X32, Y, class_weight={0: 4.0}), owner.evaluate(X, Y, verbose=0)

    keras.utils.set_random_seed(0)
    theirs = results(classifier(metrics=None))
    keras.utils.set_random_seed(0)
    ours = results(SafeTrainer(classifier(metrics=None)))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert [type(value) for value in ours] == [float, float]


class Outputs(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        tf.reduce_sum,
        tf.sparse.from_dense,
        tf.RaggedTensor.from_tensor,
        lambda x: x[:, : tf.shape(x)[0] // 2],
        lambda x: {"half": x[::2], "text": tf.strings.as_string(x)},
    ],
    ids=["scalar", "sparse", "ragged", "differing widths", "other rows and text"],
)
def test_predict_joins_unusual_outputs_as_keras_does(function):
    def plain(leaf):
        if isinstance(leaf, tf.SparseTensor):
            return "sparse", tf.sparse.to_dense(leaf).numpy().tolist()
        return ("ragged", leaf.to_list()) if isinstance(leaf, tf.RaggedTensor) else ("array", leaf.tolist())

    x = np.arange(ROWS * FEATURES, dtype="float32").reshape(ROWS, -1)
    theirs = Outputs(function).predict(x, batch_size=8, verbose=0)
    ours = SafeTrainer(Outputs(function)).predict(x, batch_size=8, verbose=0)
    assert tf.nest.map_structure(plain, ours) == tf.nest.map_structure(plain, theirs)


def test_predict_grows_its_output_for_data_of_unknown_length():
    predicted = SafeTrainer(Outputs(tf.identity)).predict(((X32[i : i + 3],) for i in range(0, ROWS, 3)), verbose=0)
    np.testing.assert_array_equal(predicted, X32)


def test_a_step_sees_a_static_batch_size_in_the_short_batch_too(monkeypatch):
    monkeypatch.setitem(globals(), "STATIC_BATCHES", True)
    trainer = SafeTrainer(compiled(Unbuilt()))
    trainer.fit(batches(), epochs=2, shuffle=False, verbose=0)
    assert trainer.trace_count == 2
