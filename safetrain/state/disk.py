"""Writes a file so that it is whole or absent after any crash, and removes one."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def written_whole(path: Path, draft: Path) -> Iterator[IO[bytes]]:
    """Yield a file that gets the name `path` only once all of it is on the disk. Until then it is called `draft`."""
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            _sync(file.fileno())
        os.replace(draft, path)
        _sync_directory(path.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove(path: Path) -> None:
    """Remove a file if possible. On Colab's Drive it is emptied first, since the trash counts against the quota."""
    with contextlib.suppress(OSError):  # on Windows a scanner may hold it, and the next save tries again
        if {"MyDrive", "My Drive", "Shareddrives"} & set(path.resolve().parts):
            os.truncate(path, 0)
        path.unlink()


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        import fcntl

        with contextlib.suppress(OSError):  # not every file system offers it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems can't
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
