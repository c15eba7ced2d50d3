"""How 0.1.0 described a model, for comparing with the checkpoints that it wrote. No spelling here may change."""

import json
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
