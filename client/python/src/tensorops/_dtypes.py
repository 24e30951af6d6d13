"""The NumPy dtype of each DataType."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._contract import enum_number

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

# Objects that are `bytes`: NumPy's fixed-width strings drop trailing NULs.
STRING: DType = np.dtype(object)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

_NAMES: dict[DType, str] = {
    STRING: "DT_STRING",
    BFLOAT16: "DT_BFLOAT16",
    np.dtype("<f2"): "DT_HALF",
    np.dtype("<f4"): "DT_FLOAT",
    np.dtype("<f8"): "DT_DOUBLE",
    np.dtype("<c8"): "DT_COMPLEX64",
    np.dtype("<c16"): "DT_COMPLEX128",
    np.dtype("bool"): "DT_BOOL",
    **{np.dtype(f"<i{size}"): f"DT_INT{8 * size}" for size in (1, 2, 4, 8)},
    **{np.dtype(f"<u{size}"): f"DT_UINT{8 * size}" for size in (1, 2, 4, 8)},
}
NUMBER_OF_DTYPE = {dtype: enum_number("DataType", name) for dtype, name in _NAMES.items()}
DTYPE_OF_NUMBER = {number: dtype for dtype, number in NUMBER_OF_DTYPE.items()}


def wire_dtype(dtype_like: DTypeLike) -> DType:
    """The dtype in which such elements travel. TypeError if there is none."""
    dtype = np.dtype(dtype_like)
    if dtype in NUMBER_OF_DTYPE:
        return dtype
    if dtype.kind in "SUT":
        return STRING
    if (little_endian := dtype.newbyteorder("<")) in NUMBER_OF_DTYPE:
        return little_endian
    raise TypeError(f"a tensor cannot hold {dtype}; it needs numbers, bools or strings")
