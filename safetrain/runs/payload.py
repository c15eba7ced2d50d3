"""Serialization of Python objects between two processes of one program.

A payload is a cloudpickle with a few additions. A large array stays out of the pickle, and streams from its own memory
into the receiver's. A memory map is sent as its file's name. Keras models take their custom classes along, and
functions their source.
"""

import contextlib
import dataclasses
import importlib
import io
import linecache
import marshal
import mmap
import os
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from safetrain import packages

_LARGE_ARRAY = 2**16
_CHUNK_BYTES = 2**22
_ON_A_DEVICE = ("EagerTensor", "Trackable")

Array = np.ndarray[Any, Any]


@dataclasses.dataclass
class Payload:
    """A pickled value, with its large arrays beside it rather than copied into it."""

    pickled: bytes
    arrays: list[Array]
    starts_tensorflow: bool = False
    """Whether it holds a tensor or a model, whose rebuilding starts TensorFlow's runtime."""

    def write(self, stream: io.BufferedIOBase) -> None:
        orders = ["F" if array.flags.fnc else "C" for array in self.arrays]
        layouts = [(array.shape, array.dtype, order) for array, order in zip(self.arrays, orders, strict=True)]
        pickle.dump((self.pickled, layouts, self.starts_tensorflow), stream, protocol=5)
        for array in self.arrays:
            _write_rows(array.T if array.flags.fnc else array, stream)
        stream.flush()

    @classmethod
    def read(cls, stream: io.BufferedIOBase) -> "Payload":
        """Read a payload from a stream. Raise EOFError if the sender ends first."""
        try:
            pickled, layouts, starts_tensorflow = pickle.load(stream)
        except pickle.UnpicklingError as error:
            raise EOFError from error
        arrays = [np.empty(*layout) for layout in layouts]
        for array in arrays:
            if stream.readinto(array.ravel("K").view("uint8").data) < array.nbytes:
                raise EOFError
        return cls(pickled, arrays, starts_tensorflow)


def pack(value: object, theirs: Sequence[type] = ()) -> tuple[Payload, list[type]]:
    """Pickle a value. Return its payload, and the classes in it.

    Args:
        theirs: Classes that came from the receiver. They go back by number, or cloudpickle would overwrite the methods
            of the receiver's own class with copies.
    """
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, theirs)
    pickler.dump(value)
    classes = list(pickler.classes)
    pickler.dump(classes)
    return Payload(buffer.getvalue(), pickler.arrays, pickler.starts_tensorflow), classes


def unpack(payload: Payload, ours: Sequence[type] = ()) -> tuple[Any, list[type]]:
    """Unpickle a payload. Return its value, and its classes as they are in this process."""
    if payload.starts_tensorflow:
        _let_gpu_memory_grow()
    unpickler = _Unpickler(io.BytesIO(payload.pickled))
    unpickler.tables = {"array": payload.arrays, "class": ours}
    return unpickler.load(), unpickler.load()


