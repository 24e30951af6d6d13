"""Every call of the client. The blocking Client is made from these."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike, DTypeLike

from . import _contract, _op_arguments, _ops, _pipeline_calls
from ._async_channel import AsyncChannel
from ._async_map import AsyncMap
from ._dtypes import Array
from ._import_stream import AsyncImportStream
from ._map_messages import as_entries, decode_info, encode_spec, infer_spec
from ._op_arguments import MERGE_SPECS, RngAlgorithm
from ._ops import given
from ._options import DEFAULT_ADDRESS, DEFAULT_MAX_ATTEMPTS, DEFAULT_TIMEOUT, Tls
from ._pipeline import Pipeline
from ._transport import Transport
from ._types import (
    DedupVectors,
    MapInfo,
    MapSpec,
    PipelineResult,
    ServerInfo,
    ShuffleResult,
    SwapPair,
)


class AsyncClient:
    """Client's calls as coroutines, with the same arguments.

    It belongs to the event loop of its first call. Cancelling a task cancels its call, though a
    write may still take effect.
    """

    def __init__(
        self,
        addresses: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        tls: Tls | None = None,
        token: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        max_attempts: int = DEFAULT_MAX_ATTEMPTS,
    ) -> None:
        self._transport = Transport.create(
            AsyncChannel, addresses, tls, token, timeout, max_attempts
        )

    @classmethod
    def _over(cls, transport: Transport) -> Self:
        client = object.__new__(cls)
        client._transport = transport
        return client

    def with_timeout(self, timeout: float | None) -> Self:
        """A client on the same connections with another `timeout`."""
        return self._over(self._transport.with_timeout(timeout))

    def with_deadline(self, deadline: float) -> Self:
        """A client on the same connections whose calls also end at this `time.monotonic()`."""
        return self._over(self._transport.with_deadline(deadline))

    async def close(self) -> None:
        """Closes the connections, for every client and map that shares them."""
        await self._transport.servers.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def op(self, op: str, /, **fields: Any) -> dict[str, Any]:
        """Runs any op, such as "bucketize", and gives the fields of its response by name.

        `fields` are those of its request in proto/. An enum is its value's name in lower case and
        without the prefix, a DataType is a NumPy dtype, a message is a dict, and None is absent.
        """
        return (await self._transport.call(*_ops.request(op, given(**fields)))).as_dict()

    async def bucketize(self, input: ArrayLike, boundaries: ArrayLike) -> Array:
        """The int32 index of each element's bucket. `boundaries` ascend, and count as float32."""
        request = _ops.request("bucketize", {"input": input, "boundaries": boundaries})
        return (await self._transport.call(*request)).tensor("output")

    async def bucketize_columns(self, input: ArrayLike, boundaries: Iterable[ArrayLike]) -> Array:
        """Bucketize with one list of boundaries for each index of the input's last axis."""
        method, fields = _ops.request(
            "bucketize", {"input": input, "column_boundaries": boundaries}
        )
        # The server could not tell this from Bucketize with no boundaries.
        if not fields["column_boundaries"] and (shape := fields["input"].shape)[-1:] != (0,):
            raise ValueError(f"boundaries is empty, but needs a list for each column of {shape}")
        return (await self._transport.call(method, fields)).tensor("output")

    async def stateless_shuffle(
        self,
        value: ArrayLike,
        *,
        seed: ArrayLike | None = None,
        key: ArrayLike | None = None,
        counter: ArrayLike | None = None,
        alg: RngAlgorithm = "philox",
    ) -> Array:
        """Permutes the rows reproducibly. Give a `seed` of two integers, or `key` and `counter`."""
        fields = {"value": value, "alg": alg, **given(seed=seed, key=key, counter=counter)}
        request = _ops.request("stateless_shuffle", fields)
        return (await self._transport.call(*request)).tensor("output")

    async def stateless_shuffle_with_permutation(
        self,
        value: ArrayLike,
        *,
        seed: ArrayLike | None = None,
        key: ArrayLike | None = None,
        counter: ArrayLike | None = None,
        alg: RngAlgorithm = "philox",
    ) -> ShuffleResult:
        """As stateless_shuffle, and also gives the row that each row came from."""
        stream = given(seed=seed, key=key, counter=counter)
        fields = {"value": value, "alg": alg, "return_permutation": True, **stream}
        reply = await self._transport.call(*_ops.request("stateless_shuffle", fields))
        return ShuffleResult(reply.tensor("output"), reply.tensor("permutation"))

    async def merge_dedup_data(
        self,
        integer_tensor: ArrayLike,
        float_tensor: ArrayLike,
        tuple_mask: ArrayLike,
        *,
        spmd_cores: int | None = None,
    ) -> list[Array]:
        """Cuts two vectors into one for each row [kind, span] of the mask; kind 1 is float.

        With `spmd_cores`, gives the first core's vectors, then the second's, and so on.
        """
        fields = _op_arguments.merge_dedup_data(
            integer_tensor, float_tensor, tuple_mask, spmd_cores
        )
        request = _ops.request("merge_dedup_data", fields, MERGE_SPECS)
        return (await self._transport.call(*request)).tensors("output")

    async def split_dedup_data(
        self,
        input: Iterable[ArrayLike],
        tuple_mask: ArrayLike,
        *,
        spmd_cores: int | None = None,
        integer_type: DTypeLike | None = None,
        float_type: DTypeLike | None = None,
    ) -> DedupVectors:
        """The inverse of merge_dedup_data. The dtypes default to those in `input`."""
        fields = _op_arguments.split_dedup_data(
            input, tuple_mask, spmd_cores, integer_type, float_type
        )
        reply = await self._transport.call(*_ops.request("split_dedup_data", fields))
        return DedupVectors(reply.tensor("integer_tensor"), reply.tensor("float_tensor"))

    async def run_pipeline(
        self, pipeline: str | Pipeline, inputs: Mapping[str, ArrayLike]
    ) -> PipelineResult:
        """Runs a pipeline, or the one that the server has loaded under this name.

        Inputs are converted to the dtypes that it declares. Floats are rounded, but a conversion
        that would change an integer, or make integers of floats, raises ValueError or TypeError.
        """
        if isinstance(pipeline, Pipeline):
            return await _pipeline_calls.run_inline(self._transport, pipeline, inputs)
        if not isinstance(pipeline, str):
            raise TypeError(f"pipeline is {pipeline!r:.80}, but needs to be a Pipeline or a name")
        return await _pipeline_calls.run_named(self._transport, pipeline, inputs)

    async def list_pipelines(self) -> dict[str, Pipeline]:
        """The pipelines that the server has loaded, by name."""
        return await _pipeline_calls.list_pipelines(self._transport)

    async def open_map(self, name: str) -> AsyncMap:
        """The map of this name, to read and write. Raises MapAbsentError if there is none."""
        return AsyncMap(self._transport, name, (await self.get_map(name)).spec)

    async def empty_tensor_map(self, name: str, spec: MapSpec | None = None) -> MapInfo:
        """Creates an empty map, untyped unless it has a spec. Raises MapExistsError."""
        request = {"map_name": name, "spec": encode_spec(spec)}
        return decode_info((await self._transport.call(_contract.EMPTY_MAP, request)).plain.info)

    async def load_map(
        self,
        name: str,
        keys: ArrayLike,
        values: ArrayLike,
        *,
        spec: MapSpec | None = None,
        replace: bool = False,
        expected_map_id: int | None = None,
        allow_spec_change: bool = False,
    ) -> MapInfo:
        """Imports a typed map from arrays of any size, memory-mapped ones included.

        Without a spec, each row of `keys` is a key, and each row of `values` a value. The other
        options are those of import_map.
        """
        entries = as_entries(keys, values, spec)
        async with self.import_map(
            name,
            spec or infer_spec(entries),
            replace=replace,
            expected_map_id=expected_map_id,
            allow_spec_change=allow_spec_change,
        ) as stream:
            await stream.write(*entries)
        return stream.info

    def import_map(
        self,
        name: str,
        spec: MapSpec | None,
        *,
        replace: bool = False,
        expected_map_id: int | None = None,
        allow_spec_change: bool = False,
    ) -> AsyncImportStream:
        """A context manager that builds a map out of sight, and publishes it as its block ends.

        Args:
            spec: None for an untyped map.
            replace: Without it, a name in use raises MapExistsError.
            expected_map_id: Raises MapIdMismatchError unless the map being replaced has this id.
            allow_spec_change: Lets the new map's spec differ from that of the one it replaces.
        """
        options = {
            "replace": replace,
            "expected_map_id": expected_map_id,
            "allow_spec_change": allow_spec_change,
        }
        return AsyncImportStream(self._transport, name, spec, options)

    async def copy_map(self, source_name: str, target_name: str) -> MapInfo:
        """Makes an independent copy under an unused name."""
        request = {"source_name": source_name, "target_name": target_name}
        return decode_info((await self._transport.call(_contract.COPY_MAP, request)).plain.info)

    async def swap_maps(
        self, pairs: Iterable[SwapPair | tuple[str, str]], *, allow_spec_change: bool = False
    ) -> None:
        """Exchanges the names of each pair, all in one step. An unused second name renames."""
        listed = list(pairs)
        if any(isinstance(pair, str) for pair in listed):
            raise TypeError("pairs needs a list of pairs of names, such as [('next', 'live')]")
        request = {
            "pairs": [SwapPair(*pair)._asdict() for pair in listed],
            "allow_spec_change": allow_spec_change,
        }
        await self._transport.call(_contract.SWAP_MAPS, request)

    async def get_map(self, name: str) -> MapInfo:
        """Describes a map. Raises MapAbsentError if there is none."""
        return await AsyncMap(self._transport, name, None).info()

    async def list_maps(self) -> list[MapInfo]:
        """Describes every map, in order of name."""
        reply = await self._transport.call(_contract.LIST_MAPS, {})
        return [decode_info(info) for info in reply.plain.maps]

    async def delete_map(self, name: str, *, expected_map_id: int | None = None) -> None:
        """Deletes a map, if it has the expected id. Raises MapAbsentError if there is none."""
        request = {"map_name": name, "expected_map_id": expected_map_id}
        await self._transport.call(_contract.DELETE_MAP, request)

    async def get_server_info(self) -> ServerInfo:
        """The version, device and limits of the server that answers."""
        reply = await self._transport.call(_contract.GET_SERVER_INFO, {})
        names = (field.name for field in dataclasses.fields(ServerInfo))
        return ServerInfo(**{name: getattr(reply.plain, name) for name in names})

    async def is_serving(self) -> bool:
        """gRPC's health check: False while the server that answers is starting or shutting down."""
        reply = (await self._transport.call(_contract.HEALTH_CHECK, {})).plain
        return bool(reply.status == reply.SERVING)
