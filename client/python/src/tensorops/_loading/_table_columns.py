"""Turns the columns of a frame into a table's arrays: no nulls, padded lists and fixed dtypes."""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import STRING, Array, DType
from .._errors import RowError
from .._values import _arrow, _foreign
from .._values._tensors import as_tensor
from ._columns import Type, convert, quoted

_BATCH_ROWS = 1 << 16


class Wanted(NamedTuple):
    """What is known of a column before it is read. With a `fill`, lists are padded to `shape`."""

    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    fill: str | None = None


def fill_text(fill: object) -> str:
    if isinstance(fill, bytes):
        return fill.decode()
    return str(fill).lower() if isinstance(fill, bool | np.bool_) else str(fill)


def frame_columns(frame: Any, key: str) -> dict[str, Any]:
    """By name, as text. pandas's index is a column only if it is the key."""
    if _foreign.is_pandas_frame(frame) and key in frame.index.names and key not in frame.columns:
        frame = frame.reset_index(key)
    columns = _foreign.by_name(frame)
    if not isinstance(columns, Mapping):
        raise TypeError(f"the rows are {type(frame).__name__}, but need to be a frame or a dict")
    named = {str(name): column for name, column in columns.items()}
    if len(named) < len(columns):
        raise ValueError("the names of two columns are the same as text")
    if len(lengths := {len(column) for column in named.values()}) > 1:
        raise ValueError(f"the columns have {min(lengths)} to {max(lengths)} rows, not one number")
    return named


def frame_batches(frame: Any, key: str) -> Iterator[dict[str, Any]]:
    """At least one, unless `frame` is an empty stream of Arrow's batches."""
    if _foreign.is_arrow_stream(frame):
        for batch in frame:
            yield from frame_batches(batch, key)
        return
    columns = frame_columns(frame, key)
    for start in range(0, max([1, *map(len, columns.values())]), _BATCH_ROWS):
        rows = slice(start, start + _BATCH_ROWS)
        yield {name: getattr(column, "iloc", column)[rows] for name, column in columns.items()}


@contextmanager
def naming_column(name: str, first_row: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        location = f"row {first_row + error.row} (counting from 0) of the column {quoted(name)}"
        raise ValueError(f"{location} {error.fault}") from None
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"the column {quoted(name)}: {error}") from None


def as_column(column: Any, wanted: Wanted) -> Array:
    """A row for each of the column's. Raises RowError for one that does not fit."""
    if wanted.fill is not None and wanted.shape:
        return _padded(column, wanted.shape[0], wanted.fill, wanted.dtype)
    array = _elements(column, wanted.dtype)
    if wanted.shape is not None and array.shape[1:] != wanted.shape:
        if len(array) and array[0].size != np.prod(wanted.shape):
            raise RowError(0, f"has the shape {array.shape[1:]}, but the table has {wanted.shape}")
        array = array.reshape(len(array), *wanted.shape)
    return array


def _elements(column: Any, dtype: DType | None) -> Array:
    if (arrow := _foreign.as_arrow(column)) is not None:
        array = _arrow.to_numpy(arrow, wanted=dtype)
    else:
        is_pandas = _foreign.is_tabular(column)
        array = _foreign.to_numpy(column) if _foreign.is_array(column) else _objects(column)
        array = _foreign.stack_cells(array)
        if array.dtype == object:
            array = _typed(array)
        # pandas does not tell a missing float from NaN.
        if is_pandas and array.ndim == 1 and array.dtype.kind == "f" and np.isnan(array).any():
            raise RowError(int(np.isnan(array).argmax()), "is missing")
        array = as_tensor("its values", array)
    return array if dtype is None or not array.size else convert(array, dtype)


def _objects(items: Any) -> Array:
    return np.fromiter(items, object, len(items))


def _typed(cells: Array) -> Array:
    """Python's numbers as an array of them, with no digit lost. Strings stay as they are."""
    items = cells.ravel().tolist()
    kinds = set(map(type, items))
    if type(None) in kinds:
        row = next(i for i, item in enumerate(items) if item is None) // cells[:1].size
        raise RowError(row, "is null" if cells.ndim == 1 else "has a null element")
    texts = {kind for kind in kinds if issubclass(kind, str | bytes)}
    if texts and texts != kinds:
        is_text = [type(item) in texts for item in items]
        odd = is_text.index(not is_text[0])
        raise RowError(odd // cells[:1].size, f"has {items[odd]!r:.80} after {items[0]!r:.80}")
    if texts or not items:
        return cells
    if all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
        return np.array(items, np.uint64 if max(items) >= 2**63 else np.int64).reshape(cells.shape)
    return np.array(items).reshape(cells.shape)


def _padded(column: Any, width: int, fill: str, dtype: DType | None) -> Array:
    lengths, flat = _flatten(column)
    if (too_long := lengths > width).any():
        row = int(too_long.argmax())
        raise RowError(row, f"has {lengths[row]} elements, but is padded to {width}")
    try:
        elements = _elements(flat, dtype)
    except RowError as error:
        row = int(np.searchsorted(lengths.cumsum(), error.row, side="right"))
        raise RowError(row, f"has an element that {error.fault}") from None
    if elements.ndim != 1:
        raise ValueError("pad needs lists of numbers or strings, not lists of lists")
    if dtype is None:
        is_untyped = not elements.size and isinstance(flat, list)
        dtype = _fill_value(fill).dtype if is_untyped else elements.dtype
    try:
        value = _objects([fill.encode()]) if dtype == STRING else convert(_fill_value(fill), dtype)
    except RowError:
        raise ValueError(f"its fill, {quoted(fill)}, is not {Type(dtype)}") from None
    rows = value.repeat(len(lengths) * width).reshape(-1, width)
    rows[np.arange(width) < lengths[:, None]] = elements
    return rows


def _fill_value(text: str) -> Array:
    if text in ("true", "false"):
        return np.array([text == "true"])
    try:
        return np.array([int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)])
    except ValueError:
        return _objects([text.encode()])


def _flatten(column: Any) -> tuple[Array, Any]:
    """The length of each list, and a column of all their elements."""
    if (arrow := _foreign.as_arrow(column)) is not None:
        return _arrow.flatten(arrow)
    cells = list(column)
    for row, cell in enumerate(cells):
        if not isinstance(cell, list | tuple) and np.ndim(cell) != 1:
            is_null = cell is None or isinstance(cell, float)
            raise RowError(row, "is null" if is_null else f"is {cell!r:.80}, but needs a list")
    lengths = np.fromiter(map(len, cells), np.int64, len(cells))
    filled = [cell for cell in cells if len(cell)]
    if len({getattr(cell, "dtype", None) for cell in filled}) == 1 and hasattr(filled[0], "dtype"):
        return lengths, np.concatenate(filled)
    return lengths, list(itertools.chain.from_iterable(filled))
