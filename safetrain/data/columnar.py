"""Polars frames, Arrow tables and Hugging Face columns, converted some rows at a time. A missing number is NaN."""

import decimal
import threading
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from safetrain.data import arrow
from safetrain.data.storage import Storage, comes_from, missing_text, stacked

# Converting costs a call for each column, however few the rows.
_ROWS_WORTH_A_CALL, _BYTES_WORTH_A_CALL = 2048, 1 << 20
_NUMBER_OBJECTS = (bool, int, float, decimal.Decimal, type(None))
_FIRST_ROWS, _ROWS_SEARCHED_AT_ONCE = 64, 1 << 16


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
                raise missing_text(name)
            if (
                values.dtype.hasobject
                and all(isinstance(each, _NUMBER_OBJECTS) for each in values.flat)
                and values.size
            ):
                values = values.astype(np.float64)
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
        self.chunk_rows = max(1, min(_ROWS_WORTH_A_CALL, len(dtypes) * _BYTES_WORTH_A_CALL // self.row_bytes))


class _Polars(_Columnar):
    """Columns of a Polars frame or series."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(name)
        self._data, is_table = data, hasattr(data, "columns")
        columns = {f"{name}[{each.name!r}]": each for each in data} if is_table else {name: data}
        firsts = {label: stacked(each.drop_nulls()[:_FIRST_ROWS], label) for label, each in columns.items()}
        _refuse_lists_in_table(firsts, is_table)
        if is_table and (together := self._checked(slice(0, _FIRST_ROWS))).dtype.kind in "biuf":
            firsts = dict.fromkeys(firsts, together)  # Polars finds them a common type, even for decimals and dates
        self._describe(len(data), [(label, firsts[label], _has_gaps(each)) for label, each in columns.items()])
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
        firsts = {label: stacked(arrow.first_present(each, _FIRST_ROWS), label) for label, each in columns.items()}
        _refuse_lists_in_table(firsts, self._is_table)
        self._describe(len(data), [(label, firsts[label], arrow.has_gaps(each)) for label, each in columns.items()])
        self.reads_any_row = all(map(arrow.takes_any_row, columns.values()))

    def _read(self, rows: Any) -> Any:
        some = self._data[rows] if isinstance(rows, slice) else self._data.take(rows)
        return np.stack(list(map(arrow.to_numpy, some.columns)), axis=1) if self._is_table else arrow.to_numpy(some)


class _HuggingFace(_Columnar):
    """A column of a `datasets.Dataset`. Plain values are read as Arrow, which is quick and keeps their dtype."""

    def __init__(self, column: Any, name: str) -> None:
        super().__init__(name)
        self._column, self._as_arrow = column, None
        dataset, (top, *inner) = _dataset_and_path(column)
        alone = dataset.select_columns([top])
        stored, has_gaps = alone.data.column(top), False
        if arrow.is_plain(stored.type):
            selected, step = alone.with_format("arrow"), _ROWS_SEARCHED_AT_ONCE
            pieces = (selected[start : start + step].column(0) for start in range(0, len(dataset), step))
            has_gaps = arrow.has_gaps(stored) and any(map(arrow.has_gaps, pieces))
            self._as_arrow = selected if dataset.format["type"] is None else None
        else:
            self.reads_any_row = True  # decoding a row costs far more than finding it
            if dataset.format["type"] is None and not inner:
                self._column = alone.with_format("numpy")[top]
        self._describe(len(column), [(name, _present(self._checked(slice(0, _FIRST_ROWS))), has_gaps)])

    def _read(self, rows: Any) -> Any:
        return self._column[rows] if self._as_arrow is None else arrow.to_numpy(self._as_arrow[rows].column(0))


class _Transformed(_Columnar):
    """A column of a `datasets.Dataset` that has a transform, which runs at each reading and may draw at random."""

    reads_any_row, is_fixed, is_read_by_batch = True, False, True

    def __init__(self, column: Any, name: str) -> None:
        super().__init__(name)
        dataset, self._path = _dataset_and_path(column)
        self._readings = _Readings.of(dataset)
        self._describe(len(column), [(name, _present(self._checked(slice(0, _FIRST_ROWS))), False)])

    def before_draws(self, rows: np.ndarray) -> list[np.ndarray]:
        stored = self._readings.dataset.select_columns(self._path[:1]).with_format("arrow")
        return [np.array(repr(stored[rows].to_pydict()))]

    def _read(self, rows: Any) -> Any:
        values = self._readings.batch(rows)[self._path[0]]
        for key in self._path[1:]:
            values = [each[key] for each in values]
        return values


class _Readings:
    """The one reader of a transformed data set. Its columns share each reading, so that an image keeps its mask."""

    _by_dataset: ClassVar["weakref.WeakValueDictionary[int, _Readings]"] = weakref.WeakValueDictionary()

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._lock = dataset, threading.Lock()
        self._latest: dict[int, tuple[Any, Any]] = {}

    @classmethod
    def of(cls, dataset: Any) -> "_Readings":
        return cls._by_dataset.setdefault(id(dataset), cls(dataset))

    def batch(self, rows: Any) -> Any:
        """Return all columns of these rows. Asked again with the very same object, it doesn't read again."""
        with self._lock:  # training and validation read on a thread each
            asked, batch = self._latest.pop(thread := threading.get_ident(), (None, None))
            batch = batch if asked is rows else self.dataset[rows]
            self._latest = {**dict(list(self._latest.items())[-2:]), thread: (rows, batch)}
            return batch


def is_columnar(value: Any) -> bool:
    if comes_from(value, "datasets"):
        return hasattr(value, "column_name") and hasattr(value, "__len__")
    return comes_from(value, "polars", "pyarrow") and all(hasattr(type(value), n) for n in ("__array__", "__len__"))


def storage_of(value: Any, name: str) -> Storage:
    if comes_from(value, "datasets"):
        return (_Transformed if _dataset_and_path(value)[0].format["type"] == "custom" else _HuggingFace)(value, name)
    return (_Polars if comes_from(value, "polars") else _Arrow)(value, name)


def _refuse_lists_in_table(firsts: dict[str, np.ndarray], is_table: bool) -> None:
    if is_table and (nested := [label for label, values in firsts.items() if values.ndim > 1]):
        raise ValueError(
            f"`{nested[0]}` holds lists, and a table is one number for each row and column. "
            "Pass that column alone, or a dict of columns."
        )


def _dataset_and_path(column: Any) -> tuple[Any, list[str]]:
    """Return a Hugging Face column's data set, and the keys that lead to it."""
    if not hasattr(column.source, "column_name"):
        return column.source, [column.column_name]
    dataset, path = _dataset_and_path(column.source)
    return dataset, [*path, column.column_name]


def _present(values: np.ndarray) -> np.ndarray:
    return np.array([each for each in values.flat if each is not None]) if values.dtype.kind == "O" else values


def _has_gaps(series: Any) -> bool:
    """Tell whether a value is missing, at any depth of a Polars series."""
    if series.null_count() or not series.dtype.is_nested():
        return series.null_count() > 0
    if hasattr(series.dtype, "fields"):
        return any(map(_has_gaps, series.struct.unnest()))
    step = _ROWS_WORTH_A_CALL
    return any(_has_gaps(series[start : start + step].explode()) for start in range(0, len(series), step))
