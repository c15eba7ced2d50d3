"""When the collector runs."""

import gc
import time
import weakref

import numpy as np
import pytest

from safetrain.cures.collector import Collector
from safetrain.memory.sizes import MIB


class Cycle:
    def __init__(self, size):
        self.itself, self.weights = self, np.ones(size, "uint8")


@pytest.fixture
def collector():
    gc.collect()
    gc.disable()
    yield Collector(time.monotonic() - 3600)
    gc.enable()


def is_freed(collector, size, **how):
    dead = weakref.ref(Cycle(size))
    collector.collect_if_due(**how)
    return dead() is None


def test_once_dead_models_were_found_each_new_one_is_a_reason_to_collect(collector):
    assert not is_freed(collector, 1, at_a_new_model=True)
    assert is_freed(collector, 64 * MIB)
    assert not is_freed(collector, 1)
    assert [is_freed(collector, 1, at_a_new_model=True) for _ in range(4)] == [True, True, True, False]
