"""Patches of shared objects that act for one trace alone, and end with the last trace that wants them.

A patched class is seen by every thread. So a patch first asks for its `mark`, and passes through where there is none.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from safetrain._private.access import needed


@dataclass
class _Patch:
    """An installed patch, and the number of blocks that hold it."""

    undo: Callable[[], None]
    users: int = 0


@dataclass
class _Mark:
    """A variable creator that changes nothing, and only carries a value."""

    key: Hashable
    value: Any

    def __call__(self, create: Callable[..., Any], **options: Any) -> Any:
        return create(**options)


_patches: dict[Hashable, _Patch] = {}
_lock = threading.RLock()  # never held while the user's code runs


@contextlib.contextmanager
def patched(key: Hashable, install: Callable[[], Callable[[], None]]) -> Iterator[None]:
    """Hold a patch. The first holder in the process runs `install`, and the last runs the undo that it returned."""
    with _lock:
        if key not in _patches:
            _patches[key] = _Patch(install())
        _patches[key].users += 1
    try:
        yield
    finally:
        with _lock:
            _patches[key].users -= 1
            if not _patches[key].users:
                _patches.pop(key).undo()


def marked(key: Hashable, value: Any) -> contextlib.AbstractContextManager[Any]:
    """Make `value` the `mark` of the block, and of the graphs and replica threads that it starts.

    It rides on TensorFlow's stack of variable creators, which reaches those where a thread-local would not.
    """
    return tf.variable_creator_scope(_Mark(key, value))


@needed
def mark(key: Hashable) -> Any:
    """Return the value of the innermost `marked` block, or None outside any."""
    creators = [creator for _, creator in tf.compat.v1.get_default_graph()._variable_creator_stack]
    return next((each.value for each in reversed(creators) if isinstance(each, _Mark) and each.key == key), None)
