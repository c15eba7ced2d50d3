"""Arrow columns as NumPy arrays, through their own methods: pyarrow is never imported."""

from typing import Any

import numpy as np

_PIECE_ROWS = 1 << 16


def to_numpy(column: Any) -> np.ndarray:
    """Convert a column. Lists of one length become an axis; others stay objects, and are refused."""
    if hasattr(column, "chunks"):
        column = column.combine_chunks()
    if hasattr(column.type, "storage_type") and _is_list(column.type.storage_type):
        return _tensors(column) if hasattr(column, "to_numpy_ndarray") else to_numpy(column.storage)
    if _is_encoded(column.type):
        return to_numpy(_decoded(column))
    if _is_list(column.type) and len(column) and not column.null_count:
        lengths = np.asarray(column.value_lengths())
        if (lengths == lengths[0]).all():
            values = to_numpy(column.flatten())
            return values.reshape(len(column), lengths[0], *values.shape[1:])
    return column.to_numpy(zero_copy_only=False)


def first_present(column: Any, count: int) -> np.ndarray:
    """Return some of a column's first values that aren't missing."""
    for piece in _pieces(column) if has_gaps(column) else ():
        plain = _decoded(piece) if _is_encoded(piece.type) else piece
        if (present := np.flatnonzero(np.asarray(plain.is_valid()))).size:
            return to_numpy(plain[int(present[0]) : int(present[0]) + 1])
    return to_numpy(column[:count])


def has_gaps(column: Any) -> bool:
    """Tell whether a value is missing, at any depth of a column's lists."""
    kind = getattr(column.type, "storage_type", column.type)
    if column.null_count or not (_is_list(kind) or _is_encoded(kind)):
        return column.null_count > 0
    pieces = (getattr(piece, "storage", piece) for piece in _pieces(column))
    return any(has_gaps(piece.flatten() if _is_list(kind) else _decoded(piece)) for piece in pieces)


def takes_any_row(column: Any) -> bool:
    """Tell whether `take` is quick on a column. It joins chunks, and has no kernel for some types."""
    try:
        return getattr(column, "num_chunks", 1) == 1 and column[:1].take(np.arange(min(1, len(column)))) is not None
    except NotImplementedError:
        return False


def is_plain(kind: Any) -> bool:
    """Tell whether a type holds no struct. A struct is a file to decode, such as an image."""
    kind = getattr(kind, "storage_type", kind)
    return is_plain(kind.value_type) if _is_list(kind) else not kind.num_fields


def _pieces(column: Any) -> Any:
    for chunk in getattr(column, "chunks", [column]):
        yield from (chunk[start : start + _PIECE_ROWS] for start in range(0, len(chunk), _PIECE_ROWS))


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _is_encoded(kind: Any) -> bool:
    return hasattr(kind, "index_type") or hasattr(kind, "run_end_type")


def _decoded(column: Any) -> Any:
    if hasattr(column, "dictionary_decode"):
        return column.dictionary_decode()
    rows = column.offset + np.arange(len(column))
    return column.values.take(np.searchsorted(np.asarray(column.run_ends), rows, "right"))


def _tensors(column: Any) -> np.ndarray:
    """Convert a column of tensors, which are stored flat, and perhaps transposed."""
    if column.type.permutation and len(column):
        if has_gaps(column):
            raise ValueError("its tensors are stored transposed, and have missing values")
        return column.to_numpy_ndarray()
    values = to_numpy(column.storage)
    return values.reshape(len(values), *column.type.shape) if values.ndim == 2 else values
