"""Polars frames, Arrow tables and Hugging Face columns, converted some rows at a time. A missing number is NaN."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from safetrain.data.storage import Storage, comes_from, stacked

# Converting costs a call for each column, however few the rows.
_ROWS_WORTH_A_CALL, _BYTES_WORTH_A_CALL = 2048, 1 << 20
_FIRST_ROWS = 64


class _Columnar(Storage):
    """A table, which has the shape (rows, columns), or one column, whose values may be lists of one length."""

    def _describe(self, rows: int, columns: Iterable[tuple[str, np.ndarray, bool]]) -> None:
        """Set the shape, the dtype and the chunk size.

        Args:
            columns: For each column, its name, its first values that aren't missing, and whether any value is missing.
        """
        dtypes, text = [], []
        for name, values, has_gaps in columns:
            is_text = values.dtype.kind in "OSU" and all(isinstance(each, (str, bytes)) for each in values.flat)
            if is_text and has_gaps:
                raise ValueError(
                    f"`{name}` has missing values, and a tensor of text can't hold one. Fill or drop them."
                )
            if not is_text and values.dtype.kind not in "biufc":
                raise ValueError(f"`{name}` holds neither numbers nor text, and a tensor holds only those. Convert it.")
            text += [name] * is_text
            dtypes.append(np.dtype(object if is_text else np.float64 if has_gaps else values.dtype))
        if not dtypes:
            raise ValueError(f"`{self.name}` has no columns. Check the selection that made it.")
        if 0 < len(text) < len(dtypes):
            raise ValueError(
                f"`{self.name}` mixes numbers with the text of {', '.join(text)}, and one tensor can't hold both. "
                "Encode those columns, drop them, or pass a dict of columns."
            )
        first = self._checked(slice(0, min(rows, 1)))
        self.shape, self.sample = (rows, *first.shape[1:]), np.empty(0, np.result_type(*dtypes))
        self.chunk_rows = max(1, min(_ROWS_WORTH_A_CALL, len(dtypes) * _BYTES_WORTH_A_CALL // max(1, first.nbytes)))


class _Polars(_Columnar):
    """Columns of a Polars frame or series."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(name)
        self._data, is_table = data, hasattr(data, "columns")
        columns = {f"{name}[{each.name!r}]": each for each in data} if is_table else {name: data}
        firsts = {label: stacked(each.drop_nulls()[:_FIRST_ROWS], label) for label, each in columns.items()}
        _refuse_lists_in_table(firsts, is_table)
        self._describe(len(data), [(label, firsts[label], each.null_count() > 0) for label, each in columns.items()])
        self.reads_any_row = all(each.n_chunks() == 1 for each in columns.values())  # or a gather may join them

    def _read(self, rows: Any) -> Any:
        return self._data[rows].to_numpy()


class _Arrow(_Columnar):
    """Columns of an Arrow table or array."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(name)
        self._data, self._is_table = data, hasattr(data, "column_names")
        labels = [f"{name}[{label!r}]" for label in data.column_names] if self._is_table else [name]
        columns = dict(zip(labels, data.columns if self._is_table else [data], strict=True))
        firsts = {label: stacked(_from_arrow(_first_present(each)), label) for label, each in columns.items()}
        _refuse_lists_in_table(firsts, self._is_table)
        self._describe(len(data), [(label, firsts[label], each.null_count > 0) for label, each in columns.items()])
        self.reads_any_row = all(getattr(each, "num_chunks", 1) == 1 for each in columns.values())  # `take` joins them

    def _read(self, rows: Any) -> Any:
        some = self._data[rows] if isinstance(rows, slice) else self._data.take(rows)
        return np.stack([_from_arrow(each) for each in some.columns], axis=1) if self._is_table else _from_arrow(some)


class _HuggingFace(_Columnar):
    """A column of a `datasets.Dataset`. Plain values are read as Arrow, which is quick and keeps their dtype."""

    def __init__(self, column: Any, name: str) -> None:
        super().__init__(name)
        self._column, self._as_arrow, has_gaps = column, None, False
        dataset = column.source
        if hasattr(dataset, "with_format") and dataset.format["type"] != "custom":
            alone = dataset.select_columns([column.column_name])
            stored = alone.data.column(column.column_name)
            if dataset.format["type"] is None and _is_plain(stored.type):
                self._as_arrow = alone.with_format("arrow")
            elif dataset.format["type"] is None:
                self._column = alone.with_format("numpy")[column.column_name]
            # A selection of rows shares the table of all, so missing text is left to show when it is read.
            has_gaps = stored.null_count > 0 and len(stored) == len(dataset)
        first = self._checked(slice(0, _FIRST_ROWS))
        present = np.array([each for each in first if each is not None]) if first.dtype.kind == "O" else first
        self._describe(len(column), [(name, present, has_gaps)])

    def _read(self, rows: Any) -> Any:
        return self._column[rows] if self._as_arrow is None else _from_arrow(self._as_arrow[rows].column(0))


def is_columnar(value: Any) -> bool:
    if comes_from(value, "datasets"):
        return hasattr(value, "column_name") and hasattr(value, "__len__")
    return comes_from(value, "polars", "pyarrow") and all(hasattr(type(value), n) for n in ("__array__", "__len__"))


def storage_of(value: Any, name: str) -> Storage:
    kind = _Polars if comes_from(value, "polars") else _Arrow if comes_from(value, "pyarrow") else _HuggingFace
    return kind(value, name)


def _refuse_lists_in_table(firsts: dict[str, np.ndarray], is_table: bool) -> None:
    if is_table and (nested := [label for label, values in firsts.items() if values.ndim > 1]):
        raise ValueError(
            f"`{nested[0]}` holds lists, and a table is one number for each row and column. "
            "Pass that column alone, or a dict of columns."
        )


def _first_present(column: Any) -> Any:
    pieces = (column[start : start + (1 << 16)].drop_null() for start in range(0, len(column), 1 << 16))
    return next(filter(len, pieces), column[:0])[:_FIRST_ROWS] if column.null_count else column[:_FIRST_ROWS]


def _is_plain(kind: Any) -> bool:
    """Tell whether an Arrow type holds no struct. A struct is a file to decode, such as an image."""
    kind = getattr(kind, "storage_type", kind)
    return _is_plain(kind.value_type) if hasattr(kind, "value_field") else not kind.num_fields


def _from_arrow(column: Any) -> np.ndarray:
    """Convert an Arrow column to NumPy. Lists of one length become an axis; others stay objects, and are refused."""
    if hasattr(column, "chunks"):
        column = column.combine_chunks()
    if hasattr(column.type, "storage_type"):
        shape = getattr(column.type, "shape", None) if hasattr(column.storage.type, "list_size") else None
        values = _from_arrow(column.storage)
        return values.reshape(len(values), *shape) if shape and None not in shape else values
    if hasattr(column, "dictionary_decode"):
        column = column.dictionary_decode()
    if hasattr(column.type, "value_field") and len(column) and not column.null_count:
        lengths = np.asarray(column.value_lengths())
        if (lengths == lengths[0]).all():
            values = _from_arrow(column.flatten())
            return values.reshape(len(column), lengths[0], *values.shape[1:])
    return column.to_numpy(zero_copy_only=False)
