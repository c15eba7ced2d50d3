"""Cheap garbage collections. A full one walks the half million objects that importing TensorFlow makes.

While `old_objects_frozen` holds, those are in Python's permanent generation, and a collection walks only the rest.
"""

import atexit
import contextlib
import gc
from collections.abc import Iterator
from typing import Any

# Python freezes a few hundred objects itself. More are the program's own doing, which is left alone.
_FROZEN_BY_PYTHON = 10_000


class _State:
    """What is frozen at present."""

    is_ours = False
    holds_only_modules = True
    """If not, some frozen objects may die, and only a full collection would free them."""
    is_young_collection = False


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Allow `freeze` in the block. The program's own `gc.collect()` still frees all that it would."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        yield
        return
    _State.is_ours = _State.holds_only_modules = True
    gc.callbacks.append(_around_a_collection)
    atexit.register(gc.unfreeze)  # or a file that is held in a frozen cycle would never be flushed
    try:
        yield
    finally:
        _State.is_ours = False
        gc.callbacks.remove(_around_a_collection)
        atexit.unregister(gc.unfreeze)
        gc.unfreeze()


def freeze(*, only_modules: bool) -> None:
    """Leave all present objects out of later young collections."""
    if _State.is_ours:
        _State.holds_only_modules &= only_modules
        gc.freeze()


def may_hide_garbage() -> bool:
    """Tell whether a full collection could free more than a young one."""
    return _State.is_ours and not _State.holds_only_modules


def collect_young() -> None:
    """Collect the garbage among the objects that aren't frozen."""
    _State.is_young_collection = True
    try:
        gc.collect()
    finally:
        _State.is_young_collection = False


def referrers(*objects: Any, of_modules: bool = False) -> list[Any]:
    """Return what `gc.get_referrers` would if nothing were frozen; what imports have made, only if `of_modules`."""
    with contextlib.ExitStack() as undo:
        # TensorFlow's graphs allocate while they are walked. A collection that this set off would crash the walk.
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        if may_hide_garbage() or (of_modules and _State.is_ours):
            undo.callback(freeze, only_modules=False)
            gc.unfreeze()
        return gc.get_referrers(*objects)


def instances(kind: type) -> list[Any]:
    """Return the live objects of a class that is written in Python, and of its subclasses."""
    kinds = [kind]
    for each in kinds:  # which grows as the loop goes
        kinds += type.__subclasses__(each)
    return [each for each in referrers(*kinds) if type(each) in kinds]


def _around_a_collection(phase: str, info: dict[str, int]) -> None:
    """Make a full collection of any that was asked for. Python begins its own only when its count is over."""
    if info["generation"] == 2 and may_hide_garbage() and not _State.is_young_collection:
        if phase == "stop":
            gc.freeze() if not gc.get_freeze_count() else None
        elif gc.get_count()[0] <= gc.get_threshold()[0] or not gc.isenabled():
            gc.unfreeze()
