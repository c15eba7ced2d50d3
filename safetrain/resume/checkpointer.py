"""A fit's checkpoints: finding the one to resume, refusing another run's, and writing new ones."""

import contextlib
import dataclasses
import functools
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetrain._private import graphs
from safetrain.data.feed import Feed
from safetrain.distribute.workers import Workers
from safetrain.errors import CheckpointError
from safetrain.memory import report_progress, request_restart
from safetrain.messages import warn
from safetrain.resume import callback_state, identity
from safetrain.resume.schedule import Schedule
from safetrain.state import checkpoints
from safetrain.state.archive import Archive
from safetrain.state.locks import DirectoryLock
from safetrain.state.store import Store
from safetrain.steps.runner import Runner
from safetrain.steps.runners import Runners


@dataclass
class Position:
    """How far a fit has come."""

    epoch: int
    step: int | None = None
    """The steps done in that epoch; None before it begins."""
    steps: int = 0
    """The steps done in all."""
    stopped: bool = False
    """Whether a callback has set `stop_training`."""
    logs: dict[str, Any] = field(default_factory=dict)
    """The last step's, or between epochs the last epoch's."""
    feeds: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"after epoch {self.epoch}" if self.step is None else f"at step {self.step:,} of epoch {self.epoch + 1}"


@dataclass(frozen=True)
class CheckpointOptions:
    """A trainer's checkpoint arguments."""

    directory: Path | None
    schedule: Schedule
    resume: bool


