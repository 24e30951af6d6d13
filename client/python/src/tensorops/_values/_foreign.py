"""NumPy arrays from the frames and tensors of pandas, PyTorch, TensorFlow and any Arrow producer.

The libraries' own conversions would turn a column of ids with a null into floats, drop a string's
trailing NULs, and know neither bfloat16 nor columns of vectors. Only pyarrow is ever imported here,
to read Arrow's C interface; a caller that holds another library's object has imported that library.
"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._dtypes import BFLOAT16, Array
from .._errors import RowError
from . import _arrow

_JAGGED_MODULE = "torchrec.sparse.jagged_tensor"


def _is(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def _exports_arrow(value: Any) -> bool:
    # On the type, because a frame may answer any attribute with a column.
    return hasattr(type(value), "__arrow_c_stream__") or hasattr(type(value), "__arrow_c_array__")


def is_pandas_column(value: Any) -> bool:
    return _is(value, "pandas", "Series", "Index") or _is(
        value, "pandas.api.extensions", "ExtensionArray"
    )


def is_pandas_frame(value: Any) -> bool:
    return _is(value, "pandas", "DataFrame")


def is_arrow_stream(value: Any) -> bool:
    return _is(value, "pyarrow", "RecordBatchReader")


def as_arrow(column: Any) -> Any:
    """The column as pyarrow's, if it is kept in Arrow's form, and otherwise None."""
    if is_pandas_column(column):
        is_arrow = _is(column.dtype, "pandas", "ArrowDtype")
        return getattr(column, "array", column).__arrow_array__() if is_arrow else None
    # polars gives Arrow the addresses of Python objects, which would pass for strings.
    if not _exports_arrow(column) or (_is(column, "polars", "Series") and column.dtype.is_object()):
        return None
    return _import_arrow(column)


def as_arrow_column(value: Any) -> Any:
    """As as_arrow, but never for a frame, and for pandas's strings too if Arrow holds them."""
    if is_pandas_column(value) and getattr(value.dtype, "storage", None) == "pyarrow":
        return getattr(value, "array", value).__arrow_array__()
    is_column = _is(value, "pyarrow", "Array", "ChunkedArray") or _is(value, "polars", "Series")
    return as_arrow(value) if is_column and "pyarrow" in sys.modules else None


def is_array(value: Any) -> bool:
    """Whether `to_numpy` takes it."""
    return hasattr(value, "__array__") or _exports_arrow(value)


def is_tabular(value: Any) -> bool:
    """Whether it is a frame or a column, whose dtype is seldom its owner's choice."""
    return type(value) is not np.ndarray and (
        _exports_arrow(value) or _is(value, "pandas", "DataFrame") or is_pandas_column(value)
    )


class FrameColumns(dict[str, Any]):
    """A frame's columns by name. Unlike the entries of a dict, some may be meant for no input."""


def by_name(inputs: Any) -> Mapping[str, Any]:
    """A frame's columns, or else `inputs` itself."""
    if isinstance(inputs, Mapping) or not is_tabular(inputs):
        return inputs  # type: ignore[no-any-return]
    if (columns := _frame_columns(inputs)) is None:
        raise TypeError(f"a {type(inputs).__name__} is one column, but a frame or a dict is needed")
    named = FrameColumns(columns)
    if len(named) < len(columns):
        repeated = Counter(name for name, _ in columns).most_common(1)[0][0]
        raise ValueError(f"several columns are named {repeated!r}")
    return named


def is_keyed_jagged(value: Any) -> bool:
    return _is(value, _JAGGED_MODULE, "KeyedJaggedTensor")


