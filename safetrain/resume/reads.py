"""The files that a fit's steering callbacks have really read. A resume needs each to hold what it held then."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType

from safetrain.fingerprints.files import thorough_files_digest
from safetrain.resume.entries import Difference
from safetrain.resume.files import Names, Stored, canonical
from safetrain.resume.texts import is_under

_MOST_FILES = 4096
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_BEGINS_WITH_A_NAME = re.compile(r"[./\\]*[/\\]\w|\w")


class ReadFiles:
    """The read files of one fit.

    Args:
        steering: The user's code that may change the training.
        names: The text of which the callbacks make their paths, before any hook has run.
        written: The texts that their code shows to name what they write.
    """

    def __init__(self, steering: Collection[CodeType], names: Names, written: Collection[str]) -> None:
        self._steering, self._names = steering, names
        self._written = list(filter(_BEGINS_WITH_A_NAME.match, written))  # a bare ".npy" would excuse too much
        self._files: dict[str, tuple[tuple[int, int], Stored]] = {}

    def note(self, path: str, frame: FrameType | None) -> None:
        """Note a file that has been opened for reading, if steering code has called this frame."""
        while frame and frame.f_code not in self._steering:
            frame = frame.f_back
        if frame:
            self._add(canonical(path))

    def take_up(self, stored: Iterable[Stored]) -> None:
        """Count what a checkpoint's run has read as read by this one."""
        for entry in stored:
            for path in self._present_paths(entry):
                self._add(path)

    def collect(self, written: Iterable[Stored]) -> list[Stored]:
        """Return a checkpoint's entries. A file that has changed since it was read is a message, and no input."""
        own = {each["path"] for each in written}
        return [entry for path, (stamp, entry) in self._files.items() if path not in own and _stamp(path) == stamp]

    def changes(self, stored: Iterable[Stored]) -> list[Difference]:
        """Return a difference for the first of a checkpoint's files that this run would find otherwise."""
        for entry in stored:
            if entry["content"] not in map(_content, self._present_paths(entry)):
                return [Difference("read file", f"its callback read {entry['path']}, and this run's would differ")]
        return []

    def _add(self, path: str) -> None:
        if (known := self._files.get(path)) is None and len(self._files) >= _MOST_FILES:
            return
        if (stamp := _stamp(path)) is None or (known and known[0] == stamp) or path.startswith(_OF_THE_SYSTEM):
            return
        if not any(is_under(path, each) for each in self._written):
            parts = {"texts": self._names.parts_of(path), "spelled": self._names.spelled_in(path)}
            self._files[path] = stamp, {"path": path, "content": _content(path), **parts}

    def _present_paths(self, entry: Stored) -> Iterator[str]:
        """Yield where this run may read a file. A constant that has left the code may have become any other."""
        if (path := self._names.moved(entry)) is None:
            return
        if gone := [each for each in entry["spelled"] if each not in self._names.spelled]:
            old = max(gone, key=len)
            yield from (path.replace(old, new, 1) for new in sorted(self._names.spelled))
        else:
            yield path


def _stamp(path: str) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.isfile(path) else None


def _content(path: str) -> str:
    return thorough_files_digest([os.fsencode(path)])
