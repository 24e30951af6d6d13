"""Turns what callers pass into arrays that the wire can carry."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._dtypes import BFLOAT16, NUMBER_OF_DTYPE, STRING, Array, DType, wire_dtype
from .._types import TensorSpec
from . import _foreign

INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT32: DType = np.dtype(np.float32)
_SENT_AS_THEY_ARE = NUMBER_OF_DTYPE.keys() - {STRING}

# Python numbers, from the narrowest kind to the widest, with the dtype that each gets by default.
# Floats are float32 because they are in TensorFlow, and Bucketize's answer can depend on it.
_KINDS = "bifc"
_DEFAULTS = dict(zip(_KINDS, [np.dtype(bool), INT64, FLOAT32, np.dtype(np.complex64)], strict=True))


def as_tensor(field: str, value: ArrayLike, dtype: DType | None = None) -> Array:
    """`value` as an array of a wire dtype, which is `value` itself where possible.

    Arrays keep their dtype. Python values have none, so they take `dtype`, or else a default.
    Strings become `bytes`.
    """
    if type(value) is np.ndarray and value.dtype in _SENT_AS_THEY_ARE:
        return value
    try:
        return _convert(value, dtype)
    except (TypeError, ValueError) as error:
        raise _naming(field, error) from None


def as_rows(field: str, value: ArrayLike, spec: TensorSpec | None) -> Array:
    """As as_tensor, for one or a batch of what `spec` describes, if that is known."""
    if spec is None:
        return as_tensor(field, value)
    array = as_tensor(field, value, spec.dtype)
    # An empty list cannot show the shape of its rows.
    return array.reshape(0, *spec.shape) if array.shape == (0,) else array


def as_setting(field: str, value: ArrayLike, dtype: DType) -> Array:
    """Converts an option, whose own dtype has no meaning, to `dtype` if its values fit."""
    array = as_tensor(field, value, dtype)
    if is_float(array.dtype) and is_float(dtype):
        return array.astype(dtype, copy=False)
    return array if array.dtype == dtype else as_tensor(field, array.astype(object), dtype)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def cast_tensor(field: str, value: ArrayLike, dtype: DType) -> Array:
    """`value` as an array of `dtype`, whatever dtype it has.

    Floats are rounded. Integers may be ids, so they must come through unchanged, and floats are
    never taken for them: an id that has been through a float may have lost its low bits.
    """
    if type(value) is np.ndarray and value.dtype == dtype and not dtype.hasobject:
        return value
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            if _foreign.is_array(value):
                value = _as_array(value)
            array = _convert(value, dtype)
            # Python integers that became floats are checked as an array of them would be.
            is_list_of_arrays = isinstance(value, list | tuple) and _holds_arrays(value)
            if array.dtype == dtype and _kind_of_dtype(dtype) in "fc" and not is_list_of_arrays:
                own = np.asarray(value)
                own = np.array(own.tolist()) if own.dtype == object else own
                array = own if own.dtype.kind in "iu" else array
            return array if array.dtype == dtype else _cast(array, dtype)
    except (TypeError, ValueError) as error:
        raise _naming(field, error) from None


def _naming(field: str, error: Exception) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{field}: {error}")


def _cast(array: Array, dtype: DType) -> Array:
    if array.size == 0:
        return np.empty(array.shape, dtype)
    kind = _kind_of_dtype(array.dtype)
    if kind not in _kinds_that_fit(dtype):
        raise TypeError(f"the array is {array.dtype}, but {_describe(dtype)} is needed")
    converted = array.astype(dtype)
    if kind == "i" and dtype.kind in "iu":
        _check_range([int(array.min()), int(array.max())], dtype)
    elif kind == "i":
        _check_exact(array, converted)
    return converted


def _check_exact(integers: Array, floats: Array) -> None:
    doubles = floats.real.astype(np.float64)
    # A float outside the integer type's range converts back to an arbitrary value.
    too_large = np.isinf(doubles) | (doubles >= float(np.iinfo(integers.dtype).max + 1))
    if (changed := too_large | (doubles.astype(integers.dtype) != integers)).any():
        raise ValueError(
            f"{floats.dtype} cannot hold {integers[changed][0]} exactly; if it is no id, "
            "cast it first"
        )


def _convert(value: Any, dtype: DType | None) -> Array:
    if _foreign.is_array(value) or isinstance(value, str | bytes | memoryview):
        array = _as_array(value)
        if (own_dtype := wire_dtype(array.dtype)) != STRING:
            return array.astype(own_dtype, copy=False)
        if dtype is None and array.size == 0:
            dtype = STRING
        return _from_objects(array.astype(object, copy=False), dtype)
    if isinstance(value, list | tuple) and value and _holds_arrays(value):
        return _stack([_convert(row, dtype) for row in value])
    return _from_objects(np.array(value, dtype=object), dtype)


def _as_array(value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray) and value.count() < value.size:
        raise ValueError("a tensor cannot hold masked elements; use filled()")
    # An np.bytes_ would lose its trailing NULs by becoming an array.
    if isinstance(value, str | bytes):
        return np.array([value], object).reshape(())
    return _foreign.stack_cells(_foreign.to_numpy(value))


def first_leaf(value: Any) -> Any:
    """The first item of nested lists, or an empty list on the way to it."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _holds_arrays(value: Any) -> bool:
    leaf = first_leaf(value)
    return hasattr(leaf, "__array__") and not isinstance(leaf, np.generic)


