"""Seeded models, losses and data of awkward scales, each trained by Keras and by a trainer.

The layers are just large enough for the rewrites' real thresholds. Odd seeds leave too little room for a whole batch.
For more seeds than the tests take: python -m tests.tracing.composed START STOP
"""

import contextlib
import sys
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses

from safetrain import MemoryLimitError, SafeTrainer
from safetrain.memory import MemoryGuard
from safetrain.steps import sizing
from safetrain.tracing import footprint
from safetrain.tracing.rewrites import xla_clusters
from tests.tracing.rewrites.oracle import pick

LENGTH, WIDTH, CLASSES, STEPS = 32, 64, 4096, 2
_clusters = {}  # the seeds share these, and leave the process's budget to the other tests


def by_name(rng, options):
    name = pick(rng, *options)
    return name, options[name]


def on_images(layer):
    return lambda x: layers.Reshape((LENGTH, WIDTH))(layer(layers.Reshape((4, 8, WIDTH))(x)))


def op(function):
    return layers.Lambda(function, output_shape=lambda shape: shape)


DATA = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "tiny": lambda rng, shape: 1e-5 * rng.normal(size=shape),
    "huge": lambda rng, shape: 1e4 * rng.normal(size=shape),
    "far from zero": lambda rng, shape: 1e3 + rng.normal(size=shape),
    "mostly white": lambda rng, shape: 255.0 * (rng.random(shape) > 0.03),
    "mostly zero": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.02),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "columns of all scales": lambda rng, shape: (3 + rng.normal(size=shape)) * np.logspace(-4, 4, WIDTH),
    "sorted rows": lambda rng, shape: rng.normal(size=shape) + np.linspace(0, 50, shape[0])[:, None, None],
}
BLOCKS = {
    "batch norm": lambda x: layers.BatchNormalization(momentum=0.5)(x),
    "bare batch norm": lambda x: on_images(layers.BatchNormalization(epsilon=1e-7, scale=False))(x),
    "frozen batch norm": lambda x: layers.BatchNormalization(trainable=False)(x),
    "layer norm": lambda x: layers.LayerNormalization()(x),
    "gelu": lambda x: layers.Dense(WIDTH, "gelu")(x),
    "dropout": lambda x: layers.Dropout(0.3)(layers.Dense(WIDTH)(x)),
    "einsum": lambda x: layers.EinsumDense("abc,cd->abd", (LENGTH, WIDTH), "tanh", bias_axes="d")(x),
    "attention": lambda x: x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True),
    "convolution": lambda x: layers.Conv1D(WIDTH, 3, padding="same", activation="tanh")(x),
    "depthwise": lambda x: on_images(layers.DepthwiseConv2D(5, padding="same"))(x),
    "recurrent": lambda x: layers.Dense(WIDTH)(layers.GRU(16, return_sequences=True)(x)),
    "centred on the batch": lambda x: op(lambda h: h - tf.reduce_mean(h, 0))(layers.Dense(WIDTH)(x)),
    "mixed with a neighbour": lambda x: op(lambda h: h + tf.roll(h, 1, 0) / 2)(layers.Dense(WIDTH)(x)),
}


def errors(y, predicted):
    return tf.reshape(tf.square(tf.reshape(y, [-1, 1]) / CLASSES - predicted), [-1])


def sparse(**options):
    return lambda: losses.SparseCategoricalCrossentropy(**options)


# The head's units and activation, and what makes its loss.
HEADS = {
    "logits": (CLASSES, None, sparse(from_logits=True)),
    "softmax": (CLASSES, "softmax", sparse()),
    "plain softmax": (CLASSES, tf.nn.softmax, sparse()),
    "plain softmax for logits": (CLASSES, tf.nn.softmax, sparse(from_logits=True)),
    "an ignored class": (CLASSES, None, sparse(from_logits=True, ignore_class=0, reduction="sum")),
    "squares": (1, None, lambda: errors),
    "huber": (1, "sigmoid", losses.Huber),
    "hardest rows": (1, None, lambda: lambda y, p: tf.reduce_mean(tf.sort(errors(y, p), direction="DESCENDING")[:16])),
    "root of the mean": (1, None, lambda: lambda y, p: tf.sqrt(tf.reduce_mean(errors(y, p)))),
    "chosen rows": (1, None, lambda: lambda y, p: tf.reduce_mean(errors(y, p)[tf.reshape(y, [-1]) > 0])),
}
OPTIMIZERS = {
    "SGD": lambda: keras.optimizers.SGD(0.1, global_clipnorm=1.0),
    "momentum": lambda: keras.optimizers.SGD(0.1, momentum=0.9, clipnorm=0.5),
    "Adam": lambda: keras.optimizers.Adam(0.003, epsilon=1e-4),
}


