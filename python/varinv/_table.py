"""Reads tables from files, and converts data frames and mappings to the library's `vi_contents`."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._library import (
    NO_ARRAY,
    Array,
    InputError,
    ResultWarning,
    call,
    decode_c_string,
    ffi,
    lend,
    lib,
    numbers,
    to_c_strings,
)

CONTENTS_POINTER = ffi.typeof("vi_contents *")
INDEX_COLUMN_NAMES = ("", "Unnamed: 0", "...1")
MAX_LISTED_NAMES = 16
MISSING_OBJECTS = ("None", "nan", "<NA>", "NaT")


class Table(np.ndarray[Any, Any]):
    """An array whose last axis has names: `table["Freq"]` is a column. A text column is NaN in the array itself."""

    names: tuple[str, ...] = ()
    texts: dict[int, Array] = {}

    @classmethod
    def of(cls, values: Array, names: tuple[str, ...], texts: dict[int, Array] | None = None) -> "Table":
        """Stored pickles refer to this constructor by name."""
        table = values.view(cls)
        table.names, table.texts = names, texts or {}
        return table

    def keys(self) -> tuple[str, ...]:
        return self.names

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return np.asarray(self)[key]
        if self.names.count(key) != 1:
            listed = ", ".join(self.names[:MAX_LISTED_NAMES]) + (", ..." if len(self.names) > MAX_LISTED_NAMES else "")
            raise KeyError(f"{self.names.count(key)} columns are named {key!r}; the columns are {listed}")
        column = self.names.index(key)
        return self.texts[column] if column in self.texts else np.asarray(self)[..., column][()]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce__(self) -> Any:
        return Table.of, (np.asarray(self), self.names, self.texts)


def wrap_c_array(array: Any, owner: Any) -> Array:
    """Returns a view of a `vi_array`, which keeps the `owner` of its memory alive."""
    shape, strides = (array.rows, array.cols), (8 * array.row_stride, 8 * array.col_stride)
    if not all(shape):
        return np.empty(shape)
    size = 8 + (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1]
    pointer = ffi.gc(ffi.cast("double *", array.values), lambda _: owner)
    return np.ndarray(shape, np.float64, ffi.buffer(pointer, size), strides=strides)


def read(name: str | os.PathLike[str], *, decimal: str = "auto") -> Array:
    """Reads any file that the command line does, such as "run.DTA:ZCURVE" or "data.mat:G".

    A table with a header or a text column is returned as a `Table`, and a sparse matrix as a dense array. Rows that
    are skipped, such as totals, raise a `ResultWarning`.
    """
    problem = ffi.gc(lib.vi_problem_create(), lib.vi_problem_free)
    if not problem:
        raise MemoryError
    contents, messages = ffi.new(CONTENTS_POINTER), ffi.new("char ***")
    call(lib.vi_set, problem, b"decimal", decimal.encode())
    call(lib.vi_read_contents_with_warnings, problem, os.fsencode(name), contents, messages)
    index = 0
    while messages[0][index]:
        warnings.warn(f"{os.fspath(name)}: {decode_c_string(messages[0][index])}", ResultWarning, stacklevel=2)
        index += 1
    values = wrap_c_array(contents.values, problem)
    if contents.imaginary.values:
        values = values.astype(complex)
        values.imag = wrap_c_array(contents.imaginary, problem)
    row_count, column_count = values.shape
    texts = {
        j: np.array([decode_c_string(text) for text in contents.texts[j][0:row_count]])
        for j in range(column_count if contents.texts else 0)
        if contents.texts[j]
    }
    if not contents.names and not texts:
        return values.reshape(tuple(contents.shape[0 : contents.axes]))
    names = tuple(decode_c_string(contents.names[j]) if contents.names else f"c{j + 1}" for j in range(column_count))
    return Table.of(values, names, texts)


def format_cells(cells: Any, is_missing: Any) -> Array:
    """Returns an array of strings, with "" for each missing cell."""
    return np.array(["" if missing else str(cell) for cell, missing in zip(cells, is_missing, strict=True)], str)


def convert_array_column(column: Array) -> Array:
    """Returns floats, with NaN where masked, or else strings. A column of any type converts, as it may be unused."""
    if column.dtype.kind in "biufc":
        return numbers(column, "a column", True)
    cells, is_masked = np.ma.getdata(column), np.ma.getmaskarray(column)
    if column.dtype.kind == "S":
        return format_cells(np.strings.decode(cells, "utf-8", "backslashreplace"), is_masked)
    is_missing = is_masked | [not isinstance(cell, str) and str(cell) in MISSING_OBJECTS for cell in cells]
    if column.dtype.kind == "O" and not any(isinstance(cell, str) for cell in cells):
        for dtype in (float, complex):
            try:
                return np.where(is_missing, np.nan, cells).astype(dtype)
            except (TypeError, ValueError):
                continue
    return format_cells(cells, is_missing)


def convert_frame_columns(data: Any) -> dict[Any, Array] | None:
    """Returns the columns of any data frame that narwhals supports, or None for another object."""
    import narwhals  # It takes longer to import than this package.

    try:
        frame = narwhals.from_native(data, pass_through=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError(f"the data frame's columns need distinct names: {error}") from None
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        return None
    columns = {}
    for series in frame.iter_columns():
        if series.dtype.is_numeric() or series.dtype == narwhals.Boolean:
            columns[series.name] = series.cast(narwhals.Float64).to_numpy()
        elif series.dtype in (narwhals.Object, narwhals.Unknown):
            columns[series.name] = convert_array_column(series.to_numpy())
        else:
            columns[series.name] = format_cells(series.to_list(), series.is_null().to_list())
    return columns


def convert_columns(data: Any) -> dict[Any, Array] | None:
    """Returns the columns of a mapping, a structured array or a data frame, or None for another object."""
    if isinstance(data, (list, tuple)) or (isinstance(data, np.ndarray) and data.dtype.names is None):
        return None
    if not isinstance(data, (Mapping, np.ndarray)):
        return convert_frame_columns(data)
    columns = {name: np.asanyarray(data[name]) for name in (data if isinstance(data, Mapping) else data.dtype.names)}
    shapes = {column.shape for column in columns.values()}
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        raise InputError(f"the data must be columns of one length, but their shapes are {sorted(shapes)}")
    return {name: convert_array_column(column) for name, column in columns.items()}


def convert_to_table(data: Any) -> Array:
    """Returns a `Table` for data with named columns, and an array of numbers for any other."""
    if isinstance(data, Table):
        return data
    columns = convert_columns(data)
    if columns is None:
        return numbers(data, "the data", True)
    if not columns:
        raise InputError("the data must be columns of one length, but there are no columns")
    texts = {j: column for j, column in enumerate(columns.values()) if column.dtype.kind == "U"}
    values = [np.full(len(column), np.nan) if j in texts else column for j, column in enumerate(columns.values())]
    return Table.of(np.column_stack(values), tuple(map(str, columns)), texts)


def drop_index_column(matrix: Any) -> Any:
    """Removes the unnamed row index of R or pandas from a matrix that has named columns."""
    if not isinstance(matrix, Table) and not hasattr(matrix, "columns"):
        return matrix
    table = convert_to_table(matrix)
    if not isinstance(table, Table) or table.ndim != 2 or len(table.names) < 2:
        return matrix
    has_index = table.names[0] in INDEX_COLUMN_NAMES and table.names[1]
    return table[:, 1:] if has_index else table[:]


def make_contents(table: Array, references: list[Any]) -> Any:
    """Returns the `vi_contents` for a result of `convert_to_table`. It is valid while `references` is alive."""
    values, imaginary, names, texts = table, NO_ARRAY, ffi.NULL, ffi.NULL
    if isinstance(table, Table):
        values = numbers(np.asarray(table), "the data", True)
        if table.names:
            names = to_c_strings(table.names, references)
        if table.texts:
            texts = ffi.new("char **[]", table.shape[1])
            for column, cells in table.texts.items():
                texts[column] = to_c_strings(cells, references)
    if values.dtype.kind == "c":
        values, imaginary = values.real.copy(), lend(values.imag.copy(), "the data")
    real = lend(values, "the data")
    references += (real, imaginary, texts)
    return ffi.new(CONTENTS_POINTER, (real, imaginary, names, texts))
