"""The workers of a multi-worker run, and the small messages that keep them in step."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.data.chunks import Chunk
from safetrain.errors import SafeTrainError
from safetrain.memory import request_restart

# Far above the keys that strategies count up from 1. A key that is used again leaves nothing behind in TensorFlow.
_KEY = 2**30
_SMALLEST_MESSAGE = 256
_LOST_CONTACT = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


@dataclass(frozen=True)
class Workers:
    """The processes that train together, and which of them this one is.

    Every method is a collective: all workers must call it at the same point. With one worker, a call costs nothing.
    """

    number: int = 0
    count: int = 1

    @property
    def is_chief(self) -> bool:
        return self.number == 0

    def exchange(self, message: Any) -> list[Any]:
        """Return every worker's message, in the workers' order. A message must be serializable as JSON."""
        if self.count == 1:
            return [message]
        text, size = json.dumps(message, default=lambda array: array.tolist()).encode(), _SMALLEST_MESSAGE
        while True:
            rows = self._gather(np.append(len(text), np.frombuffer(text[:size].ljust(size), np.uint8)))
            if (longest := int(rows[:, 0].max())) <= size:
                return [json.loads(row[1:].astype(np.uint8).tobytes()) for row in rows]
            size = 1 << longest.bit_length()

    def any(self, flag: object) -> bool:
        return any(self.exchange(bool(flag)))

    def total(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Add up the workers' parts of each logged value."""
        if self.count == 1:
            return logs
        parts = self.exchange(logs)
        return {
            name: np.sum([part[name] for part in parts], axis=0)
            if np.ndim(value)
            else sum(part[name] for part in parts)
            for name, value in logs.items()
        }

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raise ValueError unless every worker has the same value for each named fact."""
        everyones = self.exchange(facts)
        for name in {name: None for each in everyones for name in each}:
            if any(each.get(name) != everyones[0].get(name) for each in everyones):
                found = ", ".join(f"worker {number} has {each.get(name)}" for number, each in enumerate(everyones))
                raise ValueError(
                    f"The workers disagree on the {name}: {found}. Every worker must make the same call on the same "
                    "data, of which each takes its share, and must see the same `checkpoint_dir`."
                )

    def steps_to_run(self, chunk: Chunk | None) -> int:
        """Return the fewest steps that any worker has in its next chunk."""
        steps, rows = (chunk.steps, str(chunk.layout.leaves[-1])) if chunk else (0, None)
        offers, sizes, marks = zip(*self.exchange([steps, rows, list(chunk.marks) if chunk else []]), strict=True)
        if len(set(sizes)) > 1:
            self.require_same({"size of the next batch": rows or "run out of data"})
        if all(marks) and all(len(set(each)) > 1 for each in zip(*marks, strict=False)):
            raise ValueError(
                "The workers don't read the same batches, of which each takes its share, so some rows would be "
                "repeated and others missed. Give every worker all of the data, without deterministic=False, and "
                "seed its shuffle alike on each, as keras.utils.set_random_seed(0) does."
            )
        return min(offers)

    @contextlib.contextmanager
    def watching_peers(self) -> Iterator[None]:
        """Turn TensorFlow's many ways to report a dead peer into one error."""
        try:
            yield
        except tf.errors.OpError as error:
            if self.count == 1 or not (isinstance(error, _LOST_CONTACT) or "collective" in error.message.lower()):
                raise
            request_restart("another worker was lost")
            raise SafeTrainError(
                f"Worker {self.number} has lost contact with another worker, which has died or failed; that one's log "
                "says why. Any checkpoints are whole. Start all workers again, as `safetrain run --restarts` does."
            ) from error

    def _gather(self, row: np.ndarray) -> np.ndarray:
        with tf.device("CPU:0"):
            return tf.raw_ops.CollectiveGatherV2(
                input=row[None].astype(np.int32),
                group_size=self.count,
                group_key=_KEY,
                instance_key=_KEY + len(row),
                ordering_token=[],
            ).numpy()
