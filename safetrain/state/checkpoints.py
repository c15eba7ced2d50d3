"""Tracked state into a checkpoint, and back."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from safetrain._private import editions
from safetrain._private.editions.behaviour import SETTING
from safetrain.introspection.generators import get_state, set_state
from safetrain.state import contents
from safetrain.state.archive import Archive, Variable, check_storable
from safetrain.state.shared import Span
from safetrain.state.store import Store
from safetrain.state.tracked import Tracked
from safetrain.variables import assign, describe, name_of, nbytes, raw, variables_of, view

Pairs = list[tuple[Any, dict[str, Any]]]
"""Variables, each with its entry in a checkpoint's manifest."""

_LEAST_SHARED_ARRAY, _LEAST_SHARED_IN_ALL = 16 << 10, 1 << 20


def save(
    store: Store, tracked: Tracked, state: Mapping[str, Any], copies: Mapping[str, Span] = {}, *, alone: bool = False
) -> Path:
    groups = _groups(tracked)
    optimized = [tracked.optimized(optimizer) for optimizer in tracked.optimizers.values()]
    own = {
        "objects": [get_state(item) for item in tracked.objects.values()],
        "optimized": optimized,
        "models": contents.record(tracked, groups),
    }
    names = {name: list(map(name_of, group)) for name, group in groups.items()}
    for number, optimizer in enumerate(tracked.optimizers.values(), 1):
        names[f"optimizer {number}"] = editions.optimizer(optimizer).names()
    frozen = _frozen(tracked.all_weights, {position for each in optimized for position in each or ()})
    variables = {name: _values(names[name], group, frozen) for name, group in groups.items()}
    return store.write({**state, **own}, variables, copies, alone=alone)


def save_ending(store: Store, tracked: Tracked, positions: Sequence[int]) -> None:
    """Keep the weights at these positions, which have changed since a fit's last checkpoint."""
    weights = list(map(tracked.all_weights.__getitem__, positions))
    store.write_ending(positions, _values(list(map(name_of, weights)), weights, ()))


def read_along(tracked: Tracked) -> None:
    """Join the collectives by which the chief reads the metrics' variables as it saves. The other workers call it."""
    for group in _groups(tracked).values():
        for variable in group:
            if raw(variable).synchronization == tf.VariableSynchronization.ON_READ:
                view(variable)


def mismatch(saved: Archive, tracked: Tracked, *, weights_only: bool = False) -> str | None:
    """Say how the stored variables differ from the tracked ones, after building optimizers that were built then.

    Metrics make no difference.
    """
    if fault := _group_mismatch("weights", saved, tracked.all_weights):
        return fault
    for optimizer, positions in zip(tracked.optimizers.values(), saved.state["optimized"], strict=False):
        tracked.build(optimizer, positions)
    if weights_only:
        return None
    if len(saved.state["objects"]) != len(tracked.objects):
        return f"it has {len(saved.state['objects'])} objects from `track`, and this run has {len(tracked.objects)}"
    if len(saved.state["optimized"]) != len(tracked.optimizers):
        return f"it has {len(saved.state['optimized'])} optimizers, and this run has {len(tracked.optimizers)}"
    groups = (_group_mismatch(name, saved, group) for name, group in _groups(tracked).items() if name != "metrics")
    return next(filter(None, groups), None)


def load(saved: Archive, tracked: Tracked, *, keep_rates: bool = False) -> list[str]:
    """Put back the weights, and all other state that has a place. Name the optimizers whose state has none.

    Args:
        keep_rates: Whether each optimizer keeps its present learning rate and settings.
    """
    groups, stored = _groups(tracked), saved.variables
    pairs = _by_name(groups["metrics"], stored.get("metrics", []))
    for name in ("weights", "captured"):
        if not _group_mismatch(name, saved, groups[name]):
            pairs += zip(groups[name], stored.get(name, []), strict=True)
    afresh = []
    for number, optimizer in enumerate(tracked.optimizers.values(), 1):
        slots = _slots(saved, tracked, optimizer, number, keep_rates)
        pairs += slots or []
        afresh += [type(optimizer).__name__] * (slots is None)
    saved.read(pairs, assign)
    if len(tracked.objects) == len(saved.state["objects"]):
        for item, state in zip(tracked.objects.values(), saved.state["objects"], strict=True):
            set_state(item, state)
    return afresh


def is_a_setting(name: str) -> bool:
    """Tell whether an optimizer's variable is one that the program sets, such as its rate."""
    return name.endswith("/learning_rate") or SETTING in name


def role_of(name: str) -> tuple[str, str]:
    """Return ("adam", "momentum") for "adam_1/dense_7_kernel_momentum"."""
    *_, owner, own = ["", *_without_numbers(name).split("/")]
    return owner, own.rpartition("_")[2]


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


def _values(names: list[str], variables: list[Any], frozen: Collection[int]) -> Iterator[Variable]:
    for name, each in zip(names, variables, strict=True):
        yield Variable(name, describe(each), view(each), id(each) in frozen)


def _frozen(weights: Sequence[Any], optimized: Collection[int | None]) -> set[int]:
    """Return the ids of the weights that are worth storing once for all checkpoints."""
    untrained = [each for at, each in enumerate(weights) if (at not in optimized if optimized else not each.trainable)]
    large = [each for each in untrained if None not in raw(each).shape and nbytes(each) >= _LEAST_SHARED_ARRAY]
    return set(map(id, large)) if sum(map(nbytes, large)) >= _LEAST_SHARED_IN_ALL else set()


def _by_name(variables: Sequence[Any], stored: Sequence[dict[str, Any]]) -> Pairs:
    """Pair metrics' variables with the stored ones of their names. A metric that is new to the run starts afresh."""
    unused, pairs = list(stored), []
    for variable in variables:
        key = _without_numbers(name_of(variable)), describe(variable)
        if entry := next((each for each in unused if (_without_numbers(each["name"]), each["is"]) == key), None):
            unused.remove(entry)
            pairs.append((variable, entry))
    return pairs


def _slots(saved: Archive, tracked: Tracked, optimizer: Any, number: int, keep_rates: bool) -> Pairs | None:
    """Pair an optimizer's variables with the stored ones, unless it is of another kind or for other weights."""
    view, stored = editions.optimizer(optimizer), saved.variables.get(f"optimizer {number}", [])
    named = list(zip(view.names(), view.variables(), strict=True))
    if keep_rates or len(named) != len(stored):  # a schedule has no variable
        named = [(name, each) for name, each in named if not is_a_setting(name)]
        stored = [each for each in stored if not is_a_setting(each["name"])]
    is_alike = [describe(each) for _, each in named] == [each["is"] for each in stored] and (
        saved.format == 1
        or (
            [role_of(name) for name, _ in named[:1]] == [role_of(each["name"]) for each in stored[:1]]
            and saved.state["optimized"][number - 1 : number] == [tracked.optimized(optimizer)]
        )
    )
    return [(each, entry) for (_, each), entry in zip(named, stored, strict=True)] if is_alike else None


def _without_numbers(name: str) -> str:
    return re.sub(r"_\d+(?=/|:|$)", "", name)


def _group_mismatch(name: str, saved: Archive, variables: list[Any]) -> str | None:
    stored = saved.variables.get(name, [])
    for entry, variable in zip(stored, variables, strict=False):
        if entry["is"] != describe(variable):
            return f"its `{entry['name']}` is {entry['is']}, and this run's is {describe(variable)}"
    if len(stored) != len(variables):
        return f"it has {len(stored)} variables under '{name}', and this run has {len(variables)}"
    return None
