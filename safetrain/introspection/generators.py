"""Finds the random generators that an object may draw from, and reads and sets their state."""

import inspect
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from safetrain._private import models
from safetrain.introspection import lookups
from safetrain.introspection.authorship import is_users
from safetrain.introspection.walk import KERAS_OWNERS, Slot, Walk, has_random_state


class _Search(Walk):
    """A walk that passes over long containers, which hold data."""

    most_items = 32


def generators_of(name: str, root: Any) -> dict[str, Any]:
    """Return the generators that `root` holds or that its code names, each once, under names that begin with `name`."""
    found: dict[int, tuple[str, Any]] = {}
    for slot in _Search(root).slots.values():
        keys = [key for each in slot.path for key in (each if isinstance(each, tuple) else [each])]
        label = ".".join([name, *(str(key) for key in keys if not str(key).startswith("__"))])
        candidates = [(label, slot.value), *((f"{label}.{key}", each) for key, each in _library_globals(slot))]
        for candidate in candidates:
            if has_random_state(candidate[1]):
                found.setdefault(id(candidate[1]), candidate)
    return dict(found.values())


def global_generators() -> dict[str, Any]:
    """Return the generators behind `random`, `np.random` and, once they are seeded, eager `tf.random` calls."""
    behind: dict[str, Any] = {"random": random.random, "np.random": np.random.random}
    found = {**{name: method.__self__ for name, method in behind.items()}, "tf.random": models.eager_seeds()}
    return {name: each for name, each in found.items() if each is not None}


def get_state(item: Any) -> Any:
    """Return the state of a generator, of the module `random`, or of an object that has `get_state()`."""
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    return item.getstate() if item is random or isinstance(item, random.Random) else item.get_state()


def set_state(item: Any, state: Any) -> None:
    """Put back a state that `get_state` returned."""
    if isinstance(item, np.random.Generator):
        item.bit_generator.state = state
    elif item is random or isinstance(item, random.Random):
        item.setstate(state)
    else:
        item.set_state(state)


def remember_generators(generators: Mapping[str, Any]) -> Callable[[], None]:
    """Return a function that puts these generators' present states back."""
    states = [(each, get_state(each)) for each in generators.values()]

    def undo() -> None:
        for generator, state in states:
            set_state(generator, state)

    return undo


def _library_globals(slot: Slot) -> list[tuple[str, Any]]:
    """Return the globals around a library's function, class or object. The walk doesn't read which of them it uses."""
    value = slot.value
    if isinstance(value, (*lookups.PLAIN, *KERAS_OWNERS)) or has_random_state(value):
        return []
    code = value if inspect.isfunction(value) or inspect.isclass(value) else type(value)
    namespace = (
        code.__globals__ if inspect.isfunction(code) else lookups.own_attributes(sys.modules.get(code.__module__))
    )
    return [] if is_users(code) else list(namespace.items())
