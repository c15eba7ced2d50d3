"""The files that a fit's callbacks have written: a part of its result, which a checkpoint keeps and puts back."""

import contextlib
import glob
import os
import re
import shutil
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetrain.errors import CheckpointError
from safetrain.state import shared
from safetrain.state.shared import Shared, Span

Stored = dict[str, Any]
"""One file in a checkpoint; docs/checkpoint-format.md lists the keys."""

# A copy of each epoch's model would double what the script itself keeps.
_LEAST_ROOM, _COPIES_OF_THE_LARGEST = 64 << 20, 3
_LEAST_TEXT, _LATEST = 3, "checkpoint"
_A_TIME = re.compile(r"20\d\d[-_]?[01]\d[-_]?[0-3]\d|(?<![\d.])1\d{9}")


@dataclass(frozen=True)
class Names:
    """The text that the callbacks hold or spell out, of which the paths that they write to are made."""

    held: Mapping[str, str]
    """By the place where each is held."""
    spelled: Collection[str]

    @classmethod
    def of(cls, held: Mapping[str, str], spelled: Collection[str]) -> "Names":
        """Add the file that TensorFlow's own format keeps beside each of its checkpoints."""
        beside = {f"{place} {_LATEST}": _beside(text) for place, text in held.items() if os.sep in text}
        known = set(map(canonical, spelled))
        return cls({**held, **beside}, {*known, *map(_beside, known), _LATEST})

    def parts_of(self, path: str) -> dict[str, str]:
        return {
            place: text for place, text in self.held.items() if len(_stem(text)) >= _LEAST_TEXT and _stem(text) in path
        }

    def spelled_in(self, path: str) -> list[str]:
        return sorted(text for text in self.spelled if text in (path if len(text) >= _LEAST_TEXT else Path(path).parts))

    def moved(self, file: Stored) -> str | None:
        """Return a file's path with the texts that are held now, or None if one has become another pattern."""
        path = str(file["path"])
        for place, then in sorted(file["texts"].items(), key=lambda each: -len(each[1])):
            now = self.held.get(place, then)
            if then.removeprefix(_stem(then)) != now.removeprefix(_stem(now)):
                return None
            path = _stem(now).join(path.rsplit(_stem(then), 1))
        return path

    def present_path(self, file: Stored) -> str | None:
        """Return where this run would write a file, or None if nothing shows that it would."""
        rest = str(file["path"])
        for then in sorted(file["texts"].values(), key=len, reverse=True):
            rest = rest.replace(_stem(then), "")
        has_read_a_clock = _A_TIME.search(rest) and not any(
            each in rest for each in filter(_A_TIME.search, self.spelled)
        )
        return None if has_read_a_clock else self.moved(file)

    def mentions(self, path: str) -> bool:
        """Tell whether the program names a path, so that no checkpoint has it write where it never would."""
        stems = [_stem(text) for text in (*self.held.values(), *self.spelled)]
        if any(len(stem) > 1 and path.startswith(stem) and ".." not in Path(path[len(stem) :]).parts for stem in stems):
            return True
        pieces = (
            piece for text in (*self.held.values(), *self.spelled) for piece in re.split(r"{.*?}|%\S*?[dfs]", text)
        )
        is_inside = Path(os.path.abspath(path)).is_relative_to(os.getcwd())
        return is_inside and any(len(piece) >= _LEAST_TEXT and piece in path for piece in pieces)


@dataclass
class _File:
    """A file that the fit has written. Of one that it appends to, only the part from `start` on is the fit's."""

    start: int | None
    handles: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    is_held: bool = False
    stamp: tuple[int, int] | None = None
    content: str = ""

    def open_handles(self) -> list[Any]:
        return [each for each in self.handles if not each.closed]


