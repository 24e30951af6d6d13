"""Converts between the descriptions and entries of maps and their messages."""

import math
from datetime import UTC
from typing import Any

from numpy.typing import ArrayLike

from ._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, Array
from ._reply import malformed_reply
from ._tensors import as_rows
from ._types import MapEntries, MapInfo, MapSpec, TensorSpec
from ._wire import Fields


def encode_spec(spec: MapSpec | None) -> Fields | None:
    if spec is None:
        return None
    return {"key": encode_tensor_spec(spec.key), "value": encode_tensor_spec(spec.value)}


def encode_tensor_spec(spec: TensorSpec) -> Fields:
    return {"dtype": NUMBER_OF_DTYPE[spec.dtype], "shape": spec.shape}


def decode_info(info: Any) -> MapInfo:
    if not info.name:
        raise malformed_reply("info is missing")
    spec = None
    if info.HasField("spec"):
        spec = MapSpec(decode_tensor_spec(info.spec.key), decode_tensor_spec(info.spec.value))
    return MapInfo(
        name=info.name,
        spec=spec,
        map_id=info.map_id,
        size=info.size,
        bytes=info.bytes,
        create_time=info.create_time.ToDatetime(UTC),
    )


def decode_tensor_spec(spec: Any) -> TensorSpec:
    if spec.dtype not in DTYPE_OF_NUMBER:
        raise malformed_reply(f"a spec has dtype {spec.dtype}")
    return TensorSpec(DTYPE_OF_NUMBER[spec.dtype], spec.shape)


def as_keys(field: str, keys: ArrayLike, spec: MapSpec | None) -> Array:
    return as_rows(field, keys, spec.key if spec else None)


def as_values(field: str, values: ArrayLike, spec: MapSpec | None) -> Array:
    return as_rows(field, values, spec.value if spec else None)


def as_entries(keys: ArrayLike, values: ArrayLike, spec: MapSpec | None) -> MapEntries:
    return MapEntries(as_keys("keys", keys, spec), as_values("values", values, spec))


def infer_spec(entries: MapEntries) -> MapSpec:
    """Takes the first axis for the batch."""
    keys, values = entries
    if keys.ndim == 0 or values.ndim == 0 or len(keys) == 0:
        raise ValueError(
            f"cannot infer a spec from keys of shape {keys.shape} and values of shape "
            f"{values.shape}; give at least one row, or the spec"
        )
    return MapSpec(*(TensorSpec(array.dtype, array.shape[1:]) for array in entries))


def count_entries(keys: Array, spec: MapSpec | None) -> int:
    return keys.size // max(1, math.prod(spec.key.shape)) if spec else 1
