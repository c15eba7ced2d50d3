"""The check of the rewrites on the first batch.

It rests on graphs.new_function_graph, graphs.written_inputs and kernels.run_like.
"""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer
from safetrain._private import layers as private_layers
from safetrain.data import nests
from safetrain.data.layout import Layout
from safetrain.steps import runner
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.rewrites import batch_norm, check, convolution, cross_entropy, folding, transpose
from safetrain.tracing.rewrites.catalogue import NAMES, Choice
from safetrain.tracing.rewrites.check import failed_rewrites
from safetrain.tracing.trace import Trace
from tests.tracing.rewrites.oracle import compare, normal, with_gradients
from tests.zoo import assert_close, assert_identical, classifier, data, twins

X, Y = data(16)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}
ROWS = tf.constant(normal(np.random.default_rng(0), 8, 4))


class SelfAttention(layers.Layer):
    def __init__(self, head=2):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, head, dropout=0.3)

    def call(self, x, training=None):
        return self.attention(x, x, training=training)


def frozen(convolution):
    return keras.Sequential([layers.ZeroPadding2D(), convolution, layers.BatchNormalization(trainable=False)])


SOUND = {
    "attention with dropout": (SelfAttention, (4, 5, 6)),
    "absorbed attention": (lambda: SelfAttention(8), (4, 5, 6)),
    "grouped convolutions": (lambda: layers.Conv2D(4, 3, groups=4, use_bias=False), (2, 5, 5, 4)),
    "transposes": (lambda: layers.Permute((2, 1)), (4, 5, 6)),
    "convolutions": (lambda: layers.Conv2D(8, 3), (8, 5, 5, 8)),
    "depthwise convolutions": (lambda: layers.DepthwiseConv2D(5), (2, 6, 6, 32)),
    "recurrent layers": (lambda: layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2), (4, 5, 6)),
    "LayerNormalization": (layers.LayerNormalization, (4, 5, 6)),
    "EinsumDense": (lambda: layers.EinsumDense("abc,cd->abd", (5, 3)), (4, 5, 6)),
    "attention": (lambda: layers.Lambda(lambda x: keras.ops.dot_product_attention(x, x * x, -x)), (4, 5, 2, 3)),
    "GELU": (lambda: layers.Activation("gelu"), (4, 5)),
    "Dropout": (lambda: layers.Dropout(0.5), (4, 5)),
}


def traced(body, x=ROWS, compiles=False):
    return Trace(body, Layout.of(nests.flatten(x)[1], [x]), Jit.OFF, Device(), rewrites=Choice(NAMES, compiles))


def failures(trace, x=ROWS, room=np.inf):
    assert trace.sites
    return failed_rewrites(trace, trace.sites, [x], lambda _: room)


def normalising(before=lambda x: x, width=4):
    layer = layers.BatchNormalization()
    layer.build((None, width))
    return with_gradients(lambda x: layer(before(x), training=True), layer.trainable_weights)


def spoil(monkeypatch, part):
    """Put the fused normalisation off by a hundredth, in one of the things that it gives."""
    forward, backward = batch_norm._forward, batch_norm._backward

    def scaled(tensors, place):
        return [1.01 * each if at == place else each for at, each in enumerate(tensors)]

    def spoiled_forward(*args):
        outputs, saved = forward(*args)
        return scaled(outputs, {"output": 0, "variance": 2}.get(part)), saved

    gradient = {"input's gradient": 0, "scale's gradient": 1}.get(part)
    monkeypatch.setattr(batch_norm, "_forward", spoiled_forward)
    monkeypatch.setattr(batch_norm, "_backward", lambda *args: scaled(backward(*args), gradient))


@pytest.mark.parametrize("part", [None, "output", "variance", "input's gradient", "scale's gradient"])
def test_an_error_of_a_hundredth_is_found_in_outputs_statistics_and_gradients(part, monkeypatch):
    spoil(monkeypatch, part)
    assert failures(traced(normalising())) == ({"BatchNormalization"} if part else set())


