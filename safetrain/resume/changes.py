"""What has changed in a Python object since training began, in a form that a checkpoint can hold and put back."""

import collections
import copy
import io
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from safetrain.fingerprints.values import checksum
from safetrain.introspection.generators import get_state, set_state
from safetrain.introspection.lookups import put
from safetrain.introspection.reach import Reach
from safetrain.introspection.walk import VARIABLES, Path, Slot, has_random_state
from safetrain.variables import assign, describe, view

Stored = list[dict[str, Any]]

_COST_OF_AN_ARRAY = 4096  # each is a file in the checkpoint


class Found(NamedTuple):
    """The changes of one root."""

    stored: Stored
    lost: list[Path]
    """What has changed, or may have, and can't be stored."""
    made_late: list[Any]
    """The lost objects that had nothing in their place at the start, such as a file that step 0 opens."""


class _Mark(NamedTuple):
    """A slot's earlier content, as far as it takes to notice a change."""

    identity: int
    content: Any


class Changes:
    """A root as it was when this was made, to compare with later.

    Args:
        walk: Returns the root's reach as it is now.
        counts: Tells which of its slots are this root's business.
    """

    def __init__(self, walk: Callable[[], Reach], counts: Callable[[Slot], bool] = lambda _: True) -> None:
        self._walk, self._counts = walk, counts
        self._marks = self.marks()
        self._ever_changed: set[Path] = set()

    def marks(self) -> dict[Path, _Mark]:
        return {path: _Mark(id(slot.value), _content(slot)) for path, slot in self._walk().slots.items()}

    def ignore_changes_since(self, earlier: dict[Path, _Mark]) -> None:
        """Leave out of checkpoints what has changed since the `earlier` marks. A resumed run will change it again."""
        now = self.marks()
        self._marks |= {
            path: now[path] for path in now if path not in earlier or earlier[path].content != now[path].content
        }

    def collect(self, tracked: Collection[int], most_bytes: int) -> Found:
        """Return copies of the changed values."""
        found = Found([], [], [])
        slots = self._walk().slots
        for path, slot in slots.items():
            mark, value = self._marks.get(path), slot.value
            is_saved_elsewhere = id(value) in tracked and mark is not None and mark.identity == id(value)
            if is_saved_elsewhere or not self._counts(slot):
                continue
            # Nothing shows how far an iterator has come.
            is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not slot.is_entered
            if is_iterator or mark is None or mark.content != _content(slot) or path in self._ever_changed:
                self._ever_changed.add(path)
                entry = _entry(slot, mark)
                if entry is None or (size := _nbytes(entry["value"])) > most_bytes:
                    found.lost.append(path)
                    if entry is None and (mark is None or isinstance(mark.content, int)):
                        found.made_late.append(value)
                else:
                    most_bytes -= size
                    found.stored.append(copy.deepcopy(entry))
        return found

    def restore(self, stored: Stored) -> list[Path]:
        """Put stored changes back, and return the paths of those that have no place here."""
        slots = self._walk().slots if stored else {}
        self._ever_changed.update(tuple(entry["path"]) for entry in stored)
        return [tuple(entry["path"]) for entry in stored if not _restore(entry, slots)]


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
    return _Same(getattr(value, "__func__", value))


class _Same:
    """An object, compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _entry(slot: Slot, mark: _Mark | None) -> dict[str, Any] | None:
    value, path = slot.value, list(slot.path)
    if slot.checksum is not None:
        # Others may hold the same list or array, and must then see the change too.
        is_same_object = mark is not None and mark.identity == id(value)
        return {"path": path, "value": value, "as": "tensor" if tf.is_tensor(value) else "in place" * is_same_object}
    if mark is None or not isinstance(mark.content, tuple):
        return None
    if has_random_state(value) and mark.content[0] == "generator":
        return {"path": path, "value": get_state(value), "as": "generator"}
    if isinstance(value, VARIABLES) and mark.content[0] == "variable":
        return {"path": path, "value": view(value), "as": "variable"}
    return None


def _restore(entry: dict[str, Any], slots: dict[Path, Slot]) -> bool:
    path, value, how = tuple(entry["path"]), copy.deepcopy(entry["value"]), entry["as"]
    present = slots[path].value if path in slots else None
    if how == "generator":
        if fits := has_random_state(present):
            set_state(present, value)
        return fits
    if how == "variable":
        if fits := isinstance(present, VARIABLES) and describe(present) == describe(value):
            assign(present, value)
        return fits
    if how == "in place" and _refill(present, value):
        return True
    value = tf.constant(value) if how == "tensor" else value
    return path[:-1] in slots and slots[path[:-1]].is_entered and put(slots[path[:-1]].value, path[-1], value)


def _refill(present: Any, value: Any) -> bool:
    if isinstance(present, np.ndarray) and isinstance(value, np.ndarray):
        if fits := present.shape == value.shape and present.dtype == value.dtype and present.flags.writeable:
            present[...] = value
        return fits
    if type(present) is not type(value) or not hasattr(present, "clear"):
        return False
    present.clear()
    (present.update if isinstance(present, (dict, set)) else present.extend)(value)
    return True


def _nbytes(value: Any) -> int:
    if isinstance(value, (list, tuple, set, collections.deque, dict)):
        return sum(map(_nbytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, (np.ndarray, tf.Tensor)):
        return np.asarray(value).nbytes + _COST_OF_AN_ARRAY
    return 8 + (len(value) if isinstance(value, (str, bytes)) else 0)
