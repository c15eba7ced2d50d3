"""Frees dead models, graphs, sessions and data sets when memory has risen.

They wait in reference cycles, and Python collects by its count of objects, whatever their size.
"""

import gc
import sys
import time
import traceback

from safetrain._private import caches, counters
from safetrain.leaks import cure_log
from safetrain.memory import collection, live_heap, memory_usage, trim
from safetrain.memory.sizes import MIB

_SHARE_OF_THE_TIME = 0.025
_SHARE_FOR_FULL_COLLECTIONS = 0.005
_LEAST_RISE = 8 * MIB
_SLOW_SECONDS = 0.1
_TRIES_AT_NEW_MODELS = 3
_GUESSED_SECONDS_OF_A_FULL_COLLECTION = 0.25
# With TensorFlow's objects frozen, Python's own next two full collections no longer take that long.
_SECONDS_SPARED = 2 * _GUESSED_SECONDS_OF_A_FULL_COLLECTION
_FREED = cure_log.Cure("freed {size} of dead models, graphs and data sets, in {count:,} collections", least=3)


class Collector:
    """A collector of garbage that goes by memory, and takes a small share of the time since `started`."""

    def __init__(self, started: float) -> None:
        self._started, self._spent = started, -_SECONDS_SPARED
        self._floor, self._allowed_rise = _held(), _LEAST_RISE
        self._floor_after_a_full_one = self._floor
        self._next_full_one = started + _GUESSED_SECONDS_OF_A_FULL_COLLECTION / _SHARE_FOR_FULL_COLLECTIONS
        self._tries_left = 0

    def collect_if_due(self, *, at_a_new_model: bool = False) -> None:
        """Collect if memory has risen since the last collection, and there is time to spare.

        Args:
            at_a_new_model: Whether one is about to run. In a sweep the last has just died, so that is a reason too.
        """
        held = _held()
        self._floor = min(self._floor, held)
        is_expected = at_a_new_model and self._tries_left > 0
        if not (is_expected or held >= self._floor + self._allowed_rise) or self._share_spent() > _SHARE_OF_THE_TIME:
            return
        began, live = time.thread_time(), _live()
        _release_the_last_error()
        collection.collect_young()
        caches.clear_scalar_cache()
        is_slow = time.thread_time() - began > _SLOW_SECONDS
        trim()
        freed = live - _live()
        self._spent += time.thread_time() - began
        if freed < _LEAST_RISE // 2:
            if self._is_a_full_one_due(held):
                self._collect_fully()
            elif is_slow:  # the script holds very many live objects, as after importing another large library
                collection.freeze(only_modules=False)
            self._tries_left -= is_expected
        else:
            cure_log.note(_FREED, freed)
            self._tries_left = _TRIES_AT_NEW_MODELS
        self._floor = _held()
        if not is_expected:
            self._set_the_next_trigger(freed)

    def _share_spent(self) -> float:
        return self._spent / (time.monotonic() - self._started + 1e-9)

    def _set_the_next_trigger(self, freed: int) -> None:
        """Back off while collections free nothing, as in a warm-up. When time is short, wait for as much garbage."""
        if freed < _LEAST_RISE // 2:
            self._allowed_rise = min(2 * self._allowed_rise, max(_LEAST_RISE, self._floor // 8))
            return
        is_short_of_time = self._share_spent() > _SHARE_OF_THE_TIME / 2
        self._allowed_rise = max(_LEAST_RISE, freed * 3 // 4 * is_short_of_time)

    def _is_a_full_one_due(self, held: int) -> bool:
        has_risen = held > self._floor_after_a_full_one + 8 * _LEAST_RISE
        return collection.may_hide_garbage() and has_risen and time.monotonic() >= self._next_full_one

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


def _live() -> int:
    """Return the memory that live objects take, where malloc can tell. Giving its free memory back cures nothing."""
    return _held() if (heap := live_heap()) is None else heap + counters.tensor_pool()[0]


def _release_the_last_error() -> None:
    """Clear the variables of an interrupted cell's functions, which a notebook keeps for its debugger."""
    if (last := getattr(sys, "last_traceback", None)) is not None and sys.gettrace() is None:
        traceback.clear_frames(last)
        for frame, _ in traceback.walk_tb(last):
            frame.f_locals  # noqa: B018 - before Python 3.13, this empties the copy that printing the traceback has made
