"""What a job and its supervisor (`safetrain run`, `isolated`) tell each other.

The supervisor describes itself in an environment variable, which reaches every descendant. They answer by
appending notes to a file, which it reads when the job has ended.
"""

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import sys
from pathlib import Path
from typing import Literal

from safetrain.errors import MemoryLimitError

VARIABLE = "SAFETRAIN_SUPERVISION"

NoteKind = Literal["progress", "restart", "dead end", "cause"]

_dead_end = ""


@dataclasses.dataclass(frozen=True)
class Supervision:
    """What a supervised job knows of its supervisor."""

    notes: str  # the path of the file
    limit: int | None  # the bytes at which the job is killed
    root: int  # the id of the process that, with its descendants, makes up the job
    spare: list[int]  # the ids of processes in that tree that don't count

    @classmethod
    def current(cls) -> "Supervision | None":
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}


def dead_end(notes: dict[NoteKind, list[str]]) -> str:
    """Return the job's last stated reason why no restart can help, or "" if there is none."""
    return "".join(notes["dead end"][-1:])


def report_progress(position: str) -> None:
    """Tell the supervisor, if there is one, that a restart would resume from `position`."""
    _leave_note("progress", position)


def request_restart(reason: str) -> None:
    """Ask the supervisor, if there is one, to start this job again should it now end in failure."""
    _leave_note("restart", reason)


def report_cause(sentence: str) -> None:
    """Tell the supervisor, if there is one, what makes memory grow, in case it has to kill this job."""
    _leave_note("cause", sentence)


def report_dead_end(cause: str) -> None:
    """Tell the supervisor, if there is one, why a restart would run out of memory again. "" takes that back."""
    global _dead_end
    if cause != _dead_end:
        _leave_note("dead end", _dead_end := cause)


@functools.cache
def request_restart_if_memory_ends_the_program() -> None:
    """Ask for a restart at exit, unless the program has caught the MemoryLimitError and carried on."""

    @atexit.register
    def request() -> None:
        if isinstance(getattr(sys, "last_value", None), MemoryLimitError):
            request_restart("it stopped itself for lack of memory")


def take_notes(path: Path) -> dict[NoteKind, list[str]]:
    """Return the notes in a file by kind, and empty it for the next attempt."""
    notes: dict[NoteKind, list[str]] = {"progress": [], "restart": [], "dead end": [], "cause": []}
    with contextlib.suppress(FileNotFoundError):
        for line in path.read_text().splitlines():
            with contextlib.suppress(ValueError):  # a full disk can cut a line short
                kind, text = json.loads(line)
                notes[kind].append(text)
        path.write_text("")
    return notes


def _leave_note(kind: NoteKind, text: str) -> None:
    supervision = Supervision.current()
    if supervision is not None:
        # A run must not fail because its supervisor has gone.
        with contextlib.suppress(OSError), open(supervision.notes, "a") as file:
            file.write(json.dumps([kind, text]) + "\n")
