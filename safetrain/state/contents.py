"""Records which of a checkpoint's variables belong to which model, and matches a given model with a stored one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from safetrain._private.editions import kinds
from safetrain.state import vocabularies
from safetrain.state.archive import Archive
from safetrain.state.places import VariablesByPlace, by_name, by_order, given_name
from safetrain.state.tracked import Tracked
from safetrain.variables import describe, name_of, raw

Address = tuple[str, int]
"""A variable's group in a checkpoint, and its position there."""
Match = list[tuple[Any, Address]]

SEED = "seed_generator_state"


class ModelMismatch(Exception):
    """The checkpoint doesn't hold the given model, or holds several that match it."""


def record(tracked: Tracked, groups: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Describe each model of a run, and each model inside those, for a checkpoint of these groups."""
    addresses = {id(raw(each)): f"{group}:{n}" for group, listed in groups.items() for n, each in enumerate(listed)}
    records: dict[int, dict[str, Any]] = {}

    def add(name: str, model: Any) -> VariablesByPlace:
        places = VariablesByPlace.of(model)
        if places.weights:
            records[id(model)] = {
                "names": [name, *filter(None, [given_name(model)])],
                "weights": {place: addresses.get(id(raw(each))) for place, each in places.weights.items()},
                "extras": {place: addresses.get(id(raw(each))) for place, each in places.extras.items()},
                "vocabularies": vocabularies.of(model),
            }
        return places

    inner: dict[str, Any] = {}
    for name, model in {**tracked.layers, **tracked.modules}.items():
        if id(model) not in records:
            inner |= {f"{name}/{place}": each for place, each in add(name, model).inner.items()}
    for name, model in inner.items():
        if isinstance(model, (kinds.Model, tf.Module)) and id(model) not in records:
            add(name, model)
    return list(records.values())


@dataclass(frozen=True)
class StoredModel:
    """One model in a checkpoint. A variable that the run didn't use has no address."""

    names: list[str]
    weights: dict[str, Address | None]
    extras: dict[str, Address | None]
    vocabularies: list[str] | None = None
    """Older formats lack them."""


def stored_models(saved: Archive) -> list[StoredModel] | None:
    """Return the models that `record` described; None for format 1, which has only a flat list of variables."""

    def addresses(places: dict[str, str | None]) -> Iterator[tuple[str, Address | None]]:
        used = set()
        for place, text in places.items():
            group, _, position = (text or "").rpartition(":")
            if text and (text in used or not 0 <= int(position) < len(saved.variables[group])):
                raise IndexError(text)
            used.add(text)
            yield str(place), (group, int(position)) if text else None

    if saved.format == 1:
        return None
    return [
        StoredModel(
            [str(name), *map(str, others)],
            dict(addresses(each["weights"])),
            dict(addresses(each["extras"])),
            list(map(str, each["vocabularies"])) if "vocabularies" in each else None,
        )
        for each in saved.state["models"]
        for name, *others in [each["names"]]
    ]


def find(model: Any, name: str | None, saved: Archive, stored: list[StoredModel] | None) -> Match:
    """Pair a model's variables with a checkpoint's.

    Args:
        name: The name of the stored model that is meant, if the user has said.

    Raises:
        ModelMismatch: Unless exactly one stored model has the same weights in the same places.
    """
    places, stored = _in_format_1(model, saved) if stored is None else (VariablesByPlace.of(model), stored)
    meant = [each for each in stored if (name or given_name(model)) in each.names]
    if not stored or (name and not meant):
        raise ModelMismatch(
            f"it has no model named {name!r}, only {_listed(stored)}" if stored else "it holds no model"
        )
    fits: dict[frozenset[Address | None], tuple[StoredModel, Match]] = {}
    faults: list[tuple[int, str]] = []
    for each in meant or stored:
        try:
            match = _pair(places, each, saved)
            fits.setdefault(frozenset(each.weights.values()), (each, match))
        except ModelMismatch as fault:
            where = f"in `{each.names[0]}`, " if len(stored) > 1 else ""
            faults.append((abs(len(each.weights) - len(places.weights)), f"{where}{fault}"))
    if len(fits) > 1:
        twins = [each for each, _ in fits.values()]
        raise ModelMismatch(
            f"it has {len(twins)} models of this form, {_listed(twins)}, and nothing tells which is meant. Say which, "
            f"as in load_weights({{{twins[-1].names[0]!r}: model}}, path)"
        )
    if not fits:
        raise ModelMismatch(min(faults, key=lambda fault: fault[0])[1] + _advice(model, places, saved))
    found, match = next(iter(fits.values()))
    if other_words := vocabularies.difference(found.vocabularies, model):
        raise ModelMismatch(other_words)
    return match


def _pair(places: VariablesByPlace, stored: StoredModel, saved: Archive) -> Match:
    """Pair a model's variables with those of one stored model, or raise ModelMismatch."""
    named = {by_name(place) for place in places.weights}
    spell = by_name if len(named) == len(places.weights) and named == set(map(by_name, stored.weights)) else by_order
    weights, extras = ({spell(place): at for place, at in each.items()} for each in (stored.weights, stored.extras))

    def kind(address: Address) -> str:
        return saved.variables[address[0]][address[1]]["is"]

    match = []
    for place, variable in places.weights.items():
        if spell(place) not in weights:
            raise ModelMismatch(f"there is no value for the model's `{place}`")
        if address := weights.pop(spell(place)):
            if kind(address) != describe(variable):
                raise ModelMismatch(f"`{place}` is {kind(address)}, and the model's is {describe(variable)}")
            match.append((variable, address))
    if weights:
        raise ModelMismatch(f"there is a `{next(iter(weights))}`, which the model lacks")
    spare = ((variable, extras.get(spell(place))) for place, variable in places.extras.items())
    return match + [(variable, at) for variable, at in spare if at and kind(at) == describe(variable)]


def _in_format_1(model: Any, saved: Archive) -> tuple[VariablesByPlace, list[StoredModel]]:
    """Return the model's variables and the stored models for format 1, which has only a list of named variables.

    A part of that list counts as a model only where the names show it to be one.
    """
    own = [(name_of(variable), variable) for variable in Tracked.of({}, {"model": model}).all_weights]
    listed = [(each["name"], ("weights", n)) for n, each in enumerate(saved.variables["weights"])]
    parts = {"all weights": listed}
    if len(in_layers := [(name, at) for name, at in listed if not name.endswith(":0")]) < len(listed):
        parts["all layers"] = in_layers
    paths = [name for name, _ in own if SEED not in name]
    if all(path.startswith(f"{model.name}/") for path in paths):  # not so in a Functional
        for root in dict.fromkeys(name.partition("/")[0] for name, _ in listed):
            part = [(name, at) for name, at in listed if name.startswith(f"{root}/") and SEED not in name]
            if [name.count("/") for name, _ in part] == [path.count("/") for path in paths]:
                parts[root] = part
    return VariablesByPlace(*_numbered(own)), [
        StoredModel([name], *_numbered(part)) for name, part in parts.items() if part
    ]


def _numbered(named: Sequence[tuple[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return weights and seeds, each keyed by its position, and a weight also by its name without generated numbers."""
    weights = [(re.sub(r"^.*/|(?<=ariable)_\d+|:0$", "", name), item) for name, item in named if SEED not in name]
    seeds = [item for name, item in named if SEED in name]
    return (
        {f"{name} (weight {number})": item for number, (name, item) in enumerate(weights, 1)},
        {f"seed {number} of {len(seeds)}": item for number, item in enumerate(seeds, 1)},
    )


def _listed(stored: Sequence[StoredModel]) -> str:
    return ", ".join(f"`{each.names[0]}`" for each in stored[:12])


def _advice(model: Any, places: VariablesByPlace, saved: Archive) -> str:
    if not places.weights or not getattr(model, "built", True):
        return ". The model isn't built: call it on a batch first"
    advice = ". Build the model as the run did"
    if saved.format == 1 and len(saved.variables["weights"]) > len(places.weights) + len(places.extras):
        advice += (
            ". If the run had several: format 1 doesn't say where each begins, so restore them by running it again"
        )
    return advice
