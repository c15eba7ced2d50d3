"""How formats 1 and 2 describe a run, for comparing with such checkpoints. No spelling here may change."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import keras

from safetrain._private import editions, models
from safetrain.data import nests
from safetrain.resume.entries import A_FUNCTION, Difference, Entries, differences, spelled
from safetrain.state.tracked import Tracked
from safetrain.variables import view

# Settings that change what a layer computes without changing the shapes of its weights.
_LAYER_SETTINGS = ("activation", "rate", "strides", "padding", "pool_size", "kernel_regularizer")
_CONFIGURED = (keras.Loss, keras.Regularizer, keras.optimizers.schedules.LearningRateSchedule)


def entries_in(state: Mapping[str, Any]) -> Entries:
    """Return those of a checkpoint's entries that can still be compared."""
    start = state.get("start", {})
    settings = {name: _as_now(text) for name, text in start.get("settings", {}).items()}
    files = {name: each for name, each in start.get("data", {}).items() if name.endswith("'s files")}
    identity = {name: each for name, each in state.get("identity", {}).items() if not name.startswith("loss")}
    return {**identity, **{name: each for name, each in settings.items() if each}, **files}


def compare(saved: Entries, present: Entries, is_underway: bool) -> list[Difference]:
    """Compare the entries that both have. The layers of a model that is underway may have been changed by callbacks."""
    kept = {name: each for name, each in present.items() if not (is_underway and name.startswith("model"))}
    kept = {name: each for name, each in kept.items() if each != A_FUNCTION}
    return differences(saved, kept, in_common=True)


def first_values(tracked: Tracked) -> Entries:
    """Return the learning rates; nothing after a step, as callbacks change them."""
    views = [editions.optimizer(optimizer) for optimizer in tracked.optimizers.values()] * _is_new(tracked)
    held = {
        f"optimizer {number}'s first {name}": value
        for number, each in enumerate(views, 1)
        for name, value in each.settings_in_variables().items()
    }
    return {"first learning rate": [each.learning_rate() for each in views], **held} if views else {}


def numbers_of_step(tracked: Tracked, values: Mapping[str, Any]) -> Entries:
    """Return the numbers that a step function reads, likewise."""
    numbers = {name: each for name, each in values.items() if isinstance(each, (int, float)) and _is_new(tracked)}
    return {f"step's `{name}`": repr(each) for name, each in numbers.items() if name.split(".")[-1] != "built"}


def describe_model(tracked: Tracked, compiled_loss: Any) -> dict[str, Any]:
    """Describe built models and their optimizers as format 1 does, by class and settings."""
    layers = {id(layer): layer for top in tracked.layers.values() for layer in models.all_layers(top)}
    described: dict[str, Any] = {"number of layers": len(layers), **_entries("loss", compiled_loss)}
    for number, layer in enumerate(layers.values(), 1):
        described[f"layer {number}"] = type(layer).__name__
        for name in filter(vars(layer).__contains__, _LAYER_SETTINGS):
            described |= _entries(f"layer {number}'s {name}", getattr(layer, name))
    for number, optimizer in enumerate(tracked.optimizers.values(), 1):
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        described[f"optimizer {number}"] = type(inner).__name__
        described |= _entries(f"optimizer {number}'s schedule", models.schedule_of(inner))
        settings = {name: value for name, value in vars(inner).items() if isinstance(value, (bool, int, float))}
        described |= {
            f"optimizer {number}'s {name}": settings[name] for name in settings if name[0] != "_" and name != "built"
        }
    return json.loads(json.dumps(described))


def _is_new(tracked: Tracked) -> bool:
    return bool(tracked.optimizers) and not any(view(each.iterations) for each in tracked.optimizers.values())


def _as_now(text: str) -> str | None:
    """Spell one of format 2's settings as format 3 does; None for a path, an array or a long list."""
    with contextlib.suppress(ValueError):
        return spelled(float(text))
    return None if text == "a path" or "checksum" in text else spelled(text)


def _entries(label: str, value: Any) -> dict[str, Any]:
    """Give each setting an entry of its own, since another Keras release may have more or fewer of them."""
    leaves, tree = nests.flatten(value)
    entries: dict[str, Any] = {}
    for name, leaf in zip(nests.leaf_names(tree, label), leaves, strict=True):
        is_plain = leaf is None or isinstance(leaf, (int, float, str))
        entries[name] = str(leaf) if is_plain else getattr(leaf, "__name__", type(leaf).__name__)
        if isinstance(leaf, _CONFIGURED) and type(leaf).__module__.startswith("keras."):  # others may lack get_config
            config = models.config_of(leaf)
            entries |= {f"{name}'s {key}": each for key, each in config.items() if isinstance(each, (int, float))}
    return entries
