"""`load_weights`: a checkpoint's weights into a model, with no data and no `fit`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain._private import editions
from safetrain._private.editions import kinds
from safetrain.errors import CheckpointError
from safetrain.messages import tell, warn
from safetrain.state import contents, disk
from safetrain.state.archive import MALFORMED, Archive
from safetrain.state.checkpoints import is_a_setting, role_of
from safetrain.state.contents import Address, Match, ModelMismatch
from safetrain.state.entries import Damaged
from safetrain.state.places import VariablesByPlace
from safetrain.state.record import RunRecord
from safetrain.state.shared import Shared
from safetrain.state.store import LOOP, files_at, newest_sound
from safetrain.variables import assign, describe, raw

_RETRIES = 3
_Slot = tuple[Any, dict[str, Any]]


def load_weights(model: Any, path: str | os.PathLike[str]) -> Path:
    """Load a checkpoint's weights into a built model, and return the file that they came from.

    A finished fit gives the weights that it ended with. A compiled model also gets its optimizer's state, if that is
    of the same kind and for the same weights; its learning rate stays as compiled.

    Args:
        model: A Keras model or layer, or a `tf.Module`. Where the run had several of one architecture, a dict of them
            under the names that it knew them by, such as `{"target": model}`.
        path: One checkpoint file, or a directory, from which the one that the latest run ended with is taken.

    Raises:
        CheckpointError: If there is no sound checkpoint, or it doesn't fit. The model is then as it was.
    """
    wanted = dict(model) if isinstance(model, Mapping) else {None: model}
    if not wanted or not all(isinstance(each, (kinds.Layer, tf.Module)) for each in wanted.values()):
        raise TypeError(
            f"`model` must be a Keras model or layer, a tf.Module, or a dict of them, but is {model!r:.80}. "
            "The call is load_weights(model, path)."
        )
    for _ in range(_RETRIES):
        series = files_at(path)
        try:
            return _load(wanted, series)
        except CheckpointError:
            if files_at(path) == series:  # or else a live run has replaced the files meanwhile
                raise
    return _load(wanted, files_at(path))


def _load(wanted: Mapping[Any, Any], series: Mapping[str, list[Path]]) -> Path:
    source, matches = _choose(wanted, series)
    pairs = list(zip(wanted.values(), matches, strict=True))
    slots = [source.slots(model, match) for model, match in pairs]
    source.assign([pair for match in matches for pair in match], [slot for each in slots for slot in each or ()])
    for model, match in pairs:
        _finish(model, match)
    if None in slots:
        tell(
            f"the weights are loaded from {source.saved.path}, but not the optimizer's state, as the run had no "
            "optimizer like this one for the same weights"
        )
    return source.saved.path


def _finish(model: Any, match: Match) -> None:
    """Refresh the layers that copy their weights, and warn if a weight wasn't loaded."""
    places, loaded = VariablesByPlace.of(model), {id(raw(variable)) for variable, _ in match}
    for layer in (model, *places.inner.values()):
        if isinstance(layer, kinds.Normalization):  # it computes with copies of its weights
            layer.finalize_state()
    if unsaved := [place for place, variable in places.weights.items() if id(raw(variable)) not in loaded]:
        warn(
            f"The run didn't save the model's `{unsaved[0]}`, so that is left as it was. If the run trains it, list "
            "its owner in `track`."
        )


def _choose(wanted: Mapping[Any, Any], series: Mapping[str, list[Path]]) -> tuple["_ParsedCheckpoint", list[Match]]:
    """Return the checkpoint to load, and each wanted model's match in it.

    The latest run's series are in order, so their newest checkpoint is taken. Those of `Checkpoint.save` have no place
    in that order, so between such a one and a fit's, the one that matches the models is taken.
    """
    used = RunRecord.read(next(iter(series.values()))[0].parent).used
    order = used if used and used[-1] in series else [name for name in series if name != LOOP]
    fits = [path for name in order for path in series.get(name, ())]
    found, faults = [], []
    for paths in filter(None, (fits, None if LOOP in order else series.get(LOOP))):
        source = _ParsedCheckpoint.read(newest_sound(paths))
        try:
            matches = [contents.find(model, name, source.saved, source.models) for name, model in wanted.items()]
            found.append((source, matches))
        except ModelMismatch as fault:
            faults.append(f"{source.saved.path} can't be loaded into this model: {fault}.")
    if not found:
        raise CheckpointError(f"{' '.join(faults)} Nothing has been changed.")
    if len(found) > 1:
        raise CheckpointError(
            f"Both a fit and a loop have saved this model, in {' and '.join(str(each.saved.path) for each, _ in found)}"
            ". Pass the file that you mean."
        )
    return found[0]


