"""What a killed run has left of a `cache(path)` doesn't stop the next, and a live writer's files stay."""

import shutil
from pathlib import Path

import tensorflow as tf

from safetrain import SafeTrainer
from safetrain._private import datasets
from safetrain.data import cache_locks
from tests.zoo import data, linear


def cached(path):
    return tf.data.Dataset.from_tensor_slices(data(4000)).batch(4).cache(path)


def test_only_a_lock_without_a_writer_is_removed():
    Path("live").mkdir()
    next(writer := iter(cached("live/rows")))
    assert datasets.cache_file(cached("live/rows")) == "live/rows"
    shutil.copytree("live", "killed")
    assert list(Path("killed").glob("*.lockfile"))
    SafeTrainer(model := linear()).fit(cached("killed/rows"), verbose=0, shuffle=False)
    assert int(model.optimizer.iterations) == 1000
    cache_locks.remove_stale(cached("live/rows"))
    assert list(Path("live").glob("*.lockfile"))
    assert len(list(writer)) == 999
