"""The parts of one fit."""

from dataclasses import dataclass
from typing import Any

from keras.callbacks import CallbackList

from safetrain.data.feed import Feed
from safetrain.data.source import Source
from safetrain.distribute.workers import Workers
from safetrain.state.archive import Archive
from safetrain.state.tracked import Tracked
from safetrain.steps.runner import Runner
from safetrain.steps.runners import Runners


@dataclass(frozen=True)
class Run:
    """The model, runners, data and callbacks of one call of `fit`: all that its checkpoints must cover."""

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
    validation: dict[str, Any]
    """Those that say when it validates, and on how much."""

    @property
    def runner(self) -> Runner:
        return self.active[0]

    @property
    def feed(self) -> Feed:
        return self.feeds[0]

    @property
    def sources(self) -> dict[str, Source]:
        """The feeds' sources, by the names under which checkpoints hold them."""
        return dict(zip(("data", "validation data"), (feed.source for feed in self.feeds), strict=False))

    @property
    def workers(self) -> Workers:
        return self.runner.workers

    def tracked_as_in(self, checkpoint: Archive) -> Tracked:
        """Return the state to load. An eager fit's emergency checkpoint of format 1 lacks Keras's global seed."""
        tracked = self.runners.tracked(for_checkpoint=True)
        if self.runner.is_eager and not checkpoint.variables["captured"]:
            tracked.captured = []
        return tracked
