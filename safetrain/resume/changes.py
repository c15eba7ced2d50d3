"""What has changed in a Python object since training began, in a form that a checkpoint can hold and put back."""

import collections
import copy
import inspect
import io
import itertools
import operator
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain.fingerprints.values import checksum
from safetrain.introspection.generators import get_state, set_state
from safetrain.introspection.libraries import is_followed
from safetrain.introspection.lookups import Identity, put
from safetrain.introspection.reach import COMPARED_WHOLE, Reach, is_a_handle
from safetrain.introspection.uses import is_array_like
from safetrain.introspection.walk import KERAS_OWNERS, VARIABLES, Path, Slot, has_random_state
from safetrain.state.tracked import refill
from safetrain.variables import assign, describe, raw, variables_of, view

Stored = list[dict[str, Any]]

_SEQUENCE_ITERATORS: tuple[Any, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_ROWS_OF_A_FRAME = _MOST_KEYS = 1024
_COST_OF_AN_ARRAY = 4096  # each is a file in the checkpoint


class Found(NamedTuple):
    """The changes of one root."""

    stored: Stored
    lost: list[Path]
    """What has changed, or may have, and can't be stored."""
    made_late: list[Any]
    """The lost objects that had nothing in their place at the start, such as a variable that step 0 makes."""


class _Mark(NamedTuple):
    """A slot's earlier content, as far as it takes to notice a change."""

    identity: int
    content: Any
    parts: int | dict[Any, int | None] | None = None
    """The length of a plain list, or the checksum of each item of a plain dict."""


class Changes:
    """A root as it was when this was made, to compare with later.

    Args:
        walk: Returns the root's reach as it is now.
    """

    def __init__(self, walk: Callable[[], Reach]) -> None:
        self._walk = walk
        self._marks = self.marks()
        self._ever_changed: set[Path] = set()

    def marks(self) -> dict[Path, _Mark]:
        return {path: _Mark(id(slot.value), _content(slot), _parts(slot)) for path, slot in self._walk().slots.items()}

    def slots(self) -> list[Slot]:
        return list(self._walk().slots.values())

    def assume_changed(self, has_changed: Callable[[Slot], bool]) -> None:
        self._ever_changed.update(slot.path for slot in self.slots() if has_changed(slot))

    def ignore_changes_since(self, earlier: dict[Path, _Mark]) -> None:
        """Leave out of checkpoints what has changed since the `earlier` marks. A resumed run will change it again."""
        now = self.marks()
        self._marks |= {
            path: now[path] for path in now if path not in earlier or earlier[path].content != now[path].content
        }

    def collect(self, tracked: Collection[int], most_bytes: int) -> Found:
        """Return copies of the changed values."""
        found, dropped = Found([], [], []), set[Path]()
        slots = self._walk().slots
        for path, slot in slots.items():
            mark, value = self._marks.get(path), slot.value
            is_saved_elsewhere = id(value) in tracked and mark is not None and mark.identity == id(value)
            if is_saved_elsewhere or any(each.path in dropped for each in slot.ancestors()):
                continue
            if mark is None or mark.content != _content(slot) or path in self._ever_changed:
                self._ever_changed.add(path)
                entry = _entry(slot, mark)
                if entry is not None and (size := _nbytes(entry["value"])) <= most_bytes:
                    most_bytes -= size
                    found.stored.append(copy.deepcopy(entry))
                    continue
                dropped.add(path)
                if entry is not None or not (_is_no_state(value, tracked) or _is_a_librarys_cache(slot)):
                    found.lost.append(path)
                    if entry is None and (mark is None or isinstance(mark.content, int)):
                        found.made_late.append(value)
        return found

    def restore(self, stored: Stored, *, is_underway: bool = False) -> list[Path]:
        """Put stored changes back, and return the paths of those that have no place here.

        Args:
            is_underway: Whether these very objects have been through the saved part of the fit.
        """
        slots, missing = self._walk().slots if stored else {}, []
        for entry in stored:
            self._ever_changed.add(path := tuple(entry["path"]))
            if is_underway and path in self._marks:
                self._marks[path] = self._marks[path]._replace(parts=None)
            present = slots[path].value if path in slots else None
            value = _with_present_part(copy.deepcopy(entry), present, self._marks.get(path))
            missing += [path] * (not _restore(path, value, entry["as"], slots))
        return missing


def _content(slot: Slot) -> Any:
    value = slot.value
    if slot.checksum is not None:
        return slot.checksum
    if has_random_state(value):
        return "generator", checksum(get_state(value))
    if isinstance(value, VARIABLES):
        return "variable", checksum(view(value)) if value.dtype != tf.resource else None
    if slot.is_entered and not callable(value):
        return type(value), len(value) if isinstance(value, (list, tuple, collections.deque)) else None
    if isinstance(value, Iterator) and not is_a_file(value):
        return "iterator", _progress(value)
    if isinstance(value, (list, dict, set, collections.deque)):  # too long to go through
        return Identity(value), len(value)
    if is_array_like(value) and hasattr(value, "iloc"):
        return Identity(value), value.shape, checksum(value.tail(_ROWS_OF_A_FRAME).to_numpy(dtype=str))
    return Identity(getattr(value, "__func__", value))


def _parts(slot: Slot) -> int | dict[Any, int | None] | None:
    if slot.checksum is None or type(slot.value) not in (list, dict):
        return None
    if isinstance(slot.value, list):
        return len(slot.value)
    return (
        {key: checksum(each, COMPARED_WHOLE) for key, each in slot.value.items()}
        if len(slot.value) <= _MOST_KEYS
        else None
    )


def _older_part(value: Any, mark: _Mark) -> int | list[Any] | None:
    """Return how much of a list, or which keys of a dict, the fit has left as it found them."""
    if isinstance(mark.parts, int):
        return mark.parts if checksum(value[: mark.parts], COMPARED_WHOLE) == mark.content else None
    if mark.parts is None or not mark.parts.keys() <= value.keys():
        return None
    return [key for key, then in mark.parts.items() if checksum(value[key], COMPARED_WHOLE) == then]


def _with_present_part(entry: dict[str, Any], present: Any, mark: _Mark | None) -> Any:
    """Return a stored list or dict with this run's older part. The script around the fit may have changed."""
    value, older = entry["value"], entry.get("older")
    if older is None or mark is None or mark.parts is None or type(present) is not type(value):
        return value
    if isinstance(mark.parts, int):
        return [*present[: mark.parts], *value[older:]]
    own = {key: each for key, each in value.items() if key not in older}
    return {key: present[key] for key in mark.parts if key in present} | own


def _entry(slot: Slot, mark: _Mark | None) -> dict[str, Any] | None:
    value, path = slot.value, list(slot.path)
    if slot.checksum is not None:
        # Others may hold the same list or array, and must then see the change too.
        is_same_object = mark is not None and mark.identity == id(value)
        older = _older_part(value, mark) if mark and is_same_object else None
        return {"path": path, "value": value, "as": "in place" * is_same_object, "older": older}
    if is_a_file(value) and not value.closed and value.writable() and isinstance(getattr(value, "name", None), str):
        return {"path": path, "value": [value.name, "a" + "b" * ("b" in value.mode)], "as": "file"}
    if mark is None or not isinstance(mark.content, tuple):
        return None
    if has_random_state(value) and mark.content[0] == "generator":
        return {"path": path, "value": get_state(value), "as": "generator"}
    if isinstance(value, VARIABLES) and mark.content[0] == "variable":
        return {"path": path, "value": view(value), "as": "variable"}
    if isinstance(value, (itertools.count, *_SEQUENCE_ITERATORS)) and mark.identity == id(value):
        return {"path": path, "value": _progress(value), "as": "iterator"}
    return None


def _restore(path: Path, value: Any, how: str, slots: dict[Path, Slot]) -> bool:
    present: Any = slots[path].value if path in slots else None
    if how == "generator":
        if fits := has_random_state(present):
            set_state(present, value)
        return fits
    if how == "variable":
        if fits := isinstance(present, VARIABLES) and describe(present) == describe(value):
            assign(present, value)
        return fits
    if how == "iterator":
        if fits := isinstance(present, Iterator) and isinstance(done := _progress(present), (int, float)):
            collections.deque(itertools.islice(present, max(0, round(value - done))), 0)
        return fits
    if how == "file":  # which the callback opened in a step that won't come again
        if is_a_file(present) or not os.path.exists(value[0]):
            return is_a_file(present)
        value = open(value[0], "ab" if "b" in value[1] else "a")  # noqa: SIM115
    if how == "in place" and refill(present, value):
        return True
    value = tf.constant(value) if how == "tensor" else value  # as format 2 has one
    return path[:-1] in slots and slots[path[:-1]].is_entered and put(slots[path[:-1]].value, path[-1], value)


def _progress(iterator: Any) -> Any:
    """Return something that changes as an iterator moves on. For a count or a sequence, it is a rising number."""
    if isinstance(iterator, itertools.count):
        start, _, step = repr(iterator)[6:-1].partition(", ")
        return float(start) / float(step or 1) if float(step or 1) else 0.0
    if isinstance(iterator, _SEQUENCE_ITERATORS):
        return -operator.length_hint(iterator)
    if inspect.isgenerator(iterator):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, [checksum(each, 0) or id(each) for each in frame.f_locals.values()])
    return object()  # nothing shows how far it has come


