"""Loads a map from a file, and exports one, by the command's readers and writers."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from google.protobuf import json_format
from grpc import StatusCode

from .._contract import message_class
from .._errors import MapAbsentError, MapExistsError
from .._maps._catalogue import get_map
from .._messages._encodings import Encoding
from .._messages._map_messages import TimeToLive, decode_info, encode_options, encode_position
from .._transport._transport import Transport
from .._types import MapInfo
from ._columns import Type, TypeLike

# Names, numbers from 1 and ranges such as "2-5", as a list or with commas between them.
ColumnList: TypeAlias = str | int | Sequence[str | int]


@dataclass(frozen=True, kw_only=True)
class Load:
    """All that a user has asked of a load."""

    name: str
    path: Path
    key_columns: ColumnList | None
    value_columns: ColumnList | None
    key_type: TypeLike | None
    value_type: TypeLike | None
    encoding: Encoding | None
    time_to_live: TimeToLive | None
    # None takes that of a .pb export, or else 0.
    position: int | None
    replace: bool
    expected_map_id: int | None
    allow_empty: bool
    allow_spec_change: bool
    command_options: Sequence[str]

    def flags(self) -> list[str]:
        lifetime: Any = self.time_to_live
        if span := encode_options(None, lifetime).get("time_to_live"):
            lifetime = f"{span['seconds']}s{span['nanos']}ns"
        options = {
            "key-columns": _joined(self.key_columns),
            "value-columns": _joined(self.value_columns),
            "key-type": None if self.key_type is None else Type.parse(self.key_type),
            "value-type": None if self.value_type is None else Type.parse(self.value_type),
            "encoding": self.encoding,
            "time-to-live": lifetime,
            "position": encode_position("position", self.position),
            "expect-id": self.expected_map_id,
        }
        switches = "replace", "allow_empty", "allow_spec_change"
        return [
            *(f"--{name}={value}" for name, value in options.items() if value is not None),
            *(f"--{name.replace('_', '-')}" for name in switches if getattr(self, name)),
            *self.command_options,
        ]


def _joined(columns: ColumnList | None) -> str | None:
    if columns is None:
        return None
    items = [columns] if isinstance(columns, str | int) else columns
    # The sign keeps a number from being taken for a name, since pandas names columns "0", "1"...
    if not (text := ",".join(each if isinstance(each, str) else f"{each:+}" for each in items)):
        raise ValueError("key_columns or value_columns is empty")
    return text


async def load(transport: Transport, job: Load, log: TextIO | None) -> MapInfo:
    """`log` gets how the file is read, and the progress."""
    await transport.offload(job.path.stat)
    if not job.replace and await _exists(transport, job.name):
        message = f'map "{job.name}" exists; give replace=True to replace it'
        raise MapExistsError(message, StatusCode.ALREADY_EXISTS)
    # An absolute path cannot be "-", which stands for standard input.
    path = job.path.absolute() if job.path == Path("-") else job.path
    await transport.run_command(["map", "load", *job.flags(), "--", job.name, str(path)], log)
    return await get_map(transport, job.name)


async def _exists(transport: Transport, name: str) -> bool:
    try:
        await get_map(transport, name)
    except MapAbsentError:
        return False
    return True


async def export_parquet(
    transport: Transport, name: str, path: Path, log: TextIO | None
) -> MapInfo:
    with tempfile.TemporaryDirectory() as folder:
        info = Path(folder, "info.json")
        options = ["--format=parquet", f"--output={path.absolute()}", f"--info={info}"]
        await transport.run_command(["map", "export", *options, "--", name], log)
        message = message_class("tensorops.v1.MapInfo")()
        return decode_info(json_format.Parse(info.read_bytes(), message))
