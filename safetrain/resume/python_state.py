"""The state of a fit that lives in Python: in callbacks, a PyDataset, the step's surroundings and global generators."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from safetrain import packages
from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection import lookups
from safetrain.introspection.bytecode import instructions, with_inner_code
from safetrain.introspection.generators import get_state, global_generators
from safetrain.introspection.reach import Reach
from safetrain.introspection.walk import VARIABLES, Slot, has_random_state, spelled
from safetrain.resume import roles
from safetrain.resume.changes import Changes, Stored
from safetrain.resume.comparison import Match
from safetrain.resume.files import canonical
from safetrain.resume.run import Run
from safetrain.state.tracked import Tracked, has_state
from safetrain.variables import nbytes, raw, variables_of

STEP, GLOBAL_GENERATORS = "the step", "the global generators"
_LONGEST_PATH = 4096
# Beside room for copies of the weights. More may well be a leak, which a restart must not bring back.
_ROOM, _ROOM_IN_AN_EMERGENCY, _COPIES_OF_THE_WEIGHTS = 64 << 20, 4 << 20, 3


class PythonState:
    """The roots of one fit, as they were after `on_train_begin`. A checkpoint holds what has changed since.

    Args:
        is_saved: Whether the fit has a directory. If not, nothing is looked at until an emergency.
    """

    def __init__(self, run: Run, *, is_saved: bool) -> None:
        self._run, self._is_saved = run, is_saved
        self._tracked: set[int] = set()
        self._roots: dict[str, Changes] = {}
        self._callbacks = dict(zip(roles.root_names(run.callbacks.callbacks), run.callbacks.callbacks, strict=True))
        if is_saved:
            self._add_roots()

    def collect(self, tracked: Tracked) -> tuple[dict[str, Stored], list[str]]:
        """Return the changes by root, and the names of those that can't be stored."""
        room = (_ROOM if self._is_saved else _ROOM_IN_AN_EMERGENCY) + _COPIES_OF_THE_WEIGHTS * sum(
            map(nbytes, tracked.all_weights)
        )
        if not self._roots:
            self._add_roots()
            self._assume_changes()
        self._note_tracked(tracked)
        stored, lost = {}, []
        for name, changes in self._roots.items():
            found = changes.collect(self._tracked, room)
            lost += [spelled(name.split(" #")[0], path) for path in found.lost[: self._is_saved]]
            # Restored values could refer to an object that isn't there, such as a variable that step 0 makes.
            if found.stored and not (name in self._callbacks and found.made_late):
                stored[name] = found.stored
        return stored, lost

    def of_step(self) -> Stored:
        """Return the changes that a trace made now would bake in."""
        return self._roots[STEP].collect(self._tracked, _ROOM).stored if STEP in self._roots else []

    def restore(self, stored: Mapping[str, Stored], match: Match | None = None) -> list[str]:
        """Put changes back, and name those that had no place. A callback that is no longer there is no loss."""
        if STEP in stored and STEP not in self._roots:  # a callback that this run lacks has changed it
            self._add_step()
        self._note_tracked(self._run.runners.tracked())
        renamed = match.roots if match and match.saved.is_described else self._by_class(stored)
        missing = []
        for saved_as, changes in stored.items():
            if (name := renamed.get(saved_as, "") if " #" in saved_as else saved_as) in self._roots:
                paths = self._roots[name].restore(changes, is_underway=bool(match and match.is_underway))
                missing += [spelled(name.split(" #")[0], path) for path in paths[:1]]
        return missing

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Leave out of checkpoints what a trace in the block changes, such as a layer that it builds."""
        before = self._roots[STEP].marks() if STEP in self._roots and self._is_saved else None
        yield
        if before is not None:
            self._note_tracked(self._run.runners.tracked())
            self._roots[STEP].ignore_changes_since(before)

    def _add_roots(self) -> None:
        run = self._run
        self._note_tracked(run.runners.tracked())
        data = {name: source.outside_state() for name, source in run.sources.items()}
        has_python = any(each.python is not None for each in data.values())
        if has_python or run.runner.is_eager or any(map(runs_users_code, self._callbacks.values())):
            self._add_step()
        for name, each in data.items():
            if each.python is not None:
                self._roots[name] = Changes(functools.partial(self._reach, each.python, into_code=True))
            elif each.read:  # the source's own state holds the variables that it writes
                only_read = [variable for variable in each.read if id(variable) not in self._tracked]
                self._roots[name] = Changes(functools.partial(self._reach, only_read, into_code=False))
        # Workers that were seeded apart mustn't all get the chief's generators.
        states = checksum([get_state(each) for each in global_generators().values()]) if run.workers.count > 1 else 0
        if len(set(run.workers.exchange(states))) == 1:
            generators = Changes(functools.partial(self._reach, global_generators(), into_code=False))
            generators.assume_changed(lambda slot: bool(slot.path))  # so that an unseeded script goes on alike too
            self._roots[GLOBAL_GENERATORS] = generators
        for name, callback in self._callbacks.items():
            if runs_users_code(callback) and not has_state(callback):
                self._roots[name] = Changes(functools.partial(self._reach, callback, into_code=True))

    def _add_step(self) -> None:
        self._roots[STEP] = Changes(
            functools.partial(self._reach, self._run.runners.roots, into_code=True, into_layers=True)
        )

    def _assume_changes(self) -> None:
        """With no earlier look to compare with, count all that the code assigns to or could change in place."""
        slots = [slot for changes in self._roots.values() for slot in changes.slots()]
        codes = [
            part
            for slot in slots
            if slot.is_entered and hasattr(slot.value, "__code__") and slot.path[-1] != "__init__"
            for part in with_inner_code(slot.value.__code__)
        ]
        assigned = {
            op.argument
            for code in codes
            for op in instructions(code)
            if op.name.startswith("STORE") or (isinstance(op.argument, str) and op.name == "LOAD_CONST")
        }

        def may_have_changed(slot: Slot) -> bool:
            if slot.checksum is None:
                return has_random_state(slot.value) or isinstance(slot.value, VARIABLES)
            return slot.path[-1] in assigned or not isinstance(slot.value, (*lookups.PLAIN, tuple))

        for changes in self._roots.values():
            changes.assume_changed(may_have_changed)

    def _by_class(self, stored: Mapping[str, Stored]) -> dict[str, str]:
        renamed, present = {}, [name for name in self._roots if " #" in name]
        for name in (name for name in stored if " #" in name):
            twin = (
                name
                if name in present
                else next((each for each in present if each.split()[0] == name.split()[0]), None)
            )
            if twin:
                present.remove(twin)
                renamed[name] = twin
        return renamed

    def _reach(self, root: Any, *, into_code: bool, into_layers: bool = False) -> Reach:
        return Reach(root, self._tracked, into_code=into_code, into_layers=into_layers)

    def _note_tracked(self, tracked: Tracked) -> None:
        self._tracked = _tracked_ids(self._run, tracked)


class Held:
    """What a fit's callbacks hold at one moment that bears on its data and its files."""

    def __init__(self, run: Run) -> None:
        callbacks, tracked = run.callbacks.callbacks, _tracked_ids(run, run.runners.tracked())
        slots = {
            f"{name} {path}": slot.value
            for name, callback in zip(roles.root_names(callbacks), callbacks, strict=True)
            for path, slot in Reach(callback, tracked, into_code=True).slots.items()
        }
        managers = {place: each for place, each in slots.items() if isinstance(each, tf.train.CheckpointManager)}
        slots |= {place: each.directory for place, each in managers.items()}
        self.texts = {place: canonical(str(each)) for place, each in slots.items() if _may_be_in_a_path(each)}
        self.datasets = [each for each in slots.values() if isinstance(each, tf.data.Dataset)]
        self.csv_loggers = [each for each in slots.values() if isinstance(each, kinds.callback("CSVLogger"))]
        self.open_files: list[Any] = [
            each
            for each in slots.values()
            if isinstance(each, io.IOBase)
            and not each.closed
            and each.writable()
            and isinstance(getattr(each, "name", 0), str)
            and os.path.isfile(getattr(each, "name", ""))
        ]


