"""What makes a run the same run: it computes the same thing, on the same data, from the same start."""

import functools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from safetrain._private import editions, models
from safetrain._private.editions import kinds
from safetrain.fingerprints.values import checksum
from safetrain.resume import code, older_formats, start_weights
from safetrain.resume.entries import Entries, spelled
from safetrain.resume.reads import ReadFiles
from safetrain.resume.settings import Settings
from safetrain.resume.texts import Texts
from safetrain.state.tracked import Tracked
from safetrain.variables import raw, variables_of, view

Description = dict[str, Any]
"""What a checkpoint holds of its run; docs/checkpoint-format.md lists the keys."""

# The weights that this process has trained, by their ids; and one of each series, by that series' id.
_trained: weakref.WeakValueDictionary[Any, tf.Variable] = weakref.WeakValueDictionary()


class Identity:
    """The description of a fit or a loop. Make it before any hook has run or any data is read.

    Args:
        compiled: What `compiled` gives for the model.
        functions: The step functions, by name.
    """

    doubt = ""
    """Why it can't be shown to be a finished run, however alike the two look."""

    def __init__(
        self, tracked: Tracked, epochs: int, compiled: Mapping[str, Any] = {}, functions: Mapping[str, Any] = {}
    ) -> None:
        self._tracked = tracked
        self._owned = {id(raw(each)) for each in _all_variables(tracked)}
        self._model = model = Settings()
        for number, top in enumerate(tracked.layers.values(), 1):
            model.add_layer("model" if number == 1 else f"model {number}", top)
        for name, value in compiled.items():
            model.add_value(name, value)
        for number, optimizer in enumerate(tracked.optimizers.values(), 1):
            model.add_value("optimizer" if number == 1 else f"optimizer {number}", optimizer)
        for name, function in {**functions, **tracked.modules}.items():
            model.uses.add(name, function)
        model.follow()
        # Such as a network that a loss calls.
        reached = {name: each for name, each in model.uses.reached.values() if isinstance(each, kinds.Layer)}
        others = {
            name: each
            for name, each in reached.items()
            if self._owned.isdisjoint(map(id, map(raw, variables_of(each))))
        }
        seed = models.global_seed()
        self.reads: ReadFiles | None = None
        self.description: Description = {
            "python": code.PYTHON,
            "epochs": epochs,
            "follows": any(id(raw(each)) in _trained for each in tracked.all_weights),
            "entries": {"global seed": "unset" if seed is None else spelled(seed)},
            "model": model.entries,
            "code": code.describe(model.uses, self._owned) | Texts(model.uses).computed_with(),
            "start": {**_of_optimizers(tracked), **code.first_values(model.uses, self._owned)},
            "weights": [
                each
                for part in (tracked, Tracked.of({}, others, []))
                for each in start_weights.describe(part, _trained)
            ],
            "mark": start_weights.mark(tracked),
            "evidence": {},
            "callbacks": [],
        }

    def is_underway(self, run_id: str | None) -> bool:
        """Tell whether this very model has trained in that series, as when a notebook's cell is run again."""
        return any(raw(weight) is _trained.get(run_id or "") for weight in self._tracked.all_weights[:1])

    @functools.cached_property
    def in_older_formats(self) -> Entries:
        """The entries as formats 1 and 2 have them, which have only some."""
        return {**self.description["entries"], **self.description["model"], **older_formats.first_values(self._tracked)}

    def lost_file(self, saved: Path, files: list[dict[str, Any]]) -> str | None:
        """Name one of a checkpoint's files that can't be put back."""
        return None


def compiled(model: Any) -> dict[str, Any]:
    """Return those of a model's `compile` arguments that the optimizer doesn't cover, and that training depends on."""
    given = models.compile_arguments(model)
    return {name: given.get(name) for name in ("loss", "loss_weights")} if given else {}


def note_trained(tracked: Tracked, run_id: str) -> None:
    """Remember that these are the weights of a series."""
    _trained.update({id(raw(each)): raw(each) for each in tracked.all_weights})
    if tracked.all_weights:
        _trained[run_id] = raw(tracked.all_weights[0])


def _of_optimizers(tracked: Tracked) -> Entries:
    """Describe what loading an optimizer's state overwrites."""
    entries = {}
    for number, optimizer in enumerate(tracked.optimizers.values(), 1):
        own, prefix = editions.optimizer(optimizer), "" if number == 1 else f"optimizer {number}'s "
        entries[f"{prefix}learning rate"] = spelled(own.learning_rate())
        entries |= {f"{prefix}{name}": spelled(value) for name, value in own.settings_in_variables().items()}
        steps = int(view(optimizer.iterations))
        state = (
            f"{steps} steps with checksum {checksum([view(each).sum() for each in own.variables()])}" if steps else ""
        )
        entries[f"{prefix}state" if prefix else "optimizer's state"] = state or "new"
    return entries


def _all_variables(tracked: Tracked) -> list[Any]:
    owners = (*tracked.optimizers.values(), *tracked.metrics.values())
    return [*tracked.all_weights, *(each for owner in owners for each in variables_of(owner))]
