"""The dtype in which the user's values reach TensorFlow."""

from typing import Any

import numpy as np

from safetrain._private import editions
from safetrain.data.storage import RAGGED_ADVICE


def floatx() -> np.dtype[Any]:
    return np.dtype(editions.floatx())


def batch_dtype(array: np.ndarray, name: str, cast: bool) -> np.dtype[Any]:
    """Return the dtype in which an array's rows reach TensorFlow; for text, that is `object`."""
    dtype = array.dtype
    if dtype.kind in "SUT" or (dtype.kind == "O" and all(isinstance(item, (str, bytes)) for item in array.flat)):
        return np.dtype(object)
    if dtype.kind == "f" or dtype.name == "bfloat16":
        return floatx() if cast else dtype.newbyteorder("=")
    if dtype.kind in "biuc":
        return dtype.newbyteorder("=")
    if dtype.kind == "O" and len({len(item) for item in array.flat if isinstance(item, (list, np.ndarray))}) > 1:
        raise ValueError(f"`{name}` holds sequences of different lengths. {RAGGED_ADVICE}")
    raise ValueError(
        f"`{name}` has the dtype {dtype}, and a tensor holds only numbers or only text. Convert it with "
        '.astype("float32"), or with np.stack if each row is an array.'
    )