def compose(seed):
    """Return a description, a model, and the arguments of its fit."""
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    rows = pick(rng, 256, 263)
    (scale, draw), (head, (units, activation, loss)) = by_name(rng, DATA), by_name(rng, HEADS)
    blocks, (optimizer, make) = [by_name(rng, BLOCKS) for _ in range(pick(rng, 1, 2))], by_name(rng, OPTIMIZERS)
    x = inputs = keras.Input((LENGTH, WIDTH))
    for _, block in blocks:
        x = block(x)
    x = layers.GlobalAveragePooling1D()(layers.Dense(8, "softsign")(x))
    model = keras.Model(inputs, layers.Dense(units, activation)(x))
    model.compile(make(), loss())
    count = STEPS * rows
    arguments = {
        "x": draw(rng, (count, LENGTH, WIDTH)).astype("float32"),
        "y": (rng.integers(CLASSES, size=count) * (rng.random(count) < 0.8)).astype("float32"),
        "sample_weight": rng.exponential(size=count) if units > 1 and rng.random() < 0.5 else None,
    }
    words = ", ".join([scale, *(name for name, _ in blocks), head, optimizer])
    return words, model, {**arguments, "batch_size": rows, "shuffle": False, "verbose": 0}


@contextlib.contextmanager
def room_for_a_third():
    """Leave a step the room for a third of its rows, whatever this process holds."""
    needs, estimate = [], footprint.Footprint.need

    def left(*_):
        return needs[0].in_parts(needs[0].rows // 3) if needs else 0

    def require(_, nbytes, what):
        if needs and nbytes > left():
            raise MemoryLimitError(f"There is no room for {what}.")

    with (
        mock.patch.object(footprint.Footprint, "need", lambda *args: needs.append(estimate(*args)) or needs[-1]),
        mock.patch.multiple(sizing, _pooled=lambda: 0, _TOO_SMALL_TO_MATTER=0, _MARGIN=1.0, _SURE_OF_THE_MACHINE=1.0),
        mock.patch.object(footprint, "_SETUP_OF_AN_OP", 0),
        mock.patch.multiple(MemoryGuard, left=left, require=require),
    ):
        yield


def outcome(seed):
    """Assert that a trainer gives Keras's result or refuses with a cause before any step, and say which it did."""
    words, model, arguments = compose(seed)
    model.optimizer.build(model.trainable_weights)
    variables = [*model.variables, *model.optimizer.variables]
    start, weights = [each.numpy() for each in variables], model.get_weights()

    def train(owner, jitter=0.0):
        """Return the loss and each weight's change. The `jitter` shows how far rounding alone can move them."""
        rng = np.random.default_rng(0)

        def shaken(value):
            return (value * (1 + jitter * rng.normal(size=value.shape))).astype(value.dtype)

        for variable, value in zip(variables, start):
            variable.assign(shaken(value) if variable.trainable and value.dtype.kind == "f" else value)
        x = shaken(arguments["x"]) if jitter else arguments["x"]
        loss = owner.fit(**{**arguments, "x": x}).history["loss"]
        return [np.array(loss), *(after - before for after, before in zip(model.get_weights(), weights))]

    trainer = SafeTrainer(model)
    with warnings.catch_warnings(), mock.patch.object(xla_clusters, "_clusters", _clusters):
        warnings.filterwarnings("ignore", "(?s).*(from_logits=True|IndexedSlices)")
        try:
            with room_for_a_third() if seed % 2 else contextlib.nullcontext():
                ours = train(trainer)
        except MemoryLimitError as error:
            assert "isn't split into parts, because" in str(error) and "rearranged" not in str(error), (
                f"{words}: {error}"
            )
            np.testing.assert_equal([each.numpy() for each in variables], start)
            return "refused", words
        theirs, noisy = train(model), train(model, 2e-7)
    names = ["loss", *(each.path for each in model.weights)]
    # What should be zero is all rounding: the gradient of attention's key bias, or the mean of what is normalised.
    step = max(np.linalg.norm(each) for weight, each in zip(model.weights, theirs[1:]) if weight.trainable)
    scales = [0.0] + [
        np.linalg.norm(np.sqrt(model.weights[at + 1].numpy())) if each.name == "moving_mean" else step
        for at, each in enumerate(model.weights)
    ]
    for name, scale, *values in zip(names, scales, ours, theirs, noisy, [0.0, *weights]):
        got, expected, other, before = (np.asarray(each, "float64") for each in values)
        gap, change, noise, size = map(np.linalg.norm, (got - expected, expected, other - expected, before))
        allowed = 2e-3 * change + 10 * noise + 1e-6 * size + 1e-5 * scale
        assert gap <= allowed, f"{words}: {name} is off by {gap:.1e}, of {change:.1e}"
    return "split" if trainer.plan.split else "whole", f"{words}; {', '.join(trainer.plan.rewrites)}"


if __name__ == "__main__":
    xla_clusters._MOST_CLUSTERS = 1000
    for number in range(*map(int, sys.argv[1:])):
        try:
            print(number, *outcome(number), sep="\t", flush=True)
        except AssertionError as failure:
            print(number, "WRONG", failure, sep="\t", flush=True)
