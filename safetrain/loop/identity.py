"""What makes a run the same run: the model, the optimizer, the data and how it is batched."""

import json
from collections.abc import Sequence
from typing import Any

import keras

from safetrain._private import models
from safetrain.state.tracked import Tracked

# Settings that change what a layer computes without changing the shapes of its weights.
_LAYER_SETTINGS = ("activation", "rate", "strides", "padding", "pool_size")


def describe_model(tracked: Tracked, compiled_loss: Any) -> dict[str, Any]:
    """Describe built models and their optimizers, by class and settings. Generated names differ, so are left out."""
    layers = {id(layer): layer for top in tracked.layers.values() for layer in models.all_layers(top)}
    described: dict[str, Any] = {f"layer {number}": _layer(layer) for number, layer in enumerate(layers.values(), 1)}
    described |= {"number of layers": len(layers), "loss": _name(compiled_loss)}
    for number, optimizer in enumerate(tracked.optimizers.values(), 1):
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        described[f"optimizer {number}"] = type(inner).__name__
        settings = {name: value for name, value in vars(inner).items() if isinstance(value, (bool, int, float))}
        described |= {
            f"optimizer {number}'s {name}": settings[name] for name in settings if name[0] != "_" and name != "built"
        }
    return json.loads(json.dumps(described))


def initial_rates(optimizers: Sequence[keras.Optimizer]) -> dict[str, float]:
    """Callbacks change a learning rate, so only that of an optimizer that has never stepped says which run this is."""
    return {
        f"optimizer {number}'s first learning rate": float(keras.ops.convert_to_numpy(optimizer.learning_rate))
        for number, optimizer in enumerate(optimizers, 1)
        if not keras.ops.convert_to_numpy(optimizer.iterations)
    }


def difference(saved: dict[str, Any], present: dict[str, Any]) -> str | None:
    """Name the first entry that differs. One that only one side knows is no difference."""
    differing = (name for name in present if name in saved and saved[name] != present[name])
    return next((f"its {name} is {saved[name]}, and this run's is {present[name]}" for name in differing), None)


def _layer(layer: keras.Layer) -> str:
    settings = [f"{name}={_name(getattr(layer, name))}" for name in _LAYER_SETTINGS if hasattr(layer, name)]
    return f"{type(layer).__name__}({', '.join(settings)})"


def _name(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_name, value))}]"
    if isinstance(value, dict):
        return _name(sorted(value.items()))
    if value is None or isinstance(value, (int, float, str)):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
