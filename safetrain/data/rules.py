"""What a step asks of its batches, so that the loop needn't ask what kind of step it runs."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import keras

from safetrain import arguments
from safetrain._private.editions.behaviour import KerasBehaviour
from safetrain.data.batches import Batch
from safetrain.data.buckets import Padder
from safetrain.data.chunks import Chunk
from safetrain.data.inputs import Batching, data_of
from safetrain.data.shares import Sharing


@dataclass(frozen=True)
class BatchRules:
    """The rules by which the user's data becomes one step's batches."""

    for_function: bool
    """A step function takes batches of any structure, with NumPy floats as `floatx`; Keras takes (x, y, weights)."""
    buckets: list[int] | None
    sharing: Sharing | None
    steps_per_execution: int
    behaviour: KerasBehaviour

    def data(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Return arrays as a checked `Table`, and anything that is already batched as it is."""
        return data_of(x, y, sample_weight, for_function=self.for_function, behaviour=self.behaviour)

    def validation_data(self, given: Any) -> Any:
        """Return what `data` does, for `validation_data`, which holds all its parts in one argument."""
        is_one_batch_nest = self.for_function and isinstance(given, tuple) and len(given) > 3
        parts = (given,) if is_one_batch_nest else keras.utils.unpack_x_y_sample_weight(given)
        try:
            return self.data(*parts)
        except ValueError as error:
            raise ValueError(f"In `validation_data`: {error}") from None

    def step_cap(self, name: str, value: Any) -> float | None:
        """Return a checked cap on batches. Keras 2 takes a fraction, as `len(x) / batch_size` gives."""
        is_fraction = isinstance(value, numbers.Real) and 0 < float(value) < math.inf and float(value) % 1
        return float(value) if is_fraction and self.behaviour.rounds_steps_up else arguments.step_cap(name, value)

    def batching(self, batch_size: int | None, steps: float | None, **others: Any) -> Batching:
        return Batching(batch_size, steps, **vars(self), **others)

    def pack(self, x: Any, y: Any, sample_weight: Any) -> Any:
        """Return the arguments of a `*_on_batch` method as the batch that the step takes."""
        if self.behaviour.repacks_batches:
            return (x,) if y is None else keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        if not self.for_function:
            return x, y, sample_weight
        return x if y is None and sample_weight is None else keras.utils.pack_x_y_sample_weight(x, y, sample_weight)

    def chunk(self, nest: Any, padder: Padder | None) -> Chunk:
        """Return one batch as a chunk: checked, padded, and cut to this worker's share."""
        repacks = self.behaviour.repacks_batches
        batch = Batch.of(nest, cast=self.for_function or repacks, sequence=tuple if repacks else list)
        if not self.for_function:
            batch.check_rows()
        chunk = (padder(batch) if padder else batch).alone()
        return self.sharing.chunk(chunk) if self.sharing else chunk
