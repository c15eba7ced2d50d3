"""Small Keras 2 models, and the oracle that their own methods are."""

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

from tests.zoo import CLASSES, FEATURES, data

X, Y = data(48)


def classifier(*middle, optimizer="adam", **compile_args):
    model = keras.Sequential([keras.Input((FEATURES,)), layers.Dense(8, "relu"), *middle, layers.Dense(CLASSES)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, **{"metrics": ["accuracy"], **compile_args})
    return model


def seeded(make):
    keras.utils.set_random_seed(0)
    return make()


def batches(rows=48, size=8):
    return tf.data.Dataset.from_tensor_slices((X[:rows].astype("float32"), Y[:rows])).batch(size)


class Rows(keras.utils.Sequence):
    """Its order changes in `on_epoch_end`, as those of most tutorials do. It never calls `super().__init__()`."""

    def __init__(self, log=None):
        self.order, self.log = np.arange(len(X)), [] if log is None else log

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return [X[rows], Y[rows]]

    def on_epoch_end(self):
        self.order = np.roll(self.order, 5)
        self.log.append("the sequence's on_epoch_end")


class Custom(keras.Model):
    """A `train_step` as the guides for Keras 2 wrote it, in a model that isn't built."""

    def __init__(self):
        super().__init__()
        self.hidden, self.last = layers.Dense(6, "tanh", kernel_regularizer="l2"), layers.Dense(1)

    def call(self, x):
        hidden = self.hidden(x)
        self.add_metric(tf.reduce_mean(hidden), name="activity")
        return self.last(hidden)

    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.compiled_loss(y * tf.constant(1.0), predicted, regularization_losses=self.losses)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_variables), self.trainable_variables))
        self.compiled_metrics.update_state(y, predicted)
        return {metric.name: metric.result() for metric in self.metrics}


def custom():
    model = Custom()
    model.compile("rmsprop", "mse", metrics=["mae"])
    return model


def tape_step(optimizer=None):
    model, optimizer = classifier(layers.Dropout(0.3)), optimizer or keras.optimizers.Adam()
    accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")

    def train_step(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        accuracy.update_state(y, logits)
        return loss

    return model, optimizer, train_step
