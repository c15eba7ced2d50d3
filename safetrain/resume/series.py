"""One fit's files in the checkpoint directory."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetrain.distribute.workers import Workers
from safetrain.resume.schedule import Schedule
from safetrain.state.archive import Archive
from safetrain.state.locks import DirectoryLock
from safetrain.state.store import Store


@dataclass(frozen=True)
class CheckpointOptions:
    """A trainer's checkpoint arguments."""

    directory: Path | None
    schedule: Schedule
    resume: bool
    saves_in_an_emergency: bool = True


@dataclass(frozen=True)
class Series:
    """The checkpoints of a trainer's first, second or later fit, as they were when that fit began."""

    name: str
    options: CheckpointOptions
    store: Store | None = None
    """None without a `checkpoint_dir`."""
    found: Archive | None = None
    """The newest sound checkpoint. Even one that is to be replaced must be this run's."""
    follows: str | None = None
    """How the trainer's previous fit ended."""

    @classmethod
    @contextlib.contextmanager
    def open(cls, options: CheckpointOptions, number: int, follows: str | None, workers: Workers) -> Iterator["Series"]:
        """Lock the directory for the length of the block, and look for a checkpoint of fit `number`."""
        name = f"fit{number}"
        if options.directory is None:
            yield cls(name, options)
            return
        with contextlib.ExitStack() as stack:
            if workers.is_chief:
                stack.callback(DirectoryLock.acquire(options.directory, shared_here=False).release)
            store = Store(options.directory, name)
            yield cls(name, options, store, store.latest(needed=options.resume), follows)

    @property
    def resuming(self) -> Archive | None:
        """The checkpoint to go on from."""
        return self.found if self.options.resume else None

    def emergency_store(self) -> Store:
        """Return a store in a new folder. The working directory comes first, as the temporary one may be in memory."""
        prefix = time.strftime("safetrain-emergency-%Y%m%d-%H%M%S-")
        try:
            return Store(Path(tempfile.mkdtemp(prefix=prefix, dir=".")).absolute(), self.name)
        except OSError:
            return Store(Path(tempfile.mkdtemp(prefix=prefix)), self.name)
