"""`safetrain-run.json`: what the latest run in a directory did. It only guides choices, so a run can do without it."""

import contextlib
import dataclasses
import json
from pathlib import Path

from safetrain.errors import CheckpointError
from safetrain.state import disk

FORMAT = 1
NAME = "safetrain-run.json"


@dataclasses.dataclass
class RunRecord:
    """The record of one directory."""

    used: list[str] = dataclasses.field(default_factory=list)
    """The series that the latest run restored or saved, in order."""
    ended: bool = True
    """False from a script's first fit until its normal end."""
    left: list[str] = dataclasses.field(default_factory=list)
    """The series that Ctrl-C ended, after which the script went on."""
    marks: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For the latest series, short checksums of the weights that were written to files."""

    @classmethod
    def read(cls, directory: Path) -> "RunRecord":
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            stored = json.loads(disk.text_of(directory / NAME) or "")
            marks = {str(name): list(map(str, listed)) for name, listed in stored["marks"].items()}
            return cls(list(map(str, stored["used"])), bool(stored["ended"]), list(map(str, stored["left"])), marks)
        return cls()

    def write(self, directory: Path) -> None:
        """Write the record, unless the directory has it already."""
        with contextlib.suppress(OSError, CheckpointError):
            if self != self.read(directory):
                (draft := directory / f"{NAME}.unfinished").write_text(json.dumps({"format": FORMAT, **vars(self)}))
                draft.replace(directory / NAME)
