"""The vocabularies and the bins of a model's layers. They are no weights, but give the weights their meaning."""

import weakref
from typing import Any

from safetrain._private import models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.introspection import keras_settings

# Reading a large vocabulary takes longer than a save does. With each is what it was read from.
_known: weakref.WeakKeyDictionary[Any, tuple[list[Any], str | None]] = weakref.WeakKeyDictionary()


def of(model: Any) -> list[str]:
    """Describe those of a model, in the order of its layers."""
    layers = models.all_layers(model) if isinstance(model, kinds.Layer) else []
    return [each for layer in layers if (each := of_layer(layer))]


def of_layer(layer: Any) -> str | None:
    if not hasattr(layer, "adapt"):
        return None
    sources = [each for part in models.all_layers(layer) for each in keras_settings.adapted(part).values()]
    if layer not in _known or list(map(id, _known[layer][0])) != list(map(id, sources)):
        _known[layer] = sources, _describe(layer)
    return _known[layer][1]


def difference(saved: list[str] | None, model: Any) -> str | None:
    """Say so, if a model's vocabularies aren't the saved ones."""
    if saved is None or not (present := of(model)) or not saved or sorted(saved) == sorted(present):
        return None
    theirs = next((each for each in saved if each not in present), saved[0])
    return (
        f"it was trained under another vocabulary ({theirs}), so its weights stand for other words. Adapt the layer "
        "on the same data, or pass it the run's `vocabulary`"
    )


def _describe(layer: Any) -> str | None:
    if hasattr(layer, "get_vocabulary"):
        words = [str(each) for each in layer.get_vocabulary()]
        return f"{len(words):,} words with checksum {checksum(words)}"
    if (bins := getattr(layer, "bin_boundaries", None)) is None:
        return None
    return f"{len(bins) + 1:,} bins with checksum {checksum([f'{float(each):.4g}' for each in bins])}"
