"""Random numbers for a `PyDataset`'s worker processes.

A forked worker starts with a copy of its parent's generators, so all workers would draw the same numbers, in every
epoch. Instead the generators are seeded anew for each batch, so it doesn't matter which worker takes it.
"""

import hashlib
import json
import random
from typing import Any

import numpy as np

from safetrain._private import editions
from safetrain._private.editions import kinds
from safetrain._private.editions.behaviour import LoaderOptions
from safetrain.introspection.generators import generators_of


def undrawn_seed(data: Any, loading: LoaderOptions) -> int:
    """Return a seed that follows from the generators that `data` may draw from, and leave them where they are."""
    has_workers = isinstance(data, kinds.Sequence) and editions.of(data).loading(data, loading).use_multiprocessing
    return state_of_generators(data) >> 1 if has_workers else 0


def state_of_generators(dataset: Any) -> int:
    """Return a number that changes with any draw from the generators that a data set may use."""
    return _number([_state(each) for each in _generators(dataset).values()])


class WorkerSeeds:
    """The seeds of one epoch's batches, which follow from `key` and the index alone, so that a resume repeats them."""

    def __init__(self, dataset: Any, *key: int) -> None:
        self._generators = [(each, _number(name, key)) for name, each in _generators(dataset).items()]

    def begin_batch(self, index: int) -> None:
        for generator, seed in self._generators:
            if generator is random or isinstance(generator, random.Random):
                generator.seed(f"{seed} {index}")
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)([seed, index]).state
            else:
                kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
                generator.set_state({**kind([seed, index]).state, "has_gauss": 0, "gauss": 0.0})


def _generators(dataset: Any) -> dict[str, Any]:
    """Return the global generators and those that a data set may draw from, by name."""
    global_ones: dict[str, Any] = {"random": random, "np.random": np.random}
    behind_them = {id(module.random.__self__) for module in global_ones.values()}
    own = generators_of("dataset", dataset)
    return global_ones | {name: each for name, each in own.items() if id(each) not in behind_them}


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _number(*parts: Any) -> int:
    """Return 32 bits that depend on all the parts, and are the same in any process."""
    text = json.dumps(parts, default=np.ndarray.tolist)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")
