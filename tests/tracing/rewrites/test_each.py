"""Each rewrite gives Keras's outputs, gradients, statistics and dropout masks, over seeded shapes and settings.

They rest on layers.in_the_back_end, layers.attention_masking, layers.logits_behind, layers.adam_moments,
layers.convolution_gradients, layers.depthwise_filter_gradient, layers.attention_of_a_layer, layers.inside_attention,
layers.call_of_attention, layers.next_seed, graphs.untaped and graphs.tape_as.
"""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain import SafeTrainer
from safetrain._private.counters import onednn_is_on
from safetrain.data import nests
from safetrain.data.layout import Layout
from safetrain.tracing.copying import running_ops
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.rewrites import absorption, attention, convolution, recurrent, transpose
from safetrain.tracing.rewrites.catalogue import NAMES, Choice
from safetrain.tracing.trace import Trace
from tests.tracing.rewrites.oracle import compare, normal, pick, scramble, with_gradients
from tests.trainer.test_parity import keras_mended


@pytest.mark.parametrize("seed", range(16))
def test_batch_normalization(seed):
    rng = np.random.default_rng(seed)
    x = 3 + 2 * normal(rng, *rng.integers(3, 7, 2 + seed % 4))
    layer = layers.BatchNormalization(
        axis=pick(rng, -1, x.ndim - 1),
        momentum=pick(rng, 0.99, 0.5),
        epsilon=pick(rng, 1e-3, 1e-7, 0.5),
        center=pick(rng, True, False),
        scale=pick(rng, True, False),
        trainable=pick(rng, True, True, True, False),
    )
    layer.build(x.shape)
    training = pick(rng, True, True, False)
    body = with_gradients(lambda x: layer(x, training=training), scramble(rng, layer).trainable_weights)
    expected = {"BatchNormalization"} if layer.trainable else set()  # a frozen one gains only by folding
    assert compare(body, [x], layer.variables, calls=2).rewrites == expected


