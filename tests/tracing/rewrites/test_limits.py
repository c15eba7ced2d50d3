"""Where a rewrite might not give Keras's result, it stands aside; and it leaves nothing behind."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain._private import graphs
from safetrain.tracing.rewrites import xla_clusters
from safetrain.tracing.rewrites.catalogue import REWRITES
from tests.tracing.rewrites.oracle import compare, normal, scramble, with_gradients

X = normal(np.random.default_rng(0), 4, 3, 5)


def built(layer):
    layer(X)
    return scramble(np.random.default_rng(0), layer)


class Doubled(layers.BatchNormalization):
    def _moments(self, inputs, mask):
        return [2 * each for each in super()._moments(inputs, mask)]


class Leaky(layers.LSTMCell):
    def call(self, inputs, states, training=False):
        return super().call(inputs, [0.5 * each for each in states], training)


@pytest.mark.parametrize(
    "make",
    [
        Doubled,
        lambda: layers.BatchNormalization(axis=1),
        lambda: layers.BatchNormalization(dtype="mixed_bfloat16"),
        lambda: keras.Sequential([layers.Masking(), layers.BatchNormalization()]),
        lambda: layers.RNN(Leaky(2)),
        lambda: layers.RNN([layers.GRUCell(2), layers.GRUCell(2)]),
        lambda: layers.GRU(2, reset_after=False),
        lambda: layers.LSTM(2, dtype="float64"),
        lambda: layers.LSTM(2, activation="softmax"),
        lambda: layers.LayerNormalization(axis=[1, 2]),
    ],
)
def test_a_layer_outside_the_conditions_is_left_to_keras(make):
    layer = built(make())
    body = with_gradients(lambda x: layer(x, training=True), layer.trainable_weights)
    assert not compare(body, [X], layer.variables, tolerance=0).rewrites


def penalty(call, x, weights):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.sin(call(x))
        loss = tf.reduce_sum(inner.gradient(y, x) ** 2)
    return outer.gradient(loss, weights, unconnected_gradients="zero")


def penalty_without_tapes(call, x, _):
    return tf.gradients(tf.gradients(tf.sin(call(x)), x)[0] ** 2, x)


def forward_mode(call, x, _):
    with tf.autodiff.ForwardAccumulator(x, tf.sin(x)) as accumulator:
        y = call(x)
    return accumulator.jvp(y)


def jacobian(call, x, _):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = call(x)
    return tape.jacobian(y, x)


def in_a_branch(call, x, _):
    return with_gradients(lambda x: tf.cond(x[0, 0, 0] < 9, lambda: call(x), lambda: 2 * call(x)))(x)


def vectorised(call, x, _):
    return with_gradients(lambda x: tf.vectorized_map(call, tf.stack([x, x * x])))(x)


def in_a_function(call, x, _):
    return with_gradients(tf.function(call))(x)


@pytest.mark.parametrize(
    "use", [penalty, penalty_without_tapes, forward_mode, jacobian, in_a_branch, vectorised, in_a_function]
)
def test_more_than_a_plain_gradient_is_keras_own(use):
    layer = built(layers.LayerNormalization())
    assert not compare(lambda x: use(layer, x, [each.value for each in layer.weights]), [X], tolerance=0).rewrites


@pytest.mark.parametrize("use", [penalty, jacobian])
@pytest.mark.parametrize(
    ("make", "training"),
    [(layers.BatchNormalization, True), (layers.BatchNormalization, False), (lambda: layers.GRU(2), True)],
)
def test_second_order_gradients_and_jacobians_of_other_layers(make, training, use):
    layer = built(make())
    weights = [each.value for each in layer.trainable_weights]
    compare(lambda x: use(lambda x: layer(x, training=training), x, weights), [X], layer.variables)


@pytest.mark.parametrize("use", [penalty_without_tapes, jacobian])
def test_second_order_gradients_and_jacobians_of_attention(use):
    def attend(x):
        return keras.ops.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)

    assert not compare(lambda x: use(attend, x, None), [X], tolerance=0).rewrites


def test_a_penalty_costs_only_the_rewrite_that_it_goes_through():
    critic, maker = built(layers.LayerNormalization()), built(layers.BatchNormalization())
    trace = compare(lambda x: penalty(critic, maker(x, training=True), [critic.gamma.value]), [X], maker.variables)
    assert trace.rewrites == {"BatchNormalization"}


def test_a_step_inside_a_loop_is_keras_own_as_it_could_not_be_checked():
    layer = built(layers.GRU(2))
    body = with_gradients(layer, layer.weights)
    trace = compare(lambda x: tf.map_fn(lambda each: body(each)[-1], tf.stack([x, x * x])), [X])
    assert not trace.rewrites


def test_a_gradient_without_a_tape_is_keras_own():
    layer = built(layers.GRU(2))
    assert not compare(lambda x: tf.gradients(layer(x), x), [X], tolerance=0).rewrites


def test_an_xla_cluster_keeps_no_trace_alive():
    layer = built(layers.LayerNormalization())
    graph = weakref.ref(compare(with_gradients(layer), [X]).function.graph)
    gc.collect()
    assert xla_clusters._clusters and graph() is None


def test_the_patches_reach_no_other_thread_and_end_with_the_trace():
    def now():
        return [vars(owner).get(name) for rewrite in REWRITES for owner, name in rewrite.places()]

    layer, before, elsewhere = built(layers.BatchNormalization()), now(), set()

    def trace_elsewhere():
        graph = tf.function(layer).get_concrete_function(X, training=True).graph
        elsewhere.update(op.type for op in graphs.all_ops(graph))

    def body(x):
        (thread := threading.Thread(target=trace_elsewhere)).start()
        thread.join()
        return layer(x, training=True)

    assert compare(body, [X], layer.variables).rewrites
    assert "Rsqrt" in elsewhere and "FusedBatchNormV3" not in elsewhere
    assert now() == before and all(rewrite.places() for rewrite in REWRITES)


def test_a_programs_own_patch_of_a_class_is_kept(monkeypatch):
    monkeypatch.setattr(layers.LayerNormalization, "call", lambda self, inputs: 2 * inputs)
    assert not compare(built(layers.LayerNormalization()), [X]).rewrites
