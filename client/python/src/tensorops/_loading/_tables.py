"""Loads tables of features, and changes their rows."""

import operator
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
from grpc import StatusCode

from .. import _contract
from .._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, Array
from .._errors import MapAbsentError, MapExistsError
from .._maps._import_stream import tensor_size
from .._messages import _wire
from .._messages._map_messages import decode_tensor_spec, encode_position, encode_tensor_spec
from .._transport._connection import Upload
from .._transport._transport import Transport
from .._types import Change, TableInfo, TensorSpec
from . import _table_columns
from ._columns import Type, quoted
from ._table_columns import Wanted, as_column, naming_column

# Each column's part of a message is large enough to hide the cost of adding it to its map.
_MESSAGE_BYTES = 2 << 20
_MOST_PADDED_WIDTH = 1 << 20
_COLUMNS_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class TableLoad:
    """All that a user has asked of a load."""

    name: str
    key: str
    columns: Sequence[str] | None
    pad: Mapping[str, tuple[int, Any]]
    types: Mapping[str, Type]
    replace: bool
    allow_empty: bool
    allow_spec_change: bool
    position: int

    def flags(self) -> list[str]:
        pads = self.paddings().items()
        switches = "replace", "allow_empty", "allow_spec_change"
        return [
            f"--key={self.key}",
            f"--position={encode_position('position', self.position)}",
            *(f"--column={name}" for name in self.columns or ()),
            *(f"--pad={name}={width},{fill}" for name, (width, fill) in pads),
            *(f"--type={name}={Type(each.dtype)}" for name, each in self.types.items()),
            *(f"--{name.replace('_', '-')}" for name in switches if getattr(self, name)),
        ]

    def paddings(self) -> dict[str, tuple[int, str]]:
        paddings = {}
        for name, given in self.pad.items():
            is_pair = isinstance(given, tuple | list) and len(given) == 2
            if not is_pair or not 0 < operator.index(given[0]) <= _MOST_PADDED_WIDTH:
                raise ValueError(
                    f"pad[{name!r}] is {given!r:.80}, but needs to be (width, fill), with a width "
                    f"from 1 to {_MOST_PADDED_WIDTH}"
                )
            paddings[name] = int(given[0]), _table_columns.fill_text(given[1])
        return paddings


async def list_tables(transport: Transport, name: str = "") -> list[TableInfo]:
    reply = await transport.call(_contract.LIST_TABLES, {"table_name": name})
    return [_decode_info(info) for info in reply.plain.tables]


async def get_table(transport: Transport, name: str) -> TableInfo:
    for info in await list_tables(transport, name):
        if info.name == name:
            return info
    raise MapAbsentError(f"there is no table named {name!r}", StatusCode.NOT_FOUND, "MAP_ABSENT")


async def load(transport: Transport, job: TableLoad, source: Any, log: TextIO | None) -> TableInfo:
    old = next(iter(await list_tables(transport, job.name or " ")), None)
    if old and not job.replace:
        message = f'table "{job.name}" exists; give replace=True to replace it'
        raise MapExistsError(message, StatusCode.ALREADY_EXISTS)
    if isinstance(source, str | os.PathLike):
        await transport.offload(lambda: os.stat(source))
        arguments = ["table", "load", *job.flags(), "--", job.name, os.fspath(source)]
        await transport.run_command(arguments, log)
        return await get_table(transport, job.name)
    batches = _table_columns.frame_batches(source, job.key)
    wanted = _wanted(job, None if job.allow_spec_change else old)
    with closing(_converted(batches, job, wanted)) as converted:
        return await _upload(transport, job, converted, wanted)


async def encode_change(transport: Transport, name: str, change: Change) -> _wire.Fields:
    table = await get_table(transport, name)
    wanted = _wanted_by(table)
    if change.keys is not None or change.values is not None or change.expected_map_id:
        raise ValueError(f"{name!r} is a table, which takes a frame, or a Change with rows")
    fields: dict[str, Any] = {"map_name": name}
    if change.erase_keys is not None:
        with naming_column(table.key, 0):
            fields["erase_keys"] = _column(change.erase_keys, wanted[table.key])
    if change.rows is not None:
        columns = _table_columns.frame_columns(change.rows, table.key)
        _require_columns([table.key], columns)
        _require_columns(columns, wanted, f"table {quoted(name)}")
        if len(columns) == 1:
            raise ValueError(f"the rows for {name!r} have no column beside the key")
        for each, column in columns.items():
            with naming_column(each, 0):
                columns[each] = _column(column, wanted[each])
        fields |= {"keys": columns.pop(table.key), "columns": columns}
    return fields


