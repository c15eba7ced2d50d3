"""The checkpoint file: a zip of one JSON manifest and .npy arrays, which loads without pickle.

docs/long-jobs.md specifies the format.
"""

import base64
import collections
import errno
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np
import tensorflow as tf

from safetrain.errors import CheckpointError
from safetrain.state.variables import assign, describe, view

FORMAT = 1
_MANIFEST = "manifest.json"
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set}
_SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError)


class Damaged(Exception):
    """The file is cut short or fails its checksums."""


def write(file: IO[bytes], state: Mapping[str, Any], variables: Mapping[str, Sequence[Any]]) -> None:
    """Write plain values, and variables one at a time, so that there is never a second copy of them all."""
    with zipfile.ZipFile(file, "w") as archive:
        encoder = _Encoder(archive)
        stored = {
            group: [
                {"name": getattr(each, "path", each.name), "is": describe(each), "value": encoder.array(view(each))}
                for each in listed
            ]
            for group, listed in variables.items()
        }
        archive.writestr(_MANIFEST, json.dumps({"format": FORMAT, "state": encoder.encode(state), "variables": stored}))


def check_storable(value: Any) -> None:
    _Encoder(None).encode(value)


class Archive:
    """A checkpoint that has passed its checksums. Its variables stay on disk until each is loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                if manifest["format"] > FORMAT:
                    raise CheckpointError(
                        f"{path} has checkpoint format {manifest['format']}, and this safetrain reads up to {FORMAT}. "
                        "Upgrade safetrain, or use another directory."
                    )
                if entry := archive.testzip():
                    raise Damaged(f"{entry} fails its checksum")
                self.state: dict[str, Any] = _decode(manifest["state"], archive)
                self.variables: dict[str, list[dict[str, Any]]] = manifest["variables"]
                if _entries(self.variables) - set(archive.namelist()):
                    raise Damaged("an array is missing")
        except PermissionError as error:
            raise CheckpointError(f"{path} can't be read: {error.strerror}. Check who owns it.") from error
        except _SIGNS_OF_DAMAGE as error:
            # A damaged file is passed over and later removed, which a sound one mustn't be for a passing fault.
            for fault in (error, error.__context__):  # zipfile reports some failed reads as BadZipFile
                if isinstance(fault, OSError) and fault.errno not in (None, errno.EINVAL):  # EINVAL: a bad offset
                    raise CheckpointError(
                        f"{path} can't be read: {fault.strerror}. Run again, or remove it to use the one before."
                    ) from error
            raise Damaged(str(error)) from error

    def load(self, groups: Mapping[str, Sequence[Any]]) -> None:
        """Assign each group's stored values to these variables."""
        with zipfile.ZipFile(self.path) as archive:
            for group, variables in groups.items():
                for variable, stored in zip(variables, self.variables[group], strict=True):
                    assign(variable, _decode(stored["value"], archive))


class _Encoder:
    """An encoder of values as JSON. What JSON lacks becomes an object with a "$" key."""

    def __init__(self, archive: zipfile.ZipFile | None) -> None:
        self._archive, self._arrays = archive, 0

    def encode(self, value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            return {**self.array(np.asarray(value)), "scalar": isinstance(value, np.generic)}
        if isinstance(value, (tf.Tensor, tf.Variable, keras.Variable)):
            return self.encode(value.numpy())
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, bytes):
            return {"$": "bytes", "base64": base64.b64encode(value).decode()}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and key != "$" for key in value):
                return {key: self.encode(item) for key, item in value.items()}
            return {"$": "dict", "items": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if not isinstance(value, (list, tuple, set, collections.deque)):
            raise CheckpointError(
                f"A checkpoint can't hold a {type(value).__name__}, as it uses no pickle. Have get_state() return "
                "numbers, text, arrays, and lists, tuples and dicts of them."
            )
        items = [self.encode(item) for item in value]
        if isinstance(value, collections.deque):
            return {"$": "deque", "items": items, "maxlen": value.maxlen}
        return items if isinstance(value, list) else {"$": "set" if isinstance(value, set) else "tuple", "items": items}

    def array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.hasobject:
            return {"$": "objects", "shape": array.shape, "items": self.encode(list(array.flat))}
        entry, self._arrays = f"arrays/{self._arrays}.npy", self._arrays + 1
        foreign = array.dtype.type.__module__ != "numpy"  # such as bfloat16, which .npy has no name for
        if self._archive is not None:
            with self._archive.open(entry, "w", force_zip64=True) as file:
                np.lib.format.write_array(
                    file, array.view(f"u{array.itemsize}") if foreign else array, allow_pickle=False
                )
        return {"$": "array", "entry": entry, **({"view": array.dtype.name} if foreign else {})}


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    if (kind := value.get("$")) is None:
        return {key: _decode(item, archive) for key, item in value.items()}
    if kind == "bytes":
        return base64.b64decode(value["base64"])
    if kind == "array":
        with archive.open(value["entry"]) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        array = array.view(tf.as_dtype(value["view"]).as_numpy_dtype) if "view" in value else array
        return array[()] if value.get("scalar") else array
    items = _decode(value["items"], archive)
    if kind == "objects":
        return np.fromiter(items, object, len(items)).reshape(value["shape"])
    if kind == "deque":
        return collections.deque(items, value["maxlen"])
    return dict(items) if kind == "dict" else _SEQUENCES[kind](items)


def _entries(variables: dict[str, list[dict[str, Any]]]) -> set[str]:
    return {stored["value"]["entry"] for group in variables.values() for stored in group if "entry" in stored["value"]}
