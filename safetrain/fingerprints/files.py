"""Checksums of the files that a data set names."""

import os
import re
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from safetrain.fingerprints.values import PIECE_BYTES, SAMPLE_BYTES, sample_rows

_FEW_FILES, _MANY_FILES, _PIECES_OF_A_FILE = 256, 4096, 8
_READ_WHOLE = 256 << 20
_OBJECT_ID = re.compile(rb'"shared_object_id": \d+')


def files_digest(texts: Sequence[bytes], folders: Sequence[bytes] = ()) -> str:
    """Describe a sample of the files that some texts name, alone or after a folder. Format 2 has this spelling."""
    files = _named_files(texts, folders, _FEW_FILES)
    total = sum(_of_a_sample(path, SAMPLE_BYTES // len(files)) for path in files)
    return f"files with checksum {total % 2**32:08x}" if files else "no files"


def thorough_files_digest(texts: Sequence[bytes], folders: Sequence[bytes] = ()) -> str:
    """Describe more of those files, and all of each that is small enough. Where they lie makes no difference."""
    files = _named_files(texts, folders, _MANY_FILES)
    sizes, room, total = {path: os.path.getsize(path) for path in files}, _READ_WHOLE, 0
    for path in sorted(files, key=lambda each: (sizes[each], os.path.basename(each))):
        room -= sizes[path]
        content = _of_all(path) if room >= 0 else _of_a_sample(path, max(SAMPLE_BYTES // len(files), 16 << 10))
        total += zlib.crc32(os.path.basename(path), content)
    return f"{len(files)} files with checksum {total % 2**32:08x}" if files else "no files"


def content_digest(path: str) -> str:
    """Describe what one file holds, whatever its name. A `.keras` file's date and object ids are left out."""
    name = os.fsencode(path)
    if path.endswith(".keras") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if each.filename != "metadata.json"]
            total = sum(
                zlib.crc32(_OBJECT_ID.sub(b"", archive.read(each))) if each.filename == "config.json" else each.CRC
                for each in members
            )
    else:
        total = _of_all(name) if os.path.getsize(path) <= _READ_WHOLE else _of_a_sample(name, SAMPLE_BYTES)
    return f"a file with checksum {total % 2**32:08x}"


def _named_files(texts: Sequence[bytes], folders: Sequence[bytes], most: int) -> set[bytes]:
    names = sorted(text for text in texts if 0 < len(text) < 4096 and b"\0" not in text)
    names = [names[row] for row in sample_rows(range(len(names)), SAMPLE_BYTES // most)]
    starts = [b"", *(start for each in folders[:8] if b"\0" not in each for start in (each, os.path.join(each, b"")))]
    return {start + name for start in starts for name in names if os.path.isfile(start + name)}


def _of_all(path: bytes) -> int:
    total = 0
    with open(path, "rb") as file:
        while piece := file.read(PIECE_BYTES):
            total = zlib.crc32(piece, total)
    return total


def _of_a_sample(path: bytes, most_bytes: int) -> int:
    size, piece = os.path.getsize(path), most_bytes // _PIECES_OF_A_FILE
    total = zlib.crc32(str(size).encode())
    with open(path, "rb") as file:
        for start in np.unique(np.linspace(0, max(0, size - piece), _PIECES_OF_A_FILE, dtype="int64")):
            file.seek(start)
            total = zlib.crc32(file.read(piece), total)
    return total
