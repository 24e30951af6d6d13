"""The calls on one map. The blocking Map is made from these."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _contract
from .._dtypes import Array
from .._errors import KeyAbsentError, ResourceExhaustedError
from .._messages import _encodings, _op_arguments, _ops
from .._messages._encodings import Encoding
from .._messages._map_messages import (
    TimeToLive,
    as_entries,
    as_keys,
    as_values,
)
from .._messages._op_arguments import Arithmetic, Combiner, lookup_specs
from .._messages._reply import Reply
from .._transport._transport import Transport
from .._types import LookupResult, MapEntries, MapInfo, MapSpec, TensorSpec
from ._catalogue import get_map
from ._export_stream import ExportStream
from ._import_stream import AsyncImportStream, import_map


class AsyncMap:
    """Reads and writes the map that has a name now. Get one from AsyncClient.open_map.

    Nothing is cached but the spec, whose dtypes are given to Python values. Arrays are sent in the
    dtype that they have. A single key or value comes back as a NumPy scalar, `bytes` or an array.
    """

    def __init__(self, transport: Transport, name: str, spec: MapSpec | None) -> None:
        self._transport = transport
        self._name = name
        self._spec = spec
        self._lookup_specs = lookup_specs(spec)

    @property
    def name(self) -> str:
        return self._name

    @property
    def spec(self) -> MapSpec | None:
        """The map's spec when it was opened; None for an untyped map."""
        return self._spec

    def with_timeout(self, timeout: float | None) -> Self:
        """The same map, with another `timeout` on its calls."""
        return type(self)(self._transport.with_timeout(timeout), self._name, self._spec)

    def with_deadline(self, deadline: float) -> Self:
        """The same map, with calls that also end at this `time.monotonic()`."""
        return type(self)(self._transport.with_deadline(deadline), self._name, self._spec)

    def __repr__(self) -> str:
        return f"<tensorops.AsyncMap {self._name!r}>"

    async def info(self) -> MapInfo:
        """The map's present id, size and bytes."""
        return await get_map(self._transport, self._name)

    async def size(self) -> int:
        """The number of entries."""
        return int((await self._call(_contract.SIZE)).plain.size)

    async def lookup(self, key: ArrayLike) -> Any:
        """The key's value. Raises KeyAbsentError if it has none."""
        reply = await self._call(_contract.LOOKUP, key=as_keys("key", key, self._spec))
        return _unwrap(reply.tensor("value"))

    async def get(self, key: ArrayLike, default: Any = None) -> Any:
        """The key's value, or `default` if it has none."""
        try:
            return await self.lookup(key)
        except KeyAbsentError:
            return default

    async def has_key(self, key: ArrayLike) -> bool:
        """Whether the key has a value."""
        reply = await self._call(_contract.HAS_KEY, key=as_keys("key", key, self._spec))
        return bool(reply.plain.has_key)

    async def insert(self, key: ArrayLike, value: ArrayLike) -> None:
        """Sets the key's value."""
        await self._call(
            _contract.INSERT,
            key=as_keys("key", key, self._spec),
            value=as_values("value", value, self._spec),
        )

    async def erase(self, key: ArrayLike) -> None:
        """Removes the key. Raises KeyAbsentError if it is not there."""
        await self._call(_contract.ERASE, key=as_keys("key", key, self._spec))

    async def stack_keys(self) -> Array:
        """All the keys as the rows of one array, in no particular order."""
        return (await self._call(_contract.STACK_KEYS)).tensor("keys")

    async def batch_lookup(
        self,
        keys: ArrayLike,
        *,
        default_value: ArrayLike | None = None,
        combiner: Combiner | None = None,
        row_splits: ArrayLike | None = None,
        skip_key: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        arithmetic: Arithmetic = "tensorflow",
        offsets: ArrayLike | None = None,
        include_last_offset: bool = False,
    ) -> LookupResult:
        """The values of a batch of keys, of any batch shape, from a typed map.

        Args:
            default_value: Stands in for an absent key: a whole value, a scalar that fills one, or
                a value for each key. Without it, an absent key raises KeyAbsentError.
            combiner: Pools each bag of keys into one float32 row. The bags are the batch's last
                axis, unless `row_splits` is given.
            row_splits: Bag `i` is `keys[row_splits[i]:row_splits[i + 1]]`.
            skip_key: Padding, which is left out of its bag and reported as not found.
            weights: One for each key, by which its value is multiplied in its bag.
            arithmetic: The framework whose order of rounding the pooling follows.
            offsets: In place of `row_splits`, where each bag starts, as in PyTorch.
            include_last_offset: As in PyTorch, `offsets` also has the end of the last bag.
        """
        options = _ops.given(
            default_value=default_value,
            combiner=combiner,
            skip_key=skip_key,
            weights=weights,
            **_op_arguments.pooling(arithmetic, row_splits, offsets, include_last_offset),
        )
        fields = {"map_name": self._name, "keys": keys, **options}
        reply = await self._transport.call(
            *_ops.request("batch_lookup", fields, self._lookup_specs)
        )
        return LookupResult(
            values=reply.tensor("values"),
            found=reply.tensor("found"),
            map_id=reply.plain.map_id,
            position=reply.plain.position,
        )

    async def batch_insert(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Sets the values of a batch of keys in a typed map. Of repeated keys, the last wins."""
        await self._call(_contract.BATCH_INSERT, **as_entries(keys, values, self._spec)._asdict())

    async def batch_erase(self, keys: ArrayLike) -> int:
        """Removes a batch of keys from a typed map, and gives the number that were there."""
        reply = await self._call(_contract.BATCH_ERASE, keys=as_keys("keys", keys, self._spec))
        return int(reply.plain.erased)

    async def load(
        self,
        keys: ArrayLike,
        values: ArrayLike,
        *,
        expected_map_id: int | None = None,
        encoding: Encoding | None = None,
        encoded: bool = False,
        time_to_live: TimeToLive | None = None,
        position: int = 0,
    ) -> MapInfo:
        """Replaces all of a typed map's entries atomically.

        The options are those of Client.load_map. The map keeps each that is not given.
        """
        if self._spec is None:
            raise self._untyped("load", "import_map")
        async with self._replacement(expected_map_id, encoding, time_to_live, position) as stream:
            await (stream.write_encoded if encoded else stream.write)(keys, values)
        return stream.info

    async def clear(self) -> None:
        """Replaces the map with an empty one, which has a new id."""
        async with self._replacement((await self.info()).map_id):
            pass

    async def export(self, *, encoded: bool = False) -> MapEntries:
        """All of a typed map's entries at one moment, in no particular order.

        With `encoded`, the values are the rows exactly as they are stored, as uint8.
        """
        with closing(await self._export(encoded)) as stream:
            if (spec := stream.info.spec) is None:
                raise self._untyped("export", "export_batches")
            value = spec.value
            if encoded:
                size = _encodings.row_bytes(str(stream.info.options.encoding), value.shape[-1])
                value = TensorSpec(np.uint8, [size])
            keys, values = (
                np.empty((stream.info.size, *part.shape), part.dtype) for part in (spec.key, value)
            )
            end = 0
            while batch := await stream.read():
                start, end = end, end + len(batch.keys)
                keys[start:end], values[start:end] = batch
        return MapEntries(keys, values)

    async def export_batches(self, *, encoded: bool = False) -> AsyncGenerator[MapEntries, None]:
        """Streams the map as it was at one moment: in batches if it is typed, else by the entry."""
        with closing(await self._export(encoded)) as stream:
            while batch := await stream.read():
                yield batch

    async def items(self) -> AsyncGenerator[tuple[Any, Any], None]:
        """Streams each key and its value, as they were at one moment."""
        with closing(await self._export()) as stream:
            while batch := await stream.read():
                if stream.info.spec is None:
                    yield _unwrap(batch.keys), _unwrap(batch.values)
                else:
                    for item in zip(*batch, strict=True):
                        yield item

    async def keys(self) -> AsyncGenerator[Any, None]:
        """Streams the keys, as they were at one moment."""
        if (stacked := await self._stack_keys_if_possible()) is not None:
            for key in stacked:
                yield key
            return
        async with aclosing(self.items()) as items:
            async for key, _ in items:
                yield key

    async def _stack_keys_if_possible(self) -> Array | None:
        """Avoids fetching the values, if the keys have one type and fit in one reply."""
        try:
            return await self.stack_keys() if self._spec else None
        except ResourceExhaustedError:
            return None

    async def _export(self, encoded: bool = False) -> ExportStream:
        return await ExportStream.open(self._transport, self._name, encoded=encoded)

    def _replacement(
        self,
        expected_map_id: int | None,
        encoding: Encoding | None = None,
        time_to_live: TimeToLive | None = None,
        position: int = 0,
    ) -> AsyncImportStream:
        return import_map(
            self._transport,
            self._name,
            self._spec,
            replace=True,
            expected_map_id=expected_map_id,
            encoding=encoding,
            time_to_live=time_to_live,
            position=position,
        )

    def _untyped(self, method: str, alternative: str) -> TypeError:
        return TypeError(f"{method} needs a typed map; for {self._name!r}, use {alternative}")

    async def _call(self, method: _contract.Method, **fields: Any) -> Reply:
        return await self._transport.call(method, {"map_name": self._name, **fields})


def _unwrap(array: Array) -> Any:
    return array[()] if array.ndim == 0 else array
