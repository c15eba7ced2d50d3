"""A table for the few bytes that a cure must remember of every call."""

import numpy as np

_MOST_RECENT = 4096


class IntTable:
    """A mapping from 64-bit integers to 32-bit ones. An entry takes 12 bytes, where a dict's takes about 100."""

    def __init__(self) -> None:
        self._keys, self._values = np.empty(0, np.int64), np.empty(0, np.int32)
        self._recent: dict[int, int] = {}

    def get(self, key: int) -> int | None:
        if (value := self._recent.get(key)) is not None:
            return value
        at = self._keys.searchsorted(key)
        return int(self._values[at]) if at < len(self._keys) and self._keys[at] == key else None

    def set(self, key: int, value: int) -> None:
        if key not in self._recent and self.get(key) is not None:
            self._values[self._keys.searchsorted(key)] = value
            return
        self._recent[key] = value
        if len(self._recent) >= max(_MOST_RECENT, len(self._keys) // 64):
            keys = sorted(self._recent)
            places = self._keys.searchsorted(keys)
            self._keys = np.insert(self._keys, places, keys)
            self._values = np.insert(self._values, places, [self._recent[each] for each in keys])
            self._recent = {}

    def items(self) -> list[tuple[int, int]]:
        return [*zip(self._keys.tolist(), self._values.tolist(), strict=True), *self._recent.items()]
