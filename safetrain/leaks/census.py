"""A heap census: the bytes held by each of the user's names, by TensorFlow's registries, and by other libraries."""

import collections
import dataclasses
import inspect
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from safetrain._private import counters
from safetrain.introspection.authorship import is_users
from safetrain.leaks.counts import live_instances
from safetrain.leaks.holders import Holder, SizeWalk, attributes, file_of, length
from safetrain.leaks.sites import user_frames, variables

_GROWABLE = (list, dict, set, collections.deque)


@dataclasses.dataclass
class Census:
    """The holders of memory at one moment."""

    names: dict[str, Holder]
    files: list[str]
    py_functions: Holder
    gradients: Holder
    library_lengths: dict[str, int]
    library_gains: list[Holder]  # the new items of libraries' global containers, since the census before
    iterators: "weakref.WeakSet[Any]"


def take_census(
    root: object, frames: Iterable[types.FrameType], earlier: Census | None, *, skip: Iterable[object]
) -> Census:
    """Measure all that the user's code can reach from `root`, or from every module and running frame without one.

    Objects in `skip` are accounted for elsewhere.
    """
    walk = SizeWalk()
    walk.skip(skip)
    if root is None:
        for scope, names in _scopes(frames):
            walk.add_names(scope, names)
    walk.measure("fn", root)
    names = dict(walk.table)
    py_functions = walk.measure("py_function", counters.py_functions())
    gradients = walk.measure("gradients", counters.custom_gradients())

    lengths, gains = {}, []
    for name, container in _library_containers():
        lengths[name] = length(container)
        gained = lengths[name] - earlier.library_lengths.get(name, lengths[name]) if earlier else 0
        if gained > 1:
            items = list(dict.values(container) if issubclass(type(container), dict) else container)
            gains.append(walk.measure(name, items[-gained:]))
    iterators = weakref.WeakSet(live_instances(counters.tf_class("OwnedIterator")))
    return Census(names, list(dict.fromkeys(walk.files)), py_functions, gradients, lengths, gains, iterators)


def _scopes(ended: Iterable[types.FrameType]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a label and the variables of each of the user's functions, running or `ended`, and of each module."""
    running = [frame for top in sys._current_frames().values() for frame in user_frames(top)]
    for frame in [*running, *ended]:
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and is_users(code.co_filename):
            yield f"{code.co_filename}\n{code.co_name}", variables(frame)
    for module in list(sys.modules.values()):
        if file := file_of(module):
            yield file, vars(module)


def _library_containers() -> Iterator[tuple[str, Any]]:
    """Yield the lists, dicts and sets that are globals of a library, or attributes of its classes and singletons."""
    seen = set()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("tensorflow", "linecache")) or module is sys or file_of(module):
            continue
        for name, value in attributes(module):
            kind = type(value)
            if kind in (types.FunctionType, types.ModuleType, str) or id(value) in seen or name.startswith("__"):
                continue
            seen.add(id(value))
            if issubclass(kind, _GROWABLE):
                yield f"{module_name}.{name}", value
                continue
            for attribute, inner in attributes(value):
                if issubclass(type(inner), _GROWABLE):
                    yield f"{module_name}.{name}.{attribute}", inner
