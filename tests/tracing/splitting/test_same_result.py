"""A batch in parts gives what Keras gives on the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops, optimizers

from safetrain import SafeTrainer
from tests.zoo import CLASSES, FEATURES, ROWS, assert_close, classifier, data, twins

RNG = np.random.default_rng(0)
X, Y = data()
X = X.astype("float32")
TARGETS = X[:, :2] * X[:, 2:4]
WEIGHTS = RNG.uniform(0, 2, ROWS).astype("float32")
TOKENS = RNG.integers(1, 9, (ROWS, 6)) * (np.arange(6) < RNG.integers(1, 7, (ROWS, 1)))
TAGS = RNG.integers(CLASSES, size=(ROWS, 6))


def sgd(**more):
    """Unlike Adam, this shows a gradient of the wrong scale."""
    return optimizers.SGD(0.1, **more)


def regressor(*middle, loss="mse", kind=keras.Model, optimizer=None, **compile_args):
    outputs = inputs = keras.Input((FEATURES,))
    for layer in (layers.Dense(8, "tanh"), *middle, layers.Dense(2)):
        outputs = layer(outputs)
    model = kind(inputs, outputs)
    model.compile(optimizer or sgd(), loss, **compile_args)
    return model


def tagger(*middle, optimizer=None, length=6):
    stack = [keras.Input((length,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), *middle]
    model = keras.Sequential([*stack, layers.Dense(CLASSES, "softmax")])
    model.compile(optimizer or sgd(), "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    return model


def selected_mean(y, predicted):
    return tf.reduce_mean(tf.boolean_mask(tf.square(y - predicted), y > -0.2))


def masked_mean(y, predicted):
    mask = ops.cast(y > 0, "float32")
    return ops.sum(mask * ops.square(y - predicted)) / ops.sum(mask)


class OwnStep(keras.Model):
    """It clips by hand, keeps a count and an average of a weight, and logs a plain number."""

    def __init__(self, *args):
        super().__init__(*args)
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.average = self.add_weight(shape=(2,), initializer="zeros", trainable=False)
        self.tracker = keras.metrics.Mean(name="tracked")

    def train_step(self, batch):
        x, y = batch
        self.count.assign_add(1.0)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(self(x) - y)) / tf.cast(tf.shape(x)[0], tf.float32) / self.count
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.3)
        self.optimizer.apply(gradients, self.trainable_weights)
        self.average.assign(0.5 * self.average + self.trainable_weights[-1])
        self.tracker.update_state(loss)
        return {"tracked": self.tracker.result(), "norm": norm, "worst": tf.reduce_max(self(x) - y)}


def half_precision():
    stack = [layers.Dense(8, "tanh", dtype="mixed_float16"), layers.Dense(2, dtype="mixed_float16")]
    model = keras.Sequential([keras.Input((FEATURES,)), *stack, layers.Activation("linear")])
    model.compile(optimizers.LossScaleOptimizer(sgd(clipnorm=1.0), 2.0**10, 2), "mse")
    return model


def scheduled():
    rate = optimizers.schedules.ExponentialDecay(0.1, 1, 0.7)
    return classifier(layers.Dropout(0.3), optimizer=optimizers.SGD(rate, 0.9, global_clipnorm=0.2, use_ema=True))


class OwnGradient(layers.Dense):
    def call(self, x):
        @tf.custom_gradient
        def product(x, kernel):
            return x @ kernel, lambda up: (up @ tf.transpose(kernel), tf.transpose(x) @ up)

        return product(x, tf.convert_to_tensor(self.kernel)) + self.bias


def convolutional():
    stack = [
        layers.Dense(16),
        layers.Reshape((4, 4, 1)),
        layers.Conv2D(3, 2),
        layers.BatchNormalization(trainable=False),
    ]
    return regressor(*stack, layers.MaxPooling2D(), layers.Flatten(), layers.LayerNormalization(), metrics=["r2_score"])


CASES = {
    "dropout, a schedule and clipping": (scheduled, Y, WEIGHTS),
    "a sum and a penalty": (
        lambda: regressor(
            layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1"), loss=losses.Huber(1.0, "sum")
        ),
        TARGETS,
        None,
    ),
    "a weighted mean": (lambda: regressor(loss=losses.Huber(1.0, "mean_with_sample_weight")), TARGETS, WEIGHTS),
    "a mask of the user's": (lambda: regressor(loss=masked_mean), TARGETS, None),
    "a selection": (lambda: regressor(loss=selected_mean), TARGETS, None),
    "a step of the user's": (lambda: regressor(kind=OwnStep), TARGETS, None),
    "a custom gradient": (lambda: regressor(OwnGradient(3)), TARGETS, None),
    "mixed precision": (half_precision, TARGETS, None),
    "convolutions": (convolutional, TARGETS, None),
    "a masked LSTM": (
        lambda: tagger(layers.LSTM(4, return_sequences=True), optimizer=optimizers.Adam(0.01, clipnorm=0.1)),
        TAGS,
        None,
    ),
}


def assert_same_fit(make, *given, size, tolerance=1e-4, trainer_options=None, **options):
    ours, theirs = twins(make)
    trainer = SafeTrainer(ours, micro_batch_size=size, **trainer_options or {})
    options = {"epochs": 2, "verbose": 0, "shuffle": False, **options}
    history = trainer.fit(*given, **options).history
    assert_close(history, theirs.fit(*given, **options).history, tolerance)
    assert_close(ours.get_weights(), theirs.get_weights(), tolerance)
    assert int(ours.optimizer.iterations) == int(theirs.optimizer.iterations)
    assert (trainer.plan.split.rows, trainer.plan.split.dependence) == (size, None)
    return trainer, theirs


@pytest.mark.parametrize("case", CASES)
def test_uneven_parts_train_as_the_whole_batch_does(case):
    make, y, weights = CASES[case]
    x, tolerance = TOKENS if y is TAGS else X, 3e-3 if make is half_precision else 1e-4
    assert_same_fit(make, x, y, sample_weight=weights, batch_size=22, size=7, tolerance=tolerance)


@pytest.mark.slow
def test_single_rows_a_short_last_batch_validation_and_prediction_agree():
    trainer, theirs = assert_same_fit(scheduled, X, Y, batch_size=16, size=1, validation_split=0.25)
    assert_close(trainer.predict(X, verbose=0), theirs.predict(X, verbose=0))
    theirs.reset_metrics()  # Keras 3.12 carries them over into train_on_batch
    assert_close(trainer.train_on_batch(X[:5], Y[:5]), theirs.train_on_batch(X[:5], Y[:5]))


@pytest.mark.slow
def test_batches_of_many_shapes_agree():
    def batches():
        for rows, length in [(9, 6), (8, 4), (7, 5), (10, 3), (11, 6), (12, 2), (3, 4)]:
            yield TOKENS[:rows, :length], TAGS[:rows, :length]

    spec = tf.TensorSpec((None, None), tf.int32)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=(spec, spec))
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(7))
    assert_same_fit(lambda: tagger(layers.Dense(4, "tanh"), length=None), dataset, size=4)


def test_a_step_that_is_compiled_with_xla_agrees():
    trainer, _ = assert_same_fit(lambda: tagger(), TOKENS, TAGS, batch_size=22, size=8, trainer_options={"jit": True})
    assert trainer.plan.mode == "xla"
    assert_close(trainer.predict(TOKENS, 22, verbose=0), trainer.model.predict(TOKENS, verbose=0))


def test_a_step_function_with_a_gradient_penalty_agrees():
    def train(size):
        keras.utils.set_random_seed(0)
        model, optimizer = regressor(), sgd()

        def train_step(x, y):
            with tf.GradientTape() as tape:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    predicted = model(x)
                penalty = tf.reduce_mean(tf.square(inner.gradient(predicted, x)))
                loss = tf.reduce_mean(tf.square(predicted - y)) + penalty
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return {"loss": loss, "penalty": penalty}

        trainer = SafeTrainer(train_step=train_step, micro_batch_size=size)
        history = trainer.fit(X, TARGETS, batch_size=30, epochs=2, shuffle=False, verbose=0).history
        assert size is None or trainer.plan.split.dependence is None
        return history, model.get_weights()

    assert_close(train(4), train(None))


def root_of_mean(y, predicted):
    return ops.sqrt(ops.mean(ops.square(y - predicted)))


def contrastive(y, predicted):
    return losses.sparse_categorical_crossentropy(tf.range(tf.shape(y)[0]), predicted @ tf.transpose(y), True)


COUPLED = {
    "BatchNormalization": lambda: regressor(layers.BatchNormalization()),
    "compares rows": lambda: regressor(loss=contrastive),
    "no sum or mean": lambda: regressor(loss=root_of_mean),
    "depend on each other": lambda: regressor(layers.Lambda(lambda x: x + 0.1 * tf.reverse(x, [0]))),
}


@pytest.mark.parametrize("cause", COUPLED)
def test_a_forced_split_of_coupled_rows_averages_the_parts_gradients_and_says_so(cause):
    ours, theirs = twins(COUPLED[cause])
    trainer = SafeTrainer(ours, micro_batch_size=8)
    trainer.fit(X[:20], TARGETS[:20], batch_size=20, shuffle=False, verbose=0)
    with tf.GradientTape() as tape:
        parts = [(X[:20][at : at + 8], TARGETS[:20][at : at + 8]) for at in (0, 8, 16)]
        loss = sum(theirs.compute_loss(x, y, theirs(x, training=True)) * len(x) / 20 for x, y in parts)
    theirs.optimizer.apply(tape.gradient(loss, theirs.trainable_weights), theirs.trainable_weights)
    assert_close(*([each.numpy() for each in model.trainable_weights] for model in (ours, theirs)))
    assert "can change the result" in str(trainer.plan) and cause in str(trainer.plan)
