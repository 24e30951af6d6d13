"""Arrow's columns as NumPy arrays, with an axis more for each level of lists.

pyarrow must have been imported. The usual paths keep to the columns' buffers, because
pyarrow's own conversions import pandas and its compute module, which takes as long as a large load.
"""

import math
import sys
from typing import Any

import numpy as np

from .._dtypes import STRING, Array, DType
from .._errors import RowError

_DTYPES: dict[str, DType] = {
    "bool": np.dtype(bool),
    "halffloat": np.dtype(np.float16),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    **{f"{u}int{n}": np.dtype(f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)},
    **dict.fromkeys(["string", "large_string", "string_view"], STRING),
    **dict.fromkeys(["binary", "large_binary", "binary_view", "fixed_size_binary"], STRING),
}
# The fields of Spark ML's vector. Its `type` is 1 for a dense one.
_SPARK_VECTOR = ["type", "size", "indices", "values"]


def describe(type: Any) -> tuple[DType | None, tuple[int | None, ...]]:
    """The dtype of such a column, if a tensor can hold it, and the shape of a row where fixed."""
    arrow = sys.modules["pyarrow"]
    if isinstance(type, arrow.BaseExtensionType):
        dtype, shape = describe(type.storage_type)
        if isinstance(type, arrow.FixedShapeTensorType):
            in_order = list(type.permutation or ()) == sorted(type.permutation or ())
            return dtype if in_order else None, tuple(type.shape)
        return dtype, shape
    if arrow.types.is_dictionary(type):
        return describe(type.value_type)
    if is_list(type):
        dtype, shape = describe(type.value_type)
        return dtype, (getattr(type, "list_size", None), *shape)
    if _is_wrapper(type):
        return describe(type.field(type.num_fields - 1).type)
    # Warehouses keep ids as decimals without a fraction.
    if arrow.types.is_decimal(type):
        return np.dtype(np.float64 if type.scale > 0 else np.int64), ()
    return _DTYPES.get(str(type).partition("[")[0]), ()


