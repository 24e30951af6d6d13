"""The types that a user names for a load, and exact conversions of columns to them."""

import re
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .._dtypes import STRING, Array, DType, wire_dtype
from .._errors import RowError
from .._types import TensorSpec
from .._values._tensors import cast_tensor, is_float

# A type may also be text, such as "float32[64]" or "string".
TypeLike: TypeAlias = TensorSpec | DTypeLike


class Type(NamedTuple):
    """A dtype, and perhaps a shape."""

    dtype: DType
    shape: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, type: TypeLike) -> "Type":
        if isinstance(type, TensorSpec):
            return cls(type.dtype, type.shape)
        if not isinstance(type, str):
            return cls(wire_dtype(type))
        parts = re.fullmatch(r"(\w+)(?:\[([\d, ]*)\])?", type.strip())
        name, shape = parts.groups() if parts else ("no type", None)
        try:
            dtype = STRING if name == "string" else wire_dtype(name)
        except TypeError:
            raise ValueError(
                f"{type!r} is no type; write one such as int64, string or float32[64]"
            ) from None
        return cls(dtype, None if shape is None else tuple(map(int, re.findall(r"\d+", shape))))

    def __str__(self) -> str:
        name = "string" if self.dtype == STRING else self.dtype.name
        return f"{name}[{','.join(map(str, self.shape))}]" if self.shape else name


def quoted(text: str) -> str:
    return f'"{text}"' if text.isprintable() and len(text) <= 80 else repr(text[:80])


def convert(array: Array, dtype: DType) -> Array:
    """Rounds floats to floats. Raises RowError for any other value that would change."""
    if array.dtype == dtype:
        return array
    try:
        return _convert(array, dtype)
    except (TypeError, ValueError, OverflowError):
        pass
    first, rows = 0, array.reshape(len(array), -1)
    cells = rows.ravel()
    while len(cells) > 1:
        middle = len(cells) // 2
        try:
            _convert(cells[:middle], dtype)
            first, cells = first + middle, cells[middle:]
        except (TypeError, ValueError, OverflowError):
            cells = cells[:middle]
    fault = f"has {_show(cells[0])}, which {Type(dtype)} cannot hold exactly"
    raise RowError(first // rows.shape[1], fault)


def _convert(array: Array, dtype: DType) -> Array:
    if dtype == STRING and array.dtype.kind in "iu":
        return array.astype(bytes).astype(object)
    if array.dtype == STRING and dtype.kind in "iu":
        numbers = np.array([int(text) for text in array.flat], dtype).reshape(array.shape)
        # "007" and "7" are different ids.
        if (_convert(numbers, STRING) != array).any():
            raise ValueError
        return numbers
    if array.dtype.kind == "f" and dtype.kind in "iu":
        # From this limit up, several integers round to the same float.
        limit = 2.0 ** (np.finfo(array.dtype).nmant + 1)
        if not ((np.abs(array) < limit) & (array == np.rint(array))).all():
            raise ValueError
        array = array.astype(np.int64)
    converted = cast_tensor("", array, dtype)
    if is_float(array.dtype) and np.isfinite(array[np.isinf(converted)]).any():
        raise ValueError
    return converted


def _show(cell: bytes | np.generic) -> str:
    if isinstance(cell, bytes):
        return quoted(cell[:400].decode(errors="backslashreplace"))
    return str(cell)
