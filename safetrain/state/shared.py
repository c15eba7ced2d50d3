"""What checkpoints have in common, stored once under the hash of its content: frozen weights, and copies of files."""

import contextlib
import hashlib
import os
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from safetrain.state import disk
from safetrain.state.entries import Damaged, Entries

FOLDER, ARRAY = "safetrain-shared", "array.npy"
_PIECE_BYTES = 4 << 20


class Span(NamedTuple):
    """Some bytes of a file."""

    path: str | Path
    start: int
    size: int

    def pieces(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, _PIECE_BYTES):
                yield file.read(min(_PIECE_BYTES, self.size - done))

    def name(self) -> str:
        """Return the name of a copy."""
        total = hashlib.sha256()
        for piece in self.pieces():
            total.update(piece)
        return total.hexdigest()[:32]


class Shared:
    """The shared folder of a checkpoint directory."""

    def __init__(self, directory: Path) -> None:
        self.folder = directory / FOLDER
        self.written = 0
        """The bytes that this object has added."""
        self._sound: set[str] = set()

    @staticmethod
    def name_of(array: np.ndarray) -> str:
        total = hashlib.sha256(f"{array.dtype.str} {array.shape}".encode())
        total.update(np.ascontiguousarray(array).reshape(-1).view("uint8").data)
        return f"{total.hexdigest()[:32]}.npz"

    def path(self, name: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{32}(\.npz)?", name):
            raise Damaged(f"it names the shared file {name!r:.60}")
        return self.folder / name

    def ending_of(self, checkpoint: Path) -> Path:
        """Return the file for the weights that a finished fit's `on_train_end` set."""
        return self.folder / f"{checkpoint.stem}.end.npz"

    def put_array(self, name: str, array: np.ndarray) -> None:
        if not self.has(name):
            with self.adding(self.path(name)) as file, zipfile.ZipFile(file, "w") as archive:
                write_array(archive, ARRAY, array)

    def put_copy(self, name: str, span: Span) -> None:
        if not self.has(name):
            with self.adding(self.path(name)) as file:
                file.writelines(span.pieces())

    def has(self, name: str) -> bool:
        """Tell whether a file is there, and whole. It is read the first time."""
        if not (path := self.path(name)).exists():
            return False
        if name not in self._sound and _is_sound(path):
            self._sound.add(name)
        return name in self._sound

    @contextlib.contextmanager
    def adding(self, path: Path) -> Iterator[IO[bytes]]:
        self.folder.mkdir(exist_ok=True)
        with disk.written_whole(path, self.folder / "unfinished") as file:
            yield file
        self._sound.add(path.name)
        self.written += path.stat().st_size

    def keep_only(self, names: Collection[str]) -> None:
        for name in set(os.listdir(self.folder)).difference(names):
            disk.remove(self.folder / name)


def write_array(archive: zipfile.ZipFile, entry: str, array: np.ndarray) -> None:
    with archive.open(entry, "w", force_zip64=True) as opened:
        np.lib.format.write_array(opened, array, allow_pickle=False)


def _is_sound(path: Path) -> bool:
    if not path.suffix:
        return Span(path, 0, path.stat().st_size).name() == path.name
    with open(path, "rb") as file, contextlib.suppress(Damaged, zipfile.BadZipFile, EOFError, ValueError):
        Entries(file).verify()
        return True
    return False
