"""Python and NumPy values as JSON and back, without pickle. What JSON lacks becomes an object with a "$" key."""

import base64
import collections
import datetime
import functools
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from safetrain.errors import CheckpointError

MOST_LEVELS = 64
"""How deep containers may nest. One of them takes up to three levels of JSON."""

_MOST_INLINE_BYTES = 4096  # an entry of the zip costs as much time as a much larger array does
_PLAIN = {type(None), bool, int, float, str}
_NUMPY_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
_MADE_OF_ITEMS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "tensor": lambda items: _as_tensor(*items),
    "path": lambda items: pathlib.Path(*items),
    "datetime": lambda items: datetime.datetime.fromisoformat(*items),
    "timedelta": lambda items: datetime.timedelta(*items),
}


class Encoder:
    """An encoder of values as JSON.

    Args:
        put: Stores an array outside the JSON, and returns the name of its entry.
    """

    def __init__(self, put: Callable[[np.ndarray], str]) -> None:
        self._put = put

    def encode(self, value: Any, levels: int = MOST_LEVELS) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            array = np.asarray(value)
            is_small = array.nbytes <= _MOST_INLINE_BYTES and not array.dtype.hasobject and not array.dtype.names
            stored = _inline(array) if is_small else self.array(array, levels)
            return {**stored, "scalar": isinstance(value, np.generic)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, bytes):
            return {"$": "bytes", "base64": base64.b64encode(value).decode()}
        if isinstance(value, datetime.timedelta):
            return {"$": "timedelta", "items": [value.days, value.seconds, value.microseconds]}
        if isinstance(value, (datetime.datetime, pathlib.Path)):
            return {"$": "path" if isinstance(value, pathlib.Path) else "datetime", "items": [str(value)]}
        if isinstance(value, (Mapping, list, tuple, set, collections.deque)):
            return self._container(value, levels - 1)
        if _is_tensor(value):
            return {"$": "tensor", "items": [self.encode(value.numpy(), levels)]}
        raise CheckpointError(
            f"A checkpoint can't hold a {type(value).__name__}, as it uses no pickle. Have get_state() return "
            "numbers, text, arrays, and lists, tuples and dicts of them."
        )

    def array(self, array: np.ndarray, levels: int = MOST_LEVELS) -> dict[str, Any]:
        """Store an array in an entry of its own, unless it holds objects such as strings."""
        if array.dtype.hasobject:
            return {"$": "objects", "shape": array.shape, "items": self.encode(list(array.flat), levels)}
        plain, view = _in_numpys_dtypes(array)
        return {"$": "array", "entry": self._put(plain), **view}

    def _container(self, value: Any, levels: int) -> Any:
        if levels < 0:
            raise CheckpointError(
                "A checkpoint can't hold a container that holds itself, or is nested this deep. "
                "Have get_state() return something flatter."
            )
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and key != "$" for key in value):
                return {key: self.encode(item, levels) for key, item in value.items()}
            pairs = [[self.encode(key, levels), self.encode(item, levels)] for key, item in value.items()]
            return {"$": "dict", "items": pairs}
        items = self._items(value, levels)
        if isinstance(value, collections.deque):
            return {"$": "deque", "items": items, "maxlen": value.maxlen}
        if hasattr(value, "_fields"):
            return {"$": "tuple", "items": items, "name": type(value).__name__, "fields": value._fields}
        return items if isinstance(value, list) else {"$": "set" if isinstance(value, set) else "tuple", "items": items}

    def _items(self, items: Any, levels: int) -> Any:
        """Encode a container's items. Lists of numbers, such as History's, are encoded without a call for each."""
        kinds = set(map(type, items))
        if kinds <= _PLAIN:
            return list(items)
        if len(kinds) == 1 and kinds <= _NUMPY_NUMBERS:
            return {**_inline(np.array(list(items), kinds.pop())), "$": "scalars"}
        return [self.encode(item, levels) for item in items]


def decode(value: Any, get: Callable[[str], np.ndarray]) -> Any:
    """Undo `Encoder.encode`. `get` reads the array of an entry."""
    if isinstance(value, list):
        return value if set(map(type, value)) <= _PLAIN else [decode(item, get) for item in value]
    if not isinstance(value, dict):
        return value
    if (kind := value.get("$")) is None:
        return {key: decode(item, get) for key, item in value.items()}
    if kind == "bytes":
        return base64.b64decode(value["base64"])
    if kind in ("array", "inline", "scalars"):
        array = get(value["entry"]) if kind == "array" else _from_inline(value)
        array = array.view(foreign_dtype(value["view"], array.dtype)) if "view" in value else array
        return list(array.flat) if kind == "scalars" else array[()] if value.get("scalar") else array
    items = decode(value["items"], get)
    if not isinstance(items, list):
        raise TypeError(f"a {kind!r:.40} has no list of items")
    if kind == "objects":
        return np.fromiter(items, object, len(items)).reshape(value["shape"])
    if kind == "deque":
        return collections.deque(items, value["maxlen"])
    if "fields" in value:
        return _named_tuple(value["name"], tuple(value["fields"]))(*items)
    return _MADE_OF_ITEMS[kind](items)


@functools.lru_cache(maxsize=64)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _as_tensor(value: Any) -> Any:
    """Return a tensor, if TensorFlow is loaded; `safetrain inspect` has no use for one."""
    return sys.modules["tensorflow"].constant(value) if "tensorflow" in sys.modules else value


def foreign_dtype(name: str, stored_as: np.dtype) -> np.dtype:
    """Return a dtype that NumPy lacks, such as bfloat16."""
    import ml_dtypes  # which Keras and TensorFlow both require

    dtype = np.dtype(getattr(ml_dtypes, name))
    if dtype.hasobject or dtype.itemsize != stored_as.itemsize:
        raise TypeError(f"{stored_as} can't stand for {name}")
    return dtype


def _in_numpys_dtypes(array: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    if array.dtype.type.__module__ == "numpy":
        return array, {}
    return array.view(f"u{array.itemsize}"), {"view": array.dtype.name}


def _inline(array: np.ndarray) -> dict[str, Any]:
    plain, view = _in_numpys_dtypes(array)
    content = base64.b64encode(plain.tobytes()).decode()
    return {"$": "inline", "dtype": plain.dtype.str, "shape": plain.shape, "base64": content, **view}


def _from_inline(value: dict[str, Any]) -> np.ndarray:
    """Decode an array that is stored in the JSON. It allocates only its bytes, whatever shape the file states."""
    return np.frombuffer(bytearray(base64.b64decode(value["base64"])), str(value["dtype"])).reshape(value["shape"])


def _is_tensor(value: Any) -> bool:
    """Tell whether a value is a tensor or a variable, without importing TensorFlow."""
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return not packages.isdisjoint(("tensorflow", "keras")) and hasattr(value, "numpy")
