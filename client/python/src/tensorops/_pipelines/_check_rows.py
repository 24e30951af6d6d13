"""The rows that a bundle's checks read from its tables, for a version that follows other maps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _contract
from .._dtypes import Array
from .._messages import _wire
from .._transport._transport import Transport
from . import _publishing
from ._bundle import SavedTable, Table


async def find(
    transport: Transport,
    name: str,
    request: _wire.Fields,
    tables: Mapping[str, Table | SavedTable],
) -> list[_wire.Fields]:
    """The `check_rows` for a request to publish. Only the server knows the keys of its steps."""
    asked: dict[str, Array] = {}
    rows: dict[str, _wire.Fields] = {}
    wanted: dict[str, Array] = {each: np.empty(0, np.int64) for each in tables}

    def read_new() -> bool:
        new = [k for k in tables if k not in asked or asked[k].tolist() != wanted[k].tolist()]
        for each in new:
            asked[each] = wanted[each]
            rows[each] = {"map_name": each, **_rows_of(tables[each], wanted[each])}
        return bool(new)

    while await transport.offload(read_new):
        fields = {**request, "check_rows": list(rows.values())}
        reply = await _publishing.change(transport, _contract.FIND_CHECK_KEYS, name, fields)
        wanted = reply.named_tensors("keys")
    return list(rows.values())


def _rows_of(table: Table | SavedTable, keys: Array) -> dict[str, Any]:
    info = table.info()
    field = "encoded_values" if info.options.encoding else "values"
    found = table.rows_of(keys, field) if len(keys) else []
    return {
        "spec": info.spec,
        "encoding": info.options.encoding,
        "entries": [{"keys": each, field: values} for each, values in found if len(each)],
    }