class WrittenFiles:
    """The files of one fit, the most recently written last.

    Args:
        on_model: Called when the model's weights may be about to go into a file.
        on_file: Called with the path of each file that is written.
    """

    def __init__(self, on_model: Callable[[], None], on_file: Callable[[str], None]) -> None:
        self._on_file = on_file
        self._files: dict[str, _File] = {}
        self._unchanged: dict[str, tuple[tuple[int, int], weakref.ref[Any]]] = {}
        self._lost: list[Stored] = []
        self.saving_a_model = on_model

    def opened(self, path: str, *, appends: bool, handle: Any = None, is_held: bool = False) -> None:
        """Note a file. One that `is_held` stays open in a callback, and so can only be refilled in place."""
        if is_ours(path := canonical(path)) or (os.path.exists(path) and not os.path.isfile(path)):
            return
        file = self._files.pop(path, None) or _File(_size(path) if appends else None)
        file.start, file.stamp, file.is_held = file.start if appends else None, None, file.is_held or is_held
        file.handles.update([handle] if handle is not None else [])
        self._files[path] = file
        self._on_file(path)
        if not appends:
            self.saving_a_model()

    def may_update(self, path: str, handle: Any) -> None:
        """Note a file that is open for both reading and writing. Until it changes, it is the user's."""
        if (path := canonical(path)) in self._files:
            self.opened(path, appends=False, handle=handle)
        elif os.path.isfile(path):
            self._unchanged[path] = self._unchanged.get(path, (_stamp(path),))[0], weakref.ref(handle)

    def saved_under(self, prefix: str) -> None:
        if os.path.isfile(prefix):
            paths = [prefix]
        elif os.path.isdir(prefix):
            paths = [os.path.join(folder, name) for folder, _, names in os.walk(prefix) for name in names]
        else:  # TensorFlow's own format, with the file that names the latest
            paths = [*glob.glob(f"{glob.escape(prefix)}.*"), _beside(prefix)]
        for path in filter(os.path.isfile, paths):
            self.opened(path, appends=False)

    def collect(self, names: Names) -> tuple[list[Stored], dict[str, Span]]:
        """Return a checkpoint's entries, and the parts to keep a copy of."""
        spans = dict(self._spans())
        room = max(_LEAST_ROOM, _COPIES_OF_THE_LARGEST * max((each.size for each in spans.values()), default=0))
        entries, copies = [], dict[str, Span]()
        for path, span in reversed(spans.items()):
            file, room = self._files[path], room - span.size
            entry = {"path": path, "start": file.start, "size": span.size, "content": file.content}
            entries.append({**entry, "texts": names.parts_of(path)})
            copies |= {file.content: span} if room >= 0 else {}
        return [*(each for each in self._lost if each["path"] not in spans), *reversed(entries)], copies

    def restore(self, stored: list[Stored], names: Names, copies: Shared) -> list[str]:
        """Make each file what it was at the checkpoint, and return the paths of those that can't be."""
        self._lost = []
        for entry in stored:
            path = names.present_path(entry)
            if path is None or not _can_be_had(entry, path, names, copies):
                self._lost.append(entry)
                continue
            file = self._files.pop(path) if path in self._files else _File(None)
            self._files[path] = file
            file.start, file.stamp = entry["start"], None
            for handle in file.open_handles():
                handle.flush()
            if not _is_there(entry, path):
                self._put_back(file, path, copies.path(entry["content"]))
        return [str(each["path"]) for each in self._lost]

    def _spans(self) -> Iterator[tuple[str, Span]]:
        for path, (before, reference) in list(self._unchanged.items()):
            if (handle := reference()) is not None and not handle.closed:
                handle.flush()
            if not os.path.isfile(path) or _stamp(path) != before:
                del self._unchanged[path]
                self.opened(path, appends=False, handle=handle)
        for path, file in list(self._files.items()):
            for handle in file.open_handles():
                handle.flush()
            if not os.path.isfile(path):  # as when a callback keeps only its best
                del self._files[path]
                continue
            stamp = _stamp(path)
            span = Span(path, file.start or 0, max(0, stamp[0] - (file.start or 0)))
            if file.stamp != stamp:
                file.stamp, file.content = stamp, span.name()
            yield path, span

    @staticmethod
    def _put_back(file: _File, path: str, copy: Path) -> None:
        is_in_place = file.start is not None or file.is_held or file.open_handles() or os.path.islink(path)
        target = path if is_in_place else f"{path}.safetrain-unfinished"
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            file.start = None if file.start is None else _size(path)
            with open(copy, "rb") as source, open(target, "wb" if file.start is None else "ab") as written:
                shutil.copyfileobj(source, written)
            if not is_in_place:
                os.replace(target, path)
        except OSError as error:
            raise CheckpointError(f"{path}, which the fit wrote, can't be put back: {error.strerror}.") from error
        for handle in file.open_handles():
            handle.seek(0, os.SEEK_END)


def canonical(path: str) -> str:
    """Spell a path in one way, and from the working directory if it lies in there."""
    if os.sep not in path or "\0" in path:
        return path
    path = os.path.normpath(os.path.expanduser(path))
    return os.path.relpath(path) if os.path.isabs(path) and Path(path).is_relative_to(os.getcwd()) else path


def first_lost(stored: list[Stored], names: Names, copies: Shared) -> str | None:
    """Return the path of a file that `restore` couldn't put back."""
    paths = ((entry, names.present_path(entry)) for entry in stored)
    return next(
        (path or entry["path"] for entry, path in paths if not (path and _can_be_had(entry, path, names, copies))), None
    )


def _can_be_had(entry: Stored, path: str, names: Names, copies: Shared) -> bool:
    return (names.mentions(path) and copies.has(entry["content"])) or _is_there(entry, path)


def _is_there(entry: Stored, path: str) -> bool:
    start, size = entry["start"], entry["size"]
    has_room = _size(path) == size if start is None else _size(path) >= start + size
    return os.path.isfile(path) and has_room and Span(path, start or 0, size).name() == entry["content"]


def _beside(prefix: str) -> str:
    return os.path.join(os.path.dirname(prefix), _LATEST)


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _size(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path)
    return 0


def _stem(text: str) -> str:
    """Return the part of a pattern that comes before its first field, such as "{epoch}"."""
    return re.split(r"{|%\d*\.?\d*[dfs]", text, maxsplit=1)[0]


def is_ours(path: str) -> bool:
    """Tell whether a file is a copy of one of safetrain's own, as when a callback backs up the directory."""
    return os.path.basename(path).startswith("safetrain") or shared.FOLDER in Path(path).parts
