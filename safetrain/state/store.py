"""A series of checkpoint files in a directory: atomic, durable, and never more than the last two."""

import contextlib
import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetrain.errors import CheckpointError
from safetrain.messages import warn
from safetrain.state import archive
from safetrain.state.archive import Archive, Variables
from safetrain.state.entries import Damaged

LOOP = "loop"
_KEPT = 2
_NAME = re.compile(r"safetrain-(?P<series>loop|fit(?P<fit>\d+))-(?P<number>\d{8,})\.npz")


def writable_directory(name: str, directory: Any) -> Path:
    """Create a directory if need be, and check that a file can be made in it."""
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"`{name}` must be a path, but is {directory!r}.")
    if "://" in os.fspath(directory):
        raise CheckpointError(
            f"`{name}` is {directory}, but must be on a mounted file system, where a rename is atomic."
        )
    path = Path(directory).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        # On Windows, `tempfile` takes a refusal for a name in use, and tries again almost without end.
        (probe := path / f".safetrain-{secrets.token_hex(8)}").touch()
        probe.unlink()
    except OSError as error:
        raise CheckpointError(
            f"`{name}` is {path}, where nothing can be written ({error.strerror}). Choose another directory."
        ) from error
    return path


class Store:
    """One series of checkpoint files. It touches only `safetrain-<series>-<number>.npz`, and its temporary file."""

    def __init__(self, directory: Path, series: str) -> None:
        self.directory, self._series, self._prefix = directory, series, f"safetrain-{series}-"
        self._damaged: set[Path] = set()

    def latest(self, *, needed: bool = True) -> Archive | None:
        """Return the newest whole checkpoint. If all are damaged and one is `needed`, that is an error."""
        return _newest_sound(self._paths(), self._damaged, "Remove it to start afresh." if needed else None)

    def write(self, state: Mapping[str, Any], variables: Variables, *, alone: bool = False) -> Path:
        """Add a checkpoint, and only then remove the older ones but the last. With `alone`, remove that one too."""
        earlier = self._paths()
        whole = [old for old in earlier if old not in self._damaged]
        path = self.directory / f"{self._prefix}{_number(earlier[-1]) + 1 if earlier else 1:08}.npz"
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
            _remove(old)
        return path

    def _paths(self) -> list[Path]:
        return series_in(self.directory).get(self._series, [])


def series_in(directory: Path) -> dict[str, list[Path]]:
    """Return each series' files, oldest first. The fits come in their order, and then a loop."""
    series: dict[str, list[Path]] = {}
    named = filter(None, (_NAME.fullmatch(path.name) for path in directory.glob("safetrain-*")))
    for name in sorted(named, key=lambda name: (float(name["fit"] or "inf"), int(name["number"]))):
        series.setdefault(name["series"], []).append(directory / name[0])
    return series


def files_at(path: Any) -> dict[str, list[Path]]:
    """Return the series in a directory that the user has named, or one file as a series. There is at least one."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"`path` must be a path, but is {path!r:.80}.")
    path = Path(path).expanduser().absolute()
    try:
        if path.is_file():
            return {name["series"] if (name := _NAME.fullmatch(path.name)) else path.stem: [path]}
        inside = [each for each in sorted(path.iterdir()) if os.path.isdir(each)]
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror}. Pass a run's `checkpoint_dir`.") from error
    if series := series_in(path):
        return series
    nearby = next((f", such as {each}" for each in inside if series_in(each)), "")
    raise CheckpointError(
        f"{path} holds no checkpoints, which are named like safetrain-fit1-00000001.npz. "
        f"Pass a run's `checkpoint_dir`{nearby}."
    )


def newest_sound(paths: Sequence[Path]) -> Archive:
    """Return the last sound checkpoint among `paths`, with a warning if a later one is damaged."""
    found = _newest_sound(paths, set(), "Pass a sound one, which `safetrain inspect` shows.")
    assert found is not None
    return found


def _newest_sound(paths: Sequence[Path], damaged: set[Path], fix: str | None) -> Archive | None:
    """Return the last sound checkpoint among `paths`, and add the later, damaged ones to `damaged`.

    Args:
        fix: The advice in the error if all are damaged. With None, damage brings neither a warning nor an error.
    """
    faults = []
    for path in reversed(paths):
        try:
            found = Archive(path)
        except Damaged as damage:
            damaged.add(path)
            faults.append(f"{path} is damaged ({damage})")
            continue
        if faults and fix:
            warn(f"{'; '.join(faults)}. Falling back to {path.name}.")
        return found
    if faults and fix:
        raise CheckpointError(f"{'; '.join(faults)}, and there is no earlier checkpoint. {fix}")
    return None


def _number(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def _remove(path: Path) -> None:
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
