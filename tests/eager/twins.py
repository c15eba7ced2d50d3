"""Runs a program without and with the patch, in one process."""

import contextlib
import io

import numpy as np
import tensorflow as tf

import safetrain
from safetrain.eager import log


def outcome(program, keras):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result = program(keras)
    return tf.nest.flatten(result), printed.getvalue()


def same_with_the_patch(program, keras, tolerance=2e-5):
    """Assert that the results agree, and return the patch's record of each model and optimizer, by name."""
    expected, printed = outcome(program, keras)
    with safetrain.patch():
        found, printed_with_the_patch = outcome(program, keras)
    assert (len(found), printed_with_the_patch) == (len(expected), printed)
    for ours, theirs in zip(found, expected):
        if theirs is None or isinstance(theirs, str):
            assert ours == theirs
        else:
            np.testing.assert_allclose(np.asarray(ours, "float64"), np.asarray(theirs, "float64"), tolerance, tolerance)
    return dict(log.rows)
