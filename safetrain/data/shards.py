"""Many arrays or `.npy` files as one array, which is read only where it is indexed."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from safetrain.data import columnar
from safetrain.data.storage import Sliced, Storage, is_sliceable, stays_where_it_is

# Each map keeps a file open, and macOS allows a process 256.
_MOST_OPEN = 64


class Shards:
    """An array whose rows lie in several parts. It can't be written, and indexing it returns a NumPy array."""

    def __init__(self, parts: Iterable[Any]) -> None:
        if isinstance(parts, (str, bytes, os.PathLike, Mapping)) or hasattr(parts, "shape"):
            raise TypeError(
                f"`shards` takes a list of arrays or of .npy paths, but got one {type(parts).__name__}. "
                'For a folder, pass sorted(Path(folder).glob("*.npy")).'
            )
        self._given = [os.path.abspath(part) if isinstance(part, (str, os.PathLike)) else part for part in parts]
        if not self._given:
            raise ValueError("`shards` got no parts. Check the pattern or the folder that listed them.")
        keeps_open = sum(isinstance(part, str) for part in self._given) <= _MOST_OPEN
        self._parts, specs, stored = [], [], []
        for number, given in enumerate(self._given):
            part = _opened(given, self._name(number))
            specs.append((tuple(part.shape), (part.sample if isinstance(part, Storage) else part).dtype))
            stored += [part] if isinstance(part, Storage) else []
            self._parts.append(given if isinstance(given, str) and not keeps_open else part)
        self._starts = np.cumsum([0, *(shape[0] for shape, _ in specs)])
        self.shape: tuple[int, ...] = (int(self._starts[-1]), *specs[0][0][1:])
        self.dtype = self._common_dtype(specs)
        self.chunks = (max((part.chunk_rows for part in stored), default=1), *self.shape[1:])
        self.reads_any_row = len(specs) <= _MOST_OPEN and all(isinstance(part, np.ndarray) for part in self._parts)
        """Whether scattered rows cost little more to read than neighbouring ones."""
        self.is_fixed = all(part.is_fixed for part in stored)
        """Whether a row is known to be the same each time that it is read."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{len(self._parts)} shards, {self.dtype}{list(self.shape)}>"

    def __reduce__(self) -> tuple[type["Shards"], tuple[list[Any]]]:
        return Shards, (self._given,)  # a file is pickled as its path

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Shards can't be joined into one NumPy array without a copy.")
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is Ellipsis or first is None:
            return self[:][key]
        if isinstance(first, slice):
            return self._take(np.arange(*first.indices(len(self))))[(slice(None), *rest)]
        rows = np.asarray(first)
        if rows.dtype == bool and rows.shape == (len(self),):
            rows = np.flatnonzero(rows)
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < -len(self) or rows.max() >= len(self)):
            raise IndexError(f"{first!r} is no index of the {len(self):,} rows of these shards.")
        taken = self._take(rows.astype(np.int64).reshape(-1) % max(1, len(self)))
        if rows.ndim == 1 and not rest:
            return taken
        return taken[(np.arange(rows.size).reshape(rows.shape)[()], *rest)]

    def _take(self, rows: np.ndarray) -> np.ndarray:
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for number in np.unique(owners):
            places = np.flatnonzero(owners == number)
            part, wanted = _opened(self._parts[number], self._name(number)), rows[places] - self._starts[number]
            if isinstance(part, np.ndarray):
                taken[places] = part[wanted]
            elif (np.diff(wanted) == 1).all():
                taken[places] = part.read(slice(int(wanted[0]), int(wanted[-1]) + 1))
            else:
                taken[places] = np.concatenate([part.read(slice(row, row + 1)) for row in wanted.tolist()])
        return taken

    def _name(self, number: int) -> str:
        given = self._given[number]
        return f"part {number} ({given})" if isinstance(given, str) else f"part {number}"

    def _common_dtype(self, specs: list[tuple[tuple[int, ...], np.dtype[Any]]]) -> np.dtype[Any]:
        first_shape, first_dtype = specs[0]
        # Whole numbers come as floats from a part in which one is missing.
        declared = {
            str(getattr(part, "dtype", getattr(part, "type", number))) for number, part in enumerate(self._given)
        }
        for number, (shape, dtype) in enumerate(specs):
            if shape[1:] != first_shape[1:]:
                raise ValueError(
                    f"Shards may differ only in their number of rows, but {self._name(number)} has the shape {shape}, "
                    f"and {self._name(0)} has {first_shape}. Pad or reshape them to one shape."
                )
            if dtype != first_dtype and len(declared) > 1 and not (dtype.kind == first_dtype.kind in "SU"):
                raise ValueError(
                    f"Shards must share one dtype, but {self._name(number)} is {dtype}, and {self._name(0)} is "
                    f'{first_dtype}. Convert it with .astype("{first_dtype}").'
                )
        return np.result_type(*{dtype for _, dtype in specs})


def shards(parts: Iterable[Any]) -> Shards:
    """Return arrays, or paths of `.npy` files, as one lazy array, joined along axis 0 in the order given.

        x = shards(sorted(Path("images").glob("*.npy")))

    Raises:
        ValueError: If the parts differ in dtype, or in any axis but the first.
    """
    return Shards(parts)


def _opened(part: Any, name: str) -> Any:
    if isinstance(part, str):
        try:
            return np.asarray(np.lib.format.open_memmap(part, mode="r"))
        except (ValueError, EOFError) as error:
            raise ValueError(
                f"Of the shards, {name} is no whole .npy file of numbers or text ({error}). "
                "Write it with np.save; an .npz file and an array of objects can't be read in part."
            ) from None
    if isinstance(part, (np.ndarray, Storage)) and part.shape:
        return part
    if columnar.is_columnar(part):
        if (storage := columnar.storage_of(part, name)).is_read_by_batch:
            raise ValueError(
                f"Of the shards, {name} has a transform, which would run for each column apart. "
                "Join the data sets with datasets.concatenate_datasets, and set the transform on the result."
            )
        return storage
    if not is_sliceable(part):
        raise TypeError(f"Of the shards, {name} is a {type(part).__name__}, but must be an array or a .npy path.")
    return Sliced(part, name) if stays_where_it_is(part) or not part.shape else np.asarray(part)
