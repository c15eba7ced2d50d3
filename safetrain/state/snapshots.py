"""A copy of all tracked state in memory, to be put back in place without a new trace."""

import collections
import copy
import weakref
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safetrain._private import editions
from safetrain._private.editions import OptimizerView, kinds
from safetrain._private.editions.behaviour import SETTING
from safetrain.introspection.generators import get_state, set_state
from safetrain.state.tracked import Tracked
from safetrain.variables import assign, describe, remember, variables_of, view

SNAPSHOT_FORMAT = 1


@dataclass(frozen=True, repr=False)
class Snapshot:
    """A trainer's state, as picklable arrays and plain values. Only `SafeTrainer.restore` should look inside."""

    weights: list[np.ndarray]
    optimizers: list[dict[str, Any]]
    metrics: list[list[np.ndarray]]
    captured: list[np.ndarray]
    objects: list[Any]
    format: int = field(default=SNAPSHOT_FORMAT)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self.weights)} variables and {len(self.optimizers)} optimizers>"


class Snapshots:
    """The taker and restorer of a trainer's snapshots. Captured variables show only once a step is traced."""

    def __init__(self) -> None:
        self.in_use = False
        self._first_values: dict[int, tuple[weakref.ref[Any], np.ndarray]] = {}
        self._owed: list[np.ndarray] = []

    def take(self, state: Tracked) -> Snapshot:
        _require_built(state, "snapshot")
        self.in_use = True
        optimizers = [
            {
                "values": dict(
                    zip(_keys(editions.optimizer(optimizer)), _copies(variables_of(optimizer)), strict=True)
                ),
                "of": state.optimized(optimizer),
            }
            for optimizer in state.optimizers.values()
        ]
        return Snapshot(
            _copies(state.all_weights),
            optimizers,
            [_copies(variables_of(metric)) for metric in state.metrics.values()],
            _copies(state.captured),
            [copy.deepcopy(get_state(item)) for item in state.objects.values()],
        )

    def restore(self, state: Tracked, snapshot: Snapshot) -> None:
        _check(state, snapshot)
        self.in_use = True
        weights = list(zip(state.all_weights, snapshot.weights, strict=True))
        _require_same_shapes(weights)
        undo = remember(state.all_weights)
        _assign_all(weights)  # first, since an optimizer may start its slots from them
        try:
            self._restore_the_rest(state, snapshot)
        except ValueError:
            undo()
            raise

    def _restore_the_rest(self, state: Tracked, snapshot: Snapshot) -> None:
        pairs = []
        for optimizer, saved in zip(state.optimizers.values(), snapshot.optimizers, strict=True):
            state.build(optimizer, saved["of"])
            pairs += _optimizer_values(editions.optimizer(optimizer), saved, state.all_weights)
        for position, variable in enumerate(state.captured):
            if position < len(snapshot.captured):
                pairs.append((variable, snapshot.captured[position]))
            elif id(variable) in self._first_values:
                pairs.append((variable, self._first_values[id(variable)][1]))
        _require_same_shapes(pairs)

        self._owed = snapshot.captured[len(state.captured) :]
        for position, metric in enumerate(state.metrics.values()):
            variables = variables_of(metric)
            values = snapshot.metrics[position] if position < len(snapshot.metrics) else []
            if list(map(describe, variables)) == list(map(describe, values)):
                pairs += zip(variables, values, strict=True)
            else:
                metric.reset_state()
        _assign_all(pairs)
        for item, saved in zip(state.objects.values(), snapshot.objects, strict=True):
            set_state(item, copy.deepcopy(saved))

    def note_traced(self, state: Tracked) -> None:
        """Note the first values of the variables that a new trace has captured, or give them a restored snapshot's."""
        self._first_values = {key: entry for key, entry in self._first_values.items() if entry[0]() is not None}
        for variable in state.captured:
            if id(variable) not in self._first_values:
                if self._owed and describe(self._owed[0]) == describe(variable):
                    assign(variable, self._owed.pop(0))
                self._first_values[id(variable)] = weakref.ref(variable), view(variable).copy()


def _assign_all(pairs: Sequence[tuple[Any, np.ndarray]]) -> None:
    for variable, value in pairs:
        assign(variable, value)


def _copies(variables: Sequence[Any]) -> list[np.ndarray]:
    return [view(variable).copy() for variable in variables]


def _keys(optimizer: OptimizerView) -> list[str]:
    """Name an optimizer's variables so that those made before it is built keep their names after."""
    counts: collections.Counter[str] = collections.Counter()
    keys = []
    for path in optimizer.names():
        name = path.rpartition("/")[2]
        name = name if name in ("iteration", "learning_rate") or name.startswith(SETTING) else "slot"
        counts[name] += 1
        keys.append(f"{name} {counts[name]}")
    return keys


def _optimizer_values(
    optimizer: OptimizerView, saved: dict[str, Any], weights: Sequence[Any]
) -> list[tuple[Any, np.ndarray]]:
    values, keys = saved["values"], _keys(optimizer)
    if optimizer.is_built and saved["of"] is None:  # not every slot starts at zero, so ask a twin
        twin = optimizer.unbuilt_twin()
        twin.build(optimizer.optimized(weights))
        initial = dict(zip(_keys(twin), map(view, twin.variables()), strict=True))
        values = {**{key: initial[key] for key in initial if key.startswith("slot")}, **values}
    if set(values) != set(keys):
        raise ValueError(
            f"The snapshot's optimizer has {len(values)} variables, and this {type(optimizer.optimizer).__name__} has "
            f"{len(keys)}. Compile the model as it was when the snapshot was taken."
        )
    return [(variable, values[key]) for key, variable in zip(keys, optimizer.variables(), strict=True)]


def _require_built(state: Tracked, action: str) -> None:
    for name, layer in state.layers.items():
        if not layer.built and (name == "model" or isinstance(layer, kinds.Model) or not state.weights):
            raise ValueError(
                f"`{name}` isn't built, so it has no weights to {action} yet. "
                f"Call it once on a batch first, as in {name}(x[:1]), or start it with a keras.Input."
            )


def _check(state: Tracked, snapshot: Snapshot) -> None:
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"`restore` takes what `snapshot()` returned, but got a {type(snapshot).__name__}.")
    if snapshot.format > SNAPSHOT_FORMAT:
        raise ValueError(f"The snapshot has format {snapshot.format}, from a newer safetrain. Upgrade safetrain.")
    _require_built(state, "restore")
    counts: dict[str, tuple[Sized, Sized]] = {
        "variables": (snapshot.weights, state.all_weights),
        "optimizers": (snapshot.optimizers, state.optimizers),
        "tracked objects": (snapshot.objects, state.objects),
    }
    for what, (saved, present) in counts.items():
        if len(saved) != len(present):
            raise ValueError(
                f"The snapshot has {len(saved)} {what}, and this trainer has {len(present)}. "
                "Restore it into the same model, built and compiled as it was then."
            )


def _require_same_shapes(pairs: Sequence[tuple[Any, np.ndarray]]) -> None:
    for variable, value in pairs:
        if describe(variable) != describe(value):
            raise ValueError(
                f"The snapshot is of another model: it has {describe(value)} for "
                f"`{getattr(variable, 'path', variable.name)}`, which is {describe(variable)}. Nothing was changed."
            )
