"""A series of checkpoint files in a directory: atomic, durable, and never more than the last two."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetrain.errors import CheckpointError
from safetrain.messages import warn
from safetrain.state import archive
from safetrain.state.archive import Archive, Damaged

_KEPT = 2


def writable_directory(name: str, directory: Any) -> Path:
    """Create a directory if need be, and show that a file can be made in it."""
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"`{name}` must be a path, but is {directory!r}.")
    if "://" in os.fspath(directory):
        raise CheckpointError(
            f"`{name}` is {directory}, but must be on a mounted file system, where a rename is atomic."
        )
    path = Path(directory).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise CheckpointError(
            f"`{name}` is {path}, where nothing can be written ({error.strerror}). Choose another directory."
        ) from error
    return path


class Store:
    """One series of checkpoint files. It touches only `safetrain-<series>-<number>.npz`, and their unfinished forms."""

    def __init__(self, directory: Path, series: str) -> None:
        self.directory, self._prefix = directory, f"safetrain-{series}-"
        self._damaged: set[Path] = set()

    def latest(self, *, needed: bool = True) -> Archive | None:
        """Return the newest whole checkpoint. If all are damaged and one is `needed`, that is an error."""
        faults = []
        for path in reversed(self._paths()):
            try:
                found = Archive(path)
            except Damaged as damage:
                self._damaged.add(path)
                faults.append(f"{path} is damaged ({damage})")
                continue
            if faults and needed:
                warn(f"{'; '.join(faults)}. Falling back to {path.name}.")
            return found
        if faults and needed:
            raise CheckpointError(
                f"{'; '.join(faults)}, and there is no earlier checkpoint. Remove it to start afresh."
            )
        return None

    def write(self, state: Mapping[str, Any], variables: Mapping[str, Sequence[Any]], *, alone: bool = False) -> Path:
        """Add a checkpoint, and only then remove old ones: all of them, if it is to stand `alone`."""
        earlier = self._paths()
        whole = [old for old in earlier if old not in self._damaged]
        path = self.directory / f"{self._prefix}{self._number(earlier[-1]) + 1 if earlier else 1:08}.npz"
        unfinished = self.directory / f"{self._prefix}unfinished"
        try:
            with open(unfinished, "wb") as file:
                archive.write(file, state, variables)
                file.flush()
                _sync(file.fileno())
            os.replace(unfinished, path)
            _sync_directory(self.directory)
        except OSError as error:
            kept = f"The last good one is {whole[-1]}." if whole else "There is no earlier one."
            raise CheckpointError(
                f"The checkpoint couldn't be written to {self.directory}: {error.strerror}. {kept} "
                "Free some space or mend the directory, and run again."
            ) from error
        finally:
            with contextlib.suppress(OSError):
                unfinished.unlink()
        for old in set(earlier) - set([] if alone else whole[1 - _KEPT :]):
            old.unlink(missing_ok=True)
        return path

    def _paths(self) -> list[Path]:
        pattern = re.compile(rf"{self._prefix}\d{{8,}}\.npz")
        return sorted(
            (path for path in self.directory.glob(f"{self._prefix}*") if pattern.fullmatch(path.name)), key=self._number
        )

    def _number(self, path: Path) -> int:
        return int(path.stem.removeprefix(self._prefix))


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
