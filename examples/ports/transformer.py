"""A transformer on batches of differing length. It masks its padding, so `buckets` doesn't change what it learns."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import safetrain


def build():
    tokens = keras.Input((None,), dtype="int32")
    real, x = keras.ops.not_equal(tokens, 0), layers.Embedding(20, 16, "normal")(tokens)
    x += layers.MultiHeadAttention(2, 8)(x, x, attention_mask=real[:, None, :])
    model = keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x, mask=real)))
    optimizer, accuracy = keras.optimizers.SGD(0.3, 0.9), keras.metrics.SparseCategoricalAccuracy("accuracy")

    def train_step(tokens, labels):
        with tf.GradientTape() as tape:
            logits = model(tokens, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        accuracy.update_state(labels, logits)
        return loss

    return model, train_step


def batches():
    """The label says whether a sentence has the token 1."""
    rng = np.random.default_rng(0)
    while True:
        tokens = rng.integers(1, 20, (32, rng.integers(4, 33)))
        yield tokens, (tokens == 1).any(axis=1).astype("int32")


def main(steps=400, epochs=5):
    model, train_step = build()
    trainer = safetrain.SafeTrainer(model, train_step=train_step, buckets=[16, 32])
    trainer.fit(batches(), steps_per_epoch=steps, epochs=epochs, shuffle=False)
    print(f"{trainer.trace_count} traces. {trainer.plan}")
    return model


if __name__ == "__main__":
    main()