def _may_be_in_a_path(value: Any) -> bool:
    """Tell whether a value is a short text, or a number as long as a time or a job's id."""
    return (
        isinstance(value, os.PathLike)
        or (type(value) is str and len(value) < _LONGEST_PATH)
        or (type(value) is int and 10**4 <= value < 10**20)
    )


def runs_users_code(callback: Any) -> bool:
    """Tell whether a callback isn't Keras's, or calls the user's functions. `callback_state` covers the others."""
    takes_functions = isinstance(callback, kinds.callback("LambdaCallback", "LearningRateScheduler"))
    return takes_functions or type(callback).__module__.partition(".")[0] not in (*packages.KERAS, "safetrain")


def _tracked_ids(run: Run, tracked: Tracked) -> set[int]:
    """Return the ids of the variables that a checkpoint holds anyway, and of their owners."""
    layers = [layer for top in [*tracked.layers.values(), run.model] for layer in models.all_layers(top)]
    metrics = [metric for runner in run.active for metric in runner.metrics()]
    owners = [*tracked.optimizers.values(), *tracked.metrics.values(), *metrics]
    owners += [inner for each in owners if (inner := getattr(each, "inner_optimizer", None))]
    pipelines = [each for source in run.sources.values() for each in source.outside_state().written]
    variables = [
        *tracked.all_weights,
        *tracked.captured,
        *pipelines,
        *(each for owner in owners for each in variables_of(owner)),
    ]
    return set(map(id, [*layers, *owners, *map(raw, variables)]))
