"""Checksums of the files that a data set names."""

import os
import zlib
from collections.abc import Sequence

import numpy as np

from safetrain.fingerprints.values import SAMPLE_BYTES, sample_rows

_MOST_FILES, _PIECES_OF_A_FILE = 256, 8


def files_digest(texts: Sequence[bytes], folders: Sequence[bytes] = ()) -> str:
    """Describe the files that some texts name, alone or after a folder. Where they lie makes no difference."""
    names = sorted(text for text in texts if 0 < len(text) < 4096 and b"\0" not in text)
    names = [names[row] for row in sample_rows(range(len(names)), SAMPLE_BYTES // _MOST_FILES)]
    starts = [b"", *(start for each in folders[:8] if b"\0" not in each for start in (each, os.path.join(each, b"")))]
    files = {start + name for start in starts for name in names if os.path.isfile(start + name)}
    total = sum(_file_checksum(path, SAMPLE_BYTES // len(files) // _PIECES_OF_A_FILE) for path in files)
    return f"files with checksum {total % 2**32:08x}" if files else "no files"


def _file_checksum(path: bytes, piece: int) -> int:
    size = os.path.getsize(path)
    total = zlib.crc32(str(size).encode())
    with open(path, "rb") as file:
        for start in np.unique(np.linspace(0, max(0, size - piece), _PIECES_OF_A_FILE, dtype="int64")):
            file.seek(start)
            total = zlib.crc32(file.read(piece), total)
    return total
