"""Everything that makes up a run's state, as named groups of variables and of Python objects."""

import collections
import copy
import random
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from safetrain._private import editions
from safetrain._private.editions import kinds
from safetrain.data import nests
from safetrain.errors import CheckpointError
from safetrain.fingerprints.values import checksum
from safetrain.introspection import lookups
from safetrain.introspection.owners import OWNERS, OwnerScan
from safetrain.introspection.walk import GENERATORS
from safetrain.variables import distinct, raw, variables_of

_REFILLED = (list, dict, set, collections.deque, np.ndarray)


def check_track(track: Any) -> dict[str, Any]:
    """Return what the user asked to have tracked, flat and by name."""
    if isinstance(track, (list, tuple)):  # which only lists the things, and is none of them
        return _flat(types.MappingProxyType(dict(enumerate(track))))
    return {} if isinstance(track, dict) and not track else _flat(track)


def ids_in(track: Mapping[str, Any]) -> set[int]:
    """Return the ids of the user's own objects in what `check_track` has returned."""
    return {id(each.container if isinstance(each, _Refilled) else each) for each in track.values()}


def _flat(track: Any) -> dict[str, Any]:
    if isinstance(track, (*OWNERS, *GENERATORS)) or track is random or has_state(track):
        return {"track": track}
    if isinstance(track, _REFILLED) and all(_is_plain(each) for each in nests.flatten(_items(track))[0]):
        return {"track": _Refilled(track)}
    if isinstance(track, Mapping):
        return {f"track[{name!r}]{key[5:]}": item for name, part in track.items() for key, item in _flat(part).items()}
    if isinstance(track, (list, tuple, collections.deque)):
        return _flat(types.MappingProxyType(dict(enumerate(track))))
    raise TypeError(
        f"`track` can't save a {type(track).__name__}. It takes models, layers, optimizers, metrics, variables, "
        "random generators, lists, dicts and deques of plain values, and objects with get_state() and "
        "set_state(state). Hold a number in a dict or a tf.Variable."
    )


