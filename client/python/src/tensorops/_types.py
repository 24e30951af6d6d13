"""What calls take and return, besides arrays. The .proto files document each field."""

import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._dtypes import Array, DType, wire_dtype


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A dtype and a shape. `str`, `bytes` and `object` all mean strings."""

    dtype: DType
    shape: tuple[int, ...]

    def __init__(self, dtype: DTypeLike, shape: Iterable[int] = ()) -> None:
        object.__setattr__(self, "dtype", wire_dtype(dtype))
        object.__setattr__(self, "shape", tuple(map(operator.index, shape)))


@dataclass(frozen=True)
class MapSpec:
    """What every key and every value of a typed map looks like."""

    key: TensorSpec
    value: TensorSpec


@dataclass(frozen=True, kw_only=True)
class MapOptions:
    """How a map keeps its entries. `encoding` is "half", "bfloat16", "int8", "int4" or None.

    With a `time_to_live`, a row is absent once that long has passed since its last write. A map
    that is `read_only` refuses every write after its import.
    """

    encoding: str | None = None
    time_to_live: timedelta | None = None
    read_only: bool = False


@dataclass(frozen=True, kw_only=True)
class MapInfo:
    """A map at one moment. `spec` is None for an untyped map.

    `digest` is its importer's hash of the contents. It is empty once the map has been written to.
    `position` is that of its last apply_changes that had one, or of its import, or else 0.
    """

    name: str
    spec: MapSpec | None
    map_id: int
    size: int
    bytes: int
    create_time: datetime
    options: MapOptions = MapOptions()
    digest: str = ""
    position: int = 0


@dataclass(frozen=True, kw_only=True)
class TableInfo:
    """A table of features. `columns`, `fills` and `maps` go by the names of all but the key.

    `fills` has, as text, what the lists of each padded column are padded with. `maps` has the name
    of each column's map.
    """

    name: str
    key: str
    key_dtype: DType
    columns: dict[str, TensorSpec]
    fills: dict[str, str]
    maps: dict[str, str]
    size: int
    position: int


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """The server that answered."""

    version: str
    device: str
    simd_target: str
    threads: int
    store: str
    max_message_bytes: int
    max_map_bytes: int
    max_maps: int


@dataclass(frozen=True, kw_only=True, eq=False)
class LookupResult:
    """The values, whether each key was found, and the id and position of the map at the time."""

    values: Array
    found: NDArray[np.bool_]
    map_id: int
    position: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class PipelineResult:
    """The outputs by name, and by map name the id of each map that answered.

    `version` is the one that answered, or 0 for a pipeline that came with the call.
    `positions` has the position of each map that has one, as of this answer.
    `head_digest` is the pipeline's, if it has one. `outputs` then carries it too, for a head to
    check; a new dict of the same arrays does not.
    `profile` has, if it was asked for, the server's seconds for "wait", each step, and "encoding".
    """

    outputs: dict[str, Array]
    map_ids: dict[str, int]
    version: int = 0
    positions: dict[str, int] = field(default_factory=dict)
    head_digest: str = ""
    profile: list[tuple[str, float]] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Change:
    """What apply_changes does to one map: it erases `erase_keys`, and then sets `keys` to `values`.

    With no keys at all, it only moves the map's position. For a table, `rows` takes the place of
    `keys` and `values`: a frame with the key, and any columns.
    """

    keys: ArrayLike | None = None
    values: ArrayLike | None = None
    _: KW_ONLY
    erase_keys: ArrayLike | None = None
    expected_map_id: int | None = None
    rows: Any = None


class MapEntries(NamedTuple):
    """For a typed map, a batch. For an untyped map, one key and its value."""

    keys: Array
    values: Array


class SwapPair(NamedTuple):
    """Two names to exchange. With `expected_first_id`, repeating the swap cannot undo it."""

    first_name: str
    second_name: str
    expected_first_id: int | None = None


class ShuffleResult(NamedTuple):
    """`output[i]` is row `permutation[i]` of the input."""

    output: Array
    permutation: NDArray[np.int64]


class DedupVectors(NamedTuple):
    """The two vectors that a tuple mask describes."""

    integer_tensor: Array
    float_tensor: Array
