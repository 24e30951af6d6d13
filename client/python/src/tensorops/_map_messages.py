"""Converts between the descriptions and entries of maps and their messages."""

import math
from datetime import UTC
from typing import Any, Literal, TypeAlias

from numpy.typing import ArrayLike

from ._contract import enum_number
from ._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, Array
from ._tensors import INT64, as_tensor
from ._types import MapEntries, MapInfo, MapSpec, TensorSpec
from ._wire import Fields, malformed_reply

Combiner: TypeAlias = Literal["sum", "mean"]

_COMBINERS = {name: enum_number("Combiner", f"COMBINER_{name.upper()}") for name in ("sum", "mean")}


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
    return _fit(field, keys, spec.key if spec else None)


def as_values(field: str, values: ArrayLike, spec: MapSpec | None) -> Array:
    return _fit(field, values, spec.value if spec else None)


def as_entries(keys: ArrayLike, values: ArrayLike, spec: MapSpec | None) -> MapEntries:
    return MapEntries(as_keys("keys", keys, spec), as_values("values", values, spec))


def _fit(field: str, value: ArrayLike, spec: TensorSpec | None) -> Array:
    if spec is None:
        return as_tensor(field, value)
    array = as_tensor(field, value, spec.dtype)
    # An empty list cannot show the shape of its rows.
    return array.reshape(0, *spec.shape) if array.shape == (0,) else array


def batch_lookup(
    spec: MapSpec | None,
    keys: ArrayLike,
    default_value: ArrayLike | None,
    combiner: Combiner | None,
    row_splits: ArrayLike | None,
    skip_key: ArrayLike | None,
) -> Fields:
    """A BatchLookupRequest, but for the map's name."""
    request: dict[str, Any] = {"keys": as_keys("keys", keys, spec)}
    if default_value is not None:
        request["default_value"] = as_values("default_value", default_value, spec)
    if combiner is not None:
        if combiner not in _COMBINERS:
            raise ValueError(f"combiner is {combiner!r}, but needs to be one of {list(_COMBINERS)}")
        request["combiner"] = _COMBINERS[combiner]
    if row_splits is not None:
        request["row_splits"] = as_tensor("row_splits", row_splits, INT64)
    if skip_key is not None:
        request["skip_key"] = as_keys("skip_key", skip_key, spec)
    return request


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
