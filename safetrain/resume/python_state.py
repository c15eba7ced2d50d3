"""The state of a fit that lives in Python: in callbacks, a PyDataset, the step's surroundings and global generators."""

import collections
import contextlib
import datetime
import functools
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain import packages
from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection.generators import get_state
from safetrain.introspection.reach import Reach
from safetrain.introspection.walk import GENERATORS, VARIABLES, Slot, spelled
from safetrain.resume import steering
from safetrain.resume.changes import Changes, Found, Stored
from safetrain.resume.run import Run
from safetrain.state.tracked import Tracked, has_state
from safetrain.variables import nbytes, raw, variables_of

STEP, GLOBAL_GENERATORS = "the step", "the global generators"
# Beside room for copies of the weights. More may well be a leak, which a restart must not bring back.
_ROOM, _ROOM_OF_AN_ONLOOKER, _COPIES_OF_THE_WEIGHTS = 64 << 20, 4 << 20, 3
_MERE_VALUES = (datetime.date, datetime.timedelta, os.PathLike)


class PythonState:
    """The roots of one fit, as they were after `on_train_begin`. A checkpoint holds what has changed since."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tracked: set[int] = set()
        self._onlookers: set[str] = set()
        self._roots: dict[str, Changes] = {}
        self._callbacks = list(filter(runs_users_code, run.callbacks.callbacks))
        self._data = {name: source.outside_state() for name, source in run.sources.items()}
        # Workers that were seeded apart mustn't all get the chief's generators.
        self._seeded_alike = run.workers.count == 1 or len(set(run.workers.exchange(_checksum_of_generators()))) == 1
        has_python = any(each.python is not None for each in self._data.values())
        if self._callbacks or has_python or run.runner.is_eager:
            self._note_tracked(run.runners.tracked())
            self._add_roots()

    def collect(self, tracked: Tracked) -> tuple[dict[str, Stored], list[str]]:
        """Return the changes by root, and the names of those that matter and can't be stored."""
        copies = _COPIES_OF_THE_WEIGHTS * sum(map(nbytes, tracked.all_weights))
        stored, lost = {}, []
        if self._roots:
            self._note_tracked(tracked)
        for name, changes in self._roots.items():
            found = changes.collect(
                self._tracked, copies + (_ROOM_OF_AN_ONLOOKER if name in self._onlookers else _ROOM)
            )
            if name not in self._onlookers:
                lost += [spelled(name.split(" #")[0], path) for path in found.lost[:1]]
            if found.stored and not (name not in (STEP, *self._data) and _needs_an_unsaved_object(found)):
                stored[name] = found.stored
        return stored, lost

    def of_step(self) -> Stored:
        """Return the changes that a trace made now would bake in."""
        return self._roots[STEP].collect(self._tracked, _ROOM).stored if self._roots else []

    def restore(self, stored: dict[str, Stored]) -> list[str]:
        """Put changes back, and name those that had no place. A callback that is no longer there is no loss."""
        if self._roots:
            self._note_tracked(self._run.runners.tracked())
        elif STEP in stored or GLOBAL_GENERATORS in stored:  # a callback that this run lacks has changed them
            self._note_tracked(self._run.runners.tracked())
            self._add_roots()
        missing = {name: self._roots[name].restore(changes) for name, changes in stored.items() if name in self._roots}
        return [spelled(name, paths[0]) for name, paths in missing.items() if paths and name not in self._onlookers]

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Leave out of checkpoints what a trace in the block changes, such as a layer that it builds."""
        before = self._roots[STEP].marks() if self._roots else None
        yield
        if before is not None:
            self._note_tracked(self._run.runners.tracked())
            self._roots[STEP].ignore_changes_since(before)

    def datasets_of_callbacks(self) -> list[tf.data.Dataset]:
        slots = (slot for callback in self._callbacks for slot in self._reach(callback, into_code=True).slots.values())
        return [slot.value for slot in slots if isinstance(slot.value, tf.data.Dataset)]

    def _add_roots(self) -> None:
        run = self._run
        self._roots[STEP] = Changes(functools.partial(self._reach, run.runners.roots, into_code=True, into_layers=True))
        for name, data in self._data.items():
            if data.python is not None:
                self._roots[name] = Changes(
                    functools.partial(self._reach, data.python, into_code=True), _is_own_or_draws
                )
            elif data.read:  # the source's own state holds the variables that it writes
                only_read = [each for each in data.read if id(each) not in self._tracked]
                self._roots[name] = Changes(functools.partial(self._reach, only_read, into_code=False))
        if self._seeded_alike:
            self._roots[GLOBAL_GENERATORS] = Changes(functools.partial(self._reach, _generators(), into_code=False))
        self._add_callbacks()

    def _add_callbacks(self) -> None:
        readers = [self._reach(self._run.runners.roots, into_code=True, into_layers=True)]
        readers += [self._reach(each.python, into_code=True) for each in self._data.values() if each.python is not None]
        read = {key for reach in readers for slot in reach.slots.values() for key in _keys_of_settings(slot)}
        counts: collections.Counter[str] = collections.Counter()
        for callback in self._callbacks:
            if has_state(callback):
                continue
            steers = steering.steers(callback, self._reach(callback, into_code=True), read)
            counts[label := f"{type(callback).__name__} #{'steering' if steers else 'onlooker'}"] += 1
            name = f"{label} {counts[label]}"
            self._roots[name] = Changes(functools.partial(self._reach, callback, into_code=steers))
            if not steers:
                self._onlookers.add(name)

    def _reach(self, root: Any, *, into_code: bool, into_layers: bool = False) -> Reach:
        return Reach(root, self._tracked, into_code=into_code, into_layers=into_layers)

    def _note_tracked(self, tracked: Tracked) -> None:
        tops = [*tracked.layers.values(), self._run.model]
        layers = [layer for top in tops for layer in models.all_layers(top)]
        metrics = [metric for runner in self._run.active for metric in runner.metrics()]
        owners = [*tracked.optimizers.values(), *tracked.metrics.values(), *metrics]
        owners += [inner for each in owners if (inner := getattr(each, "inner_optimizer", None))]
        pipelines = [each for data in self._data.values() for each in data.written]
        variables = [
            *tracked.all_weights,
            *tracked.captured,
            *pipelines,
            *(each for owner in owners for each in variables_of(owner)),
        ]
        self._tracked = set(map(id, [*layers, *owners, *map(raw, variables)]))


def runs_users_code(callback: Any) -> bool:
    """Tell whether a callback is the user's, or calls the user's functions. `callback_state` covers Keras's others."""
    takes_functions = isinstance(callback, kinds.callback("LambdaCallback", "LearningRateScheduler"))
    return takes_functions or type(callback).__module__.partition(".")[0] not in (*packages.KERAS, "safetrain")


def _is_own_or_draws(slot: Slot) -> bool:
    """Tell whether a slot is a part of a data set. A list in its closure is more often a log of the program's."""
    return not slot.is_outer or isinstance(slot.value, (*GENERATORS, *VARIABLES, Iterator))


def _needs_an_unsaved_object(found: Found) -> bool:
    """Tell whether restored values would refer to an object that isn't saved, such as a file that step 0 opens."""
    return any(not isinstance(value, _MERE_VALUES) for value in found.made_late)


def _keys_of_settings(slot: Slot) -> list[Any]:
    if slot.checksum is None:
        return []
    return [slot.path[-1], *(slot.value if isinstance(slot.value, dict) else ())]


def _generators() -> dict[str, Any]:
    behind: dict[str, Any] = {"random": random.random, "np.random": np.random.random}
    return {**{name: method.__self__ for name, method in behind.items()}, "tf.random": models.eager_seeds()}


def _checksum_of_generators() -> int | None:
    return checksum([get_state(each) for each in _generators().values() if each is not None])