def is_a_file(value: Any) -> bool:
    return isinstance(value, io.IOBase)


def _is_a_librarys_cache(slot: Slot) -> bool:
    holder = slot.parent.value if slot.parent else None
    return str(slot.path[-1]).startswith("_") and not (isinstance(holder, dict) or is_followed(holder))


def _is_no_state(value: Any, tracked: Collection[int]) -> bool:
    """Tell whether a callback that has made an object would lose nothing in making it again."""
    if isinstance(value, KERAS_OWNERS):  # as a model that shows an inner layer's outputs
        return all(id(raw(each)) in tracked for each in variables_of(value))
    if isinstance(value, (list, tuple, dict)):
        items = list(value.values() if isinstance(value, dict) else value)
        return bool(items) and all(_is_no_state(each, tracked) for each in items)
    is_a_function = (inspect.isroutine(value) or isinstance(value, np.ufunc)) and not is_followed(value)
    return (
        is_a_function or (is_a_handle(value) and not inspect.isgenerator(value)) or isinstance(value, tf.data.Dataset)
    )


def _nbytes(value: Any) -> int:
    if isinstance(value, (list, tuple, set, collections.deque, dict)):
        return sum(map(_nbytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, (np.ndarray, tf.Tensor)):
        return np.asarray(value).nbytes + _COST_OF_AN_ARRAY
    return 8 + (len(value) if isinstance(value, (str, bytes)) else 0)
