"""Where a prediction's rows go: into an array of ours that is allocated once, or into the user's."""

import math
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from safetrain.data import nests
from safetrain.data.layout import STACK_BYTES
from safetrain.data.storage import chunk_rows
from safetrain.memory import MemoryGuard

_WHAT = "the predictions (write them to a memory map with predict(out=...), or take them in batches from iter_predict)"
_WORTH_A_FILE = 32 << 20
_MOST_PENDING = 64 << 20


class Collected:
    """One output of the model, over all batches. With `on_disk`, a large one lies in a temporary file."""

    def __init__(self, guard: MemoryGuard, *, on_disk: bool = False) -> None:
        self._guard, self._on_disk = guard, on_disk
        self._buffer: np.ndarray | None = None
        self._filled = 0
        self._pieces: list[Any] = []
        """Batches that no one array can hold: sparse, ragged, or differing in their inner shape."""

    def add(self, batch: Any, rows: int | None, *, are_certain: bool) -> None:
        """Take a batch of an output that is expected to have `rows` in all."""
        dense = isinstance(batch, np.ndarray)
        if self._buffer is None and dense and not self._pieces:
            self._buffer = self._allocate(batch, max(len(batch), rows or 0), are_certain)
        elif self._buffer is not None and not (dense and batch.shape[1:] == self._buffer.shape[1:]):
            self._pieces, self._buffer = [self.result()], None
        if self._buffer is None:
            self._pieces.append(batch)
            return
        filled = self._filled + len(batch)
        if filled > len(self._buffer):
            self._buffer = self._grown(self._buffer, filled)
        self._buffer[self._filled : filled], self._filled = batch, filled

    @property
    def nbytes(self) -> int:
        """What it holds of this process's memory."""
        if self._buffer is not None:
            return 0 if isinstance(self._buffer, np.memmap) else self._filled * self._buffer[:1].nbytes
        tensors = tf.nest.flatten(list(self._pieces), expand_composites=True)
        return sum(math.prod(each.shape) * tf.as_dtype(each.dtype).size for each in tensors)

    def result(self) -> Any:
        if self._buffer is None:
            return join(self._pieces) if self._pieces else None
        if isinstance(self._buffer, np.memmap):
            return np.asarray(self._buffer[: self._filled])
        self._buffer.resize((self._filled, *self._buffer.shape[1:]), refcheck=False)
        return self._buffer

    def _allocate(self, like: np.ndarray, rows: int, are_certain: bool) -> np.ndarray:
        shape = (rows, *like.shape[1:])
        nbytes = math.prod(shape) * like.itemsize
        if self._on_disk and nbytes > _WORTH_A_FILE and not like.dtype.hasobject:
            with tempfile.TemporaryFile() as file:
                return np.memmap(file, like.dtype, "w+", shape=shape)
        if not are_certain and nbytes > _WORTH_A_FILE:
            return np.empty(like.shape, like.dtype)  # a guess is no reason to refuse, nor to reserve
        if nbytes > STACK_BYTES:
            self._guard.require(nbytes, _WHAT)
        return np.empty(shape, like.dtype)

    def _grown(self, buffer: np.ndarray, rows: int) -> np.ndarray:
        if self._on_disk:
            larger = self._allocate(buffer, 2 * rows, True)
            larger[: self._filled] = buffer[: self._filled]
            return larger
        if (nbytes := (rows - len(buffer) + rows // 8) * buffer[:1].nbytes) > STACK_BYTES:
            self._guard.require(nbytes, _WHAT)
        buffer.resize((rows + rows // 8, *buffer.shape[1:]), refcheck=False)  # in place, where the allocator can
        return buffer


class Destination:
    """The `out` of a `predict`, checked: an array for each of the model's outputs."""

    def __init__(self, out: Any) -> None:
        self.out = out
        leaves, tree = nests.flatten(out)
        names = nests.leaf_names(tree, "out")
        self._writers = {
            name: _Writer(leaf, name) for name, leaf in zip(names, leaves, strict=True) if leaf is not None
        }

    def write(self, tree: nests.Tree, batches: Sequence[Any], rows: Sequence[int | None]) -> None:
        """Take a batch of each output. `rows` is how many each will have in all, where that is certain."""
        given = zip(nests.leaf_names(tree, "out"), batches, rows, strict=True)
        outputs = {name: (batch, total) for name, batch, total in given if batch is not None}
        if outputs.keys() != self._writers.keys():
            raise ValueError(
                f"`out` needs an array for each of the model's outputs, in their structure: {', '.join(outputs)}. "
                f"It has {', '.join(self._writers) or 'none'}."
            )
        for name, (batch, total) in outputs.items():
            self._writers[name].check(batch, total)
        for name, (batch, _) in outputs.items():
            self._writers[name].add(batch)

    def write_whole(self, result: Any) -> Any:
        """Copy a finished result into `out`, and return that."""
        leaves, tree = nests.flatten(result)
        arrays = [leaf if leaf is None or is_composite(leaf) else np.atleast_1d(leaf) for leaf in leaves]
        self.write(tree, arrays, [len(array) if isinstance(array, np.ndarray) else None for array in arrays])
        return self.finish(is_whole=True)

    def finish(self, *, is_whole: bool) -> Any:
        """Write what is pending, and return `out`. Unless a callback ended the pass, every row must be filled."""
        for writer in self._writers.values():
            writer.flush()
        for writer in self._writers.values() if is_whole else ():
            writer.require_full()
        return self.out


class _Writer:
    """One of the user's arrays, filled from its first row on. A file gets few writes, each of whole chunks."""

    def __init__(self, array: Any, name: str) -> None:
        self._array, self._name = array, name
        self._shape = _writable_shape(array, name)
        self._written = self._filled = 0
        self._pending: list[np.ndarray] = []

    def check(self, batch: Any, rows: int | None) -> None:
        name = self._name
        if not isinstance(batch, np.ndarray):
            raise ValueError(f"`{name}` can't hold a {type(batch).__name__}. Take such outputs from iter_predict.")
        filled = self._filled + len(batch)
        if batch.shape[1:] != self._shape[1:] or rows not in (None, self._shape[0]) or filled > self._shape[0]:
            needed = ", ".join(map(str, [rows or f"{filled} or more", *batch.shape[1:]]))
            raise ValueError(f"`{name}` has the shape {self._shape}, but the predictions need ({needed}).")
        dtype = getattr(self._array, "dtype", None)
        if isinstance(dtype, np.dtype) and dtype.kind in "biu" and not np.can_cast(batch.dtype, dtype, "same_kind"):
            raise ValueError(f"`{name}` is {dtype}, which would cut off {batch.dtype} predictions. Give it that dtype.")

    def add(self, batch: np.ndarray) -> None:
        self._pending.append(batch)
        self._filled += len(batch)
        if isinstance(self._array, np.ndarray):
            self.flush()
        elif (nbytes := (self._filled - self._written) * batch[:1].nbytes) >= STACK_BYTES:
            self.flush(0 if nbytes >= _MOST_PENDING else self._filled % chunk_rows(self._array))

    def flush(self, keep: int = 0) -> None:
        if (count := self._filled - self._written - keep) <= 0:
            return
        rows = self._pending[0] if len(self._pending) == 1 else np.concatenate(self._pending)
        self._array[self._written : self._written + count] = rows[:count]
        self._written, self._pending = self._written + count, [rows[count:].copy()] if keep else []

    def require_full(self) -> None:
        if self._filled < self._shape[0]:
            raise ValueError(
                f"`{self._name}` has {self._shape[0]:,} rows, but the data gave only {self._filled:,} predictions, "
                "which are in its first rows. Give it one row for each."
            )


def is_composite(leaf: Any) -> bool:
    return isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor))


def join(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], tf.SparseTensor):
        return tf.sparse.concat(0, pieces, expand_nonconcat_dims=True) if len(pieces) > 1 else pieces[0]
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        differing = [axis for axis in range(1, pieces[0].ndim) if len({piece.shape[axis] for piece in pieces}) > 1]
        if not differing:
            return np.concatenate(pieces)
        pieces = [tf.RaggedTensor.from_tensor(piece, ragged_rank=max(differing)) for piece in pieces]
    return tf.concat(pieces, axis=0)


def _writable_shape(array: Any, name: str) -> tuple[int, ...]:
    if not hasattr(type(array), "__setitem__") or not (hasattr(type(array), "shape") or hasattr(array, "shape")):
        raise TypeError(
            f"`{name}` must be an array that takes slices, but is a {type(array).__name__}. For a file, pass "
            'np.lib.format.open_memmap(path, "w+", "float32", shape), or a data set of h5py or zarr.'
        )
    try:
        shape, file = tuple(array.shape), getattr(array, "file", None)
        # h5py and zarr accept an empty write even where they would refuse any other.
        is_read_only = getattr(array, "read_only", False) is True or getattr(file, "mode", None) == "r"
        if shape and not is_read_only:
            dtype = getattr(array, "dtype", None)
            array[:0] = np.empty((0, *shape[1:]), dtype if isinstance(dtype, np.dtype) else "float32")
    except Exception as error:
        fault = str(error)
    else:
        if not shape:
            raise ValueError(f"`{name}` is a single value, but needs one row for each prediction.")
        if not is_read_only:
            return shape
        fault = "it is read-only"
    raise ValueError(
        f'`{name}` can\'t be written ({fault}). Open its file with the mode "r+" or "w+", and don\'t let it be closed.'
    )
