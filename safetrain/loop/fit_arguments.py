"""The arguments of `fit`, checked."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import keras

from safetrain import arguments
from safetrain.data import nests
from safetrain.data.sources import DEFAULT_BATCH_SIZE, Batching, data_of, stream_kind
from safetrain.data.table import Table
from safetrain.messages import warn
from safetrain.steps.base import Logs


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


def held_out(validation_data: Any, *, for_function: bool) -> Any:
    if for_function and isinstance(validation_data, tuple) and len(validation_data) > 3:
        parts = (validation_data,)
    else:
        parts = keras.utils.unpack_x_y_sample_weight(validation_data)
    try:
        return data_of(*parts, for_function=for_function)
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from None


def validation_batching(training: Batching, batch_size: Any, steps: Any, *, for_function: bool) -> Batching:
    return Batching(
        arguments.optional_count("validation_batch_size", batch_size) or training.batch_size,
        arguments.step_cap("validation_steps", steps),
        buckets=training.buckets,
        sharing=training.sharing,
        steps_per_execution=training.steps_per_execution,
        for_function=for_function,
    )


def settings_of(how: Batching, epochs: range, seed: int | None) -> dict[str, Any]:
    """Return the settings that a resumed run must share with the first."""
    return {
        "batch size": how.batch_size or ("unset" if how.steps else DEFAULT_BATCH_SIZE),
        "steps_per_epoch": how.steps,
        "initial_epoch": epochs.start,
        "shuffle": how.shuffle,
        "drop_remainder": how.drop_remainder,
        "buckets": how.buckets,
        **({} if seed is None else {"seed": seed}),
    }


def overridden_evaluate(model: Any, data: Any, first_row: int, how: Batching) -> Callable[[Any], Logs] | None:
    """Keras validates through `model.evaluate`, so return a call of that if it is the user's own."""
    if getattr(getattr(model, "evaluate", None), "__module__", "keras.").startswith("keras."):
        return None

    def tail(array: Any) -> Any:
        return array if array is None else getattr(array, "iloc", array)[first_row:]

    x, y, weights = keras.utils.unpack_x_y_sample_weight(nests.map_leaves(tail, data) if first_row else data)
    given = {"x": x, "y": y, "sample_weight": weights, "batch_size": how.batch_size, "steps": how.steps}
    return lambda callbacks: model.evaluate(**given, callbacks=callbacks, return_dict=True)
