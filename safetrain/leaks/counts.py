"""Cheap counts of what TensorFlow, pyplot and Python hold, and a search for the live instances of a class."""

import sys
from collections.abc import Iterator
from typing import Any

from safetrain._private import counters
from safetrain.memory import collection


def read_counts() -> dict[str, int]:
    return {
        "traced graphs": counters.function_count(),
        "custom gradients": len(counters.custom_gradients()),
        "py_function entries": len(counters.py_functions()),
        "ops in the default graph": counters.default_graph_ops(),
        "open figures": open_figures(),
        "Python objects": sys.getallocatedblocks(),
    }


def open_figures() -> int:
    fignums = getattr(sys.modules.get("matplotlib.pyplot"), "get_fignums", list)
    return len(fignums())


def live_instances(*classes: type) -> list[Any]:
    """Return every instance of these classes that the garbage collector knows."""
    wanted = {kind for base in classes for kind in _with_subclasses(base)}
    # An instance refers to its class. A list of all objects would include tuples that other threads are still building.
    return [each for each in collection.referrers(*wanted) if type(each) in wanted]


def _with_subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = type.__subclasses__(base)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)
