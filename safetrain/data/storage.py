"""Arrays that aren't NumPy's and stay where they are, such as those of h5py and zarr. They are read by slices."""

import abc
import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

RAGGED_ADVICE = (
    "Pad them to one length with keras.utils.pad_sequences, or pass a ragged tensor, tf.ragged.constant(...), "
    "and SafeTrainer(model, buckets=[64, 128, ...]) to pad each batch only as far as it needs."
)
_IN_MEMORY = ("__array_interface__", "__dlpack__", "__cuda_array_interface__")
# NumPy sees the arrays of these without a copy, or they have no rows on disk to leave there.
_CONVERTED = ("numpy", "pandas", "tensorflow", "keras", "torch", "jax", "jaxlib")
_FIXED = ("h5py", "zarr")
_PLACES_MEASURED, _MOST_ROWS_AT_A_PLACE, _BYTES_AT_A_PLACE = 128, 16, 64 << 10
BYTES_OF_A_STRING = 56
"""What Python takes for a string beside its text."""


class Storage(abc.ABC):
    """A reader of rows as NumPy arrays, a range at a time."""

    shape: tuple[int, ...]
    sample: np.ndarray
    """Some values, whose dtype holds those of every row."""

    chunk_rows = 1
    """How many neighbouring rows cost no more to read than one."""

    reads_any_row = False
    """Whether `read` also takes an array of scattered rows, at little cost."""

    is_fixed = True
    """Whether a row is known to be the same each time that it is read."""

    is_read_by_batch = False
    """Whether the user's code makes its rows, and so must be handed one batch at a time."""

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return these rows, and refuse any that differ in kind from the first."""
        values = self._checked(rows)
        if values.shape[1:] != self.shape[1:]:
            raise ValueError(
                f"`{self.name}` has rows of different shapes, {self.shape[1:]} and {values.shape[1:]}. {RAGGED_ADVICE}"
            )
        if self.sample.dtype.kind in "biu" and not np.can_cast(values.dtype, self.sample.dtype):
            raise ValueError(
                f"`{self.name}` begins with {self.sample.dtype} values, but later holds {values.dtype} ones, or "
                "missing ones. Fill those in, or store it as floats."
            )
        if values.dtype.hasobject and self.sample.dtype.kind in "OSUT" and any(each is None for each in values.flat):
            raise missing_text(self.name)
        return values

    @functools.cached_property
    def row_bytes(self) -> int:
        """The memory that a row takes once it is read; for text, on average."""
        return measured_row_bytes(self.shape[0], self._checked)

    def before_draws(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return what tells these rows from others, if they come out differently each time."""
        return []

    @abc.abstractmethod
    def _read(self, rows: Any) -> Any:
        """Return these rows in any form that NumPy converts."""

    def _checked(self, rows: np.ndarray | slice) -> np.ndarray:
        try:
            values = self._read(rows)
        except MemoryError:
            raise
        except Exception as error:
            raise unreadable(self.name, error) from error
        return stacked(values, self.name)


class Sliced(Storage):
    """The storage of anything that has a shape, a dtype and slices."""

    def __init__(self, array: Any, name: str) -> None:
        super().__init__(name)
        self._array = array
        try:
            if (
                comes_from(array, "dask") and np.isnan(array.shape).any()
            ):  # a filter's result has no length until it runs
                self._array = array = array.copy().compute_chunk_sizes()
            shape, self.chunk_rows = tuple(array.shape or ()), chunk_rows(array)
        except Exception as error:
            raise unreadable(name, error) from error
        if not shape:
            raise ValueError(f"`{name}` is a single value, but needs one row for each sample.")
        self.sample = self._checked(slice(0, min(shape[0], 2)))
        self.shape = (int(shape[0]), *self.sample.shape[1:])
        self.reads_any_row = getattr(array, "reads_any_row", None) is True
        self.is_fixed = type(array).__module__.partition(".")[0] in _FIXED or getattr(array, "is_fixed", None) is True

    def _read(self, rows: Any) -> Any:
        return self._array[rows]


def is_sliceable(value: Any) -> bool:
    """Tell whether a value has a shape and takes slices. It reads nothing, as a closed file would raise."""
    return hasattr(type(value), "__getitem__") and all(_has(value, name) for name in ("shape", "dtype"))


def stays_where_it_is(value: Any) -> bool:
    """Tell an array that NumPy would have to read whole from one that it merely views."""
    is_converted = comes_from(value, *_CONVERTED) or any(hasattr(type(value), name) for name in _IN_MEMORY)
    return not is_converted and is_sliceable(value)


def comes_from(value: Any, *packages: str) -> bool:
    """Tell whether a value's class, or a base of it, is from one of these packages, without importing any."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{kind.__module__}.".startswith(prefixes) for kind in type(value).__mro__)


def chunk_rows(array: Any) -> int:
    """Return the height of an array's chunks; 1 if it has none. Dask lists the height of each."""
    chunks = getattr(array, "chunks", None)
    first = chunks[0] if isinstance(chunks, (tuple, list)) and chunks else 1
    first = max(first, default=1) if isinstance(first, tuple) else first
    return max(1, int(first)) if isinstance(first, numbers.Integral) else 1


def stacked(values: Any, name: str) -> np.ndarray:
    """Return rows as one array, even if their library gives each as an array of its own."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], (np.ndarray, list)):
            inner = stacked(np.stack(list(array.flat)), name)
            return inner.reshape(*array.shape, *inner.shape[1:])
    except ValueError:
        raise ValueError(f"`{name}` holds sequences of different lengths. {RAGGED_ADVICE}") from None
    return array


def measured_row_bytes(rows: int, read: Callable[[slice], np.ndarray]) -> int:
    """Return the mean memory of a row, as some rows from all over the array have it."""
    sizes: list[float] = []
    for start in sorted(set(np.random.RandomState(0).randint(rows, size=_PLACES_MEASURED).tolist())) if rows else ():
        count = min(_MOST_ROWS_AT_A_PLACE, max(1, int(_BYTES_AT_A_PLACE / max(1, *sizes)))) if sizes else 1
        values = read(slice(start, min(rows, start + count)))
        if values.dtype.kind not in "OSUT":
            return max(1, values[:1].nbytes)
        lengths = [len(each) for each in values.flat if isinstance(each, (str, bytes))]
        sizes.append((sum(lengths) + BYTES_OF_A_STRING * values.size) / len(values))
    return max(1, int(sum(sizes) / max(1, len(sizes))))


def missing_text(name: str) -> ValueError:
    return ValueError(f"`{name}` has missing values, and a tensor of text can't hold one. Fill or drop them.")


def unreadable(name: str, error: Exception) -> ValueError:
    return ValueError(
        f"`{name}` can't be read ({type(error).__name__}: {error}). If its file has been closed, keep that open for "
        "the whole call, as inside its `with` block: the rows are read as they are needed."
    )


def _has(value: Any, name: str) -> bool:
    return hasattr(type(value), name) or hasattr(value, name)
