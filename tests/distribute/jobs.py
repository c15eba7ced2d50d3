"""Jobs that run alike on one device, on several, and on several workers."""

import contextlib
import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer

# Batches of 7 split unevenly, and the last has one row: fewer than there are replicas.
X = np.random.default_rng(0).normal(size=(22, 5)).astype("float32")
Y = np.random.default_rng(1).integers(3, size=22)


def strategy_here():
    """Call this before TensorFlow has run anything."""
    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def scope(strategy):
    keras.utils.set_random_seed(0)
    return strategy.scope() if strategy else contextlib.nullcontext()


def compiled(strategy, *middle):
    with scope(strategy):
        model = keras.Sequential(
            [
                keras.Input((5,)),
                layers.Dense(4, "tanh", kernel_regularizer="l2"),
                *[make() for make in middle],
                layers.Dense(3),
            ]
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.8), loss, metrics=["accuracy"])
    return model


def compiled_model(strategy):
    trainer = SafeTrainer(model := compiled(strategy), seed=1)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(22, seed=2).batch(7)
    return {
        "arrays": trainer.fit(X, Y, 7, 2, 0, validation_data=(X, Y)).history,
        "dataset": trainer.fit(dataset, shuffle=False, verbose=0).history,
        "on batch": trainer.train_on_batch(X[:7], Y[:7]),
        "evaluate": trainer.evaluate(X, Y, 7, 0),
        "predict": trainer.predict(X, 7, 0),
        "weights": model.get_weights(),
        "fused": trainer.plan.steps_per_call,
    }


def step_function(strategy):
    """Each way to reduce a loss means what it means on one device. The model is unbuilt."""
    with scope(strategy):
        model = keras.Sequential([layers.Embedding(3, 2), layers.Dense(5)])
        optimizer, error = keras.optimizers.SGD(0.02), keras.metrics.MeanAbsoluteError("mae")

    def train_step(ids, targets):
        with tf.GradientTape() as tape:
            outputs = model(ids)
            squares = tf.reduce_sum((outputs - targets) ** 2, axis=1)
            loss = tf.reduce_mean(squares) + tf.nn.compute_average_loss(squares, global_batch_size=7)
            loss += keras.losses.Huber()(targets, outputs) + keras.losses.Huber(reduction="sum")(targets, outputs)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
        error.update_state(targets, outputs)
        return loss

    history = SafeTrainer(train_step=train_step, seed=1).fit(Y, X, 7, 2, 0)
    return {"history": history.history, "weights": model.get_weights()}