class _Pickler(cloudpickle.Pickler):
    """A pickler that leaves out arrays, and the classes that the other process has already."""

    def __init__(self, file: io.BytesIO, theirs: Sequence[type]) -> None:
        super().__init__(file, protocol=5)
        self.arrays: list[Array] = []
        self.classes: list[type] = []
        self.starts_tensorflow = False
        self._numbers = {id(cls): ("class", number) for number, cls in enumerate(theirs)}

    def persistent_id(self, value: object) -> tuple[str, int] | None:
        if type(value) in (np.ndarray, np.memmap) and id(value) not in self._numbers and _is_sent_separately(value):
            self._numbers[id(value)] = ("array", len(self.arrays))
            self.arrays.append(value)  # type: ignore[arg-type]
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        self.starts_tensorflow |= any(base.__name__ in _ON_A_DEVICE for base in type(value).__mro__)
        if isinstance(value, type):
            self.classes.append(value)
        elif isinstance(value, types.CodeType):
            lines = [] if os.path.isfile(value.co_filename) else linecache.getlines(value.co_filename)
            return _load_code, (marshal.dumps(value), lines)
        elif type(value) in (np.ndarray, np.memmap) and (whole := _named_map_under(value)) is not None:
            start = value.ctypes.data - whole.ctypes.data
            mode = "r" if whole.mode == "r" else "r+"
            file = (whole.filename, mode, whole.offset, whole.nbytes)
            return _reopen_map, (file, type(value), (value.shape, value.dtype, start, value.strides))
        elif any(packages.is_keras(cls.__module__) for cls in type(value).__mro__):
            return _reduce_keras_object(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """An unpickler that puts back what `_Pickler` left out."""

    tables: dict[str, Sequence[object]]

    def persistent_load(self, key: tuple[str, int]) -> object:
        table, number = key
        return self.tables[table][number]


def _let_gpu_memory_grow() -> None:
    """Turn on memory growth, or the runtime takes all of a GPU as it starts, and a later `set_memory_growth` raises."""
    import tensorflow as tf

    with contextlib.suppress(RuntimeError, ValueError):  # it has started, or the program has divided the GPU
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def _load_code(marshalled: bytes, lines: list[str]) -> types.CodeType:
    """Rebuild a code object with its file name and a notebook cell's source, which AutoGraph and tracebacks read."""
    code = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def _is_sent_separately(array: Any) -> bool:
    return array.nbytes >= _LARGE_ARRAY and not array.dtype.hasobject and _named_map_under(array) is None


def _write_rows(array: Array, stream: io.BufferedIOBase) -> None:
    """Write an array in C order. One that isn't contiguous is copied a chunk at a time."""
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        stream.write(np.ascontiguousarray(array).reshape(-1).view("uint8").data)
    elif len(array) == 1:
        _write_rows(array[0], stream)
    else:
        for half in np.array_split(array, 2):
            _write_rows(half, stream)


def _named_map_under(array: Any) -> Any:
    """Return the memory map that an array is a view of, if opening its file again would show the same data."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        return None
    return array if array.mode != "c" and array.filename and os.path.isfile(array.filename) else None


def _reopen_map(file: tuple[str, Any, int, int], cls: type[Array], layout: tuple[Any, ...]) -> Array:
    path, mode, offset, nbytes = file
    shape, dtype, start, strides = layout
    whole = np.memmap(path, "uint8", mode, offset, (nbytes,))
    view = np.ndarray.__new__(cls, shape, dtype, whole, start, strides)
    view.__array_finalize__(whole)  # gives a memmap its file name and its flush()
    return view


def _reduce_keras_object(value: Any) -> Any:
    from safetrain._private import editions

    edition = editions.of(value)
    if isinstance(value, edition.keras.callbacks.History):  # without its model
        return type(value), (), {"history": value.history, "epoch": value.epoch, "params": value.params}
    if (archived := edition.archived(value)) is None:
        return NotImplemented
    load, archive = archived
    custom = _custom_objects(value, edition.keras)
    return _load_keras_object, (edition.package, load, np.frombuffer(archive, "uint8"), custom)


def _custom_objects(root: object, keras: Any) -> dict[str, object]:
    """Return the user's classes and functions in a Keras object, by the names that its saved form has for them."""
    found, seen, pending = {}, set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        module = type(value).__module__.partition(".")[0]
        is_function = isinstance(value, types.FunctionType)
        configurable = module != "tensorflow" and hasattr(type(value), "get_config")
        if is_function or configurable:
            named = value if is_function else type(value)
            if (named.__module__ or "").partition(".")[0] not in (*packages.KERAS, "tensorflow"):
                found[keras.saving.get_registered_name(named)] = named
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif configurable or module in packages.KERAS:
            pending += getattr(value, "__dict__", {}).values()
    return found


def _load_keras_object(package: str, load: Callable[[Any], object], archive: Array, custom: dict[str, Any]) -> object:
    with importlib.import_module(package).saving.custom_object_scope(custom):
        return load(archive.data)
