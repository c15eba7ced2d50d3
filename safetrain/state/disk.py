"""The file operations of a checkpoint directory, as local disks, network mounts and Colab's Drive all allow them."""

import contextlib
import io
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from safetrain.errors import CheckpointError

_AN_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+:[/\\]")  # pathlib makes "gs:/bucket" of "gs://bucket"


def writable_directory(name: str, directory: Any) -> Path:
    """Create a directory if need be, and try there all that a save does."""
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"`{name}` must be a path, but is {directory!r}.")
    # A cloud library's path prints as its address, and stands for a folder in a temporary cache.
    if _AN_ADDRESS.match(str(directory)) or _AN_ADDRESS.match(os.fspath(directory)) or "://" in os.fspath(directory):
        raise CheckpointError(
            f"`{name}` is {directory}, but must be on a mounted file system, where a rename is atomic."
        )
    path = Path(directory).expanduser().absolute()
    # On Windows, `tempfile` takes a refusal for a name in use, and tries again almost without end.
    probe, fault = path / f".safetrain-{secrets.token_hex(8)}", "nothing can be written"
    try:
        path.mkdir(parents=True, exist_ok=True)
        probe.touch()
        fault = "a file can't be renamed or removed"
        probe = probe.replace(f"{probe}.renamed")
        probe.unlink()
    except OSError as error:
        remove(probe)
        raise CheckpointError(
            f"`{name}` is {path}, where {fault} ({error.strerror}). Choose another directory."
        ) from error
    return path


def names_in(directory: Path) -> list[str]:
    """List a directory. A failure is an error, since a run that took it for empty would start afresh."""
    try:
        return os.listdir(directory)
    except OSError as error:
        raise CheckpointError(
            f"{directory} can't be listed: {error.strerror}. Nothing there has been changed. Run again once it can."
        ) from error


def text_of(path: Path) -> str | None:
    """Return a small file's text, or None if there is no such file. Any other failure is an error."""
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror}. Run again once it can.") from error


@contextlib.contextmanager
def written_whole(path: Path, draft: Path) -> Iterator[IO[bytes]]:
    """Yield a file that gets the name `path` only once all of it is on the disk. Until then it is called `draft`."""
    try:
        if os.path.isfile(draft):  # which a killed run has left, and a copy by links may share
            remove(draft)
        with open(draft, "wb") as file:
            yield _Sequential(file)  # type: ignore[misc]
            file.flush()
            sync(file.fileno())
        os.replace(draft, path)
        _sync_directory(path.parent)
    finally:
        remove(draft)


class _Sequential(io.RawIOBase):
    """A file that can't seek, as on a bucket's mount. A zip is then written from its start to its end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        return self._file.write(data)


def is_on_drive(path: Path) -> bool:
    return not {"MyDrive", "My Drive", "Shareddrives"}.isdisjoint(Path(os.path.realpath(path)).parts)


def remove(path: Path) -> None:
    """Remove a file if possible. On Colab's Drive it is emptied first, since the trash counts against the quota."""
    with contextlib.suppress(OSError):  # on Windows a scanner may hold it, and the next save tries again
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and is_on_drive(path):
            os.truncate(path, 0)
        path.unlink()


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        import fcntl

        with contextlib.suppress(OSError):  # not every file system offers it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems can't
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
