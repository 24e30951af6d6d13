"""Receives a map from the server."""

from typing import Self

import grpc

from .._contract import EXPORT_MAP
from .._errors import Error
from .._messages import _reply
from .._messages._map_messages import count_entries, decode_info
from .._transport._connection import Download
from .._transport._transport import Transport
from .._types import MapEntries, MapInfo


class ExportStream:
    """Downloads a snapshot of a map. A stream that is cut short is an error."""

    def __init__(self, download: Download, info: MapInfo, field: str) -> None:
        self.info = info
        self._download = download
        self._values_field = field
        self._entry_count = 0

    @classmethod
    async def open(cls, transport: Transport, name: str, *, encoded: bool = False) -> Self:
        """With `encoded`, the values are the rows as they are stored, instead of floats."""
        request = {"map_name": name, "encoded": encoded}
        download, first = await transport.download(EXPORT_MAP, request)
        try:
            reply = first or _reply.decode(EXPORT_MAP.response_type, b"")
            info = decode_info(reply.plain.info)
            if encoded and not info.options.encoding:
                raise TypeError(f"encoded=True needs a map with an encoding, but {name!r} has none")
            return cls(download, info, "encoded_values" if encoded else "values")
        except (Error, TypeError):
            download.cancel()
            raise

    async def read(self) -> MapEntries | None:
        """The next batch, or None once all `info.size` entries have come."""
        if (reply := await self._download.read()) is None:
            if self._entry_count == self.info.size:
                return None
        else:
            part = reply.message("entries")
            entries = MapEntries(part.tensor("keys"), part.tensor(self._values_field))
            self._entry_count += count_entries(entries.keys, self.info.spec)
            if self._entry_count <= self.info.size:
                return entries
        raise Error(
            f"the export had {self._entry_count} entries, but the map has {self.info.size}",
            grpc.StatusCode.DATA_LOSS,
        )

    def close(self) -> None:
        self._download.cancel()