def frozen_block(rng, seed):
    window, stride = rng.integers(1, 5, 2).tolist(), int(rng.integers(1, 3))
    margins = [rng.integers(0, size + (seed == 7), 2).tolist() for size in window]
    margins = [[(size - 2) // 2 * (size > 1), (size - 1) // 2] for size in window] if seed % 4 == 0 else margins
    how = {"strides": stride, "use_bias": seed % 4 == 3 or pick(rng, True, False)}
    conv = layers.Conv2D(5, window, **how)
    conv = layers.DepthwiseConv2D(window, depth_multiplier=pick(rng, 1, 2), **how) if seed % 2 == 0 else conv
    stack = [*[layers.ZeroPadding2D(margins)] * (seed % 4 != 3), conv, layers.BatchNormalization(trainable=False)]
    return scramble(rng, keras.Sequential([keras.Input((8, 6, 3)), *stack]))


def convolutions_that_run(trace):
    return [op for op in running_ops(trace.graph) if op.type in ("Conv2D", "DepthwiseConv2dNative")]


@pytest.mark.parametrize("seed", range(10))
def test_a_frozen_normalisation_is_folded_into_its_convolution(seed):
    block = frozen_block(rng := np.random.default_rng(seed), seed)
    x = normal(rng, 2, 8, 6, 3)
    [folded] = convolutions_that_run(compare(with_gradients(block, block.trainable_weights), [x]))
    is_padded_apart = seed == 7 or onednn_is_on()
    assert "batch_normalization" in folded.name and (is_padded_apart or folded.inputs[0].shape == x.shape)


@pytest.mark.parametrize("kind", [layers.DepthwiseConv2D, functools.partial(layers.Conv2D, 4)])
@pytest.mark.parametrize("margins", [1, ((0, 1), (0, 1))], ids=["as in PyTorch", "same"])
def test_padding_before_a_frozen_stride(kind, margins):
    stack = [layers.ZeroPadding2D(margins), kind(3, 2, use_bias=False), layers.BatchNormalization(trainable=False)]
    block = scramble(
        rng := np.random.default_rng(0), keras.Sequential([keras.Input((8, 8, 4)), *stack, layers.ReLU(6)])
    )
    assert compare(lambda x: [block(x)], [normal(rng, 4, 8, 8, 4)]).rewrites == {"BatchNormalization"}


def test_a_tape_can_be_asked_about_what_was_folded():
    block = frozen_block(rng := np.random.default_rng(0), 0)
    both = keras.Model(block.inputs, [each.output for each in block.layers])

    def body(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            padded, convolved, normed = both(x)
            loss = tf.reduce_sum(tf.sin(normed)) + tf.reduce_sum(convolved)
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as forward:
            again = block(x)
        return [*tape.gradient(loss, [padded, convolved]), forward.jvp(again)]

    assert compare(body, [normal(rng, 2, 8, 6, 3)]).rewrites == {"BatchNormalization"}


@pytest.fixture
def without_onednn(monkeypatch):
    monkeypatch.setattr(convolution, "onednn_is_on", lambda: False)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions(seed, without_onednn):
    rng = np.random.default_rng(seed)
    axes, padding = (1, pick(rng, "same", "valid", "causal")) if seed % 3 == 2 else (2, pick(rng, "same", "valid"))
    window = rng.integers(1, 2 if seed % 4 == 0 else 6, axes)
    image = rng.integers(1, 7, axes) + (window - 1 if padding == "valid" else 0)
    layer = (layers.Conv1D, layers.Conv2D)[axes - 1](int(rng.integers(1, 5)), window.tolist(), padding=padding)
    layer(x := normal(rng, rng.integers(8, 11), *image, pick(rng, 3, 8, 11)))
    assert compare(with_gradients(layer, scramble(rng, layer).weights), [x]).rewrites == {"convolutions"}


@pytest.mark.parametrize(
    "layer",
    [
        layers.Conv2D(4, 3, strides=2),
        layers.Conv2D(4, 3, dilation_rate=2),
        layers.Conv2D(4, 3, groups=2),
        layers.Conv2DTranspose(4, 3),
        layers.Conv2D(4, 3, dtype="float64"),
    ],
)
def test_convolutions_of_other_kinds_give_keras_gradients(layer, without_onednn):
    layer(x := normal(rng := np.random.default_rng(0), 8, 6, 7, 16))
    compare(with_gradients(layer, scramble(rng, layer).weights), [x])


def test_a_convolutions_gradients_have_gradients(without_onednn):
    layer = layers.Conv2D(8, (2, 3), padding="same", activation="tanh")
    layer(x := normal(np.random.default_rng(0), 8, 4, 5, 8))
    first = with_gradients(layer, layer.weights)
    second = with_gradients(lambda x: tf.concat([tf.reshape(each, [-1]) for each in first(x)], 0), layer.weights)
    assert compare(second, [x]).rewrites == {"convolutions"}


def test_convolutions_are_left_to_onednn():
    layer = layers.Conv2D(4, 3)
    layer(x := normal(np.random.default_rng(0), 8, 4, 5, 8))
    assert not compare(with_gradients(layer, layer.weights), [x]).rewrites


@pytest.mark.parametrize("seed", range(8))
def test_a_group_for_each_channel_is_a_depthwise_convolution(seed):
    rng = np.random.default_rng(seed)
    axes, channels = 1 + seed % 2, int(rng.integers(2, 40))
    how = {"strides": int(rng.integers(1, 4)), "padding": pick(rng, "same", "valid", ("causal", "same")[axes - 1])}
    layer = (layers.Conv1D, layers.Conv2D)[axes - 1](
        channels, rng.integers(1, 6, axes).tolist(), groups=channels, **how
    )
    layer(x := normal(rng, 2, *rng.integers(5, 9, axes), channels))
    assert "grouped convolutions" in compare(with_gradients(layer, scramble(rng, layer).weights), [x]).rewrites


@pytest.mark.parametrize("how", [{"groups": 2}, {"filters": 8}, {"strides": (1, 2)}, {"dilation_rate": 2}])
def test_other_groups_are_left_to_keras(how):
    layer = layers.Conv2D(**{"filters": 4, "kernel_size": 2, "groups": 4, **how})
    layer(x := normal(np.random.default_rng(0), 2, 5, 5, 4))
    assert not compare(lambda x: [layer(x)], [x]).rewrites


def test_a_kernel_that_is_a_list_is_left_to_keras():
    assert not compare(lambda x: [keras.ops.conv(x, [[[1.0]], [[2.0]]])], [tf.ones((2, 5, 1))]).rewrites


@pytest.mark.parametrize("axes", [(0, 2, 1), (1, 2, 0), (2, 0, 3, 1), (1, 0, 2), (0, -1, 1), None])
def test_transposes(axes, monkeypatch):
    monkeypatch.setattr(transpose, "onednn_is_on", lambda: False)
    x = normal(np.random.default_rng(0), *range(2, 2 + len(axes or "xyz")))
    trace = compare(with_gradients(lambda x: keras.ops.cumsum(keras.ops.transpose(x, axes), 0)), [x])
    assert bool(trace.rewrites) == (axes in [(0, 2, 1), (1, 2, 0), (2, 0, 3, 1)])


@pytest.mark.parametrize("seed", range(16))
def test_depthwise_convolutions(seed):
    rng = np.random.default_rng(seed)
    kinds = [layers.DepthwiseConv2D, functools.partial(layers.SeparableConv2D, 3), layers.DepthwiseConv1D]
    axes, padding = 1 if seed % 3 == 2 else 2, pick(rng, "same", "same", "valid")
    window = (int(rng.integers(1, 8)), int(rng.integers(4, 8)))[-axes:]
    image = rng.integers(1, 9, axes) + (window if padding == "valid" else 0)
    how = pick(rng, {}, {"strides": 2}, {"strides": 3}, {"dilation_rate": 2} if padding == "same" else {})
    layer = kinds[seed % 3](window, padding=padding, **how)
    layer(x := normal(rng, rng.integers(1, 4), *image, rng.integers(32, 40)))
    assert compare(with_gradients(layer, scramble(rng, layer).weights), [x]).rewrites == {"depthwise convolutions"}


@pytest.mark.parametrize(
    ("shape", "window", "multiplier", "is_rewritten"),
    [((2, 2, 32), 3, 1, True), ((3, 3, 32), 3, 1, False), ((6, 6, 8), 5, 1, False), ((6, 6, 32), 5, 2, False)],
)
def test_depthwise_convolutions_that_are_fast_are_left_alone(shape, window, multiplier, is_rewritten):
    layer = layers.DepthwiseConv2D(window, padding="same", depth_multiplier=multiplier)
    layer(x := normal(np.random.default_rng(0), 2, *shape))
    assert bool(compare(with_gradients(layer, layer.weights), [x]).rewrites) == is_rewritten


def test_a_depthwise_filters_gradient_has_a_gradient():
    layer = layers.DepthwiseConv2D(4, 2, "same", use_bias=False)
    layer(x := normal(np.random.default_rng(0), 2, 5, 6, 32))
    first = with_gradients(layer, layer.weights)
    assert compare(with_gradients(lambda x: first(x)[-1], layer.weights), [x]).rewrites == {"depthwise convolutions"}


@pytest.mark.parametrize("seed", range(21))
@pytest.mark.slow
def test_recurrent_layers(seed, monkeypatch):
    monkeypatch.setattr(recurrent, "_WIDE_BATCH", 2 if seed >= 12 else 99)
    rng = np.random.default_rng(seed)
    rows, steps, features, units = map(int, rng.integers(1, 7, 4))
    rows, features = (rows + 1, min(features, units)) if seed >= 12 else (rows, features)
    kind = (layers.LSTM, layers.GRU, layers.SimpleRNN)[seed % 3]
    flags = {name: pick(rng, True, False) for name in ("return_sequences", "return_state", "go_backwards", "use_bias")}
    flags |= {"dropout": pick(rng, 0.0, 0.4), "recurrent_dropout": pick(rng, 0.0, 0.4)}
    is_stateful, is_both_ways = seed % 8 == 0, seed % 4 == 1
    flags["go_backwards"] &= not is_both_ways
    layer = kind(units, activation=pick(rng, "tanh", "tanh", "relu"), stateful=is_stateful, **flags)
    layer = layers.Bidirectional(layer) if is_both_ways else layer
    count = (1 + (kind is layers.LSTM)) * (1 + is_both_ways) * pick(rng, 0, 1) * (not is_stateful)
    inputs = [normal(rng, rows, steps, features), rng.random((rows, steps)) < 0.6]
    inputs += [normal(rng, rows, units) for _ in range(count)]
    is_masked, training = pick(rng, True, True, False), pick(rng, True, True, False)

    def call(x, mask, *states):
        return layer(x, initial_state=list(states) or None, mask=mask if is_masked else None, training=training)

    call(*map(tf.constant, inputs))
    body = with_gradients(call, scramble(rng, layer).trainable_weights)
    open_axes = (0,) if count else (0, 1)
    how = {"compiles": seed % 2 == 0 or seed >= 12, "open_axes": open_axes if seed in (3, 7, 10) else ()}
    variables = [*layer.variables, *(layer.states if is_stateful else ())]
    assert "recurrent layers" in compare(body, inputs, variables, calls=2, **how).rewrites
    if seed % 3 == 2 - seed // 7:  # with no tape, the loop keeps less
        assert "recurrent layers" in compare(lambda *each: tf.nest.flatten(call(*each)), inputs, variables).rewrites


@pytest.mark.parametrize("seed", range(4))
def test_layer_normalization(seed):
    rng = np.random.default_rng(seed)
    x = 3 + normal(rng, *rng.integers(3, 7, 2 + seed % 3))
    layer = layers.LayerNormalization(epsilon=pick(rng, 1e-6, 0.5), center=seed < 2, scale=seed % 2 == 0)
    layer.build(x.shape)
    assert compare(with_gradients(layer, scramble(rng, layer).weights), [x]).rewrites == {"LayerNormalization"}


@pytest.fixture
def nothing_absorbed(monkeypatch):
    monkeypatch.setattr(absorption, "_MOST_OF_THE_WORK", 0)


@pytest.mark.parametrize("seed", range(2))
def test_einsum_dense_in_attention(seed, nothing_absorbed):
    rng = np.random.default_rng(seed)
    rows, asked, known, heads, width = map(int, rng.integers(2, 6, 5))
    layer = layers.MultiHeadAttention(heads, width)
    inputs = [normal(rng, rows, asked, 3), normal(rng, rows, known, 4), rng.random((rows, asked, known)) < 0.5]

    def call(query, value, mask):
        return layer(query, value, attention_mask=mask if seed % 2 else None, use_causal_mask=not seed)

    call(*map(tf.constant, inputs))
    weights = [each for each in scramble(rng, layer).weights if "key/bias" not in each.path]  # its gradient is noise
    assert compare(with_gradients(call, weights), inputs).rewrites == {"EinsumDense", "attention"}


@pytest.mark.parametrize("seed", range(10))
def test_attention(seed, monkeypatch):
    monkeypatch.setattr(attention, "onednn_is_on", lambda: seed % 3 == 0)
    rng = np.random.default_rng(seed)
    rows, asked, known, heads, width = map(int, rng.integers(2, 6, 5))
    inputs = [2 * normal(rng, rows, length, heads, width) for length in (asked, known, known)]
    shape = [(rows, heads, asked, known), (rows, 1, 1, known), (rows, 1, asked, 1), (asked, known), None][seed % 5]
    mask = None if shape is None else tf.constant(rng.random(shape) < 0.5)  # some positions see nothing at all
    how = {"scale": pick(rng, None, 0.3), "is_causal": seed % 2 == 0}
    body = with_gradients(lambda *each: keras.ops.dot_product_attention(*each, mask=mask, **how))
    assert compare(body, inputs).rewrites == {"attention"}


@pytest.mark.parametrize("seed", range(8))
def test_attention_with_dropout(seed, monkeypatch, nothing_absorbed):
    monkeypatch.setattr(attention, "onednn_is_on", lambda: seed % 3 == 0)
    rng = np.random.default_rng(seed)
    rows, asked, known, heads, width = map(int, rng.integers(2, 6, 5))
    layer = layers.MultiHeadAttention(heads, width, pick(rng, None, 3), dropout=pick(rng, 0.1, 0.5), seed=seed)
    inputs = [normal(rng, rows, asked, 3), normal(rng, rows, known, 4), rng.random((rows, asked, known)) < 0.4]

    def call(query, value, mask):  # some positions see nothing at all
        how = {"use_causal_mask": seed % 4 > 1, "return_attention_scores": seed == 7}
        return layer(query, value, attention_mask=mask if seed % 2 else None, training=seed != 5, **how)

    call(*map(tf.constant, inputs))
    weights = [each for each in scramble(rng, layer).weights if "key/bias" not in each.path]
    trace = compare(with_gradients(call, weights), inputs, layer.variables, calls=2)
    assert ("attention with dropout" in trace.rewrites) == (seed != 7)


@pytest.mark.parametrize("seed", range(12))
def test_absorbed_attention(seed, monkeypatch):
    monkeypatch.setattr(attention, "onednn_is_on", lambda: seed % 3 == 0)
    rng = np.random.default_rng(seed)
    rows, asked, known, heads = map(int, rng.integers(2, 6, 4))
    how = {"dropout": (0.0, 0.3)[seed % 2], "use_bias": seed != 4, "output_shape": pick(rng, None, 5), "seed": seed}
    layer = layers.MultiHeadAttention(heads, 9, pick(rng, None, 7), **how)
    inputs = [normal(rng, rows, length, width) for length, width in ((asked, 3), (known, 4), (known, 2))]
    shape = [(rows, asked, known), (rows, 1, known), (asked, known), (rows, heads, asked, known), None][seed % 5]
    mask = shape and tf.constant(rng.random(shape) < 0.4)  # some positions see nothing at all
    is_causal = pick(rng, True, False)

    def call(query, value, key):
        return layer(query, value, key, attention_mask=mask, use_causal_mask=is_causal, training=seed != 5)

    call(*map(tf.constant, inputs))
    weights = [each for each in scramble(rng, layer).weights if "key/bias" not in each.path]
    assert compare(with_gradients(call, weights), inputs, layer.variables, calls=2).rewrites == {"absorbed attention"}


@pytest.mark.parametrize("head", [2, 16], ids=["plain", "absorbed"])
def test_where_one_key_takes_all_the_queries_get_no_gradient(head):
    layer = layers.MultiHeadAttention(2, head, dropout=0.3)
    layer(x := 1e4 * normal(np.random.default_rng(0), 4, 6, 8), x)
    body = with_gradients(lambda x: layer(x, x, training=True), [layer.query_dense.kernel])
    layout = Layout.of(nests.flatten(x := tf.constant(x))[1], [x])
    trace = Trace(body, layout, Jit.OFF, Device(), rewrites=Choice(NAMES, compiles=True))
    assert ("absorbed attention" if head > 2 else "attention with dropout") in trace.rewrites
    assert not np.any(trace([x])[-1])


def test_absorbed_attention_passes_on_padding_masks_and_gives_the_keys_bias_a_gradient():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(9, 3, mask_zero=True)(tokens)
    layer = layers.MultiHeadAttention(2, 6, dropout=0.2)
    model = keras.Model(tokens, layers.GlobalAveragePooling1D()(layer(x, x)))
    weights = scramble(rng := np.random.default_rng(0), model).weights
    body = with_gradients(lambda tokens: model(tokens, training=True), weights)
    trace = compare(body, [rng.integers(3, size=(4, 5), dtype="int32") | [1, 0, 0, 0, 0]], model.variables)
    assert trace.rewrites == {"absorbed attention"}


@pytest.mark.parametrize(
    "how",
    [
        {"key_dim": 2},
        {"activity_regularizer": "l2"},
        pytest.param({"use_gate": True}, marks=keras_mended((3, 15), "has no gate")),
        {"lora": 2},
        {"call": {"return_attention_scores": True}},
    ],
    ids=str,
)
def test_attention_is_not_absorbed_where_that_is_dearer_or_its_projections_matter(how):
    made = {name: each for name, each in how.items() if name not in ("lora", "call")}
    layer = layers.MultiHeadAttention(**{"num_heads": 2, "key_dim": 8, **made})
    layer(x := normal(rng := np.random.default_rng(0), 4, 5, 6), x)
    if "lora" in how:
        layer.value_dense.enable_lora(how["lora"])
    scramble(rng, layer)
    trace = compare(lambda x: [*tf.nest.flatten(layer(x, x, **how.get("call", {}))), *layer.losses], [x])
    assert "absorbed attention" not in trace.rewrites


@pytest.mark.parametrize(
    ("key_shape", "how"),
    [
        pytest.param((2, 3, 2, 5), {}, marks=keras_mended((3, 15), "may lack grouped heads")),
        ((2, 3, 4, 5), {"bias": tf.range(3.0)}),
        ((2, 3, 4, 5), {"scale": tf.constant(0.3)}),
    ],
    ids=["grouped heads", "a bias", "a tensor as the scale"],
)
def test_other_attention_is_left_to_keras(key_shape, how):
    rng = np.random.default_rng(0)
    inputs = [normal(rng, *shape) for shape in ((2, 3, 4, 5), key_shape, key_shape)]
    assert not compare(with_gradients(lambda *each: keras.ops.dot_product_attention(*each, **how)), inputs).rewrites


@pytest.mark.parametrize(
    ("equation", "shape", "bias_axes", "is_a_product"),
    [
        ("abc,cde->abde", (3, 2, 5), "de", True),
        ("abc,cde->abde", (3, 2, 5), "bd", True),
        ("abc,bcd->ad", (2,), None, True),
        ("abc,cbd->ad", (2,), None, False),
        ("abc,cd->adb", (3, 3), "d", False),
        ("abc,bcd->abd", (3, 2), None, False),
        ("...c,cd->...d", (2,), "d", False),
    ],
)
def test_einsum_dense(equation, shape, bias_axes, is_a_product):
    rng, layer = np.random.default_rng(0), layers.EinsumDense(equation, shape, "tanh", bias_axes)
    layer(x := normal(rng, 4, 3, 3))
    assert bool(compare(with_gradients(layer, scramble(rng, layer).weights), [x]).rewrites) == is_a_product


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    x = 4 * normal(np.random.default_rng(0), 50, 7)
    assert compare(with_gradients(lambda x: keras.activations.gelu(x, approximate)), [x]).rewrites == {"GELU"}


@pytest.mark.parametrize("x", [0.0, 1e-39, -1e-30, 1e-19, -7.0, 7.0, -1e6, 1e6, -1e30])
def test_gelu_near_zero_and_far_from_it(x):
    def body(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = keras.activations.gelu(x)
        return y, tape.gradient(y, x)

    assert compare(body, [np.full(16, x, "float32")]).rewrites == {"GELU"}


@pytest.mark.parametrize("seed", range(4))
def test_dropout(seed):
    rng = np.random.default_rng(seed)
    x, layer = normal(rng, *rng.integers(5, 40, 1 + seed)), layers.Dropout(pick(rng, 0.1, 0.5, rng.random()), seed=seed)
    x.flat[:3] = np.nan, np.inf, -np.inf
    body = with_gradients(lambda x: layer(x, training=True))
    assert compare(body, [x], layer.variables, calls=2, tolerance=0).rewrites == {"Dropout"}


def test_dropout_keeps_an_element_whose_draw_is_just_the_rate():
    draw = tf.random.stateless_uniform([6], [1, 2]).numpy()[3]
    rates = [float(draw), float(np.nextafter(draw, np.float32(1))), float(draw) + 1e-12]
    trace = compare(lambda x: [tf.nn.experimental.stateless_dropout(x, each, [1, 2]) for each in rates], [tf.ones(6)])
    assert trace.rewrites == {"Dropout"}


@pytest.mark.parametrize("layer", [layers.Dropout(0.5, (4, 1, 1)), layers.SpatialDropout1D(0.5), layers.Dropout(0.0)])
def test_dropout_of_whole_slices_is_left_to_keras(layer):
    assert not compare(lambda x: layer(x, training=True), [tf.ones((4, 3, 5))], layer.variables).rewrites


@pytest.mark.parametrize("seed", range(4))
def test_cross_entropy(seed):
    rng = np.random.default_rng(seed)
    logits = 5 * normal(rng, *rng.integers(2, 7, 2 + seed % 2))
    labels = rng.integers(logits.shape[-1], size=logits.shape[:-1]).astype(pick(rng, "int32", "float32"))
    loss = keras.losses.SparseCategoricalCrossentropy(seed < 2, ignore_class=1 if seed == 1 else None, reduction=None)
    body = with_gradients(lambda x: loss(labels, x if seed < 2 else keras.activations.softmax(x)))
    assert compare(body, [logits]).rewrites == {"cross-entropy"}


@pytest.mark.parametrize("seed", range(8))
def test_adam(seed):
    rng = np.random.default_rng(seed)
    table, dense = layers.Embedding(9, 3), layers.Dense(2)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), table, dense])
    optimizer = pick(rng, keras.optimizers.Adam, keras.optimizers.AdamW)(
        pick(rng, 0.1, keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)),
        beta_1=pick(rng, 0.9, 0.5),
        beta_2=pick(rng, 0.999, 0.9),
        epsilon=pick(rng, 1e-7, 0.1),
        **pick(rng, {}, {}, {"clipnorm": 0.1}, {"use_ema": True}, {"gradient_accumulation_steps": 2}),
    )
    optimizer.build(model.weights)

    def body(tokens):  # they repeat, and leave some rows out
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model((tokens + tf.cast(optimizer.iterations, tf.int32)) % 9)))
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss

    tokens = rng.integers(4, size=(4, 5), dtype="int32")
    trace = compare(body, [tokens], [*model.weights, *optimizer.variables], calls=4)
    assert trace.rewrites == (set() if optimizer.gradient_accumulation_steps else {"Adam"})  # it steps in a branch
    assert {id(each.value) for each in optimizer.variables if each.ndim} <= set(map(id, trace.written_variables))


