"""The parts of one fit."""

from dataclasses import dataclass
from typing import Any

from keras.callbacks import CallbackList

from safetrain.data.feed import Feed
from safetrain.distribute.workers import Workers
from safetrain.steps.runner import Runner
from safetrain.steps.runners import Runners


@dataclass(frozen=True)
class Run:
    """What one call of `fit` works with, and so what its checkpoints must cover."""

    model: Any
    """What callbacks see as the model."""
    runners: Runners
    active: list[Runner]
    """The runner that trains, and then the one that validates, if any does."""
    feeds: list[Feed]
    """Their data, in the same order."""
    callbacks: CallbackList
    epochs: range
    settings: dict[str, Any]
    """The arguments that a resumed run must share with the first."""
    seed: int

    @property
    def runner(self) -> Runner:
        return self.active[0]

    @property
    def feed(self) -> Feed:
        return self.feeds[0]

    @property
    def workers(self) -> Workers:
        return self.runner.step.workers