@dataclass(frozen=True)
class _ParsedCheckpoint:
    """A checkpoint with its manifest parsed, so that a fault in the manifest shows before any variable changes."""

    saved: Archive
    models: list[contents.StoredModel] | None
    optimized: dict[str, list[Address]]
    """Each built optimizer's group, and the weights that it trains."""
    averages: dict[Address, dict[str, Any]]
    """The moving averages that a finished fit put in its weights' place, after its last checkpoint."""
    best: dict[Address, np.ndarray]
    """The best weights that EarlyStopping restored at the end of a finished fit. They outrank `averages`."""
    ending: Archive | None
    """The weights that a finished fit's end changed in any way. If they are kept, the two above aren't needed."""

    @classmethod
    def read(cls, saved: Archive) -> "_ParsedCheckpoint":
        try:
            optimized = {
                f"optimizer {number}": [("weights", position) for position in positions]
                for number, positions in enumerate(saved.state["optimized"], 1)
                if positions and None not in positions
            }
            averages = _averages(saved, optimized)
            ending = _ending(saved)
            inferred = (averages, _best(saved)) if _is_finished(saved.state) and not ending else ({}, {})
            return cls(saved, contents.stored_models(saved), optimized, *inferred, ending)
        except (*MALFORMED, Damaged) as error:
            raise CheckpointError(
                f"{saved.path} is damaged (its manifest contradicts itself: {error!r:.200}). Pass another file."
            ) from error

    def assign(self, match: Match, slots: list[_Slot]) -> None:
        """Assign the weights and the optimizer's slots. The file is opened once, as a live run may remove it."""
        variables = self.saved.variables
        wanted = [(each, self.averages.get(at, variables[at[0]][at[1]])) for each, at in match if at not in self.best]
        self.saved.read(wanted + slots, assign)
        for variable, address in match:
            if address in self.best:
                assign(variable, self.best[address])
        if self.ending:
            final = dict(zip(self.ending.state["positions"], self.ending.variables["weights"], strict=True))
            self.ending.read(
                [(each, final[at]) for each, (group, at) in match if group == "weights" and at in final], assign
            )

    def slots(self, model: Any, match: Match) -> list[_Slot] | None:
        """Pair the optimizer's variables with a stored optimizer's of its kind for the same weights, or return None."""
        optimizer = getattr(model, "optimizer", None)
        if not (isinstance(model, kinds.Layer) and isinstance(optimizer, kinds.Optimizer)):
            return []
        addresses = {id(raw(variable)): address for variable, address in match}
        view, weights = editions.optimizer(optimizer), [variable for variable, _ in match]
        trained = view.optimized(weights) if view.is_built else model.trainable_variables
        own = [addresses.get(id(raw(variable))) for variable in trained]
        groups = [self.saved.variables[group] for group, theirs in self.optimized.items() if theirs == own]
        # Even an unbuilt optimizer has a counter, whose name begins with the optimizer's.
        alike = [each for each in groups if set(map(role_of, view.names())) <= {role_of(one["name"]) for one in each}]
        if len(alike) != 1:
            return None
        if not view.is_built:
            view.build(trained)
        named = list(zip(view.names(), view.variables(), strict=True))
        if [(role_of(name), describe(each)) for name, each in named] != [
            (role_of(e["name"]), e["is"]) for e in alike[0]
        ]:
            return None
        return [
            (variable, stored)
            for (name, variable), stored in zip(named, alike[0], strict=True)
            if not is_a_setting(name)
        ]


def _is_finished(state: Mapping[str, Any]) -> bool:
    """Tell whether a checkpoint is that of a finished fit. Format 1 shows this only if a callback ended the fit."""
    position = state.get("position")
    return bool(position and state.get("finished", position["stopped"] and position["step"] is None))


def _ending(saved: Archive) -> Archive | None:
    path = Shared(saved.path.parent).ending_of(saved.path)
    if path.parent.name not in disk.names_in(saved.path.parent) or path.name not in disk.names_in(path.parent):
        return None
    ending, weights = Archive(path), saved.variables["weights"]
    if [weights[at]["is"] for at in ending.state["positions"]] != [each["is"] for each in ending.variables["weights"]]:
        raise ValueError(f"{path} holds other weights")
    return ending


def _averages(saved: Archive, optimized: Mapping[str, list[Address]]) -> dict[Address, dict[str, Any]]:
    averages: dict[Address, dict[str, Any]] = {}
    for group, addresses in optimized.items():
        slots = [each for each in saved.variables[group] if each["name"].endswith("_average")]
        if [slot["is"] for slot in slots] == [saved.variables["weights"][at]["is"] for _, at in addresses]:
            averages |= dict(zip(addresses, slots, strict=True))
    return averages


def _best(saved: Archive) -> dict[Address, np.ndarray]:
    """Return EarlyStopping's best weights by address. Their order is that of `get_weights()`; format 1 lacks it."""
    states = [each.get("attributes", {}) for each in saved.state["callbacks"].values()]
    kept = [state["best_weights"] for state in states if "stopped_epoch" in state and state.get("best_weights")]
    if not kept:
        return {}
    best, stored = kept[-1], list(enumerate(saved.variables["weights"]))
    if (order := saved.state.get("get_weights")) and len(order) == len(best):
        best = [value for value, position in zip(best, order, strict=True) if position is not None]
        stored = [stored[position] for position in order if position is not None]
    elif len(best) < len(stored):
        stored = [(position, each) for position, each in stored if contents.SEED not in each["name"]][: len(best)]
    if [describe(value) for value in best] != [each["is"] for _, each in stored]:
        return {}
    return {("weights", position): value for (position, _), value in zip(stored, best, strict=True)}
