"""The request of each stateless op, from the arguments of its method."""

import itertools
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._contract import enum_number
from ._dtypes import NUMBER_OF_DTYPE, Array, DType, wire_dtype
from ._tensors import FLOAT32, INT32, INT64, UINT64, as_tensor
from ._wire import Fields

RngAlgorithm: TypeAlias = Literal["philox", "threefry"]

_ALGORITHMS = {
    name: enum_number("RngAlgorithm", f"RNG_ALGORITHM_{name.upper()}")
    for name in ("philox", "threefry")
}


def bucketize(input: ArrayLike, boundaries: ArrayLike) -> Fields:
    return {"input": as_tensor("input", input), "boundaries": _floats("boundaries", boundaries)}


def bucketize_columns(input: ArrayLike, boundaries: Iterable[ArrayLike]) -> Fields:
    tensor = as_tensor("input", input)
    columns = [{"values": _floats(f"boundaries[{i}]", row)} for i, row in enumerate(boundaries)]
    # The server could not tell this from Bucketize with no boundaries.
    if not columns and tensor.shape[-1:] != (0,):
        raise ValueError(f"boundaries is empty, but needs a list for each column of {tensor.shape}")
    return {"input": tensor, "column_boundaries": columns}


def stateless_shuffle(
    value: ArrayLike,
    seed: ArrayLike | None,
    key: ArrayLike | None,
    counter: ArrayLike | None,
    alg: RngAlgorithm,
) -> Fields:
    if alg not in _ALGORITHMS:
        raise ValueError(f"alg is {alg!r}, but needs to be one of {list(_ALGORITHMS)}")
    return {
        "value": as_tensor("value", value),
        "seed": _integers("seed", seed, INT64),
        "key": _integers("key", key, UINT64),
        "counter": _integers("counter", counter, UINT64),
        "alg": _ALGORITHMS[alg],
    }


def merge_dedup_data(
    integer_tensor: ArrayLike, float_tensor: ArrayLike, mask: ArrayLike, spmd_cores: int | None
) -> Fields:
    return {
        "integer_tensor": as_tensor("integer_tensor", integer_tensor, INT64),
        "float_tensor": as_tensor("float_tensor", float_tensor, FLOAT32),
        "tuple_mask": _tuple_mask(mask),
        "config": _embedding_config(spmd_cores),
    }


def split_dedup_data(
    input: Iterable[ArrayLike],
    mask: ArrayLike,
    spmd_cores: int | None,
    integer_type: DTypeLike | None,
    float_type: DTypeLike | None,
) -> Fields:
    integers = INT64 if integer_type is None else wire_dtype(integer_type)
    floats = FLOAT32 if float_type is None else wire_dtype(float_type)
    tuple_mask = _tuple_mask(mask)
    # Only the mask can say whether a Python list such as [] or [1] holds integers or floats.
    kinds = itertools.cycle(tuple_mask.ravel()[::2].tolist() or [0])
    elements = [
        as_tensor(f"input[{i}]", element, floats if kind else integers)
        for i, (element, kind) in enumerate(zip(input, kinds, strict=False))
    ]
    return {
        "input": elements,
        "tuple_mask": tuple_mask,
        "integer_type": None if integer_type is None else NUMBER_OF_DTYPE[integers],
        "float_type": None if float_type is None else NUMBER_OF_DTYPE[floats],
        "config": _embedding_config(spmd_cores),
    }


def _floats(field: str, values: ArrayLike) -> Any:
    # A list of plain numbers is what protobuf wants already, and the usual case.
    if isinstance(values, list) and {float, int}.issuperset(map(type, values)):
        return values
    array = as_tensor(field, values, FLOAT32)
    if array.ndim != 1 or array.dtype.kind in "Oc":
        raise ValueError(
            f"{field} is {array.dtype} of shape {array.shape}, but needs to be a vector of numbers"
        )
    return array.astype(FLOAT32, copy=False).tolist()


def _integers(field: str, values: ArrayLike | None, dtype: DType) -> Any:
    return None if values is None else _by_value(field, values, dtype).ravel().tolist()


def _tuple_mask(mask: ArrayLike) -> Array:
    array = _by_value("tuple_mask", mask, INT32)
    return np.empty((0, 2), INT32) if array.shape == (0,) else array


def _by_value(field: str, values: ArrayLike, dtype: DType) -> Array:
    """For settings, whose dtype carries no meaning: converts arrays too, if their values fit."""
    array = as_tensor(field, values, dtype)
    return array if array.dtype == dtype else as_tensor(field, array.astype(object), dtype)


def _embedding_config(spmd_cores: int | None) -> Fields | None:
    if spmd_cores is None:
        return None
    return {"spmd_sharding": {"enabled": True, "num_cores_per_replica": spmd_cores}}
