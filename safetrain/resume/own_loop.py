"""The state of a loop that stays the user's: what is tracked, and what any such loop draws its randomness from."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from safetrain._private import datasets, legacy_generators, scopes
from safetrain.data.pipeline_info import PipelineInfo
from safetrain.introspection.generators import get_state, global_generators, set_state
from safetrain.memory import collection
from safetrain.resume.exactness import warn_inexact
from safetrain.state import building, checkpoints
from safetrain.state.archive import Archive
from safetrain.state.store import Store
from safetrain.state.tracked import Tracked, ids_in
from safetrain.variables import global_seed_state, view

_counting: list["Passes"] = []


class LoopState:
    """All that a checkpoint of the user's own loop holds."""

    def __init__(self, track: Mapping[str, Any]) -> None:
        self._track = track

    def tracked(self) -> Tracked:
        return Tracked.of({}, self._track, metrics=[], captured=[global_seed_state()])

    def ids(self) -> set[int]:
        return ids_in(self._track)

    def layer_seeds(self) -> list[tf.Variable]:
        """Return the state of each of Keras 2's random layers, which would otherwise keep it where nothing reaches."""
        return legacy_generators.of(list(self.tracked().layers.values()))

    def save(self, store: Store, state: Mapping[str, Any], *, alone: bool = False) -> Path:
        tracked = self.tracked()
        own = {
            "built for": building.configs_of(list(tracked.layers.values())),
            "generators": {name: get_state(each) for name, each in global_generators().items()},
            "layer seeds": [view(each) for each in self.layer_seeds()],
        }
        return checkpoints.save(store, tracked, {**state, **own}, alone=alone)

    def build(self, saved: Archive) -> None:
        """Build the models that were built then."""
        building.build(list(self.tracked().layers.values()), saved.state.get("built for", []))

    def restore_randomness(self, saved: Archive) -> None:
        for variable, value in zip(self.layer_seeds(), saved.state.get("layer seeds", []), strict=False):
            variable.assign(value)
        for name, generator in global_generators().items():
            if name in saved.state.get("generators", {}):
                set_state(generator, saved.state["generators"][name])


class Passes:
    """How often a loop has begun to read each seeded shuffle that was there before it. Each time moves that on."""

    def __init__(self) -> None:
        shuffles = [each for each in collection.instances(tf.data.Dataset) if datasets.reshuffles(each)]
        self._shuffles = {id(each): each for each in shuffles if any(datasets.seeds(each))}
        self._keys = {
            key: f"{datasets.seeds(each)} {PipelineInfo(each).origin(ordered=True)}"
            for key, each in self._shuffles.items()
        }
        self._counts: collections.Counter[int] = collections.Counter()
        self._has_warned = False

    def to_stored(self) -> dict[str, int]:
        return {self._keys[key]: count for key, count in self._counts.items()}

    def restore(self, stored: Mapping[str, int]) -> None:
        for key, shuffle in self._shuffles.items():
            for _ in range(stored.get(self._keys[key], 0)):
                iter(shuffle)
                self._counts[key] += 1

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with scopes.patched(Passes, _wrap_iter) if self._shuffles else contextlib.nullcontext():
            _counting.append(self)
            try:
                yield
            finally:
                _counting.remove(self)

    def note(self, dataset: tf.data.Dataset) -> None:
        info = PipelineInfo(dataset)
        known = [id(each) for each in info.reshuffles if id(each) in self._shuffles]
        self._counts.update(known)
        if known and (info.shuffles_lazily or not tf.executing_eagerly()) and not self._has_warned:
            self._has_warned = True
            warn_inexact(
                "its data set's shuffle is read inside a tf.function, or lies beneath repeat() or cache(). Make the "
                "data set in the loop, with a seed that follows from the round",
                "loop",
            )


def _wrap_iter() -> Callable[[], None]:
    usual = tf.data.Dataset.__iter__

    @functools.wraps(usual)
    def counted(dataset: tf.data.Dataset) -> Any:
        for passes in _counting:
            passes.note(dataset)
        return usual(dataset)

    tf.data.Dataset.__iter__ = counted
    return lambda: setattr(tf.data.Dataset, "__iter__", usual)
