"""The record of what the cures have done under a patch, for the lines at the script's end and for its page."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from safetrain.leaks.sites import SourceLine, current_line
from safetrain.memory import format_size


class Cure(NamedTuple):
    """One kind of cure."""

    sentence: str
    """What it did, with the fields `count` and `size`."""
    least: int = 1
    """How often it must have acted to be mentioned. A healthy script may need it a few times."""


@dataclass
class _Entry:
    """How often a cure has acted, on how many bytes, and from which of the user's lines."""

    count: int = 0
    nbytes: int = 0
    lines: collections.Counter[SourceLine] = field(default_factory=collections.Counter)


class CureLog:
    """The cures that have acted since a patch began."""

    current: "CureLog | None" = None

    def __init__(self) -> None:
        self.entries: dict[Cure, _Entry] = collections.defaultdict(_Entry)

    def start(self) -> None:
        """Have `note` write to this log."""
        CureLog.current = self

    def stop(self) -> None:
        CureLog.current = None

    def summary(self) -> dict[Cure, tuple[str, str]]:
        """Return, for each cure that is worth mentioning, what it did and the line at which it acted most."""
        return {
            cure: (
                cure.sentence.format(count=entry.count, size=format_size(entry.nbytes)),
                next((str(line) for line, _ in entry.lines.most_common(1)), ""),
            )
            for cure, entry in list(self.entries.items())
            if entry.count >= cure.least
        }


def note(cure: Cure, nbytes: int = 0) -> None:
    """Count one act of a cure, at the user's present line. Without a patch, do nothing."""
    if (log := CureLog.current) is not None:
        entry = log.entries[cure]
        entry.count += 1
        entry.nbytes += nbytes
        entry.lines.update(filter(None, [current_line()]))
