"""The arguments of `fit`, checked."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from safetrain import arguments
from safetrain.data import nests
from safetrain.data.sources import DEFAULT_BATCH_SIZE, Batching, stream_kind
from safetrain.data.table import Table
from safetrain.messages import warn
from safetrain.steps.base import Logs
from safetrain.steps.runner import Runner


@dataclass(frozen=True)
class HeldOut:
    """The arguments of `fit` that concern validation."""

    runner: Runner
    data: Any
    batching: Batching
    frequency: int | list[int]
    own_evaluate: Callable[[Any], Logs] | None


@dataclass(frozen=True)
class FitArguments:
    """The arguments of one `fit`, checked, with the runner that is to train on them."""

    runner: Runner
    data: Any
    batching: Batching
    epochs: range
    held_out: HeldOut | None
    callbacks: Any
    verbose: int | str
    seed: int | None

    def settings(self) -> dict[str, Any]:
        """Return those that a resumed run must share with the first."""
        how = self.batching
        return {
            "batch size": how.batch_size or ("unset" if how.steps else DEFAULT_BATCH_SIZE),
            "steps_per_epoch": how.steps,
            "initial_epoch": self.epochs.start,
            "shuffle": how.shuffle,
            "drop_remainder": how.drop_remainder,
            "buckets": how.buckets,
            **({} if self.seed is None else {"seed": self.seed}),
        }


def epoch_range(initial_epoch: Any, epochs: Any) -> range:
    last = arguments.count("epochs", epochs, least=0)
    if (most := keras.config.max_epochs()) and most < last:
        warn(f"Limiting epochs to {most}")
        last = most
    return range(arguments.count("initial_epoch", initial_epoch, least=0), last)


def validation_frequency(value: Any) -> int | list[int]:
    if isinstance(value, list):
        return value
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`validation_freq` must be a positive int or a list of epochs, but is {value!r}.")
    return int(value)


def split_off(data: Any, share: Any) -> tuple[Table, Table]:
    if not isinstance(data, Table):
        raise ValueError(
            f"`validation_split` needs arrays, and can't split a {stream_kind(data)}. Pass `validation_data` instead."
        )
    if not isinstance(share, numbers.Real) or not math.isfinite(share):
        raise ValueError(f"`validation_split` must be a share between 0 and 1, but is {share!r}.")
    return data.split(float(share))


def overridden_evaluate(model: Any, data: Any, first_row: int, how: Batching) -> Callable[[Any], Logs] | None:
    """Keras validates through `model.evaluate`, so return a call of that if it is the user's own."""
    if getattr(getattr(model, "evaluate", None), "__module__", "keras.").startswith("keras."):
        return None

    def tail(array: Any) -> Any:
        return array if array is None else getattr(array, "iloc", array)[first_row:]

    x, y, weights = keras.utils.unpack_x_y_sample_weight(nests.map_leaves(tail, data) if first_row else data)
    given = {"x": x, "y": y, "sample_weight": weights, "batch_size": how.batch_size, "steps": how.steps}
    return lambda callbacks: model.evaluate(**given, callbacks=callbacks, return_dict=True)
