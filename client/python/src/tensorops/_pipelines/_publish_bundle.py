"""Publishes a version together with the tables that it reads."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import asdict

from .._errors import Error, MapAbsentError
from .._maps._catalogue import list_maps
from .._maps._import_stream import stage_map
from .._messages import _reply, _wire
from .._messages._map_messages import decode_options, decode_tensor_spec
from .._transport._transport import Transport
from .._types import MapSpec
from . import _check_rows, _publishing
from ._bundle import PART, Bundle, SavedTable, Table

# A publish gets the client's timeout once more for this much that the server may copy or load.
_BYTES_PER_TIMEOUT = 256 << 20


async def publish(
    transport: Transport,
    name: str,
    bundle: Bundle | str | os.PathLike[str],
    *,
    version: int | None = None,
    activate: bool = True,
    follow: Mapping[str, str],
) -> int:
    """Client.publish."""
    if isinstance(bundle, str | os.PathLike):
        folder = bundle
        bundle = await transport.offload(lambda: Bundle.load(folder))
    if not isinstance(bundle, Bundle):
        raise TypeError(
            f"bundle is {type(bundle).__name__}, but needs to be a Bundle from tensorops.convert, "
            "or its folder"
        )
    if unknown := [each for each in follow if each not in bundle.maps]:
        raise ValueError(f"follow has {unknown}, but the bundle's maps are {bundle.maps}")
    fields = _publishing.encode_version(bundle.pipeline, bundle._checks, bundle._tolerance)
    fields |= {
        "maps": {},
        "digests": {},
        "follow": follow,
        "version": version,
        "activate": activate,
    }
    return await publish_with_tables(transport, name, fields, bundle._tables)


async def publish_with_tables(
    transport: Transport,
    name: str,
    fields: _wire.Fields,
    tables: Mapping[str, Table | SavedTable],
) -> int:
    """Sends a request to publish, after adding to its `maps` one for each of the tables.

    Of those that it follows, only the rows that its checks read are sent.
    """
    if not tables:
        return await _publishing.publish(transport, name, fields)
    followed = {each: table for each, table in tables.items() if each in fields["follow"]}
    tables = {each: table for each, table in tables.items() if each not in followed}
    digests = await transport.offload(lambda: {each: tables[each].digest for each in tables})
    timeout, size = transport.limits.timeout, sum(table.nbytes for table in tables.values())
    publisher = transport.with_timeout(timeout and timeout * (1 + size / _BYTES_PER_TIMEOUT))

    async def attempt(ids: dict[str, int]) -> int:
        staged: list[int] = []
        try:
            for map_name, digest in digests.items():
                if digest not in ids:
                    ids[digest] = await _stage(transport, tables[map_name])
                    staged.append(ids[digest])
            maps = fields["maps"] | {each: ids[digest] for each, digest in digests.items()}
            request = {**fields, "maps": maps, "digests": fields["digests"] | digests}
            if followed:
                request["check_rows"] = await _check_rows.find(publisher, name, request, followed)
            return await _publishing.publish(publisher, name, request)
        except BaseException:
            if staged:
                # If this fails too, the maps go when their time is up.
                with contextlib.suppress(Error, ValueError):
                    await _publishing.discard_staged(transport.with_timeout(2), staged)
            raise

    copies = await list_maps(transport, digests.values()) if digests else []
    present = {info.digest: info.map_id for info in copies}
    try:
        return await attempt(dict(present))
    except MapAbsentError:
        if not present:
            raise
    # A map that was to be copied has been deleted or written to meanwhile.
    return await attempt({})


async def _stage(transport: Transport, table: Table | SavedTable) -> int:
    parts = (_reply.decode(PART, part) for part in table.parts())
    info = next(parts).plain.info
    spec = MapSpec(decode_tensor_spec(info.spec.key), decode_tensor_spec(info.spec.value))
    options = asdict(decode_options(info.options))
    async with stage_map(transport, spec, digest=table.digest, **options) as stream:
        for part in parts:
            entries = part.message("entries")
            keys, times = entries.tensor("keys"), next(iter(entries.tensors("write_times")), None)
            if options["encoding"]:
                rows = entries.tensor("encoded_values")
                await stream.write_encoded(keys, rows, write_times=times)
            else:
                await stream.write(keys, entries.tensor("values"), write_times=times)
    return stream.info.map_id