def _decode_info(info: Any) -> TableInfo:
    columns = info.schema.columns
    return TableInfo(
        name=info.name,
        key=info.schema.key,
        key_dtype=DTYPE_OF_NUMBER[info.schema.key_dtype],
        columns={each.name: decode_tensor_spec(each.spec) for each in columns},
        fills={each.name: each.fill for each in columns if each.HasField("fill")},
        maps=dict(zip((each.name for each in columns), info.map_names, strict=True)),
        size=info.size,
        position=info.position,
    )


def _wanted_by(table: TableInfo) -> dict[str, Wanted]:
    columns = table.columns.items()
    return {table.key: Wanted(table.key_dtype, ())} | {
        name: Wanted(spec.dtype, spec.shape, table.fills.get(name)) for name, spec in columns
    }


def _wanted(job: TableLoad, old: TableInfo | None) -> dict[str, Wanted]:
    wanted = _wanted_by(old) if old else {}
    if old:
        wanted[job.key] = wanted.pop(old.key)
    for name, (width, fill) in job.paddings().items():
        wanted[name] = wanted.get(name, Wanted())._replace(shape=(width,), fill=fill)
    for name, chosen in job.types.items():
        wanted[name] = wanted.get(name, Wanted())._replace(dtype=chosen.dtype)
    return wanted


def _require_columns(names: Iterable[str], present: Mapping[str, Any], owner: str = "it") -> None:
    for name in names:
        if name not in present:
            shown = [*map(quoted, list(present)[:_COLUMNS_SHOWN])]
            shown += ["..."] * (len(present) > _COLUMNS_SHOWN)
            raise ValueError(f"there is no column {quoted(name)}; {owner} has {', '.join(shown)}")


def _column(column: Any, wanted: Wanted) -> Array:
    array = as_column(column, wanted)
    return array if array.size or wanted.dtype is None else np.empty(array.shape, wanted.dtype)


def _converted(
    batches: Iterator[Mapping[str, Any]], job: TableLoad, wanted: dict[str, Wanted]
) -> Generator[dict[str, Array], None, None]:
    """The key and then the columns. The first batch completes `wanted`."""
    names: list[str] = []
    done = 0
    for batch in batches:
        if not names:
            names = list(dict.fromkeys([job.key, *(job.columns or batch)]))
            _require_columns([*names, *job.pad, *job.types], batch)
        arrays = {}
        for name in names:
            known = wanted.get(name, Wanted())
            with naming_column(name, done):
                array = arrays[name] = _column(batch[name], known)
            wanted[name] = Wanted(array.dtype, array.shape[1:], known.fill)
        done += len(arrays[job.key])
        yield arrays


async def _upload(
    transport: Transport,
    job: TableLoad,
    batches: Iterator[dict[str, Array]],
    wanted: Mapping[str, Wanted],
) -> TableInfo:
    if (batch := await transport.offload(lambda: next(batches, None))) is None:
        raise ValueError("there are no rows to infer types from")
    columns = [
        {"name": name, "spec": _spec_of(array), "fill": wanted[name].fill}
        for name, array in batch.items()
        if name != job.key
    ]
    if batch[job.key].ndim != 1:
        raise ValueError(f"the key {quoted(job.key)} has lists, but needs one id in each row")
    key_dtype = NUMBER_OF_DTYPE[batch[job.key].dtype]
    header = {
        "table_name": job.name,
        "schema": {"key": job.key, "key_dtype": key_dtype, "columns": columns},
        "replace": job.replace,
        "allow_spec_change": job.allow_spec_change,
        "allow_empty": job.allow_empty,
        "position": encode_position("position", job.position),
    }
    upload = await transport.upload(_contract.LOAD_TABLE, {"header": header})
    try:
        rows = 0
        while batch is not None:
            await _send(upload, list(batch.values()))
            rows += len(batch[job.key])
            batch = await transport.offload(lambda: next(batches, None))
        reply = await upload.finish({"commit": {"row_count": rows}})
    finally:
        upload.cancel()
    return _decode_info(reply.plain.info)


def _spec_of(rows: Array) -> _wire.Fields:
    return encode_tensor_spec(TensorSpec(rows.dtype, rows.shape[1:]))


async def _send(upload: Upload, arrays: list[Array]) -> None:
    """Halves the rows until their message is small."""
    size = sum(tensor_size(array, _MESSAGE_BYTES) for array in arrays)
    if size > _MESSAGE_BYTES and (middle := len(arrays[0]) // 2):
        await _send(upload, [array[:middle] for array in arrays])
        await _send(upload, [array[middle:] for array in arrays])
    else:
        await upload.write({"rows": {"keys": arrays[0], "columns": arrays[1:]}})
