"""Turns all cures on, and marks the safe points between a script's steps."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from safetrain import activity
from safetrain._private import kernels
from safetrain._private.intercepts import intercepted
from safetrain.cures.collector import Collector
from safetrain.cures.py_functions import tokens_reused
from safetrain.cures.registries import entries_tied_to_graphs
from safetrain.cures.seeded_draws import SeededDraws
from safetrain.cures.traces import BoundedTraces
from safetrain.memory import collection, memory_usage
from safetrain.memory.sizes import MIB

_SECONDS_BETWEEN_LOOKS, _SECONDS_WHILE_MEMORY_RISES = 0.2, 0.02  # a look takes half a millisecond
_MOST_HELD_BY_IMPORTS = 512 * MIB
_STEPS = ("the runtime calls a function", "a tape is opened", "a session runs", "an iterator is read")
_BEGINNINGS = ("a graph is made", "a session is made", "an iterator is made")


class Cures:
    """The cures of one patch. TensorFlow must have been imported.

    Args:
        started: When the patch began, by `time.monotonic()`.
        between_steps: Is called now and then before a step, and may raise.
    """

    def __init__(self, started: float, between_steps: Callable[[], None]) -> None:
        self._collector, self._between_steps = Collector(started), between_steps
        self._next_look, self._used, self._turn = 0.0, 0, threading.Lock()
        self._has_a_new_model = False

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(collection.old_objects_frozen())
            self.note_import()
            for cure in (
                entries_tied_to_graphs(),
                tokens_reused(),
                SeededDraws().in_force(),
                BoundedTraces().in_force(),
            ):
                stack.enter_context(cure)
            for place in _STEPS:
                stack.enter_context(intercepted(place, self._before_a_step))
            for place in _BEGINNINGS:
                stack.enter_context(intercepted(place, self._before_a_beginning))
            stack.enter_context(intercepted("a variable is made", self._before_a_variable))
            yield

    def note_import(self) -> None:
        """Spare later collections the objects of a large library that has just been imported."""
        collection.freeze(only_modules=not kernels.has_run_ops() and memory_usage() < _MOST_HELD_BY_IMPORTS)

    def look(self, *, is_between_steps: bool = False) -> None:
        """Collect garbage if that is due."""
        if self._turn.acquire(blocking=False):  # a collection, or a look at the script, may itself call TensorFlow
            try:
                at_a_new_model = is_between_steps and self._has_a_new_model
                self._has_a_new_model &= not at_a_new_model
                self._collector.collect_if_due(at_a_new_model=at_a_new_model)
                if is_between_steps and tf.compat.v1.get_default_graph().building_function is False:
                    self._between_steps()
            finally:
                before, self._used = self._used, memory_usage()
                pause = _SECONDS_WHILE_MEMORY_RISES if self._used > before + MIB else _SECONDS_BETWEEN_LOOKS
                self._next_look = time.monotonic() + pause
                self._turn.release()

    def _before_a_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if time.monotonic() >= self._next_look or (self._has_a_new_model and activity.current()):
            self.look(is_between_steps=True)
        return original(*args, **kwargs)

    def _before_a_variable(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_a_new_model |= not activity.current()  # within a fit, it is one of an optimizer's
        if time.monotonic() >= self._next_look:
            self.look()
        return original(*args, **kwargs)

    def _before_a_beginning(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.look()
        return original(*args, **kwargs)