class Checkpointer:
    """Belongs to the `number`th fit of a trainer. Without a directory it writes only in an emergency."""

    def __init__(
        self, keeping: CheckpointOptions, number: int, runners: Runners, workers: Workers, stack: contextlib.ExitStack
    ) -> None:
        self._series, self._runners, self._workers = f"fit{number}", runners, workers
        self.schedule = dataclasses.replace(keeping.schedule) if keeping.directory else None
        self._store: Store | None = None
        self.found: Archive | None = None
        self._feeds: Sequence[Feed] = ()
        self._settings: dict[str, Any] = {}
        if keeping.directory:
            if workers.is_chief:
                stack.callback(DirectoryLock.acquire(keeping.directory, shared_here=False).release)
            self._store = Store(keeping.directory, self._series)
            self.found = self._store.latest(needed=keeping.resume)
        self.resuming = self.found if keeping.resume else None
        self._replaces = not keeping.resume

    def watch(self, feeds: Sequence[Feed], settings: dict[str, Any], seed: int) -> None:
        """Learn the run's data and settings, before anything has changed."""
        self._feeds, self._seed = feeds, seed
        optimizers = list(self._runners.tracked().optimizers.values()) if self._store else []
        self._settings = {
            **settings,
            **identity.initial_values(optimizers, self._runners.read_by_step().values if self._store else {}),
        }

    def require_agreement(self, epochs: range) -> None:
        """Among several workers, refuse a run that isn't the same on all."""
        if self._workers.count > 1:
            schedule = self.schedule and (self.schedule.steps, self.schedule.seconds)
            own = {
                "epochs": epochs.stop,
                "checkpoint schedule": schedule,
                "checkpoint": self.resuming and self.resuming.path.name,
            }
            self._workers.require_same({**self._data_and_settings, **own})
            request_restart("one of the run's workers has stopped")  # the others will wait for this one to be back

    def check_settings(self, epochs: range) -> None:
        """Refuse the checkpoint that was found if its data or settings are another run's."""
        assert self.found is not None
        self._refuse(identity.difference(self.found.state["identity"], self._data_and_settings))
        position = Position(**self.found.state["position"])
        if self.resuming and position.epoch + (position.step is not None) > epochs.stop:
            self._refuse(f"it was saved {position}, and this run has epochs={epochs.stop}")
        if self.resuming and self.found.state.get("orders", self._orders) != self._orders:
            _warn_inexact("its data set lists its files or rows in another order now. Pass `seed` where it is made")

    def check_variables(self) -> None:
        """The same for the model, which must be built by now."""
        assert self.found is not None
        self._refuse(identity.difference(self.found.state["identity"], self._model))
        self._refuse(checkpoints.mismatch(self.found, self._runners.tracked()))

    def load_variables(self) -> None:
        assert self.resuming is not None
        checkpoints.load(self.resuming, self._runners.tracked())

    def warn_if_inexact(self, runners: Sequence[Runner]) -> None:
        if self._store is None:
            return
        ops = (op for runner in runners for trace in runner.traces for op in graphs.all_ops(trace.function.graph))
        reasons = [feed.source.why_inexact() for feed in self._feeds]
        if drawing := next(filter(graphs.draws_statefully, ops), None):
            reasons.append(
                f"its step draws with the stateful op {drawing.type}, whose state no checkpoint can hold. "
                "Draw with keras.random or a tf.random.Generator"
            )
        if runners[0].eager_reason:
            tracked = self._runners.track.values()
            for name, generator in self._runners.read_by_step().generators.items():
                if not any(
                    generator is item or (item is random and type(generator) is random.Random) for item in tracked
                ):
                    reasons.append(f"its step draws from `{name}`. Put that generator in `track`")
        for reason in dict.fromkeys(filter(None, reasons)):
            _warn_inexact(reason)

    def save(self, position: Position, runners: Sequence[Runner], callbacks: Sequence[Any]) -> Path:
        """Have the chief write a checkpoint, and return once it has."""
        path = None
        if self._workers.is_chief:
            path = self._write(position, runners, callbacks)
        else:
            checkpoints.read_along(self._runners.tracked())
        path = Path(self._workers.exchange(str(path))[0])
        if self.schedule:
            self.schedule.saved()
            report_progress(f"{path.parent}: {self._series} {position}")
        return path

    def _write(self, position: Position, runners: Sequence[Runner], callbacks: Sequence[Any]) -> Path:
        store = self._store or Store(_emergency_directory(), self._series)
        state = {
            "identity": self.resuming.state["identity"]
            if self.resuming
            else {**self._data_and_settings, **self._model},
            "seed": self._seed,
            "orders": self._orders,
            "position": dataclasses.asdict(position),
            "plans": [dataclasses.asdict(runner.planner.decision) for runner in runners],
            "callbacks": callback_state.collect(callbacks),
        }
        path = checkpoints.save(store, self._runners.tracked(), state, alone=self._replaces)
        self._replaces = False
        return path

    @functools.cached_property
    def _data_and_settings(self) -> dict[str, Any]:
        data = {
            name: feed.source.fingerprint()
            for name, feed in zip(("data", "validation data"), self._feeds, strict=False)
        }
        return {"validation data": "none", **data, **self._settings}

    @functools.cached_property
    def _orders(self) -> list[str]:
        return [feed.source.order() for feed in self._feeds]

    @functools.cached_property
    def _model(self) -> dict[str, Any]:
        return identity.describe_model(
            self._runners.tracked(), getattr(self._runners.model, "__dict__", {}).get("loss")
        )

    def _refuse(self, fault: str | None) -> None:
        if fault and self.found:
            raise CheckpointError(
                f"{self.found.path} belongs to another run: {fault}. It has been left as it is, as it would be with "
                "resume=False. Give each run its own `checkpoint_dir`, or remove that one's files. "
                "For the phases of one run, such as fine-tuning, keep one trainer and call its `fit` again."
            )


def _warn_inexact(reason: str) -> None:
    warn(f"This fit can be resumed, but not exactly: {reason}.")


def _emergency_directory() -> Path:
    """The working directory comes first, as the temporary one may itself be in memory."""
    prefix = time.strftime("safetrain-emergency-%Y%m%d-%H%M%S-")
    try:
        return Path(tempfile.mkdtemp(prefix=prefix, dir=".")).absolute()
    except OSError:
        return Path(tempfile.mkdtemp(prefix=prefix))
