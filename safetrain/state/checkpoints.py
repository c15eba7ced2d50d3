"""Tracked state into a checkpoint and back, and `Checkpoint`, for a loop that stays the user's."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain import arguments
from safetrain._private import editions
from safetrain.errors import CheckpointError
from safetrain.introspection.generators import get_state, set_state
from safetrain.memory import report_progress
from safetrain.messages import warn
from safetrain.state import contents
from safetrain.state.archive import Archive, check_storable
from safetrain.state.locks import DirectoryLock
from safetrain.state.store import LOOP, Store, series_in, writable_directory
from safetrain.state.tracked import Tracked, check_track
from safetrain.variables import assign, describe, global_seed_state, name_of, raw, variables_of, view


def save(store: Store, tracked: Tracked, state: Mapping[str, Any], *, alone: bool = False) -> Path:
    groups = _groups(tracked)
    own = {
        "objects": [get_state(item) for item in tracked.objects.values()],
        "optimized": [tracked.optimized(optimizer) for optimizer in tracked.optimizers.values()],
        "models": contents.record(tracked, groups),
    }
    names = {name: list(map(name_of, group)) for name, group in groups.items()}
    for number, optimizer in enumerate(tracked.optimizers.values(), 1):
        names[f"optimizer {number}"] = editions.optimizer(optimizer).names()
    return store.write({**state, **own}, {name: _values(names[name], groups[name]) for name in groups}, alone=alone)


def read_along(tracked: Tracked) -> None:
    """Join the collectives by which the chief reads the metrics' variables as it saves. The other workers call it."""
    for group in _groups(tracked).values():
        for variable in group:
            if raw(variable).synchronization == tf.VariableSynchronization.ON_READ:
                view(variable)


def mismatch(saved: Archive, tracked: Tracked) -> str | None:
    """Say how the stored variables differ from the tracked ones, after building optimizers that were built then."""
    if len(saved.state["objects"]) != len(tracked.objects):
        return f"it has {len(saved.state['objects'])} objects from `track`, and this run has {len(tracked.objects)}"
    if len(saved.state["optimized"]) != len(tracked.optimizers):
        return f"it has {len(saved.state['optimized'])} optimizers, and this run has {len(tracked.optimizers)}"
    if fault := _group_mismatch("weights", saved, tracked.all_weights):
        return fault
    for optimizer, positions in zip(tracked.optimizers.values(), saved.state["optimized"], strict=True):
        tracked.build(optimizer, positions)
    return next(filter(None, (_group_mismatch(name, saved, group) for name, group in _groups(tracked).items())), None)


def load(saved: Archive, tracked: Tracked) -> None:
    """Put back the state of a checkpoint that has no `mismatch`."""
    groups = _groups(tracked).items()
    saved.read(
        (pair for name, group in groups for pair in zip(group, saved.variables.get(name, []), strict=True)), assign
    )
    for item, state in zip(tracked.objects.values(), saved.state["objects"], strict=True):
        set_state(item, state)


def check_objects(track: Mapping[str, Any]) -> None:
    """Fail now, rather than at the first checkpoint, if an object's state can't be stored."""
    for item in Tracked.of({}, track).objects.values():
        check_storable(get_state(item))


def _groups(tracked: Tracked) -> dict[str, list[Any]]:
    return {
        "weights": tracked.all_weights,
        **{
            f"optimizer {number}": variables_of(optimizer)
            for number, optimizer in enumerate(tracked.optimizers.values(), 1)
        },
        "metrics": [variable for metric in tracked.metrics.values() for variable in variables_of(metric)],
        "captured": tracked.captured,
    }


def _values(names: list[str], variables: list[Any]) -> Iterator[tuple[str, str, np.ndarray]]:
    return ((name, describe(each), view(each)) for name, each in zip(names, variables, strict=True))


def _group_mismatch(name: str, saved: Archive, variables: list[Any]) -> str | None:
    stored = saved.variables.get(name, [])
    for entry, variable in zip(stored, variables, strict=False):
        if entry["is"] != describe(variable):
            return f"its `{entry['name']}` is {entry['is']}, and this run's is {describe(variable)}"
    if len(stored) != len(variables):
        return f"it has {len(stored)} variables under '{name}', and this run has {len(variables)}"
    return None


class Checkpoint:
    """A saver and restorer of the state of a loop that stays yours.

        checkpoint = Checkpoint("run", track=[model, optimizer, rng])
        for step in range(checkpoint.restore(), steps):
            ...
            checkpoint.save(step + 1)

    Args:
        track: Models, layers, optimizers, metrics, variables, random generators, and objects with `get_state()` and
            `set_state(state)`. Models must be built; optimizers needn't be.
    """

    def __init__(self, directory: str | os.PathLike[str], track: Any) -> None:
        self._track = check_track(track)
        if not self._track:
            raise ValueError("`track` is empty, so there is nothing to save. Pass [model, optimizer], for example.")
        check_objects(self._track)
        self._store = Store(writable_directory("directory", directory), LOOP)
        self._lock: DirectoryLock | None = None
        self._restored = False

    def save(self, step: int) -> Path:
        """Write a checkpoint, from which `restore()` will return `step`. The first call locks the directory."""
        step = arguments.count("step", step.numpy() if hasattr(step, "numpy") else step, least=0)
        if self._lock is None:
            lock = DirectoryLock.acquire(self._store.directory, shared_here=True)
            if not self._restored:
                self._own_latest(needed=False)
            self._lock = lock
        path = save(self._store, self._tracked(), {"step": step})
        report_progress(f"{self._store.directory}: step {step}")
        return path

    def restore(self) -> int:
        """Put the newest checkpoint's state back, and return its step; or return 0 if there is none."""
        if (saved := self._own_latest(needed=True)) is None:
            if series_in(directory := self._store.directory):
                warn(
                    f"{directory} holds the checkpoints of a `fit` and none of a loop, so nothing is restored. To get "
                    f"the fit's weights, call safetrain.load_weights(model, {str(directory)!r}). Give a loop its own "
                    "directory."
                )
            return 0
        load(saved, self._tracked(saved))
        self._restored = True
        return saved.state["step"]

    def _tracked(self, saved: Archive | None = None) -> Tracked:
        track = self._track
        if saved and saved.format == 1:
            track = {name: editions.of(item).as_in_format_1(item) for name, item in track.items()}
        return Tracked.of({}, track, metrics=[], captured=[global_seed_state()])

    def _own_latest(self, *, needed: bool) -> Archive | None:
        saved = self._store.latest(needed=needed)
        if saved and (fault := mismatch(saved, self._tracked(saved))):
            raise CheckpointError(
                f"{saved.path} doesn't fit what is tracked: {fault}. Build each model first, by calling it on a batch; "
                "if the checkpoint is another run's, use another directory."
            )
        return saved