def to_numpy(
    column: Any,
    *,
    missing_as_nan: bool = False,
    wanted: DType | None = None,
) -> Array:
    """Raises RowError for a null, or a row unlike the first. Text is `bytes`.

    NumPy has no decimals, so they take the `wanted` dtype if that is an integer or a string.
    """
    arrow = sys.modules["pyarrow"]
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    # A wide table has thousands of plain columns in each batch.
    if (dtype := _DTYPES.get(str(column.type))) and dtype.kind in "iuf" and not column.null_count:
        return _numbers(column, dtype)
    dtype, declared = describe(column.type)
    if dtype is None:
        if not len(column):
            return np.empty(0, object)
        raise TypeError(f"a tensor cannot hold {column.type}; it needs numbers, bools or strings")
    rows = len(column)
    lengths: list[int] = []
    while True:
        per_row = math.prod(lengths)
        if isinstance(column, arrow.ExtensionArray):
            column = column.storage
        elif arrow.types.is_dictionary(column.type):
            column = _decode_dictionary(column)
        elif column.null_count and not (missing_as_nan and arrow.types.is_floating(column.type)):
            fault = "has a null element" if lengths else "is null"
            raise RowError(_first(column.is_null()) // per_row, fault)
        elif _is_wrapper(column.type):
            if (
                column.type.num_fields > 1
                and (sparse := _numbers(column.field(0), "i1") != 1).any()
            ):
                raise RowError(int(sparse.argmax()) // per_row, "is a sparse vector")
            column = column.field(column.type.num_fields - 1)
        elif is_list(column.type):
            length, column = even_lists(column, per_row)
            lengths.append(length)
        else:
            shape = lengths if None in declared else declared
            if arrow.types.is_decimal(column.type):
                return _decimals(column, dtype, wanted, per_row).reshape(rows, *shape)
            return _elements(column, dtype).reshape(rows, *shape)


def flatten(column: Any) -> tuple[Array, Any]:
    """The length of each list, and a column of their elements. Raises RowError for a null list."""
    if isinstance(column, sys.modules["pyarrow"].ChunkedArray):
        column = column.combine_chunks()
    while not column.null_count and _is_wrapper(column.type) and column.type.num_fields == 1:
        column = column.field(0)
    if column.null_count:
        raise RowError(_first(column.is_null()), "is null")
    if not is_list(column.type):
        raise TypeError(f"it is {column.type}, but pad needs lists")
    return _numbers(column.value_lengths().cast("int64"), "i8"), column.flatten()


def is_list(type: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def _is_wrapper(type: Any) -> bool:
    """A struct that stands for its last field. BigQuery wraps a list, and each element, in one."""
    if not sys.modules["pyarrow"].types.is_struct(type):
        return False
    return type.num_fields == 1 or [field.name for field in type] == _SPARK_VECTOR


def _decode_dictionary(column: Any) -> Any:
    entries = column.dictionary
    # pyarrow cannot index into string views, which polars uses for its categories.
    if str(entries.type).endswith("_view"):
        arrow = sys.modules["pyarrow"]
        entries = arrow.array(entries.to_pylist(), arrow.large_binary())
    return entries.take(column.indices)


def even_lists(lists: Any, per_row: int = 1) -> tuple[int, Any]:
    """The length that the lists share, and their elements. Raises RowError for another length."""
    if (size := getattr(lists.type, "list_size", None)) is not None:
        return size, lists.values.slice(lists.offset * size, len(lists) * size)
    if not len(lists):
        return 0, lists.values.slice(0, 0)
    offsets = _numbers(lists.offsets, str(lists.offsets.type))
    lengths = np.diff(offsets)
    length = int(lengths[0])
    if lengths[odd := int((lengths != length).argmax())] != length:
        fault = f"has {lengths[odd]} elements, but the first row has {length}"
        raise RowError(odd // per_row, fault)
    return length, lists.values.slice(int(offsets[0]), len(lists) * length)


def _elements(column: Any, dtype: DType) -> Array:
    arrow = sys.modules["pyarrow"]
    if dtype == STRING:
        if "string" in (name := str(column.type)):
            column = column.view(arrow.type_for_alias(name.replace("string", "binary")))
        return np.fromiter(column.to_pylist(), object, len(column))
    if dtype.kind == "b" or column.null_count:
        return np.asarray(column.to_numpy(zero_copy_only=False))
    return _numbers(column, dtype)


def _decimals(column: Any, default: DType, wanted: DType | None, per_row: int) -> Array:
    arrow = sys.modules["pyarrow"]
    dtype = wanted if wanted is not None and wanted.kind in "iuO" else default
    if dtype == STRING:
        return np.array([f"{number:f}".encode() for number in column.to_pylist()], object)
    if dtype.kind == "f":
        # Arrow's direct cast is not correctly rounded: it gives 19.990000000000002 for 19.99.
        return _numbers(column.cast(arrow.string()).cast(arrow.float64()), dtype)
    try:
        return _numbers(column.cast(arrow.from_numpy_dtype(dtype)), dtype)
    except arrow.ArrowInvalid:
        limits, numbers = np.iinfo(dtype), column.to_pylist()
    if wanted is None and min(numbers) >= 0:
        return _decimals(column, default, np.dtype(np.uint64), per_row)
    fits = [number == int(number) and limits.min <= int(number) <= limits.max for number in numbers]
    index = fits.index(False)
    raise RowError(index // per_row, f"has {numbers[index]}, which {dtype} cannot hold exactly")


def _numbers(column: Any, dtype: DType | str) -> Array:
    if not len(column):
        return np.empty(0, dtype)
    start = column.offset * np.dtype(dtype).itemsize
    return np.frombuffer(column.buffers()[1], dtype, len(column), start)


def _first(flags: Any) -> int:
    return int(flags.to_numpy(zero_copy_only=False).argmax())
