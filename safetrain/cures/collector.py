"""Frees dead models, graphs, sessions and data sets when memory has risen.

They wait in reference cycles, and Python collects by its count of objects, whatever their size.
"""

import gc
import sys
import time
import traceback

from safetrain._private import caches, counters
from safetrain.leaks import cure_log
from safetrain.memory import collection, memory_usage, trim
from safetrain.memory.sizes import MIB

_SHARE_OF_THE_TIME = 0.025
_SHARE_FOR_FULL_COLLECTIONS = 0.01
_LEAST_RISE = 8 * MIB
_SLOW_SECONDS = 0.02
_GUESSED_SECONDS_OF_A_FULL_COLLECTION = 0.25
_FREED = cure_log.Cure("freed {size} of dead models, graphs and data sets, in {count:,} collections", least=3)


class Collector:
    """A collector of garbage that goes by memory, and takes a small share of the time since `started`."""

    def __init__(self, started: float) -> None:
        self._started, self._spent = started, 0.0
        self._floor, self._allowed_rise = _held(), _LEAST_RISE
        self._floor_after_a_full_one = self._floor
        self._seconds_of_the_last = 0.0
        self._next_full_one = started + _GUESSED_SECONDS_OF_A_FULL_COLLECTION / _SHARE_FOR_FULL_COLLECTIONS

    def collect_if_due(self) -> None:
        """Collect if memory has risen since the last collection, and there is time to spare."""
        held, now = _held(), time.monotonic()
        self._floor = min(self._floor, held)
        if held < self._floor + self._allowed_rise:
            return
        if self._spent > _SHARE_OF_THE_TIME * (now - self._started):
            return
        _release_the_last_error()
        collection.collect_young()
        caches.clear_scalar_cache()
        self._seconds_of_the_last = time.monotonic() - now
        trim()
        if _held() > held - _LEAST_RISE // 2 and self._is_a_full_one_due(held, now):
            self._collect_fully()
        self._settle(held, time.monotonic() - now)

    def _settle(self, before: int, seconds: float) -> None:
        """Set the next trigger. It backs off while collections free nothing, as in a warm-up."""
        self._spent += seconds
        self._floor = _held()
        if (freed := before - self._floor) >= _LEAST_RISE // 2:
            self._allowed_rise = _LEAST_RISE
            cure_log.note(_FREED, freed)
        else:
            self._allowed_rise = min(2 * self._allowed_rise, max(_LEAST_RISE, self._floor // 8))
        is_short_of_time = self._spent > _SHARE_OF_THE_TIME * (time.monotonic() - self._started)
        if is_short_of_time and self._seconds_of_the_last > _SLOW_SECONDS:  # as after importing another large library
            collection.freeze(only_modules=False)

    def _is_a_full_one_due(self, held: int, now: float) -> bool:
        has_risen = held > self._floor_after_a_full_one + 8 * _LEAST_RISE
        return collection.may_hide_garbage() and has_risen and now >= self._next_full_one

    def _collect_fully(self) -> None:
        began = time.monotonic()
        gc.collect()
        trim()
        self._floor_after_a_full_one = _held()
        self._next_full_one = began + (time.monotonic() - began) / _SHARE_FOR_FULL_COLLECTIONS


def _held() -> int:
    """Return the memory in use, less the free part of oneDNN's pool, which is never given back."""
    now, peak = counters.tensor_pool()
    return memory_usage() - (peak - now)


def _release_the_last_error() -> None:
    """Clear the variables of an interrupted cell's functions, which a notebook keeps for its debugger."""
    if (last := getattr(sys, "last_traceback", None)) is not None and sys.gettrace() is None:
        traceback.clear_frames(last)