def expand_keyed_jagged(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replaces each KeyedJaggedTensor with NAME.KEY.values, .lengths and any .weights."""
    if _JAGGED_MODULE not in sys.modules or not any(map(is_keyed_jagged, inputs.values())):
        return inputs
    expanded: dict[str, Any] = {}
    for name, value in inputs.items():
        parts = _jagged_parts(name, value) if is_keyed_jagged(value) else {name: value}
        if repeated := parts.keys() & expanded.keys():
            raise ValueError(f"the input {min(repeated)!r} is given twice")
        expanded |= parts
    return expanded


def _jagged_parts(name: str, jagged: Any) -> dict[str, Array]:
    keys = jagged.keys()
    if jagged.variable_stride_per_key() or len(set(keys)) != len(keys) or not keys:
        raise ValueError(f"{name!r} needs distinct keys, each with one bag for every row")
    lengths = to_numpy(jagged.lengths()).reshape(len(keys), -1)
    items = {"values": to_numpy(jagged.values())}
    if jagged.weights_or_none() is not None:
        items["weights"] = to_numpy(jagged.weights())
    ends = lengths.sum(axis=1).cumsum().tolist()
    parts = {}
    for key, sizes, start, end in zip(keys, lengths, [0, *ends], ends, strict=False):
        parts[f"{name}.{key}.lengths"] = sizes
        parts |= {f"{name}.{key}.{field}": array[start:end] for field, array in items.items()}
    return parts


def _frame_columns(value: Any) -> list[tuple[Any, Any]] | None:
    """The names and columns of something tabular, or None if it is one column."""
    if _is(value, "pandas", "DataFrame"):
        return list(value.items())
    # One column of a type that Arrow lacks would otherwise fail the whole frame, even if unused.
    if _is(value, "polars", "DataFrame"):
        return [(column.name, column) for column in value.get_columns()]
    return None if is_pandas_column(value) else _struct_fields(_import_arrow(value))


def _import_arrow(value: Any) -> Any:
    """A pyarrow column. A frame comes as a column of structs."""
    try:
        import pyarrow
    except ImportError as error:
        library = type(value).__module__.partition(".")[0]
        raise ImportError(f"{library}'s data is read by pyarrow: pip install pyarrow") from error
    if isinstance(value, pyarrow.Array | pyarrow.ChunkedArray):
        return value
    if hasattr(value, "__arrow_c_stream__"):
        return pyarrow.chunked_array(value)
    return pyarrow.array(value)


def _struct_fields(column: Any) -> list[tuple[Any, Any]] | None:
    if not sys.modules["pyarrow"].types.is_struct(column.type):
        return None
    return list(zip((field.name for field in column.type), column.flatten(), strict=True))


def to_numpy(value: Any) -> Array:
    """`value`, of which `is_array` holds, as an array that shares its memory where possible."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if _is(value, "torch", "Tensor"):
        if value.dtype == (torch := sys.modules["torch"]).bfloat16:
            return np.asarray(value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16))
        return np.asarray(value.numpy(force=True))
    if _is(value, "tensorflow", "Tensor") and hasattr(value, "numpy"):
        # A scalar string would lose its trailing NULs.
        return np.asarray(value.numpy(), object if value.dtype.name == "string" else None)
    if is_pandas_column(value):
        return _from_pandas(value)
    if _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame"):
        return _from_table(columns) if (columns := _frame_columns(value)) else np.asarray(value)
    if (column := as_arrow(value)) is None:
        return np.asarray(value)
    # A struct in one of pyarrow's own columns is a cell, such as Spark's vector.
    if column is not value and (columns := _struct_fields(column)):
        return _from_table(columns)
    return _arrow.to_numpy(column, missing_as_nan=True)


def _from_pandas(column: Any) -> Array:
    if _is(column, "pandas", "MultiIndex"):
        return to_numpy(column.to_frame(index=False))
    if (arrow := as_arrow(column)) is not None:
        return to_numpy(arrow)
    # Among floats, pandas does not tell a missing one from NaN.
    if column.dtype.kind not in "fc" and (missing := np.asarray(column.isna())).any():
        row = int(missing.argmax())
        cell = np.asarray(column, object)[row]
        if column.dtype != object or not isinstance(cell, float) or not _holds_numbers(column):
            raise RowError(row, "is missing")
    return np.asarray(column)


def _holds_numbers(column: Any) -> bool:
    return bool(sys.modules["pandas"].api.types.infer_dtype(column) == "floating")


def _from_table(columns: Sequence[tuple[Any, Any]]) -> Array:
    arrays = []
    for name, column in columns:
        try:
            arrays.append(stack_cells(to_numpy(column)))
        except ValueError as error:
            raise ValueError(f"in the column {name!r}, {error}") from None
    return join_columns(arrays)


def join_columns(columns: Sequence[Array]) -> Array:
    """Side by side, in a dtype that holds them all. A lone column of vectors keeps its shape."""
    if len(columns) == 1 and columns[0].ndim > 1:
        return columns[0]
    kinds = {column.dtype.kind for column in columns}
    dtype = object if "b" in kinds and len(kinds) > 1 else np.result_type(*columns)
    parts = [column.reshape(len(column), int(np.prod(column.shape[1:]))) for column in columns]
    table = np.concatenate(parts, axis=1, dtype=dtype)
    for part in parts if table.dtype.kind == "f" else ():
        if part.dtype.kind in "iu" and part.size and max(-int(part.min()), int(part.max())) > 2**53:
            raise ValueError("the columns differ in dtype, and floats would round their integers")
    return table


def stack_cells(array: Array) -> Array:
    """For a vector of objects that are rows, an array of those rows. Otherwise `array` itself."""
    if array.dtype != object or array.ndim != 1 or not len(array) or not _is_row(array[0]):
        return array
    rows = [
        to_numpy(cell) if hasattr(cell, "__array__") else np.array(cell, object) for cell in array
    ]
    first = rows[0]
    for number, row in enumerate(rows):
        if row.shape != first.shape:
            raise RowError(number, f"has the shape {row.shape}, not {first.shape}")
        if row.dtype != first.dtype and not row.dtype.kind == first.dtype.kind in "SU":
            raise RowError(number, f"is {row.dtype}, not {first.dtype}")
    return np.stack(rows)


def _is_row(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or len(getattr(cell, "shape", ())) > 0
