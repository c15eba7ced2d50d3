"""Finds what a loop changes without tracking it, so that no resume goes on with a part of its state missing."""

import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from safetrain._private import editions, graphs, models
from safetrain.errors import CheckpointError
from safetrain.fingerprints.values import checksum
from safetrain.introspection.libraries import is_followed
from safetrain.memory import collection
from safetrain.resume.exactness import warn_inexact
from safetrain.state.tracked import Tracked
from safetrain.variables import handles_of, name_of, raw, variables_of, view

# What the first round has made can be seen to change only in the second.
_SEARCHES = 3
_OF_A_TRAINER = ("stream", "logged")


class Untracked:
    """The process's other variables, as they were at the last look. Make it just before a loop's first round."""

    def __init__(self, tracked: Tracked, also: Iterable[tf.Variable]) -> None:
        self._also = list(also)
        self._others: list[tuple[weakref.ref[Any], int | None]] = []
        self._searches = 0
        self._in_modules = len(_outside_layers(tracked))
        self._look(tracked)

    def check(self, tracked: Tracked) -> None:
        """Raise CheckpointError if a checkpoint of `tracked` wouldn't be all of the loop's variables."""
        known = _known(tracked, self._also)
        changed = [
            each
            for held, then in self._others
            if (each := held()) is not None and known.isdisjoint(handles_of(each)) and checksum(view(each)) != then
        ]
        trained = (each for optimizer in tracked.optimizers.values() for each in _trained_by(optimizer, tracked))
        changed += [each for each in trained if known.isdisjoint(handles_of(each))]
        if changed:
            names = ", ".join(f"`{name}`" for name in list(dict.fromkeys(map(_name, changed)))[:3])
            raise CheckpointError(
                f"The loop changes {names}, which `track` doesn't cover, so a resumed run would go on without that. "
                "Add its model, optimizer, metric or layer to `track`. Nothing has been saved for this round."
            )
        if len(late := _outside_layers(tracked)) > self._in_modules:
            raise CheckpointError(
                f"The loop has made `{name_of(late[-1])}` in a tf.Module, which a resumed run couldn't do before it "
                "restores. Call the module on a batch before the loop."
            )
        if self._searches == 1:
            _warn_of_stateful_draws(known)
        self._look(tracked)

    def _look(self, tracked: Tracked) -> None:
        known = _known(tracked, self._also)
        if self._searches < _SEARCHES:
            self._searches += 1
            named = {id(raw(each)): each for each in collection.instances(keras.Variable) if _has_a_value(each)}
            found = [named.get(id(each), each) for each in collection.instances(tf.Variable) if _is_plain(each)]
            others = [
                each
                for each in found
                if known.isdisjoint(handles_of(each)) and not name_of(each).startswith(_OF_A_TRAINER)
            ]
            self._others = [(weakref.ref(each), checksum(view(each))) for each in others]


def _name(variable: Any) -> str:
    """Return what the user's code calls a variable, or else its own name."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if is_followed(frame))
    names = (
        name for frame in frames for name, each in {**frame.f_globals, **frame.f_locals}.items() if each is variable
    )
    return next(names, name_of(variable))


def _known(tracked: Tracked, also: Iterable[Any]) -> set[int]:
    """Return the handles of what is saved, and of the models' own metrics and counters, which each call resets."""
    layers = [layer for top in tracked.layers.values() for layer in models.all_layers(top)]
    owners = [
        *tracked.optimizers.values(),
        *tracked.metrics.values(),
        *(each for top in tracked.layers.values() for each in top.metrics),
    ]
    counters = [each for layer in layers for each in vars(layer).values() if isinstance(each, tf.Variable)]
    variables = [
        *tracked.all_weights,
        *tracked.captured,
        *also,
        *counters,
        *(each for owner in owners for each in variables_of(owner)),
    ]
    return {handle for each in variables for handle in handles_of(each)}


def _trained_by(optimizer: Any, tracked: Tracked) -> list[Any]:
    view = editions.optimizer(optimizer)
    return [each for each in view.optimized(tracked.all_weights) if each is not None] if view.is_built else []


def _outside_layers(tracked: Tracked) -> list[Any]:
    return [each for name, group in tracked.weights.items() if name not in tracked.layers for each in group]


def _has_a_value(variable: Any) -> bool:
    try:
        return isinstance(raw(variable), tf.Variable)
    except (AttributeError, ValueError):  # one that is half made, or whose making was put off
        return False


def _is_plain(variable: Any) -> bool:
    """Tell whether a variable is TensorFlow's own eager one, rather than a wrapper, a copy's whole or a graph's."""
    is_one = type(variable).__name__ in ("ResourceVariable", "UnliftedInitializerVariable")
    return is_one and hasattr(getattr(variable, "handle", None), "numpy")


def _warn_of_stateful_draws(known: set[int]) -> None:
    traced = [each for each in collection.instances(tf.Graph) if hasattr(each, "captures")]
    ops = (op for each in traced if not known.isdisjoint(graphs.captured_handles(each)) for op in each.get_operations())
    # A weight that a trace makes is drawn once, in a graph of its own.
    if op := next((op for op in ops if graphs.draws_statefully(op) and "Initializer" not in op.name), None):
        warn_inexact(
            f"`{op.graph.name}` draws with the stateful op {op.type}, whose state no checkpoint can hold. "
            "Draw with keras.random, or with a tf.random.Generator in `track`",
            "loop",
        )
