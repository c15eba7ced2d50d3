"""The user's choices about tracing, and what they come to for one step."""

import enum
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    """The arguments of `SafeTrainer` or `step` that decide how a step is traced and run."""

    jit: bool | Literal["auto"]
    run_eagerly: bool
    max_traces: int
    buckets: list[int] | None
    resumable: bool = False
    """Whether checkpoints are written, so that another process must be able to trace the same graph."""
    micro_batch_size: int | Literal["auto"] | None = None
    rewrite: bool = False


class Jit(enum.Enum):
    """The way in which one step uses XLA, once the options, the model and the device have had their say."""

    OFF = enum.auto()
    AUTO = enum.auto()
    ON = enum.auto()
    LIKE_KERAS = enum.auto()
    """Forced by `compile()`, under which `model.fit` draws XLA's own random numbers."""

    @property
    def forced(self) -> bool:
        return self in (Jit.ON, Jit.LIKE_KERAS)
