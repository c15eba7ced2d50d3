"""What makes a run the same run: the model, the optimizer, the data and how it is batched.

Checkpoints store these entries. A release may add entries, but must never change how an existing one is spelled.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from safetrain._private import models
from safetrain.data import nests
from safetrain.state.tracked import Tracked

# Settings that change what a layer computes without changing the shapes of its weights.
_LAYER_SETTINGS = ("activation", "rate", "strides", "padding", "pool_size", "kernel_regularizer")
_CONFIGURED = (keras.Loss, keras.Regularizer, keras.optimizers.schedules.LearningRateSchedule)


def describe_model(tracked: Tracked, compiled_loss: Any) -> dict[str, Any]:
    """Describe built models and their optimizers, by class and settings. Generated names differ, so are left out."""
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


def initial_values(optimizers: Sequence[keras.Optimizer], step_values: Mapping[str, Any]) -> dict[str, Any]:
    """Callbacks change rates and the numbers that a step reads, so they tell runs apart only before the first step."""
    if not optimizers or any(keras.ops.convert_to_numpy(optimizer.iterations) for optimizer in optimizers):
        return {}
    rates = [float(keras.ops.convert_to_numpy(optimizer.learning_rate)) for optimizer in optimizers]
    numbers = {
        name: value
        for name, value in step_values.items()
        if isinstance(value, (int, float)) and name.split(".")[-1] != "built"
    }
    return {"first learning rate": rates, **{f"step's `{name}`": repr(value) for name, value in numbers.items()}}


def difference(saved: dict[str, Any], present: dict[str, Any]) -> str | None:
    """Name the first entry that differs. One that only one side knows is no difference."""
    differing = (name for name in present if name in saved and saved[name] != present[name])
    return next((f"its {name} is {saved[name]}, and this run's is {present[name]}" for name in differing), None)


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