@pytest.mark.parametrize("scale", [1.0, 1e4])
@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_wrong_update_is_found_beside_moments_of_any_size(scale, factor, monkeypatch):
    kernel = tf.raw_ops.ResourceApplyAdam
    monkeypatch.setattr(tf.raw_ops, "ResourceApplyAdam", lambda lr, **others: kernel(lr=factor * lr, **others))
    weight, optimizer = keras.Variable(tf.zeros((8, 4))), keras.optimizers.Adam()
    optimizer.build([weight])

    def body(gradient):
        optimizer.apply([scale * gradient], [weight])

    assert failures(traced(body)) == (set() if factor == 1 else {"Adam"})
    assert not np.any(weight) and not np.any(optimizer.variables[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_each_sound_rewrite_passes_and_its_weights_gradients_are_compared(name, monkeypatch):
    for module in (convolution, transpose):
        monkeypatch.setattr(module, "onednn_is_on", lambda: False)
    make, shape = SOUND[name]
    (layer := make())(x := tf.constant(normal(np.random.default_rng(0), *shape)))
    trace = traced(with_gradients(lambda x: layer(x, training=True), layer.trainable_weights), x, compiles=True)
    counts, gradients = [], check._gradients
    monkeypatch.setattr(check, "_gradients", lambda *args: counts.append(len(found := gradients(*args))) or found)
    assert name in trace.rewrites and not failures(trace, x)
    assert max(counts, default=0) > len(layer.trainable_weights) or "convolutions" in name or "attention" in name


@pytest.mark.parametrize("factor", [1.0, 1.01])
@pytest.mark.parametrize("kind", [functools.partial(layers.Conv2D, 4), layers.DepthwiseConv2D])
def test_a_folded_convolution_is_compared_from_its_own_input(kind, factor, monkeypatch):
    convolve = folding._convolve
    monkeypatch.setattr(folding, "_convolve", lambda *args: factor * convolve(*args))
    (block := frozen(kind(3)))(x := tf.constant(normal(np.random.default_rng(0), 2, 5, 5, 3)))
    assert failures(traced(with_gradients(block), x), x) == (set() if factor == 1 else {"BatchNormalization"})


def test_it_changes_no_variable_and_no_random_stream():
    def results(is_checked):
        keras.utils.set_random_seed(0)
        noise, generator, count = layers.GaussianNoise(1.0), tf.random.Generator.from_seed(0), tf.Variable(0.0)

        def before(x):
            draws = tf.random.uniform(x.shape) + tf.random.uniform(x.shape, seed=1) + generator.normal(x.shape)
            return noise(x, training=True) + draws * count.assign_add(1.0)

        trace = traced(normalising(before))
        assert not (is_checked and failures(trace))
        eager = tf.random.uniform([]), np.random.uniform()
        return [*trace([ROWS]), *eager, *(each.numpy() for each in trace.variables)]

    assert_identical(results(True), results(False))


def test_it_never_calls_the_users_python_and_so_cannot_pass_what_follows():
    calls = []

    def before(x):
        return x + tf.ensure_shape(tf.numpy_function(lambda rows: calls.append(1) or rows, [x], x.dtype), x.shape)

    assert failures(traced(normalising(before))) == {"BatchNormalization"} and not calls


def test_what_there_is_no_room_to_check_stands_aside():
    trace = traced(normalising(width=256), x := tf.random.normal((4096, 256)))
    assert (failures(trace, x, room=1 << 20), failures(trace, x, room=1 << 30)) == ({"BatchNormalization"}, set())


@pytest.mark.filterwarnings("ignore:.*from_logits=True")
@pytest.mark.parametrize("is_mended", [True, False])
def test_a_plain_softmax_gives_keras_result_even_if_the_rewrite_overlooks_it(is_mended, monkeypatch):
    def make():
        model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(3, tf.nn.softmax)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    found = []
    monkeypatch.setattr(runner, "failed_rewrites", lambda *args: found.append(failed_rewrites(*args)) or found[-1])
    if not is_mended:
        monkeypatch.setattr(private_layers, "logits_behind", lambda output: getattr(output, "_keras_logits", None))
    ours, theirs = twins(make)
    trainer = SafeTrainer(ours)
    assert_close(trainer.fit(X, Y, **FIT).history, theirs.fit(X, Y, **FIT).history)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert found == ([] if is_mended else [{cross_entropy.REWRITE.name}]) and not trainer.plan.rewrites


@pytest.mark.slow
@pytest.mark.parametrize("fails_at_first", [True, False])
def test_a_checkpoint_pins_the_outcome(fails_at_first, monkeypatch):
    def train(epochs, fails, **options):
        keras.utils.set_random_seed(0)
        monkeypatch.setattr(runner, "failed_rewrites", lambda *_: {"BatchNormalization"} if fails else set())
        trainer = SafeTrainer(
            classifier(layers.BatchNormalization(), optimizer="sgd", metrics=[]), jit=False, **options
        )
        trainer.fit(X, Y, epochs=epochs, **FIT)
        assert trainer.plan.rewrites == (() if fails_at_first else ("BatchNormalization",))
        return trainer.model.get_weights()

    expected = train(2, fails_at_first)
    train(1, fails_at_first, checkpoint_dir="run")
    assert_identical(train(2, not fails_at_first, checkpoint_dir="run"), expected)


def test_fused_normalisation_keeps_its_digits_far_from_zero():
    x, layer = 1000 + normal(np.random.default_rng(0), 64, 32, 32, 2), layers.BatchNormalization(momentum=0.0)
    layer.build(x.shape)
    trace = traced(lambda x: layer(x, training=True), tf.constant(x))
    [outputs], exact = trace([tf.constant(x)]), x.astype("float64")
    mean, variance = exact.mean((0, 1, 2)), exact.var((0, 1, 2))
    assert trace.rewrites == {"BatchNormalization"}
    assert_close(outputs, (exact - mean) / np.sqrt(variance + layer.epsilon), 1e-3)
    assert_close(layer.moving_variance.numpy(), variance)


@pytest.mark.parametrize("offset", [0.0, 1000.0])
def test_only_what_comes_from_a_normalisation_goes_uncentred_and_is_checked_on_its_own(offset):
    def block(**options):
        return [layers.Conv2D(4, 1, use_bias=False), layers.BatchNormalization(**options), layers.ReLU()]

    stack = [*block(beta_initializer=keras.initializers.Constant(offset)), *block(), *block()]
    model = keras.Sequential([keras.Input((64, 64, 4)), *stack])
    x = tf.constant(normal(np.random.default_rng(0), 16, 64, 64, 4))
    trace = traced(with_gradients(lambda x: model(x, training=True), model.trainable_weights), x)
    first, second, third = (site.kind for site in trace.sites if site.rewrite is batch_norm.REWRITE)
    assert first != second == third
    assert [op.type for op in trace.graph.get_operations()].count("BiasAdd") == 1
    assert failures(trace, x) == ({"BatchNormalization"} if offset else set())


@pytest.mark.parametrize("shape", [(8, 64, 64, 1), (1 << 19 | 1, 2)])
def test_normalisation_is_keras_own_where_the_kernels_sums_would_drift(shape):
    layer = layers.BatchNormalization()
    layer.build(shape)
    assert not compare(lambda x: layer(x, training=True), [np.full(shape, 255, "float32")], layer.variables).rewrites
