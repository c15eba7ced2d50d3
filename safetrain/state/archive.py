"""The checkpoint file: a zip of one JSON manifest and .npy arrays, which loads without pickle or TensorFlow.

docs/checkpoint-format.md specifies it.
"""

import contextlib
import errno
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from safetrain.errors import CheckpointError
from safetrain.state.entries import MANIFEST, Damaged, Entries
from safetrain.state.values import Encoder, decode, foreign_dtype

FORMAT = 2
Variables = Mapping[str, Iterable[tuple[str, str, np.ndarray]]]
"""By group, each variable's name, its dtype and shape in words, and its value."""

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""The errors that Python raises on JSON of an unexpected structure."""

_SIGNS_OF_DAMAGE = (*MALFORMED, zipfile.BadZipFile, OSError, EOFError, RuntimeError, SyntaxError)
_MOST_LEVELS_OF_ONE_VALUE = 50  # the manifest puts it a few levels down


def write(file: IO[bytes], state: Mapping[str, Any], variables: Variables) -> None:
    """Write plain values, and variables one at a time, so that there is never a second copy of them all."""
    with zipfile.ZipFile(file, "w") as archive:

        def put(array: np.ndarray) -> str:
            entry = f"arrays/{len(archive.infolist())}.npy"
            with archive.open(entry, "w", force_zip64=True) as opened:
                np.lib.format.write_array(opened, array, allow_pickle=False)
            return entry

        encoder = Encoder(put)
        stored = {
            group: [{"name": name, "is": kind, "value": encoder.array(value)} for name, kind, value in listed]
            for group, listed in variables.items()
        }
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "state": encoder.encode(state), "variables": stored}))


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
        with _opened(path) as entries:
            manifest = entries.manifest()
            self.format: int = _checked_format(manifest["format"], path)
            entries.verify()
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
                entries = Entries(file)
                for target, stored in wanted:
                    take(target, decode(stored["value"], entries.checked_array))
        except (OSError, zipfile.BadZipFile, Damaged) as error:
            raise CheckpointError(
                f"{self.path} could be read a moment ago, and now can't: {error}. Run again."
            ) from error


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


def _checked_size(stored: dict[str, Any], entries: Entries) -> int:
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
