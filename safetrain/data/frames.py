"""pandas frames and series as NumPy arrays, in a dtype that suits all their rows. A missing number is NaN."""

from typing import Any

import numpy as np

from safetrain.data.dtypes import batch_dtype, floatx

# A column that isn't a NumPy array is looked at in pieces, so that it is never copied whole.
_PIECE_ROWS = 1 << 16


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def common_dtype(table: Any, name: str, cast: bool) -> np.dtype[Any]:
    """Return the dtype that holds every value of a frame or a series. With `cast`, floats are Keras's `floatx`."""
    if table.ndim == 1:
        return _column_dtype(table, name, cast)
    if not len(table.columns):
        raise ValueError(f"`{name}` has no columns. Check the selection that made it.")
    dtypes = [_column_dtype(column, f"{name}[{label!r}]", cast) for label, column in table.items()]
    text = [str(label) for label, dtype in zip(table.columns, dtypes, strict=True) if dtype.kind == "O"]
    if 0 < len(text) < len(dtypes):
        raise ValueError(
            f"`{name}` mixes numbers with the text columns {text}, and one tensor can't hold both. "
            f"Encode them, drop them, or pass a dict of columns: dict({name})"
        )
    common = np.result_type(*dtypes)
    return floatx() if cast and common.kind != "c" and any(dtype.kind == "f" for dtype in dtypes) else common


def to_array(table: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Return a copy of a frame or a series, in the dtype that `common_dtype` found."""
    if table.ndim == 1:
        return np.array(_column_values(table, dtype), dtype)
    if all(isinstance(each, np.dtype) for each in table.dtypes):
        return np.array(table.to_numpy(dtype), order="C")
    array = np.empty(table.shape, dtype)
    for position, (_, column) in enumerate(table.items()):
        array[:, position] = _column_values(column, dtype)
    return array


def _column_values(column: Any, dtype: np.dtype[Any]) -> np.ndarray:
    if isinstance(column.dtype, np.dtype) or not (missing := column.isna().to_numpy()).any():
        return column.to_numpy()
    # What pandas makes of a missing value depends on its release and on the column's type.
    values = np.full(len(column), np.nan, dtype)
    values[~missing] = column.array[~missing].to_numpy()
    return values


def _column_dtype(column: Any, name: str, cast: bool) -> np.dtype[Any]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return batch_dtype(np.empty(0, column.dtype), name, cast)
    dtypes, first_missing = set(), None
    for start in range(0, len(column), _PIECE_ROWS):
        piece = column.array[start : start + _PIECE_ROWS]
        if (missing := np.asarray(piece.isna())).any():
            first_missing = start + int(missing.argmax()) if first_missing is None else first_missing
            piece = piece[~missing]
        if len(piece):
            dtypes.add(batch_dtype(np.asarray(piece), name, cast))
    dtype = np.result_type(*dtypes) if dtypes else floatx()
    if first_missing is None or (dtypes and dtype.kind in "fc"):
        return dtype
    if dtype.kind == "O" or (not dtypes and column.dtype.kind == "O"):
        raise ValueError(
            f"`{name}` has a missing value in row {first_missing:,}, and a tensor of text can't hold one. "
            'Fill such rows, as .fillna("") does, or drop them.'
        )
    return floatx() if cast else np.dtype(np.float64)
