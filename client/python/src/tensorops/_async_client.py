"""Every call of the client. The blocking Client is made from these."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _contract
from ._dtypes import Array
from ._errors import MapAbsentError
from ._loading import _files, _tables
from ._loading._columns import Type, TypeLike
from ._loading._files import ColumnList
from ._maps import _catalogue
from ._maps._async_map import AsyncMap
from ._maps._import_stream import AsyncImportStream, import_map, stage_map
from ._messages import _op_arguments, _ops
from ._messages._encodings import Encoding
from ._messages._map_messages import (
    TimeToLive,
    decode_info,
    encode_change,
    encode_options,
    encode_position,
    encode_spec,
    needs_spec,
    prepare_load,
)
from ._messages._op_arguments import MERGE_SPECS, EncodeMode, RngAlgorithm, TextSplit
from ._messages._ops import given
from ._pipelines import _pipeline_calls, _publish_bundle, _publishing
from ._pipelines._bundle import Bundle, model_tables
from ._pipelines._pipeline import Pipeline
from ._pipelines._publishing import Check, PipelineInfo
from ._transport._options import (
    DEFAULT_ADDRESS,
    DEFAULT_MAX_ATTEMPTS,
    DEFAULT_TIMEOUT,
    ChannelSettings,
    Tls,
)
from ._transport._transport import Servers, Transport
from ._types import (
    Change,
    DedupVectors,
    MapInfo,
    MapSpec,
    PipelineResult,
    ServerInfo,
    ShuffleResult,
    SwapPair,
    TableInfo,
)
from ._values import _foreign


class AsyncClient:
    """Client's calls as coroutines, with the same arguments.

    It belongs to the event loop of its first call. Cancelling a task cancels its call, though a
    write may still take effect. Leave a call's arrays unchanged until it has ended.
    """

    def __init__(
        self,
        addresses: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        tls: Tls | None = None,
        token: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        max_attempts: int = DEFAULT_MAX_ATTEMPTS,
        shared_memory: str | None = None,
        allow_plaintext_tokens: bool = False,
    ) -> None:
        settings = ChannelSettings(
            addresses, tls, token, max_attempts, shared_memory, allow_plaintext_tokens
        )
        self._transport = Transport(Servers(settings, blocks=False), timeout)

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
        if not fields["column_boundaries"] and (shape := np.shape(fields["input"]))[-1:] != (0,):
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

    async def hash(
        self,
        input: ArrayLike,
        num_bins: int,
        *,
        mask_value: ArrayLike | None = None,
        salt: int | Sequence[int] | None = None,
        modulo: bool = False,
    ) -> Array:
        """Keras's Hashing: the int64 bin of each string or integer.

        `mask_value` has bin 0 to itself. With `modulo`, an integer is divided, not hashed.
        """
        fields = _op_arguments.hash(input, num_bins, mask_value, salt, modulo)
        return await self._output_of("hash", **fields)

    async def cross(self, input: Iterable[ArrayLike], num_bins: int) -> Array:
        """Keras's HashedCrossing: an int64 bin for each element of two or more tensors."""
        return await self._output_of("cross", input=input, num_bins=num_bins)

    async def normalize(self, input: ArrayLike, mean: ArrayLike, variance: ArrayLike) -> Array:
        """Keras's Normalization, with one mean and variance, or one for each of the last axis."""
        return await self._output_of("normalize", input=input, mean=mean, variance=variance)

    async def rescale(self, input: ArrayLike, scale: ArrayLike, offset: ArrayLike = 0.0) -> Array:
        """Keras's Rescaling: `input * scale + offset` in float32."""
        return await self._output_of("rescale", input=input, scale=scale, offset=offset)

    async def encode(
        self, input: ArrayLike, num_tokens: int, mode: EncodeMode = "multi_hot"
    ) -> Array:
        """Keras's CategoryEncoding: float32 vectors of `num_tokens` elements, from indices."""
        return await self._output_of("encode", input=input, num_tokens=num_tokens, mode=mode)

    async def tokenize(
        self,
        input: ArrayLike,
        *,
        lower: bool = False,
        strip_punctuation: bool = False,
        split: TextSplit | None = None,
        ngrams: Sequence[int] = (),
        length: int = 0,
    ) -> Array:
        """Keras's TextVectorization, up to its vocabulary. A `split` adds an axis of tokens.

        Args:
            ngrams: The widths of the runs of tokens to give, in order. None is the same as [1].
            length: The size of that axis, or 0 for the most that any string needs. The padding is
                the empty string.
        """
        fields = _op_arguments.tokenize(input, lower, strip_punctuation, split, ngrams, length)
        return await self._output_of("tokenize", **fields)

    async def concat(self, input: Iterable[ArrayLike], *, flatten: bool = False) -> Array:
        """Joins tensors along their last axis. `flatten` first makes each [batch, all the rest]."""
        return await self._output_of("concat", input=input, flatten=flatten)

    async def cast(self, input: ArrayLike, dtype: DTypeLike) -> Array:
        """As tf.cast, but an integer dtype refuses a NaN, or a float that is out of its range."""
        return await self._output_of("cast", input=input, dtype=dtype)

    async def _output_of(self, op: str, **fields: Any) -> Array:
        return (await self._transport.call(*_ops.request(op, fields))).tensor("output")

    async def run_pipeline(
        self,
        pipeline: str | Pipeline,
        inputs: Mapping[str, ArrayLike],
        *,
        version: int | None = None,
        profile: bool = False,
        request_id: str | None = None,
        traceparent: str | None = None,
    ) -> PipelineResult:
        """Runs a pipeline, or the one that the server has under this name.

        `inputs` may be a frame of pandas, polars or any library with Arrow's C stream interface,
        whose other columns are ignored, as are those of stored inputs. A dict's entry overrides a
        stored input. Without a `version`, the active one answers.

        Inputs are converted to the dtypes that it declares. Floats are rounded, but a conversion
        that would change an integer, or make integers of floats, raises ValueError or TypeError.

        Args:
            profile: Has the result say where the server's time went.
            request_id: Names this call in the server's log of slow calls.
            traceparent: W3C's header of that name, whose trace id goes into that log too.
        """
        options = {}
        if profile or request_id or traceparent:
            options = given(profile=bool(profile), request_id=request_id, traceparent=traceparent)
        if type(inputs) is not dict:
            inputs = _foreign.by_name(inputs)
        if isinstance(pipeline, Pipeline):
            if version:
                raise ValueError("version needs the name of a pipeline, not a Pipeline")
            return await _pipeline_calls.run_inline(self._transport, pipeline, inputs, options)
        if not isinstance(pipeline, str):
            raise TypeError(f"pipeline is {pipeline!r:.80}, but needs to be a Pipeline or a name")
        return await _pipeline_calls.run_named(
            self._transport, pipeline, inputs, version or 0, options
        )

    async def list_pipelines(self) -> dict[str, Pipeline]:
        """The pipelines that the server has, by name, each in its active version."""
        return await _pipeline_calls.list_pipelines(self._transport)

    async def get_pipeline(self, name: str, version: int | None = None) -> PipelineInfo:
        """Describes one version, by default the active one, and lists the others."""
        return await _publishing.describe(self._transport, name, version)

    async def publish(
        self,
        name: str,
        bundle: Bundle | str | os.PathLike[str],
        *,
        version: int | None = None,
        activate: bool = True,
        follow: Mapping[str, str] | None = None,
    ) -> int:
        """Publishes a bundle from tensorops.convert, or its folder, and gives the new version.

        Each table becomes a map of its own, named PIPELINE.VERSION.TABLE. Contents that the server
        has already are copied there, and the rest are uploaded. The version exists only if the
        server then gets the bundle's examples right.

        Args:
            follow: For names from `bundle.maps`, the server's maps to read in their place, as those
                are at each call. They must match in spec. Only the checks' rows are sent.
        """
        return await _publish_bundle.publish(
            self._transport,
            name,
            bundle,
            version=version,
            activate=activate,
            follow=dict(follow or {}),
        )

    async def publish_pipeline(
        self,
        name: str,
        pipeline: Pipeline,
        *,
        checks: Iterable[Check] = (),
        tolerance: tuple[float, float] = _publishing.DEFAULT_TOLERANCE,
        maps: Mapping[str, int] | None = None,
        digests: Mapping[str, str] | None = None,
        follow: Mapping[str, str] | None = None,
        version: int | None = None,
        activate: bool = True,
    ) -> int:
        """Stores a new version of a pipeline, with its ONNX models, and gives its number.

        Args:
            checks: Pairs of inputs and the outputs that they must give, byte for byte.
            tolerance: (rtol, atol), by which floats that come from an ONNX model may differ.
            maps: The id of a map, staged or not, for each map name in `pipeline`. A name that is
                left out is bound to the map that has it now.
            digests: For names in `maps` that are to get maps of their own, the digest that the map
                in `maps` must have. It is copied unless it is staged. All other maps are shared.
            follow: For map names in `pipeline`, the names to read as they are at each call. The
                columns of a table are followed unless `maps` has them.
            version: By default the next. A number is never used twice.
        """
        given = dict(maps or {})
        fields = {
            **_publishing.encode_version(pipeline, checks, tolerance),
            "maps": given,
            "digests": {**dict.fromkeys(given, ""), **(digests or {})},
            "follow": dict(follow or {}),
            "version": version,
            "activate": activate,
        }
        models = model_tables(pipeline)
        missing = {each: table for each, table in models.items() if each not in given}
        return await _publish_bundle.publish_with_tables(self._transport, name, fields, missing)

    async def activate_pipeline(
        self, name: str, version: int, *, expected_active_version: int | None = None
    ) -> None:
        """Has this version answer the callers who name none, if the expected one does now."""
        fields = {"version": version, "expected_active_version": expected_active_version}
        await _publishing.change(self._transport, _contract.ACTIVATE_PIPELINE, name, fields)

    async def rollback_pipeline(self, name: str) -> int:
        """Activates the version that was active before the present one, and gives its number."""
        return await _publishing.roll_back(self._transport, name)

    async def delete_pipeline(
        self, name: str, version: int | None = None, *, all_versions: bool = False
    ) -> None:
        """Removes a version that is not active, or all, with the staged maps that only they use."""
        fields = {"version": version, "all_versions": all_versions}
        await _publishing.change(self._transport, _contract.DELETE_PIPELINE, name, fields)

    async def prune_pipeline(self, name: str, *, keep: int = 2) -> list[int]:
        """Removes all but `keep` versions, and gives those removed.

        It keeps the active one, then those that rollbacks reach, then the newest. Those of the
        newest `keep` that are above the active one stay too, since callers may be trying them out.
        """
        return await _publishing.prune(self._transport, name, keep)

    async def discard_staged_maps(self, map_ids: Iterable[int]) -> None:
        """Frees staged maps that no publish will take. Other ids are passed over."""
        await _publishing.discard_staged(self._transport, map_ids)

    async def open_map(self, name: str) -> AsyncMap:
        """The map of this name, to read and write. Raises MapAbsentError if there is none."""
        return AsyncMap(self._transport, name, (await self.get_map(name)).spec)

    async def empty_tensor_map(
        self,
        name: str,
        spec: MapSpec | None = None,
        *,
        encoding: Encoding | None = None,
        time_to_live: TimeToLive | None = None,
    ) -> MapInfo:
        """Creates an empty map, untyped unless it has a spec. Raises MapExistsError."""
        options = encode_options(encoding, time_to_live)
        request = {
            "map_name": name,
            "spec": encode_spec(spec),
            "options": options if any(options.values()) else None,
        }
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
        encoding: Encoding | None = None,
        encoded: bool = False,
        time_to_live: TimeToLive | None = None,
        position: int = 0,
    ) -> MapInfo:
        """Imports a typed map from arrays of any size, memory-mapped ones included.

        Without a spec, each row of `keys` is a key, and each row of `values` a value. With
        `encoded`, the values are rows of bytes in that `encoding` already, such as PyTorch's
        prepacked weights, and are stored unchanged. The other options are those of import_map.
        """
        entries, spec = prepare_load(keys, values, spec, encoding, encoded)
        async with self.import_map(
            name,
            spec,
            replace=replace,
            expected_map_id=expected_map_id,
            allow_spec_change=allow_spec_change,
            encoding=encoding,
            time_to_live=time_to_live,
            position=position,
        ) as stream:
            await (stream.write_encoded if encoded else stream.write)(*entries)
        return stream.info

    async def load_file(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        key_columns: ColumnList | None = None,
        value_columns: ColumnList | None = None,
        key_type: TypeLike | None = None,
        value_type: TypeLike | None = None,
        encoding: Encoding | None = None,
        time_to_live: TimeToLive | None = None,
        position: int | None = None,
        replace: bool = False,
        expected_map_id: int | None = None,
        allow_empty: bool = False,
        allow_spec_change: bool = False,
        command_options: Sequence[str] = (),
        quiet: bool = False,
    ) -> MapInfo:
        """Streams a file into a typed map, as `tensorops map load` does. A failure changes nothing.

        A file that cannot be read in just one way raises InvalidArgumentError, a ValueError. The
        pure package needs the tensorops command on the PATH.

        Args:
            key_columns: Names, numbers from 1, or ranges such as "2-5". 0 numbers the rows.
            key_type: A dtype, a TensorSpec, or text such as "float16[2,2]".
            position: By default that of a .pb export, and 0 for any other file.
            allow_empty: Lets a file without entries replace a map.
            command_options: More of the command's options, such as ["--no-header"].
            quiet: Leaves out how the file is read, the progress and the count of repeated keys,
                which otherwise go to standard error.
        """
        job = _files.Load(
            name=name,
            path=Path(path),
            key_columns=key_columns,
            value_columns=value_columns,
            key_type=key_type,
            value_type=value_type,
            encoding=encoding,
            time_to_live=time_to_live,
            position=position,
            replace=replace,
            expected_map_id=expected_map_id,
            allow_empty=allow_empty,
            allow_spec_change=allow_spec_change,
            command_options=command_options,
        )
        return await _files.load(self._transport, job, None if quiet else sys.stderr)

    async def export_parquet(
        self, name: str, path: str | os.PathLike[str], *, quiet: bool = False
    ) -> MapInfo:
        """Streams a typed map, as it is at one moment, into the columns "key" and "value".

        The file appears whole or not at all. The pure package needs the tensorops command.
        """
        return await _files.export_parquet(
            self._transport, name, Path(path), None if quiet else sys.stderr
        )

    def import_map(
        self,
        name: str,
        spec: MapSpec | None,
        *,
        replace: bool = False,
        expected_map_id: int | None = None,
        allow_spec_change: bool = False,
        encoding: Encoding | None = None,
        time_to_live: TimeToLive | None = None,
        position: int = 0,
    ) -> AsyncImportStream:
        """A context manager that uploads a map, and publishes it when its block ends.

        Args:
            spec: None for an untyped map.
            replace: Without it, a name in use raises MapExistsError.
            expected_map_id: Raises MapIdMismatchError unless the map being replaced has this id.
            allow_spec_change: Lets the new map's spec differ from that of the one it replaces.
            encoding: How to keep float32 vectors in less memory. Without it, a replacement of the
                same spec keeps the old map's, which "none" drops.
            time_to_live: Seconds or a timedelta, from a row's last write until it is absent.
                Without it, a replacement keeps the old map's, which "none" drops.
            position: Where the rows stand in a stream of changes. See apply_changes.
        """
        return import_map(
            self._transport,
            name,
            spec,
            replace=replace,
            expected_map_id=expected_map_id,
            allow_spec_change=allow_spec_change,
            encoding=encoding,
            time_to_live=time_to_live,
            position=position,
        )

    def stage_map(
        self,
        spec: MapSpec | None,
        *,
        encoding: Encoding | None = None,
        time_to_live: TimeToLive | None = None,
        position: int = 0,
        digest: str = "",
        read_only: bool = False,
    ) -> AsyncImportStream:
        """As import_map, for a map without a name. It vanishes unless publish_pipeline takes it.

        `digest` is your hash of the contents, which MapInfo shows until the map is written to.
        A map that is `read_only` refuses every later write.
        """
        return stage_map(
            self._transport,
            spec,
            encoding=encoding,
            time_to_live=time_to_live,
            position=position,
            digest=digest,
            read_only=read_only,
        )

    async def apply_changes(
        self,
        changes: Mapping[str, Change | tuple[ArrayLike, ArrayLike] | Any],
        *,
        position: int = 0,
        expected_position: int | None = None,
    ) -> None:
        """Changes several typed maps or tables in one step, which readers see all or none of.

        After UnavailableError or DeadlineExceededError, a map's position tells whether it happened.

        Args:
            changes: By map name, a Change or a pair of keys and values. Arrays and tensors are sent
                in the dtype that they have. Python values take the map's, which costs a call.
                By a table's name, a Change or a frame of rows. A frame may leave out columns only
                for keys that the table has.
            position: Your offset in a stream of changes, stored with the rows. Raises
                PositionMismatchError unless it is beyond that of each map. 0 leaves theirs alone.
            expected_position: Raises PositionMismatchError unless each map is exactly there.
        """
        encoded = [await self._encode_change(name, change) for name, change in changes.items()]
        request = {
            "changes": encoded,
            "position": encode_position("position", position),
            "expected_position": encode_position("expected_position", expected_position),
        }
        await self._transport.call(_contract.APPLY_CHANGES, request)

    async def _encode_change(self, name: str, change: Any) -> Mapping[str, Any]:
        if isinstance(change, tuple) and len(change) == 2:
            change = Change(*change)
        elif isinstance(change, Mapping) or _foreign.is_tabular(change):
            change = Change(rows=change)
        if not isinstance(change, Change):
            raise TypeError(
                f"changes[{name!r}] needs to be a Change, a tuple (keys, values), or a frame"
            )
        if change.rows is not None:
            return await _tables.encode_change(self._transport, name, change)
        try:
            spec = (await self.get_map(name)).spec if needs_spec(change) else None
        except MapAbsentError:
            if not await _tables.list_tables(self._transport, name):
                raise
            return await _tables.encode_change(self._transport, name, change)
        return encode_change(name, change, spec)

    async def load_table(
        self,
        name: str,
        source: Any,
        *,
        key: str,
        columns: Sequence[str] | None = None,
        pad: Mapping[str, tuple[int, Any]] | None = None,
        types: Mapping[str, TypeLike] | None = None,
        replace: bool = False,
        allow_empty: bool = False,
        allow_spec_change: bool = False,
        position: int = 0,
        quiet: bool = False,
    ) -> TableInfo:
        """Streams a table of features, and names all its columns in one step.

        A null, a list that does not fit or a repeated key raises ValueError, and changes nothing.

        Args:
            source: A frame, a dict of columns, an Arrow table or reader, or a path. For a path,
                the pure package needs the command on the PATH.
            key: The column of ids, which are integers or strings.
            columns: Those to load. By default, all.
            pad: For a column of lists that differ in length, (width, fill).
            types: The dtypes of any columns. A replacement keeps the types and the padding that the
                table has, unless `allow_spec_change`, which also lets it drop columns.
            allow_empty: Lets a replacement have no rows.
            quiet: Leaves out a file's progress, which otherwise goes to standard error.
        """
        job = _tables.TableLoad(
            name=name,
            key=key,
            columns=[columns] if isinstance(columns, str) else columns,
            pad=pad or {},
            types={each: Type.parse(dtype) for each, dtype in (types or {}).items()},
            replace=replace,
            allow_empty=allow_empty,
            allow_spec_change=allow_spec_change,
            position=position,
        )
        return await _tables.load(self._transport, job, source, None if quiet else sys.stderr)

    async def get_table(self, name: str) -> TableInfo:
        """Describes a table. Raises MapAbsentError if there is none."""
        return await _tables.get_table(self._transport, name)

    async def list_tables(self) -> list[TableInfo]:
        """Describes every table, in order of name."""
        return await _tables.list_tables(self._transport)

    async def delete_table(self, name: str) -> None:
        """Deletes a table and its maps, unless a published version reads it."""
        await self._transport.call(_contract.DELETE_TABLE, {"table_name": name})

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
        return await _catalogue.get_map(self._transport, name)

    async def list_maps(self) -> list[MapInfo]:
        """Describes every map, in order of name."""
        return await _catalogue.list_maps(self._transport)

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
