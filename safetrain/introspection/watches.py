"""Watches: each remembers one value, and can tell whether it is still the same."""

import abc
import operator
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from safetrain.introspection.lookups import PLAIN, Lookup, reference, same

WatchKey = tuple[int, Any, bool]
"""The id of a holder, the key that is watched in it, and whether that is an item's key."""

# Up to this size an array is compared with a copy, which takes about 0.1 ms a MiB.
COPIED_BYTES = 16 << 20
_PIECE_BYTES = 256 << 10


class Watch(abc.ABC):
    """A value that a trace has read. Its holder is held weakly if it can be; once that is gone, nothing differs."""

    def __init__(self, name: str, holder: Any) -> None:
        self.name, self.holder = name, reference(holder)

    @abc.abstractmethod
    def differs(self) -> bool:
        """Tell whether the value has changed."""

    def describe(self) -> str:
        return f"`{self.name}`, which it reads from outside, keeps changing"


class ValueWatch(Watch):
    """A watch on one attribute or item."""

    def __init__(self, name: str, holder: Any, lookup: Lookup, key: Any, value: Any) -> None:
        super().__init__(name, holder)
        self._lookup, self._key, self._then = lookup, key, reference(value)

    def differs(self) -> bool:
        if (holder := self.holder()) is None:
            return False
        now, then = self._lookup(holder, self._key), self._then()
        if then is None and isinstance(self._then, weakref.ref):
            return True
        return now is not then and not same(now, then)

    def describe(self) -> str:
        now = self._lookup(self.holder(), self._key)
        return f"{super().describe()}: it was {self._then()!r:.80}, and is now {now!r:.80}"


class ItemsWatch(Watch):
    """A watch on all that `items(holder)` gives, in order."""

    def __init__(self, name: str, holder: Any, items: Callable[[Any], Iterable[Any]]) -> None:
        super().__init__(name, holder)
        self._items, self._then = items, list(items(holder))

    def differs(self) -> bool:
        if (holder := self.holder()) is None:
            return False
        now, then = list(self._items(holder)), self._then
        return len(now) != len(then) or not (all(map(operator.is_, now, then)) or all(map(_alike, now, then)))


class AttributesWatch(Watch):
    """A watch on all of an object's attributes, in any order, except those whose value `is_ignored`."""

    def __init__(self, name: str, holder: Any, is_ignored: Callable[[Any], bool]) -> None:
        super().__init__(name, holder)
        self._is_ignored = is_ignored
        self._count, self._then = len(vars(holder)), self._of(holder)

    def differs(self) -> bool:
        if (holder := self.holder()) is None:
            return False
        now, then = vars(holder), self._then
        if len(now) == self._count and all(map(operator.is_, map(now.get, then), then.values())):
            return False
        return self._of(holder).keys() != then.keys() or not all(map(_alike, map(now.get, then), then.values()))

    def _of(self, holder: Any) -> dict[str, Any]:
        return {key: value for key, value in vars(holder).items() if not self._is_ignored(value)}


class NumbersWatch(Watch):
    """A watch on a list or a dict of plain values, which Python's own comparison runs through the fastest."""

    def __init__(self, name: str, holder: Any) -> None:
        super().__init__(name, holder)
        self._base: Any = dict if isinstance(holder, dict) else list
        self._then: Any = self._base.copy(holder)

    def differs(self) -> bool:
        try:
            return (holder := self.holder()) is not None and self._base.__ne__(self._then, holder)
        except Exception:  # it now holds an array or a tensor, which has no truth value
            return True


class ArrayWatch(Watch):
    """A watch that compares `array[index]` with a copy."""

    def __init__(self, name: str, array: np.ndarray, index: tuple[Any, ...]) -> None:
        super().__init__(name, array)
        self._index, self._shape, self._then = index, array.shape, bytearray(np.asarray(array)[index].tobytes())

    def differs(self) -> bool:
        if (array := self.holder()) is None:
            return False
        if array.shape != self._shape:
            return True
        part = np.asarray(array)[self._index]
        is_plain = part.flags.c_contiguous and part.dtype.kind in "biufc"
        return self._then != (part.data if is_plain else part.tobytes())


class HugeArrayWatch(Watch):
    """A watch on a checksum of `array[index]`, which is too large to copy."""

    def __init__(self, name: str, array: np.ndarray, index: tuple[Any, ...]) -> None:
        super().__init__(name, array)
        self._index, self._shape = index, array.shape
        self._then = self._checksum(array)

    def differs(self) -> bool:
        array = self.holder()
        return array is not None and (array.shape != self._shape or self._checksum(array) != self._then)

    def _checksum(self, array: np.ndarray) -> int:
        part = np.asarray(array)[self._index]
        part = part.T if part.flags.f_contiguous else part
        flat: Any = part.reshape(-1) if part.flags.c_contiguous else part.flat
        piece, total = max(1, _PIECE_BYTES // part.itemsize), 0
        for start in range(0, part.size, piece):
            total = zlib.crc32(flat[start : start + piece].tobytes(), total)
        return total


class CopyWatch(Watch):
    """A watch that compares an object, such as a data frame, with a copy of what it held."""

    def __init__(self, name: str, holder: Any, then: Any, equals: Callable[[Any, Any], bool]) -> None:
        super().__init__(name, holder)
        self._then, self._equals = then, equals

    def differs(self) -> bool:
        return (holder := self.holder()) is not None and not self._equals(holder, self._then)


def array_watch(name: str, array: np.ndarray, index: tuple[Any, ...]) -> Watch | None:
    """Return a watch on `array[index]`, or None if nothing can write to it."""
    base: Any = array
    while isinstance(base, np.ndarray) and not base.flags.writeable:
        base = base.base
    if not isinstance(base, (np.ndarray, bytearray, memoryview)):
        return None
    return (ArrayWatch if np.asarray(array)[index].nbytes <= COPIED_BYTES else HugeArrayWatch)(name, array, index)


def _alike(now: Any, then: Any) -> bool:
    return now is then or (isinstance(then, PLAIN) and same(now, then))
