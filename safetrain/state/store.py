"""A series of checkpoint files in a directory: atomic, durable, and as a rule only the last two."""

import contextlib
import functools
import os
import re
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetrain.errors import CheckpointError
from safetrain.messages import warn
from safetrain.state import archive, disk, record, shared, status
from safetrain.state.archive import Archive, Variable, Variables
from safetrain.state.entries import Damaged
from safetrain.state.shared import Shared, Span

FIT, LOOP = "fit", "loop"
_KEPT = 2
# Drive uploads a file some time after it was written, so there the first of each of a few periods stays too.
_PERIODS_KEPT_ON_DRIVE, _SECONDS_OF_A_PERIOD = 3, 20 * 60
_NAME = re.compile(r"safetrain-(?P<series>loop\d*|fit\d+)-(?P<number>\d{8,})\.npz")
_writing = threading.Lock()  # or one thread's save could remove what another's is about to share
_last_written: dict[tuple[Path, str], int] = {}  # by any store of this process


class Store:
    """One series of checkpoint files. It touches only `safetrain-<series>-<number>.npz`, and what they alone share."""

    def __init__(self, directory: Path, series: str) -> None:
        self.directory, self._series, self._prefix = directory, series, f"safetrain-{series}-"
        self.shared = Shared(directory)
        self._damaged: set[Path] = set()
        self._last_seen = 0

    def latest(self, *, needed: bool = True) -> Archive | None:
        """Return the newest whole checkpoint. If all are damaged and one is `needed`, that is an error."""
        paths = self._paths()
        self._last_seen = max(map(_number, paths), default=0)
        return _newest_sound(paths, self._damaged, "Remove it to start afresh." if needed else None)

    def write(
        self, state: Mapping[str, Any], variables: Variables, copies: Mapping[str, Span] = {}, *, alone: bool = False
    ) -> Path:
        """Add a checkpoint, and only then remove the older ones but the last. With `alone`, remove that one too.

        Args:
            copies: The files to keep with it, by the names that `state` has for them.
        """
        earlier = self._paths()
        whole = [old for old in earlier if old not in self._damaged]
        path = self.directory / f"{self._prefix}{self._next_number(earlier):08}.npz"
        with _writing, self._explaining_failure(whole):
            for name, span in copies.items():
                self.shared.put_copy(name, span)
            with disk.written_whole(path, self.directory / f"{self._prefix}unfinished") as file:
                archive.write(file, state, variables, self.shared, copies)
            _last_written[self.directory, self._series] = self._last_seen = _number(path)
            for old in set(earlier) - set([] if alone else self._still_needed(whole)):
                disk.remove(old)
            self._remove_what_none_shares()
        return path

    def write_ending(self, positions: Sequence[int], weights: Iterable[Variable]) -> None:
        """Keep, beside the newest checkpoint, the weights that were set after it. Their `positions` are in that."""
        whole = [path for path in self._paths() if path not in self._damaged]
        state = {"objects": [], "optimized": [], "positions": positions}
        with _writing, self._explaining_failure(whole), self.shared.adding(self.shared.ending_of(whole[-1])) as file:
            archive.write(file, state, {"weights": weights}, self.shared)

    def nbytes(self) -> int:
        """Return the size of the series' own files."""
        return sum(path.stat().st_size for path in self._paths())

    def _next_number(self, earlier: Sequence[Path]) -> int:
        """Return the next file's number, unless that would supersede a file which this run has never seen."""
        last = max(map(_number, earlier), default=0)
        if last > self._last_seen and last != _last_written.get((self.directory, self._series)):
            raise CheckpointError(
                f"{earlier[-1]} has appeared since this run began, as when a mount lists its files late or another "
                "machine writes there. Nothing has been removed. Run again to go on from that file."
            )
        return max(last, self._last_seen) + 1

    def _still_needed(self, whole: Sequence[Path]) -> list[Path]:
        firsts: dict[float, Path] = {}
        for path in whole if disk.is_on_drive(self.directory) else ():
            try:
                firsts.setdefault(path.stat().st_mtime // _SECONDS_OF_A_PERIOD, path)
            except OSError:
                return list(whole)
        return [*list(firsts.values())[-_PERIODS_KEPT_ON_DRIVE:], *whole[1 - _KEPT :]]

    @contextlib.contextmanager
    def _explaining_failure(self, whole: Sequence[Path]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = f"The last good one is {whole[-1]}." if whole else "There is no earlier one."
            raise CheckpointError(
                f"The checkpoint couldn't be written to {self.directory}: {error.strerror}. {kept} "
                "Free some space or mend the directory, and run again."
            ) from error

    def _remove_what_none_shares(self) -> None:
        with contextlib.suppress(OSError, CheckpointError):  # what can't be read now may need any of it
            if stat.S_ISDIR(self.shared.folder.lstat().st_mode):  # and no link to another directory's
                paths = [self.directory / name for name in os.listdir(self.directory) if _NAME.fullmatch(name)]
                needed = {name for path in paths for name in _shared_by(path, path.stat().st_mtime_ns)}
                self.shared.keep_only(needed | {self.shared.ending_of(path).name for path in paths})

    def _paths(self) -> list[Path]:
        return series_in(self.directory).get(self._series, [])


def series_in(directory: Path) -> dict[str, list[Path]]:
    """Return each series' files, oldest first. The fits come in their order, and then the loops."""
    series: dict[str, list[Path]] = {}
    named = filter(None, map(_NAME.fullmatch, disk.names_in(directory)))
    for name in sorted(named, key=lambda name: (kind_and_number(name["series"]), int(name["number"]))):
        series.setdefault(name["series"], []).append(directory / name[0])
    return series


def series_name(kind: str, number: int) -> str:
    return LOOP if (kind, number) == (LOOP, 1) else f"{kind}{number}"


def kind_and_number(series: str) -> tuple[str, int]:
    kind = series.rstrip("0123456789")
    return kind, int(series.removeprefix(kind) or 1)


def set_aside(directory: Path, also: Collection[str] = ()) -> Path | None:
    """Move a directory's run into a new folder there, and return that; or None if it has no checkpoint."""
    if not (series := series_in(directory)):
        return None
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("earlier-%Y%m%d-%H%M%S-"), dir=directory))
    shutil.copymode(directory, folder)
    others = (directory / name for name in (shared.FOLDER, record.NAME, status.NAME, *also))
    for path in [*(path for paths in series.values() for path in paths), *filter(Path.exists, others)]:
        path.rename(folder / path.name)
    return folder


def files_at(path: Any) -> dict[str, list[Path]]:
    """Return the series in a directory that the user has named, or one file as a series. There is at least one."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"`path` must be a path, but is {path!r:.80}.")
    path = Path(path).expanduser().absolute()
    try:
        if path.is_file():
            return {name["series"] if (name := _NAME.fullmatch(path.name)) else path.stem: [path]}
        inside = [each for each in sorted(path.iterdir()) if os.path.isdir(each) and os.access(each, os.R_OK)]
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


@functools.lru_cache(maxsize=4096)
def _shared_by(path: Path, written_at: int) -> tuple[str, ...]:
    try:
        return tuple(map(str, archive.manifest_of(path).get("shared", ())))
    except (Damaged, TypeError):
        return ()