def _stack(rows: list[Array]) -> Array:
    # Promotion could take int64 and uint64 to float64.
    if len(dtypes := {str(row.dtype) for row in rows}) > 1:
        raise TypeError(f"the rows need one dtype, but have {' and '.join(sorted(dtypes))}")
    return np.stack(rows)


def _from_objects(cells: Array, dtype: DType | None) -> Array:
    # NumPy's own inference is no use here: it makes doubles of [2**63, -1] and text of [1, "a"].
    items = cells.ravel().tolist()
    types = set(map(type, items))
    kinds = {_kind_of(item_type) for item_type in types}
    if dtype is None:
        dtype = _infer_dtype(items, types, kinds)

    allowed = _kinds_that_fit(dtype)
    if not kinds.issubset(allowed):
        misfit = next(item for item in items if _kind_of(type(item)) not in allowed)
        needed = _describe(dtype)
        raise TypeError(f"{misfit!r:.80} is {type(misfit).__name__}, but {needed} is needed")

    if dtype == STRING:
        items = [str.encode(item) if isinstance(item, str) else bytes(item) for item in items]
    elif dtype.kind in "iu":
        items = list(map(int, items))
        _check_range(items, dtype)
    elif dtype == BFLOAT16:
        items = list(map(float, items))
    return np.array(items, dtype).reshape(cells.shape)


def _describe(dtype: DType) -> str:
    return "a string" if dtype == STRING else dtype.name


def _kinds_that_fit(dtype: DType) -> str:
    kind = _kind_of_dtype(dtype)
    return kind if kind == "S" else _KINDS[: _KINDS.index(kind) + 1]


def _kind_of_dtype(dtype: DType) -> str:
    return "S" if dtype == STRING else _kind_of(dtype.type)


def _kind_of(item_type: type) -> str:
    if issubclass(item_type, bool | np.bool_):
        return "b"
    if issubclass(item_type, int | np.integer):
        return "i"
    if issubclass(item_type, float | np.floating) or item_type is BFLOAT16.type:
        return "f"
    if issubclass(item_type, complex | np.complexfloating):
        return "c"
    if issubclass(item_type, str | bytes):
        return "S"
    if issubclass(item_type, list | tuple | np.ndarray):
        raise ValueError("the rows differ in length, but a tensor is rectangular")
    raise TypeError(
        f"a tensor cannot hold {item_type.__name__}; it needs numbers, bools or strings"
    )


def _infer_dtype(items: list[Any], types: set[type], kinds: set[str]) -> DType:
    if not items:
        return FLOAT32
    if "S" in kinds:
        return STRING
    if len(types) == 1 and isinstance(items[0], np.generic):
        return wire_dtype(items[0].dtype)
    widest = max(kinds, key=_KINDS.index)
    if widest == "i" and max(map(int, items)) >= 2**63:
        return UINT64
    return _DEFAULTS[widest]


def _check_range(integers: list[int], dtype: DType) -> None:
    limits = np.iinfo(dtype)
    for extreme in (min(integers, default=0), max(integers, default=0)):
        if not limits.min <= extreme <= limits.max:
            raise ValueError(
                f"{extreme} is outside {dtype}, which holds {limits.min} to {limits.max}"
            )
