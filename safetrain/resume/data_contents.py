"""What a run's data holds beyond its `fingerprint`: the files that it names, its functions, a PyDataset's arrays."""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from safetrain._private import datasets
from safetrain.data.chunks import Source
from safetrain.data.datasets import DatasetSource
from safetrain.data.digests import SAMPLE_BYTES, checksum, sample_rows
from safetrain.data.pipeline_info import PipelineInfo
from safetrain.data.py_datasets import PyDatasetSource
from safetrain.resume import computation, settings
from safetrain.resume.changes import spelled
from safetrain.resume.reach import Reach

_MOST_FILES, _PIECES_OF_A_FILE = 256, 8
_MOST_SUMMED = 1 << 30
_ONLY_TUNING = ("Prefetch", "Cache", "Options", "Snapshot", "AssertCardinality")
_HOW_IT_IS_READ = ("workers", "use_multiprocessing", "max_queue_size")


def describe(name: str, source: Source) -> dict[str, str]:
    """Return the entries that hold in any release."""
    if isinstance(source, DatasetSource):
        texts, folders = source.info.texts(), source.info.constant_texts()
        return {f"{name}'s files": _files_digest([*texts, *folders], folders)}
    return dict(_of_py_dataset(name, source.given)) if isinstance(source, PyDatasetSource) else {}


def pipeline(info: PipelineInfo) -> str:
    """Describe a pipeline's stages and what its functions compute. It holds for one release of each library."""
    return ", ".join(
        " ".join(
            [
                datasets.kind(stage).removeprefix("Parallel"),
                *([str(datasets.buffer_size(stage))] if datasets.kind(stage) == "Shuffle" else []),
                *(computation.digest(function.graph)[:8] for function in datasets.functions(stage)),
            ]
        )
        for stage in reversed(info.stages)
        if datasets.kind(stage) not in _ONLY_TUNING
    )


def _of_py_dataset(name: str, dataset: Any) -> Iterator[tuple[str, str]]:
    """Many shuffle their rows as they are made, so no entry depends on the order of rows."""
    for key, value in settings.of_constructor(dataset).items():
        if isinstance(value, (bool, int, float)) and key not in _HOW_IT_IS_READ:
            yield spelled(name, (key,)), str(value)
    for path, slot in Reach(dataset, (), into_code=True).slots.items():
        value = slot.value
        if isinstance(value, np.ndarray) or (not slot.is_outer and (slot.checksum is not None or _is_lazy(value))):
            if (described := _contents(value)) is not None:
                yield spelled(name, path), described
        elif not slot.is_outer and isinstance(value, os.PathLike):
            yield spelled(name, path), _files_digest([os.fsencode(value)])


def _is_lazy(value: Any) -> bool:
    """A data frame, or an array on disk."""
    return hasattr(type(value), "shape") and hasattr(type(value), "__getitem__") and hasattr(type(value), "__array__")


def _contents(value: Any) -> str | None:
    if isinstance(value, str):
        return _files_digest([os.fsencode(value)]) if os.path.isfile(value) else None
    if hasattr(value, "iloc"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.reshape(-1).tolist()
    if isinstance(value, (list, tuple, set, dict)):
        items = list(value.items() if isinstance(value, dict) else value)
        texts = [os.fsencode(item) for item in items if isinstance(item, (str, bytes))]
        total = sum(checksum(_without_folders(item)) or 0 for item in items)
        return f"{len(items)} items with checksum {total % 2**32:08x}, {_files_digest(texts)}"
    if not getattr(value, "shape", None):
        return None
    if type(value) is np.ndarray and value.nbytes <= _MOST_SUMMED and value.flags.c_contiguous:
        words = value.reshape(-1).view(f"u{value.itemsize}" if value.itemsize <= 8 else "u1")
        return f"{list(value.shape)} with sum {words.sum(dtype='uint64'):x}"
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        return str(list(value.shape))
    rows = sample_rows(range(value.shape[0]), max(SAMPLE_BYTES // 64, np.asarray(value[:1]).nbytes))
    return f"{list(value.shape)} with checksum {checksum([np.asarray(value[int(row)]) for row in rows])}"


def _without_folders(item: Any) -> Any:
    if isinstance(item, (list, tuple)):
        return [_without_folders(each) for each in item]
    return os.path.basename(item) if isinstance(item, (str, bytes)) else item


def _files_digest(texts: Sequence[bytes], folders: Sequence[bytes] = ()) -> str:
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
