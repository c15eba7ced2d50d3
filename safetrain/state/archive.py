"""The checkpoint file: a zip of one JSON manifest and .npy arrays, which loads without pickle or TensorFlow.

docs/checkpoint-format.md specifies it.
"""

import contextlib
import errno
import json
import re
import sys
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from safetrain.errors import CheckpointError
from safetrain.state.entries import MANIFEST, Damaged, Entries
from safetrain.state.shared import ARRAY, Shared, write_array
from safetrain.state.values import Encoder, decode, foreign_dtype

FORMAT = 3


class Variable(NamedTuple):
    """A variable, on its way into a checkpoint."""

    name: str
    kind: str
    """Its dtype and shape, in words."""
    value: np.ndarray
    is_shared: bool = False
    """Whether it is likely to be the same in the next checkpoint."""


Variables = Mapping[str, Iterable[Variable]]
"""The variables by group."""

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""The errors that Python raises on JSON of an unexpected structure."""

_SIGNS_OF_DAMAGE = (*MALFORMED, zipfile.BadZipFile, OSError, EOFError, RuntimeError, SyntaxError)
_SHARED = "shared/"
_MOST_LEVELS_OF_ONE_VALUE = 50  # the manifest puts it a few levels down


def write(
    file: IO[bytes], state: Mapping[str, Any], variables: Variables, shared: Shared, copies: Collection[str] = ()
) -> None:
    """Write plain values, and variables one at a time, so that there is never a second copy of them all.

    Args:
        copies: The names of the shared files that `state` refers to.
    """
    used: dict[str, tuple[int, ...]] = {}
    with zipfile.ZipFile(file, "w") as archive:

        def put(array: np.ndarray) -> str:
            # EarlyStopping's best weights hold the frozen ones once more.
            if array.shape in used.values() and (name := shared.name_of(array)) in used:
                return _SHARED + name
            write_array(archive, entry := f"arrays/{len(archive.infolist())}.npy", array)
            return entry

        def share(array: np.ndarray) -> str:
            shared.put_array(name := shared.name_of(array), array)
            used[name] = array.shape
            return _SHARED + name

        stored = {
            group: [
                {
                    "name": each.name,
                    "is": each.kind,
                    "value": Encoder(share if each.is_shared else put).array(each.value),
                }
                for each in listed
            ]
            for group, listed in variables.items()
        }
        manifest = {"state": Encoder(put).encode(state), "variables": stored, "shared": [*used, *copies]}
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, **manifest}))


def manifest_of(path: Path) -> dict[str, Any]:
    """Return a checkpoint's manifest as it is stored, without a look at its arrays. It raises as `Archive` does."""
    with _opened(path) as entries:
        manifest = entries.manifest()
        _checked_format(manifest["format"], path)
        return manifest


def check_storable(value: Any) -> None:
    """Raise a CheckpointError if a checkpoint can't hold this value."""
    Encoder(lambda _: "").encode(value, _MOST_LEVELS_OF_ONE_VALUE)


