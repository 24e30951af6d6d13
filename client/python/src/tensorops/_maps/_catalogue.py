"""Describes the server's maps."""

from collections.abc import Iterable

from .. import _contract
from .._messages._map_messages import decode_info
from .._transport._transport import Transport
from .._types import MapInfo


async def get_map(transport: Transport, name: str) -> MapInfo:
    return decode_info((await transport.call(_contract.GET_MAP, {"map_name": name})).plain.info)


async def list_maps(transport: Transport, digests: Iterable[str] = ()) -> list[MapInfo]:
    """With `digests`, only the first map that has each."""
    reply = await transport.call(_contract.LIST_MAPS, {"digests": list(digests)})
    return [decode_info(info) for info in reply.plain.maps]
