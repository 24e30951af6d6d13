"""Converts between the descriptions and entries of maps and their messages."""

import math
import numbers
import operator
from datetime import UTC, timedelta
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, Array
from .._types import Change, MapEntries, MapInfo, MapOptions, MapSpec, TensorSpec
from .._values import _foreign
from .._values._tensors import FLOAT32, as_rows, as_tensor, is_float
from .._values._text import as_text
from . import _encodings
from ._reply import malformed_reply
from ._wire import Fields

# A number is seconds.
TimeToLive: TypeAlias = float | timedelta | Literal["none"]


def encode_spec(spec: MapSpec | None) -> Fields | None:
    if spec is None:
        return None
    return {"key": encode_tensor_spec(spec.key), "value": encode_tensor_spec(spec.value)}


def encode_tensor_spec(spec: TensorSpec) -> Fields:
    return {"dtype": NUMBER_OF_DTYPE[spec.dtype], "shape": spec.shape}


def encode_options(encoding: str | None, time_to_live: TimeToLive | None) -> dict[str, Any]:
    """The fields of a MapOptions that the caller has chosen, those set to "none" included."""
    chosen: dict[str, Any] = {}
    if encoding is not None:
        chosen["encoding"] = _encodings.encode_name(encoding)
    if time_to_live is not None:
        chosen["time_to_live"] = _encode_time_to_live(time_to_live)
    return chosen


def _encode_time_to_live(time: object) -> Fields | None:
    if time == "none":
        return None
    # NumPy's spans count as integers, whatever their unit.
    if isinstance(time, np.timedelta64):
        time = time.astype("timedelta64[us]").item()
    elif isinstance(time, numbers.Real) and not isinstance(time, bool):
        if not 0 < float(time) < timedelta.max.total_seconds():
            raise ValueError(f"time_to_live is {time}, but needs positive seconds, or 'none'")
        time = timedelta(seconds=float(time))
    if not isinstance(time, timedelta):
        raise TypeError(f"time_to_live is {time!r:.80}, but needs seconds, a timedelta or 'none'")
    return {"seconds": time // timedelta(seconds=1), "nanos": time.microseconds * 1000}


def encode_position(field: str, position: int | None) -> int | None:
    if position is not None and not 0 <= (position := operator.index(position)) < 2**64:
        raise ValueError(f"{field} is {position}, but needs to be from 0 to 2**64 - 1")
    return position


def needs_spec(change: Change) -> bool:
    """Whether it has Python values or a table, which take their dtypes from the map."""
    return any(
        not hasattr(each, "dtype") or _foreign.is_tabular(each)
        for each in (change.keys, change.values, change.erase_keys)
        if each is not None
    )


def encode_change(name: str, change: Change, spec: MapSpec | None) -> Fields:
    fields: dict[str, Any] = {"map_name": name, "expected_map_id": change.expected_map_id}
    for field, convert in ("erase_keys", as_keys), ("keys", as_keys), ("values", as_values):
        if (given := getattr(change, field)) is not None:
            fields[field] = convert(f"{field} of {name!r}", given, spec)
    return fields


def decode_options(options: Any) -> MapOptions:
    expires = options.HasField("time_to_live")
    return MapOptions(
        encoding=_encodings.decode_name(options.encoding),
        time_to_live=options.time_to_live.ToTimedelta() if expires else None,
        read_only=options.read_only,
    )


def decode_info(info: Any) -> MapInfo:
    # A staged map has an id, but no name.
    if not info.name and not info.map_id:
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
        options=decode_options(info.options),
        digest=info.digest,
        position=info.position,
    )


def decode_tensor_spec(spec: Any) -> TensorSpec:
    if spec.dtype not in DTYPE_OF_NUMBER:
        raise malformed_reply(f"a spec has dtype {spec.dtype}")
    return TensorSpec(DTYPE_OF_NUMBER[spec.dtype], spec.shape)


def _as_side(field: str, value: ArrayLike, spec: TensorSpec | None) -> Array:
    """As as_rows, but strings may stay `str`, which saves running Python for each."""
    if (spec and not spec.dtype.hasobject) or (text := as_text(value)) is None:
        return as_rows(field, value, spec)
    return value if type(value) is np.ndarray and value.dtype == object else np.asarray(text)


def as_keys(field: str, keys: ArrayLike, spec: MapSpec | None) -> Array:
    array = _as_side(field, keys, spec.key if spec else None)
    # pandas turns a column of ids into floats if one is missing.
    if array.dtype.kind == "f" and _foreign.is_tabular(keys) and np.isnan(array).any():
        raise ValueError(f"{field}: row {np.argwhere(np.isnan(array))[0, 0]} is missing")
    return array


def as_values(field: str, values: ArrayLike, spec: MapSpec | None) -> Array:
    array = _as_side(field, values, spec.value if spec else None)
    if (
        spec
        and is_float(spec.value.dtype)
        and is_float(array.dtype)
        and _foreign.is_tabular(values)
    ):
        return array.astype(spec.value.dtype, copy=False)
    return array


def as_entries(keys: ArrayLike, values: ArrayLike, spec: MapSpec | None) -> MapEntries:
    return MapEntries(as_keys("keys", keys, spec), as_values("values", values, spec))


def as_encoded_entries(
    keys: ArrayLike, rows: ArrayLike, spec: MapSpec | None, encoding: str | None
) -> MapEntries:
    array = as_tensor("values", rows, np.dtype(np.uint8))
    return MapEntries(as_keys("keys", keys, spec), _encodings.as_bytes(array, encoding))


def prepare_load(
    keys: ArrayLike, values: ArrayLike, spec: MapSpec | None, encoding: str | None, encoded: bool
) -> tuple[MapEntries, MapSpec]:
    """Whole arrays for a typed map, and its spec, which is inferred unless it is given."""
    packed = _encodings.is_packed(encoding)
    if encoded:
        entries = as_encoded_entries(keys, values, spec, encoding)
        if spec:
            return entries, spec
        if not packed:
            raise ValueError("encoded rows need their encoding, such as encoding='int8'")
        row = TensorSpec(FLOAT32, [_encodings.width_of(str(encoding), entries.values)])
        return entries, MapSpec(_infer_spec(entries).key, row)
    if spec or not packed:
        entries = as_entries(keys, values, spec)
        return entries, spec or _infer_spec(entries)
    entries = MapEntries(as_keys("keys", keys, None), as_tensor("values", values, FLOAT32))
    if not is_float(entries.values.dtype):
        raise TypeError(
            f"values is {entries.values.dtype}, but needs floats to encode; for rows that are "
            "encoded already, give encoded=True"
        )
    inferred = _infer_spec(entries)
    return entries, MapSpec(inferred.key, TensorSpec(FLOAT32, inferred.value.shape))


def _infer_spec(entries: MapEntries) -> MapSpec:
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
