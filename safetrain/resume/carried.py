"""What a loop of the user's carries from round to round in Python, outside `track`."""

import inspect
import time
import traceback
from collections.abc import Collection, Mapping, Sized
from typing import Any

from safetrain.fingerprints.values import checksum
from safetrain.introspection.bytecode import names_in_loop
from safetrain.introspection.generators import generators_of, get_state, set_state
from safetrain.introspection.libraries import is_followed
from safetrain.introspection.walk import Children, Path, Slot, Walk, spelled
from safetrain.resume.exactness import warn_inexact

_CLOCKS = (time.time, time.monotonic, time.perf_counter, time.process_time)
_COMPARED_BYTES, _CHECKS, _MOST_NAMED = 1 << 20, 3, 3


class Carried:
    """All that the loop's body reads before it assigns to it. Make it while the `for` asks for its first round.

    Its random generators are saved. Any other value that changes is named, since it may be meant for this run alone.

    Args:
        covered: The ids of the objects in `track`.
    """

    def __init__(self, covered: Collection[int]) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        self._frame = next(filter(is_followed, frames), None)
        self._read, self._temporary = names_in_loop(self._frame) if self._frame else ([], [])
        self._covered, self._checks_left = covered, _CHECKS
        self._generators = generators_of("loop", self._roots())
        self._clocks = [clock() for clock in _CLOCKS]
        self._before = {path: _content(slot) for path, slot in self._values().items() if slot.value is not None}

    def to_stored(self) -> dict[str, Any]:
        return {name: get_state(each) for name, each in self._generators.items()}

    def restore(self, stored: Mapping[str, Any]) -> None:
        for name in self._generators.keys() & stored.keys():
            set_state(self._generators[name], stored[name])

    def check(self) -> None:
        """Warn of the values that the first rounds have changed."""
        if not self._checks_left:
            return
        self._checks_left -= 1
        changed = [
            f"`{spelled('', path)[1:]}`"
            for path, slot in self._values().items()
            if path in self._before and _content(slot) != self._before[path] and not self._is_a_time(slot.value)
        ]
        if changed:
            self._checks_left = 0
            warn_inexact(
                f"it changes {', '.join(changed[:_MOST_NAMED])}, which `track` doesn't cover. Add lists, arrays and "
                "objects with get_state() and set_state(state) there, and hold numbers in a dict",
                "loop",
            )

    def _roots(self) -> dict[str, Any]:
        present = {**self._frame.f_globals, **self._frame.f_locals} if self._frame else {}
        return {name: present[name] for name in self._read if name in present}

    def _values(self) -> dict[Path, Slot]:
        slots = _PlainValues(self._roots(), self._covered).slots
        return {
            path: slot
            for path, slot in slots.items()
            if slot.parent
            and id(slot.value) not in self._covered
            and (slot.checksum is not None or _is_a_container(slot.value))
            and not (inspect.isfunction(slot.parent.value) and path[-1] in self._temporary)
        }

    def _is_a_time(self, value: Any) -> bool:
        readings = zip(self._clocks, _CLOCKS, strict=True)
        return type(value) is float and any(start <= value <= clock() for start, clock in readings)


class _PlainValues(Walk):
    """A walk through the user's own code and objects, which takes each plain value as a whole."""

    def __init__(self, root: Any, covered: Collection[int]) -> None:
        self._covered = covered
        super().__init__(root)

    def children(self, slot: Slot) -> Children | None:
        if id(slot.value) in self._covered:
            return None
        slot.checksum = checksum(slot.value, _COMPARED_BYTES) if slot.path else None
        return super().children(slot) if slot.checksum is None else None


def _is_a_container(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "collections") and isinstance(value, Sized)


def _content(slot: Slot) -> tuple[int | None, int]:
    return slot.checksum, len(slot.value) if _is_a_container(slot.value) else 0
