"""The arguments of `fit`, checked."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import keras

from safetrain import arguments
from safetrain.data.inputs import DEFAULT_BATCH_SIZE, Batching, stream_kind
from safetrain.data.table import Table
from safetrain.loop.validation import OwnEvaluate
from safetrain.messages import warn
from safetrain.steps.runner import Runner


@dataclass(frozen=True)
class HeldOut:
    """The arguments of `fit` that concern validation."""

    runner: Runner
    data: Any
    batching: Batching
    frequency: int | list[int]
    own_evaluate: OwnEvaluate | None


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
            "shuffle": how.shuffle,
            "drop_remainder": how.drop_remainder,
            "buckets": how.buckets,
            "class_weight": how.class_weight and str(sorted((int(k), float(v)) for k, v in how.class_weight.items())),
            **({} if self.seed is None else {"seed": self.seed}),
        }

    def validation_settings(self) -> dict[str, Any]:
        """Return those that say when it validates, and on how much."""
        if (held_out := self.held_out) is None:
            return {}
        how = held_out.batching
        return {"validation_freq": held_out.frequency, "validation rows": how.steps and (how.steps, how.batch_size)}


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
