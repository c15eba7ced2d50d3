"""The counters that cost next to nothing to read."""

import gc
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from safetrain._private import counters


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
    objects, again = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, range(3))))
    # One call into C, so that no other thread runs while we refer to a tuple that it is still building.
    return list(itertools.compress(objects, map(wanted.__contains__, map(type, again))))


def _with_subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = type.__subclasses__(base)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)