class _Refilled:
    """A container of the user's, which is given its saved content in place."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def get_state(self) -> Any:
        return self.container

    def set_state(self, state: Any) -> None:
        if not refill(self.container, state):
            raise CheckpointError(f"The saved {type(state).__name__} doesn't fit the one at its place in `track`.")


def refill(present: Any, value: Any) -> bool:
    """Give a container or an array the content of another of its kind, and tell whether that could be done."""
    if isinstance(present, np.ndarray) and isinstance(value, np.ndarray):
        if fits := present.shape == value.shape and present.dtype == value.dtype and present.flags.writeable:
            present[...] = value
        return fits
    if not isinstance(present, type(value)) or not hasattr(present, "clear"):
        return False
    value = copy.copy(value)
    # The program may also know an inner container, such as `history["loss"]`, by a name of its own.
    inner = present.items() if isinstance(present, dict) else enumerate(present if isinstance(present, list) else ())
    for key, each in inner:
        if type(each) in (list, dict, collections.deque) and not each and refill(each, lookups.item(value, key)):
            value[key] = each
    present.clear()
    (present.update if isinstance(present, (dict, set)) else present.extend)(value)
    return True


def _items(container: Any) -> list[Any]:
    return (
        []
        if isinstance(container, np.ndarray)
        else list(container.values() if isinstance(container, dict) else container)
    )


def _is_plain(value: Any) -> bool:
    return checksum(value, 0) is not None


@dataclass
class Tracked:
    """The state as it is now. Tracing makes variables, so it is collected anew for each use."""

    weights: dict[str, list[Any]] = field(default_factory=dict)
    optimizers: dict[str, keras.Optimizer] = field(default_factory=dict)
    metrics: dict[str, keras.Metric] = field(default_factory=dict)
    captured: list[tf.Variable] = field(default_factory=list)
    """Variables that a trace uses and no known object owns, such as Keras's global seed."""
    objects: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, keras.Layer] = field(default_factory=dict)
    modules: dict[str, tf.Module] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        roots: Mapping[str, Any],
        track: Mapping[str, Any],
        metrics: Sequence[keras.Metric] | None = None,
        captured: Iterable[tf.Variable] = (),
        scratch: Iterable[keras.Metric] = (),
    ) -> "Tracked":
        """Collect the state of `roots` (models and step functions) and of `track`.

        `metrics` are those to keep, beside any in `track`; None keeps the models' own. `scratch` ones are left out.
        """
        state = cls(objects={name: item for name, item in track.items() if not isinstance(item, OWNERS)})
        owners = OwnerScan({**roots, **{name: item for name, item in track.items() if isinstance(item, OWNERS)}}).owners
        for name, owner in list(owners.items()):
            if kinds.is_module(owner) or any(owner is item for item in track.values()):
                owners.update(_held_by(name, owner, {id(known) for known in owners.values()}))
        state.layers = {name: owner for name, owner in owners.items() if isinstance(owner, kinds.Layer)}
        state.modules = _once({name: owner for name, owner in owners.items() if kinds.is_module(owner)}, tf.Module)
        compiled = {f"{name}.optimizer": getattr(layer, "optimizer", None) for name, layer in state.layers.items()}
        state.optimizers = _once({**compiled, **owners}, kinds.Optimizer)
        kept = [metric for layer in state.layers.values() for metric in layer.metrics] if metrics is None else metrics
        state.metrics = _once({**track, **{f"metrics[{i}]": metric for i, metric in enumerate(kept)}}, kinds.Metric)

        seen: set[int] = set()
        apart = (*state.optimizers.values(), *state.metrics.values(), *scratch)
        distinct((variable for owner in apart for variable in variables_of(owner)), seen)
        for name, owner in {**state.layers, **owners}.items():
            if not isinstance(owner, (kinds.Optimizer, kinds.Metric)) and (own := distinct(variables_of(owner), seen)):
                state.weights[name] = own
        state.captured = distinct(captured, seen)
        return state

    @property
    def all_weights(self) -> list[Any]:
        return [variable for group in self.weights.values() for variable in group]

    def optimized(self, optimizer: keras.Optimizer) -> list[int | None] | None:
        """Return where an optimizer's variables are in `all_weights`, or None if it isn't built."""
        view = editions.optimizer(optimizer)
        return self.positions(view.optimized(self.all_weights)) if view.is_built else None

    def positions(self, variables: Iterable[Any]) -> list[int | None]:
        positions = {id(raw(variable)): position for position, variable in enumerate(self.all_weights)}
        return [positions.get(id(raw(variable))) for variable in variables]

    def build(self, optimizer: keras.Optimizer, positions: Sequence[int | None] | None) -> None:
        """Build an optimizer as `optimized` described it, so that its state has somewhere to go."""
        weights = self.all_weights
        known = [position for position in positions or () if position is not None and position < len(weights)]
        if known and known == list(positions or ()) and not (view := editions.optimizer(optimizer)).is_built:
            view.build([weights[position] for position in known])


def _held_by(name: str, owner: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the models and optimizers among an owner's attributes, which its own `variables` may leave out."""
    if not isinstance(owner, (kinds.Layer, tf.Module)):
        return
    for attribute, value in editions.of(owner).own_attributes(owner).items():
        for number, item in enumerate(nests.flatten(value)[0]):
            if (isinstance(item, (kinds.Layer, kinds.Optimizer)) or kinds.is_module(item)) and id(item) not in seen:
                seen.add(id(item))
                if kinds.is_module(owner) or not isinstance(item, kinds.Layer):  # a layer lists its sublayers
                    yield f"{name}.{attribute}[{number}]", item
                yield from _held_by(f"{name}.{attribute}[{number}]", item, seen)


def has_state(item: Any) -> bool:
    return callable(getattr(item, "get_state", None)) and callable(getattr(item, "set_state", None))


def _once(named: Mapping[str, Any], kind: type) -> dict[str, Any]:
    first = {id(item): name for name, item in reversed(list(named.items())) if isinstance(item, kind)}
    return {name: item for name, item in named.items() if first.get(id(item)) == name}
