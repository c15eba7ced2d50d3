"""Compares what a reader gives with its library's own conversion to NumPy."""

import numpy as np

from safetrain.data.inputs import Batching, data_of, open_feed


def read_all(x, y=None, batch_size=3, **how):
    """Return one pass's batches, joined."""
    with open_feed(data_of(x, y), Batching(batch_size, training=True, seed=1, **how)) as feed:
        feed.begin_epoch()
        batches = [chunk.batch(chunk.start) for chunk in iter(lambda: feed.take(1), None)]
    return [np.concatenate([each.numpy() for each in column]) for column in zip(*batches)]


def assert_reads_as(given, expected):
    """Assert the values, and the dtype but for the cast of floats, both in turn and shuffled."""
    expected = np.asarray(expected)
    if expected.dtype.kind in "OU" and isinstance(expected.flat[0], (str, bytes)):
        expected = np.vectorize(lambda text: text.encode() if isinstance(text, str) else text, [object])(expected)
    elif expected.dtype.kind in "fO":
        expected = expected.astype("float32")
    for shuffle in (False, True):
        values, rows = read_all(given, np.arange(len(expected)), shuffle=shuffle)
        np.testing.assert_array_equal(values, expected[rows], strict=True)
