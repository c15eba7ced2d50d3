"""Random numbers for a `PyDataset`'s worker processes.

A forked worker starts with a copy of its parent's generators, so all workers would draw the same numbers, in every
epoch. Instead the generators are seeded anew for each batch, so it doesn't matter which worker takes it.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from safetrain._private import editions
from safetrain._private.editions import kinds
from safetrain._private.editions.behaviour import LoaderOptions
from safetrain.leaks.sites import is_users

_KINDS = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_DEPTH = 4
_MOST_ITEMS = 32


def undrawn_seed(data: Any, loading: LoaderOptions) -> int:
    """Return a seed that follows from the generators that `data` may draw from, and leave them where they are."""
    has_workers = isinstance(data, kinds.Sequence) and editions.of(data).loading(data, loading).use_multiprocessing
    return state_of_generators(data) >> 1 if has_workers else 0


def state_of_generators(dataset: Any) -> int:
    """Return a number that changes with any draw from the generators that a data set may use."""
    return _number([_state(each) for each in _generators(dataset).values()])


class WorkerSeeds:
    """The seeds of one epoch's batches. They follow from `key` and the index alone, so a resume repeats them."""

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
    """Return by name the global generators, and those of a data set, of its parts and of their classes' modules."""
    found: dict[str, Any] = {"random": random, "np.random": np.random}
    seen, level = set(), {"dataset": dataset}
    for _ in range(_MOST_DEPTH):
        holders, level = level, {}
        for name, holder in holders.items():
            if id(holder) in seen or isinstance(holder, (type, types.ModuleType, kinds.Layer)):
                continue
            seen.add(id(holder))
            level |= {f"{name}.{key}": part for key, part in _parts(holder)}
        found |= {name: each for name, each in level.items() if issubclass(type(each), _KINDS)}
    once = {id(each): name for name, each in reversed(found.items()) if not isinstance(each, random.SystemRandom)}
    return {name: each for name, each in found.items() if once.get(id(each)) == name}


def _parts(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, (list, tuple, dict)):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return list(items) if len(holder) <= _MOST_ITEMS else []
    if isinstance(holder, functools.partial):
        return [("func", holder.func), *enumerate(holder.args), *holder.keywords.items()]
    if inspect.ismethod(holder) or (inspect.isbuiltin(holder) and isinstance(holder.__self__, _KINDS)):
        return [("self", holder.__self__)]
    if not (own := getattr(holder, "__dict__", None)) and not inspect.isfunction(holder):
        return []
    kinds = type(holder).__mro__
    shared = [*map(vars, kinds), *(getattr(sys.modules.get(kind.__module__), "__dict__", {}) for kind in kinds)]
    functions = [each for kind in kinds for each in vars(kind).values() if inspect.isfunction(each)]
    if inspect.isfunction(holder):
        shared, functions = [holder.__globals__], [holder]
    outside = [item for names in shared for item in list(names.items()) if issubclass(type(item[1]), _KINDS)]
    return [*outside, *(item for each in functions for item in _named_by(each)), *(own or {}).items()]


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield what a function reaches without an argument: its closure, its defaults and the globals that it names."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    yield from ((f"default {number}", value) for number, value in enumerate(function.__defaults__ or ()))
    if is_users(code.co_filename):
        yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _number(*parts: Any) -> int:
    """Return 32 bits that depend on all the parts, and are the same in any process."""
    text = json.dumps(parts, default=np.ndarray.tolist)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")