class Archive:
    """A checkpoint that has passed its checks. Its variables stay on disk until each is read.

    Raises:
        Damaged: If the file fails the checks.
        CheckpointError: If the file may be sound, but can't be read now or by this release.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with _opened(path) as own:
            manifest, entries = own.manifest(), _Arrays(own, path)
            self.format: int = _checked_format(manifest["format"], path)
            own.verify()
            self.state: dict[str, Any] = decode(manifest["state"], entries.array)
            self.variables: dict[str, list[dict[str, Any]]] = manifest["variables"]
            lists = (
                self.state["objects"],
                self.state["optimized"],
                self.variables["weights"],
                *self.variables.values(),
            )
            if not all(isinstance(each, list) for each in lists):
                raise Damaged("its manifest lacks a list")
            self.sizes = {
                group: sum(_checked_size(stored, entries) for stored in listed)
                for group, listed in self.variables.items()
            }
            """The bytes in each group of variables."""

    def read(self, wanted: Iterable[tuple[Any, dict[str, Any]]], take: Callable[[Any, np.ndarray], None]) -> None:
        """For each pair of a target and one of `variables`, call `take(target, value)`."""
        try:
            with open(self.path, "rb") as file:
                entries = _Arrays(Entries(file), self.path)
                for target, stored in wanted:
                    take(target, decode(stored["value"], entries.checked_array))
        except (OSError, zipfile.BadZipFile, Damaged) as error:
            raise CheckpointError(
                f"{self.path} could be read a moment ago, and now can't: {error}. Run again."
            ) from error


class _Arrays:
    """The arrays of a checkpoint: its own entries, and those that it shares. Each of the latter is a zip of one."""

    def __init__(self, own: Entries, path: Path) -> None:
        self._own, self._shared = own, Shared(path.parent)
        self._verified: set[str] = set()
        self._read: dict[str, np.ndarray] = {}  # so that naming one many times allocates it once

    def header(self, entry: str) -> tuple[np.dtype, tuple[int, ...]]:
        with self._holder(entry, verify=True) as (entries, name):
            return entries.header(name)

    def array(self, entry: str) -> np.ndarray:
        if not entry.startswith(_SHARED):
            return self._own.array(entry)
        if entry not in self._read:
            with self._holder(entry, verify=True) as (entries, name):
                self._read[entry] = entries.array(name)
        return self._read[entry]

    def checked_array(self, entry: str) -> np.ndarray:
        with self._holder(entry, verify=False) as (entries, name):
            return entries.checked_array(name)

    @contextlib.contextmanager
    def _holder(self, entry: str, *, verify: bool) -> Iterator[tuple[Entries, str]]:
        if not entry.startswith(_SHARED):
            yield self._own, entry
            return
        try:
            (path := self._shared.path(entry.removeprefix(_SHARED))).stat()
        except FileNotFoundError as error:
            raise Damaged(
                f"it needs {error.filename}, which holds weights that don't change. Copy the whole directory"
            ) from None
        with open(path, "rb") as file:
            entries = Entries(file)
            if verify and entry not in self._verified:
                entries.verify()
                self._verified.add(entry)
            yield entries, ARRAY


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Entries]:
    """Open a checkpoint's entries. Within the block, damage raises Damaged, and a failed read a CheckpointError."""
    callers_own = sys.exc_info()[1]  # inside the caller's `except`, it is the context of any error
    try:
        with open(path, "rb") as file:
            yield Entries(file)
    except PermissionError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror}. Check who owns it.") from error
    except _SIGNS_OF_DAMAGE as error:
        # A damaged file is skipped and later removed, so a transient I/O error must not count as damage.
        for fault in (error, error.__context__):  # zipfile reports some failed reads as BadZipFile
            # EINVAL is a bad offset.
            if isinstance(fault, OSError) and fault is not callers_own and fault.errno not in (None, errno.EINVAL):
                raise CheckpointError(
                    f"{path} can't be read: {fault.strerror}. Run again, or remove it to use the one before."
                ) from error
        raise Damaged(f"{'it lacks ' if isinstance(error, KeyError) else ''}{error!s:.200}") from error


def _checked_format(number: Any, path: Path) -> int:
    if type(number) is not int or number < 1:
        raise Damaged(f"its format is {number!r:.40}")
    if number > FORMAT:
        raise CheckpointError(
            f"{path} has checkpoint format {number}, and this safetrain reads up to {FORMAT}. "
            "Upgrade safetrain, or use another directory."
        )
    return number


def _checked_size(stored: dict[str, Any], entries: _Arrays) -> int:
    """Check a variable's value against the manifest, so that assigning it can't fail, and return its bytes."""
    value = stored["value"]
    if value["$"] == "array":
        dtype, shape = entries.header(value["entry"])
        dtype = foreign_dtype(value["view"], dtype) if "view" in value else dtype
        kind = "string" if dtype.kind == "S" else dtype.names[0] if dtype.names else dtype.name  # such as qint8
        size = dtype.itemsize * int(np.prod(shape))
    else:
        strings = decode(value, entries.array)
        kind, shape, size = "string", strings.shape, sum(map(bytes.__len__, strings.flat))
    said_kind, _, axes = stored["is"].removesuffix("]").partition("[")
    said = re.findall(r"\w+", axes)
    fits = len(said) == len(shape) and all(axis in ("None", str(held)) for axis, held in zip(said, shape, strict=True))
    if not (fits and said_kind == kind and isinstance(stored["name"], str)):
        raise Damaged(f"{stored['name']!s:.80} is said to be {stored['is']:.80}, and is {kind}{list(shape)}")
    return size
