"""Names each variable by its place in its model: a path that is the same when another program builds that model.

The order of `model.variables` won't do. It follows the order of assignment in `__init__`, and which weights were made
frozen; and generated names such as "dense_7" count all that the process has built.
"""

import collections
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import editions
from safetrain._private.editions import kinds
from safetrain.variables import distinct, own_name, raw

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)
_VARIABLES = (keras.Variable, tf.Variable)
_HELD = (*_VARIABLES, *_GENERATORS, kinds.Layer, tf.Module)
_PLAIN = {type(None), bool, int, float, str}
_MOST_LEVELS = 8


@dataclass
class VariablesByPlace:
    """A model's variables, each under its place, such as "encoder/Dense 2/kernel"."""

    weights: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    """Seeds and a stateful RNN's state, which Keras doesn't count as weights."""
    inner: dict[str, Any] = field(default_factory=dict)
    """The layers and modules inside the model, however deep."""

    @classmethod
    def of(cls, model: Any) -> "VariablesByPlace":
        seen = {id(model)}
        places = _walk(model, seen)
        if kinds.is_module(model):  # it also looks inside composite tensors and the like
            with contextlib.suppress(ValueError):  # an attribute that it can't flatten
                places.weights |= {f"other {n}": each for n, each in enumerate(distinct(model.variables, seen), 1)}
        return places

    def add(self, label: str, owner: Any, places: "VariablesByPlace") -> None:
        self.inner[label] = owner
        for own, theirs in zip(vars(self).values(), vars(places).values(), strict=True):
            own.update({f"{label}/{place}": item for place, item in theirs.items()})


def given_name(item: Any) -> str | None:
    """Return the name that the user gave to a model, a layer or a variable, or None if it was generated."""
    name = own_name(item) if isinstance(item, _VARIABLES) else getattr(item, "name", None)
    generated = ("functional", *(kind.__name__.replace("_", "").lower() for kind in type(item).__mro__))
    return name if isinstance(name, str) and re.sub(r"_\d+$|_", "", name).lower() not in generated else None


def by_name(place: str) -> str:
    """Return a place in which a Functional's named layers go by their names, and not by their numbers."""
    return re.sub(r"\w+ \d+ ('[^/]*')", r"\1", place)


def by_order(place: str) -> str:
    """Return a place in which a Functional's layers go by their numbers alone."""
    return re.sub(r" '[^/]*'", "", place)


def _walk(owner: Any, seen: set[int]) -> VariablesByPlace:
    places, counts = VariablesByPlace(), collections.Counter[str]()

    def numbered(key: str) -> int:
        counts[key] += 1
        return counts[key]

    for label, item, is_weight in _held_by(owner):
        if isinstance(item, (*_VARIABLES, *_GENERATORS)):
            variable = item.state if isinstance(item, _GENERATORS) else item
            if distinct([variable], seen):
                label = label or ("variable" if is_weight else "state")
                number = numbered(label)
                (places.weights if is_weight else places.extras)[label + f" {number}" * (number > 1)] = variable
        elif id(item) not in seen:
            seen.add(id(item))
            inside, kind = _walk(item, seen), type(item).__name__
            if label is None:  # layers without weights are counted apart, so that adding a Dropout shifts nothing
                name = given_name(item)
                label = f"{kind} {numbered('' if inside.weights else f'/{kind}')}" + (f" '{name}'" if name else "")
            elif (number := numbered(label)) > 1:
                label = f"{label} {number}"
            places.add(label, item, inside)
    return places


def _held_by(owner: Any) -> list[tuple[str | None, Any, bool]]:
    """Return the variables and layers that an owner holds directly, each as (label or None, item, is a weight)."""
    edition = editions.of(owner)
    attributes = sorted(each for each in edition.own_attributes(owner).items() if type(each[1]) not in _PLAIN)
    found = [(name, key, item) for name, value in attributes for key, item in _leaves(value, _MOST_LEVELS)]
    if not isinstance(owner, kinds.Layer):
        return [(name + key, item, not isinstance(item, _GENERATORS)) for name, key, item in found]

    # Keras's own records are private lists. A Functional or a Sequential has its layers in order instead.
    labels = {id(item): name.lstrip("_") + key for name, key, item in found if not (key and name.startswith("_"))}
    is_in_order = edition.lists_its_layers(owner)
    weights, layers = [each for group in edition.own_weights(owner) for each in group], edition.own_layers(owner)
    known = {id(each) for weight in weights for each in (weight, raw(weight))}
    untracked = [item for _, _, item in found if not isinstance(item, kinds.Layer) and id(item) not in known]
    held: list[tuple[str | None, Any, bool]] = [
        *((given_name(weight) or labels.get(id(weight)), weight, True) for weight in weights),
        *((None if is_in_order else labels.get(id(layer)), layer, True) for layer in layers),
        *((labels.get(id(item)), item, isinstance(item, tf.Variable)) for item in untracked),
    ]
    return sorted(held, key=lambda each: each[0] or "")  # what is shared goes to the same holder in every program


def _leaves(value: Any, levels: int) -> Iterator[tuple[str, Any]]:
    if levels and isinstance(value, (list, tuple, dict)):
        for number, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) not in _PLAIN:
                label = key if type(key) in _PLAIN else number
                yield from ((f"[{label}]{rest}", leaf) for rest, leaf in _leaves(item, levels - 1))
    elif isinstance(value, _HELD) and not isinstance(value, (kinds.Optimizer, kinds.Metric)):
        yield "", value
