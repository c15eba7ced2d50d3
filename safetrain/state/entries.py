"""Reads the entries of a checkpoint's zip. Every size that the file states is checked against the file's own."""

import json
import math
import os
import tokenize
import zipfile
from typing import IO, Any

import numpy as np

from safetrain.state.values import MOST_LEVELS

MANIFEST = "manifest.json"
_MOST_JSON_LEVELS = 3 * MOST_LEVELS + 8
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Damaged(Exception):
    """The file is cut short, fails its checksums, or isn't what safetrain writes."""


class Entries:
    """An open zip. Each array can be claimed only once, so that the arrays together are no larger than the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._size = os.fstat(file.fileno()).st_size
        self._zip = zipfile.ZipFile(file)
        self._claimed: set[str] = set()

    def manifest(self) -> Any:
        self._check_sizes([self._zip.getinfo(MANIFEST)])
        text = self._zip.read(MANIFEST)
        if _json_levels(text) > _MOST_JSON_LEVELS:  # Python's parser would recurse, perhaps past the end of the stack
            raise Damaged(f"its manifest is nested more than {_MOST_JSON_LEVELS} deep")
        return json.loads(text.decode())

    def verify(self) -> None:
        """Check every entry's size, and then its checksum."""
        self._check_sizes(self._zip.infolist())
        if len(set(names := self._zip.namelist())) < len(names):
            raise Damaged("two entries have one name")
        if entry := self._zip.testzip():
            raise Damaged(f"{entry} fails its checksum")

    def header(self, entry: str) -> tuple[np.dtype, tuple[int, ...]]:
        """Claim an array, and return its dtype and its shape."""
        if entry in self._claimed:
            raise Damaged(f"{entry} is used twice")
        self._claimed.add(entry)
        with self._zip.open(entry) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            try:
                shape, _, dtype = read(file)
            except (tokenize.TokenError, MemoryError) as error:  # both are the parser's, on at most 10,000 characters
                raise Damaged(f"{entry} has no readable header") from error
            held = self._zip.getinfo(entry).file_size - file.tell()
        if dtype.hasobject or dtype.subdtype or not dtype.itemsize:
            raise Damaged(f"{entry} has the dtype {dtype}")
        if math.prod(shape) * dtype.itemsize != held or min(shape, default=0) < 0:
            raise Damaged(f"{entry} claims to be {dtype.name}{list(shape)}, and holds {held:,} bytes")
        return dtype, shape

    def array(self, entry: str) -> np.ndarray:
        """Claim an array, and read it."""
        self.header(entry)
        return self.checked_array(entry)

    def checked_array(self, entry: str) -> np.ndarray:
        """Read an array whose header has been checked before."""
        with self._zip.open(entry) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def _check_sizes(self, entries: list[zipfile.ZipInfo]) -> None:
        if packed := [entry.filename for entry in entries if entry.compress_type != zipfile.ZIP_STORED]:
            raise Damaged(f"{packed[0]} is compressed, which safetrain never does")
        if (claimed := sum(max(entry.file_size, entry.compress_size) for entry in entries)) > self._size:
            raise Damaged(f"its entries claim {claimed:,} bytes, and it has {self._size:,}")
        if uneven := [entry.filename for entry in entries if entry.file_size != entry.compress_size]:
            raise Damaged(f"{uneven[0]} claims two sizes")


def _json_levels(text: bytes) -> int:
    """Return how deeply a JSON text is nested, without parsing it."""
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    brackets = np.frombuffer(outside_strings.translate(None, _ALL_BUT_BRACKETS), "S1")
    return int(np.where(np.isin(brackets, [b"[", b"{"]), 1, -1).cumsum().max(initial=0))
