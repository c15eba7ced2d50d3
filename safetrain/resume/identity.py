"""What makes a run the same run: the model, the optimizer, the data and how it is batched.

Checkpoints store these entries. A release may add entries, but must never change how an existing one is spelled.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from safetrain._private import models
from safetrain.data import nests
from safetrain.errors import CheckpointError
from safetrain.resume.run import Run
from safetrain.state import checkpoints
from safetrain.state.archive import Archive
from safetrain.state.tracked import Tracked

# Settings that change what a layer computes without changing the shapes of its weights.
_LAYER_SETTINGS = ("activation", "rate", "strides", "padding", "pool_size", "kernel_regularizer")
_CONFIGURED = (keras.Loss, keras.Regularizer, keras.optimizers.schedules.LearningRateSchedule)


class Identity:
    """The entries that describe this run, and their comparison with a checkpoint's.

    Args:
        is_kept: Whether the run has a checkpoint directory. Without one, nothing is read unless it is asked for.
    """

    def __init__(self, run: Run, *, is_kept: bool) -> None:
        self._run = run
        optimizers = list(run.runners.tracked().optimizers.values()) if is_kept else []
        self._initial = initial_values(optimizers, run.runners.read_by_step().values if is_kept else {})

    def entries(self) -> dict[str, Any]:
        return {**self.data_and_settings, **self._model}

    def check_settings(self, found: Archive) -> None:
        """Refuse a checkpoint whose data or settings are another run's."""
        self.refuse(found, difference(found.state["identity"], self.data_and_settings))

    def check_variables(self, found: Archive) -> None:
        """The same for the model, which must be built by now."""
        self.refuse(found, difference(found.state["identity"], self._model))
        self.refuse(found, checkpoints.mismatch(found, self._run.runners.tracked()))

    @staticmethod
    def refuse(found: Archive, fault: str | None) -> None:
        if fault:
            raise CheckpointError(
                f"{found.path} belongs to another run: {fault}. It has been left as it is, as it would be with "
                "resume=False. Give each run its own `checkpoint_dir`, or remove that one's files. "
                "For the phases of one run, such as fine-tuning, keep one trainer and call its `fit` again."
            )

    @functools.cached_property
    def data_and_settings(self) -> dict[str, Any]:
        feeds = zip(("data", "validation data"), self._run.feeds, strict=False)
        data = {name: feed.source.fingerprint() for name, feed in feeds}
        return {"validation data": "none", **data, **self._run.settings, **self._initial}

    @functools.cached_property
    def orders(self) -> list[str]:
        return [feed.source.order() for feed in self._run.feeds]

    @functools.cached_property
    def _model(self) -> dict[str, Any]:
        runners = self._run.runners
        return describe_model(runners.tracked(), getattr(runners.model, "__dict__", {}).get("loss"))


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
