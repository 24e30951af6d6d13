"""Strings that can go to a request's encoder as they are, with no Python code run for each."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._dtypes import Array
from .._errors import RowError
from .._native_module import native
from . import _arrow, _foreign
from ._tensors import first_leaf

_OFFSETS = {"string": "i4", "binary": "i4", "large_string": "i8", "large_binary": "i8"}


def as_text(value: Any) -> ArrayLike | None:
    """The native Text, or an array of `str` or `bytes`. None leaves it to the usual conversion."""
    if type(value) is np.ndarray:
        cells = value.astype(object) if value.dtype.kind in "SUT" else value
    elif isinstance(value, list | tuple):
        if not isinstance(first_leaf(value), str | bytes):
            return None
        try:
            cells = np.array(value, object)
        except ValueError:
            return None
    elif (column := _foreign.as_arrow_column(value)) is not None:
        return _from_arrow(column)
    elif _foreign.is_pandas_column(value):
        cells = np.asarray(value)
    else:
        return None
    return _from_objects(cells) if cells.dtype.hasobject and cells.size else None


def _from_objects(cells: Array) -> ArrayLike | None:
    if native is not None:
        return native.pack_text(cells)
    return cells if {str, bytes}.issuperset(map(type, cells.ravel().tolist())) else None


def _from_arrow(column: Any) -> ArrayLike | None:
    arrow = sys.modules["pyarrow"]
    element = column.type
    while _arrow.is_list(element):
        element = element.value_type
    if native is None or str(element) not in {*_OFFSETS, "string_view", "binary_view"}:
        return None
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    shape = [len(column)]
    while _arrow.is_list(column.type) and not column.null_count:
        try:
            length, column = _arrow.even_lists(column)
        except RowError:
            return None
        shape.append(length)
    if column.null_count or not len(column):
        return None
    try:
        column = column if str(column.type) in _OFFSETS else column.cast(arrow.large_binary())
    except arrow.ArrowNotImplementedError:
        return None
    _, offsets, text = column.buffers()
    dtype = np.dtype(_OFFSETS[str(column.type)])
    return native.view_text(
        np.frombuffer(offsets, dtype, len(column) + 1, column.offset * dtype.itemsize),
        np.frombuffer(text or b"", np.uint8),
        shape,
    )
