"""Traces one body with and without the rewrites, and compares all that it gives and changes."""

import numpy as np
import tensorflow as tf

from safetrain.data import nests
from safetrain.data.layout import Layout, LeafSpec
from safetrain.tracing.devices import Device
from safetrain.tracing.options import Jit
from safetrain.tracing.rewrites.catalogue import NAMES, Choice
from safetrain.tracing.trace import Trace
from safetrain.variables import raw


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def pick(rng, *options):
    return options[rng.integers(len(options))]


def scramble(rng, layer):
    """Zeros and ones, as layers start with, would hide a bias or a scale that is left out."""
    for weight in layer.weights:
        weight.assign(weight + rng.uniform(-0.3, 0.3, weight.shape).astype(weight.dtype))
    return layer


def with_gradients(call, weights=()):
    """Return a body that gives `call`'s outputs, and their gradients for the weights and the float inputs."""

    def body(*inputs):
        sources = [*(each for each in inputs if each.dtype.is_floating), *map(raw, weights)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = tf.nest.flatten(call(*inputs))
            loss = sum(tf.reduce_sum(tf.cast(tf.sin(each + 1), tf.float32)) for each in outputs)
        return [*outputs, *map(tf.convert_to_tensor, tape.gradient(loss, sources))]

    return body


def compare(body, inputs, variables=(), *, compiles=True, open_axes=(), calls=1, tolerance=1e-4):
    """Assert that the results agree, and the variables after them. Return the trace with the rewrites."""
    tensors = [tf.constant(each) for each in inputs]
    shapes = [tuple(None if axis in open_axes else size for axis, size in enumerate(each.shape)) for each in tensors]
    layout = Layout(
        nests.flatten(tuple(tensors))[1], tuple(LeafSpec(x.dtype, shape) for x, shape in zip(tensors, shapes))
    )
    before, results = [each.numpy() for each in variables], []
    for choice in (Choice(), Choice(NAMES, compiles)):
        for variable, value in zip(variables, before):
            variable.assign(value)
        trace = Trace(lambda batch: body(*batch), layout, Jit.OFF, Device(), rewrites=choice)
        outputs = [each.numpy() for _ in range(calls) for each in trace(tensors)]
        results.append([*outputs, *(each.numpy() for each in variables)])
    for theirs, ours in zip(*results, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (np.where(np.isfinite(each), each, np.nan).astype(float) for each in (ours, theirs))
        scale = np.abs(np.nan_to_num(theirs)).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale + 1e-6)
    return trace