BAD_VALUES = {
    "BatchNormalization": lambda: layers.BatchNormalization(),
    "recurrent layers": lambda: layers.LSTM(3, return_sequences=True),
    "LayerNormalization": lambda: layers.LayerNormalization(),
    "attention": lambda: layers.Lambda(lambda x: keras.ops.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)),
    "GELU": lambda: layers.Activation("gelu"),
    "cross-entropy": lambda: layers.Lambda(
        lambda x: keras.ops.sparse_categorical_crossentropy(tf.ones((4, 5)), x, from_logits=True)
    ),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_nan_or_an_infinity_spoils_the_same_outputs(name):
    x, layer = normal(np.random.default_rng(0), 4, 5, 6), BAD_VALUES[name]()
    x[0, 1, 0], x[1, 2, 1], x[2, 3, 2] = np.nan, np.inf, -np.inf
    layer.build(x.shape)
    assert compare(lambda x: layer(x, training=True), [x], layer.variables).rewrites == {name}


@pytest.mark.parametrize(("label", "batch"), [(-1, 1), (3, 1), (3, 0)])
def test_a_label_out_of_range_raises_tensorflows_own_error(label, batch):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    trainer = SafeTrainer(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the valid range"):
        trainer.fit(np.ones((4, 2)), np.roll([0, label, 0, 0], 2 * batch), 2, shuffle=False, verbose=0)
    assert trainer.plan.rewrites == ("cross-entropy",) * batch  # the check needs a sound first batch
