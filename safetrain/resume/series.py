"""One fit's files in the checkpoint directory."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetrain.resume.comparison import Match
from safetrain.resume.schedule import Schedule
from safetrain.state.archive import Archive
from safetrain.state.disk import writable_directory
from safetrain.state.store import Store


@dataclass(frozen=True)
class CheckpointOptions:
    """A trainer's checkpoint arguments."""

    directory: Path | None
    schedule: Schedule
    resume: bool | Literal["anyway"]
    saves_in_an_emergency: bool = True
    given_as: Literal["flags", "arguments"] | None = "arguments"
    """The form in which the user could change `resume`, for advice."""


def checkpoint_options(
    checkpoint_dir: Any = None, checkpoint_every: Any = "epoch", resume: Any = True
) -> CheckpointOptions:
    """Check the arguments of these names, and make the directory."""
    if isinstance(resume, str) and resume != "anyway":
        raise ValueError(f'`resume` must be True, False or "anyway", but is {resume!r}.')
    schedule = Schedule.parse(checkpoint_every)
    directory = None if checkpoint_dir is None else writable_directory("checkpoint_dir", checkpoint_dir)
    return CheckpointOptions(directory, schedule, "anyway" if resume == "anyway" else bool(resume))


@dataclass(frozen=True)
class Series:
    """The checkpoints of one fit or loop, as they were when it began."""

    name: str
    store: Store | None = None
    """None without a directory."""
    resuming: Archive | None = None
    """The checkpoint to go on from."""
    match: Match | None = None
    """How that checkpoint's run stands to this one."""
    run: dict[str, Any] | None = None
    """The description that new checkpoints are to hold."""
    replaces: bool = False
    """Whether its first checkpoint is to take the place of those that are there."""
    was_left: bool = False
    """Whether Ctrl-C ended it, and the script then went on."""

    def emergency_store(self) -> Store:
        """Return a store in a new folder. The working directory comes first, as the temporary one may be in memory."""
        prefix = time.strftime("safetrain-emergency-%Y%m%d-%H%M%S-")
        try:
            return Store(Path(tempfile.mkdtemp(prefix=prefix, dir=".")).absolute(), self.name)
        except OSError:
            return Store(Path(tempfile.mkdtemp(prefix=prefix)), self.name)
