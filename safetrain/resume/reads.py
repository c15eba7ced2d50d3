"""The files that a fit's steering callbacks have really read. A resume needs each to hold what it held then."""

import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType

from safetrain.fingerprints.files import content_digest
from safetrain.introspection.authorship import is_users
from safetrain.resume.entries import Difference
from safetrain.resume.files import Names, Stored, canonical, is_ours

_MOST_FILES = 4096
_WROTE = "wrote "
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")


class ReadFiles:
    """The read files of one fit. One that was written during the fit is a message or a result, and is left out.

    Args:
        steering: The user's code that may change the training.
        imports: The modules that this code imports as it runs, which nothing could describe beforehand.
        names: The text of which the callbacks make their paths, before any hook has run.
    """

    def __init__(self, steering: Collection[CodeType], imports: Collection[str], names: Names) -> None:
        self._steering, self._names, self._began = steering, names, time.time()
        self._imports = [name for name in imports if name not in sys.modules]
        self._files: dict[str, Stored] = {}

    def is_steering(self, frame: FrameType | None) -> bool:
        """Tell whether steering code has called this frame."""
        while frame and frame.f_code not in self._steering:
            frame = frame.f_back
        return frame is not None

    def take_up(self, stored: Iterable[Stored]) -> None:
        """Count what a checkpoint's run has read as read by this one."""
        for entry in stored:
            for path in self._present_paths(entry):
                self.note(path)

    def collect(self, written: Iterable[Stored]) -> list[Stored]:
        """Return a checkpoint's entries, given those of the files that the fit has written."""
        for name in [name for name in self._imports if name in sys.modules]:
            self._imports.remove(name)
            if is_users(module := sys.modules[name]) and (source := getattr(module, "__file__", None)):
                self.note(source)
        own = {each["path"] for each in written}
        return [entry for path, entry in self._files.items() if path not in own and os.path.exists(path)]

    def mark_of_a_write(self, path: str) -> str | None:
        """Return what the run's record must hold if the fit overwrites this file, as `on_train_end` may."""
        return _WROTE + path if path in self._files else None

    def changes(self, stored: Iterable[Stored], marks: Collection[str]) -> list[Difference]:
        """Return a difference for the first of a checkpoint's files that this run would find otherwise.

        Args:
            marks: Those in the run's record, if the fit has finished and will read no more.
        """
        for entry in (each for each in stored if _WROTE + each["path"] not in marks):
            if entry["content"] not in map(content_digest, filter(os.path.isfile, self._present_paths(entry))):
                return [Difference("read file", f"its callback read {entry['path']}, and this run's would differ")]
        return []

    def note(self, path: str) -> None:
        """Note a file that has been opened for reading."""
        if not os.path.isfile(path := canonical(path)) or path.startswith(_OF_THE_SYSTEM) or is_ours(path):
            return
        if self._began <= os.path.getmtime(path) <= time.time():
            self._files.pop(path, None)
        elif path not in self._files and len(self._files) < _MOST_FILES:
            parts = Path(path).parts
            short = {place: text for place, text in self._names.held.items() if text in parts}
            texts = {"texts": self._names.parts_of(path) | short, "spelled": self._names.spelled_in(path)}
            self._files[path] = {"path": path, "content": content_digest(path), **texts}

    def _present_paths(self, entry: Stored) -> Iterator[str]:
        """Yield where this run may read a file. A constant that has left the code may have become any other."""
        if (path := self._names.moved(entry)) is None:
            return
        if path == entry["path"] and (gone := [each for each in entry["spelled"] if each not in self._names.spelled]):
            old = max(gone, key=len)
            yield from (path.replace(old, new, 1) for new in sorted(self._names.spelled))
        else:
            yield path
