"""Sends a map to the server."""

from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._contract import GET_MAP, IMPORT_MAP
from .._dtypes import STRING, Array
from .._errors import MapAbsentError
from .._messages import _encodings, _wire
from .._messages._map_messages import (
    TimeToLive,
    as_encoded_entries,
    as_entries,
    count_entries,
    decode_info,
    encode_options,
    encode_position,
    encode_spec,
)
from .._transport._connection import Upload
from .._transport._transport import Transport
from .._types import MapEntries, MapInfo, MapSpec
from .._values._tensors import FLOAT32, as_tensor, is_float

# Large enough to hide the cost of a message, and far below any limit that a server would set.
_MESSAGE_BYTES = 512 * 1024
# About what a string costs besides its text, on the wire or decoded.
_STRING_OVERHEAD = 16


class AsyncImportStream:
    """Uploads a map, which no reader sees until the `async with` block ends.

    A block that ends with an exception changes nothing. Get one from AsyncClient.import_map.
    """

    def __init__(
        self,
        transport: Transport,
        name: str,
        spec: MapSpec | None,
        options: _wire.Fields,
        encoding: str | None = None,
        time_to_live: TimeToLive | None = None,
        read_only: bool = False,
    ) -> None:
        self._transport = transport
        self._header: dict[str, Any] = {"map_name": name, "spec": encode_spec(spec), **options}
        self._chosen = encode_options(encoding, time_to_live)
        if read_only:
            self._chosen["read_only"] = True
        self._spec = spec
        self._encoding = encoding
        self._upload: Upload | None = None
        self._used = False
        self._entry_count = 0
        self._failure: BaseException | None = None
        self._info: MapInfo | None = None

    @property
    def info(self) -> MapInfo:
        """The map as it was published, once the block has ended."""
        if self._info is None:
            raise ValueError("the map is published only when the `with` block ends")
        return self._info

    async def write(
        self, keys: ArrayLike, values: ArrayLike, *, write_times: ArrayLike | None = None
    ) -> None:
        """Sends a batch of any size, or one entry of an untyped map, at the server's pace.

        The server's refusal may show only at a later write, or at the end of the block.

        Args:
            write_times: For a map with a time to live, when each row was written, in microseconds
                since 1970. By default, now.
        """
        self._open_upload()
        await self._write(as_entries(keys, values, self._spec), "values", write_times)

    async def write_encoded(
        self, keys: ArrayLike, rows: ArrayLike, *, write_times: ArrayLike | None = None
    ) -> None:
        """As write, for rows that are in the map's encoding already: uint8, [rows, bytes a row].

        They are stored unchanged. PyTorch's prepacked weights are such rows.
        """
        self._open_upload()
        entries = as_encoded_entries(keys, rows, self._spec, self._encoding)
        await self._write(entries, "encoded_values", write_times)

    async def _write(self, entries: MapEntries, field: str, write_times: ArrayLike | None) -> None:
        times = None
        if write_times is not None:
            times = as_tensor("write_times", write_times, np.dtype(np.int64))
        # Floats that are about to be rounded to an encoding may be of any width.
        widens = _encodings.is_packed(self._encoding) and is_float(entries.values.dtype)
        try:
            for (keys, values), part_times in _cut(entries, times, self._spec):
                sent = values.astype(FLOAT32, copy=False) if widens else values
                await self._send(
                    {"entries": {"keys": keys, field: sent, "write_times": part_times}}
                )
        except BaseException as failure:
            # Part of the batch may have been sent, so the import must not commit even if the caller
            # catches the error.
            self._failure = failure
            raise
        self._entry_count += count_entries(entries.keys, self._spec)

    async def __aenter__(self) -> Self:
        if self._used:
            raise ValueError("an import stream serves one `with` block")
        self._used = True
        header = {**self._header, "options": await self._options()}
        self._upload = await self._transport.upload(IMPORT_MAP, {"header": header})
        return self

    async def _options(self) -> _wire.Fields | None:
        """A replacement inherits all options or none, so the old map's fill in those not given."""
        if not self._chosen or not self._header.get("replace"):
            return self._chosen or None
        try:
            reply = await self._transport.call(GET_MAP, {"map_name": self._header["map_name"]})
        except MapAbsentError:
            return self._chosen
        inherited = {field.name: value for field, value in reply.plain.info.options.ListFields()}
        if decode_info(reply.plain.info).spec != self._spec:
            inherited.pop("encoding", None)
        return inherited | self._chosen

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        upload = self._open_upload()
        try:
            if error is None:
                if self._failure:
                    raise self._failure
                reply = await upload.finish({"commit": {"entry_count": self._entry_count}})
                self._info = decode_info(reply.plain.info)
        finally:
            self._upload = None
            upload.cancel()

    async def _send(self, fields: _wire.Fields) -> None:
        if self._failure:
            raise self._failure
        await self._open_upload().write(fields)

    def _open_upload(self) -> Upload:
        if self._upload is None:
            raise ValueError("an import stream is open only inside its `with` block")
        return self._upload


def import_map(
    transport: Transport,
    name: str,
    spec: MapSpec | None,
    *,
    replace: bool,
    expected_map_id: int | None,
    allow_spec_change: bool = False,
    encoding: str | None,
    time_to_live: TimeToLive | None,
    position: int,
) -> AsyncImportStream:
    options = {
        "replace": replace,
        "expected_map_id": expected_map_id,
        "allow_spec_change": allow_spec_change,
        "position": encode_position("position", position),
    }
    return AsyncImportStream(transport, name, spec, options, encoding, time_to_live)


def stage_map(
    transport: Transport,
    spec: MapSpec | None,
    *,
    encoding: str | None,
    time_to_live: TimeToLive | None,
    position: int = 0,
    digest: str,
    read_only: bool,
) -> AsyncImportStream:
    options = {
        "staged": True,
        "digest": digest,
        "position": encode_position("position", position),
    }
    return AsyncImportStream(transport, "", spec, options, encoding, time_to_live, read_only)


def _cut(
    entries: MapEntries, times: Array | None, spec: MapSpec | None
) -> Iterator[tuple[MapEntries, Array | None]]:
    """Halves a batch until its parts are small, which also copes with strings of uneven length."""
    keys, values = entries
    batch = keys.shape[: max(0, keys.ndim - len(spec.key.shape))] if spec else ()
    # A batch that does not fit the spec is sent whole, so that the server's error describes what
    # the caller passed.
    fits = values.shape[: len(batch)] == batch and (times is None or times.shape == batch)
    if not batch or not fits or _is_small(entries):
        yield entries, times
        return
    middle = len(keys) // 2
    parts: list[Any] = [np.s_[:middle], np.s_[middle:]] if middle else [np.s_[0, ...]]
    for part in parts:
        part_times = None if times is None else times[part]
        yield from _cut(MapEntries(keys[part], values[part]), part_times, spec)


def _is_small(entries: MapEntries) -> bool:
    left = _MESSAGE_BYTES - tensor_size(entries.values)
    return tensor_size(entries.keys, left) <= left


def tensor_size(array: Array, limit: int = _MESSAGE_BYTES) -> int:
    if array.dtype != STRING:
        return array.nbytes
    # Past the limit, the text need not be measured.
    overhead = array.size * _STRING_OVERHEAD
    return overhead if overhead > limit else overhead + sum(map(len, array.ravel().tolist()))
