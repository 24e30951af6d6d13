"""Loads a map from a file, and exports one. Parquet is read here, and all else in C++."""

import functools
import math
import os
import shutil
import stat
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self, TextIO

from grpc import StatusCode

from .._contract import GET_SERVER_INFO
from .._dtypes import STRING
from .._errors import (
    MapAbsentError,
    MapExistsError,
    ResourceExhaustedError,
)
from .._maps._catalogue import get_map
from .._maps._export_stream import ExportStream
from .._maps._import_stream import import_map
from .._messages import _encodings
from .._messages._encodings import Encoding
from .._messages._map_messages import TimeToLive, encode_options, encode_position
from .._transport._transport import Transport
from .._types import MapInfo, MapSpec
from .._values._tensors import FLOAT32
from ._columns import Choices, Type, show

if TYPE_CHECKING:
    from ._parquet import Reader

_PARQUET_SUFFIXES = (".parquet", ".pq")
_ROWS_SHOWN = 5
# Seconds between reports of progress, on a terminal and elsewhere.
_REWRITE_INTERVAL, _LINE_INTERVAL = 0.2, 5.0


@dataclass(frozen=True, kw_only=True)
class Load:
    """All that a user has asked of a load. `log` gets how the file is read, and the progress."""

    name: str
    path: Path
    choices: Choices
    encoding: Encoding | None
    time_to_live: TimeToLive | None
    # None takes that of a .pb export, or else 0.
    position: int | None
    replace: bool
    expected_map_id: int | None
    allow_empty: bool
    allow_spec_change: bool
    log: TextIO | None


async def load(transport: Transport, job: Load, command_options: Sequence[str]) -> MapInfo:
    if not await transport.offload(lambda: is_parquet(job.path)):
        await _replaced_spec(transport, job)
        options = [*_flags(job), *command_options]
        await transport.load(["map", "load", *options, "--", job.name, str(job.path)], job.log)
        return await get_map(transport, job.name)
    if command_options:
        raise ValueError(f"{job.path} is Parquet, which takes no command_options")
    info, rows = await load_parquet(transport, job)
    if job.log:
        job.log.write(describe_repeats(rows - info.size))
    return info


def describe_repeats(rows: int) -> str:
    """A line for people, or nothing if no row repeated a key."""
    if rows <= 0:
        return ""
    return f"{counted(rows, 'row', 'rows')} repeated a key; the last of each was kept.\n"


def is_parquet(path: Path) -> bool:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        # The command reads the folder of a safetensors model.
        return not any(
            chain(*map(path.glob, ("[!.]*.safetensors", "[!.]*.safetensors.index.json")))
        )
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return True
    if not stat.S_ISREG(mode):
        return False
    with path.open("rb") as file:
        # A text file may start with PAR1 too, so check the footer.
        return file.read(4) == b"PAR1" and file.seek(-4, os.SEEK_END) > 0 and file.read() == b"PAR1"


async def load_parquet(transport: Transport, job: Load) -> tuple[MapInfo, int]:
    """Gives the map, and the number of rows read, which includes those that repeated a key."""
    old = await _replaced_spec(transport, job)
    reader = await transport.offload(lambda: _open(job, old))
    if not reader.rows and job.replace and not job.allow_empty:
        option = job.choices.option("allow_empty", True)
        raise ValueError(f"{job.path} has no entries; give {option} to replace a map with none")
    # No encoding, and no likely share of repeated keys, shrinks a map to a tenth of its rows.
    capacity = (await transport.call(GET_SERVER_INFO, {})).plain.max_map_bytes
    if capacity and (size := reader.rows * _least_row_bytes(reader.spec)) // 10 > capacity:
        message = f"{job.path} has {size} bytes of entries, but the server holds at most {capacity}"
        raise ResourceExhaustedError(message, StatusCode.RESOURCE_EXHAUSTED, "STORE_FULL")

    stream = import_map(
        transport,
        job.name,
        reader.spec,
        replace=job.replace,
        expected_map_id=job.expected_map_id,
        allow_spec_change=job.allow_spec_change,
        encoding=job.encoding,
        time_to_live=job.time_to_live,
        position=job.position or 0,
    )
    # The next batch is decoded while this one is sent.
    with (
        closing(reader.batches()) as batches,
        ThreadPoolExecutor(1) as ahead,
        _Progress(job.log, reader.rows) as progress,
    ):
        coming = ahead.submit(next, batches, None)
        async with stream:
            while entries := await transport.offload(coming.result):
                coming = ahead.submit(next, batches, None)
                await stream.write(*entries)
                progress.add(len(entries.keys))
    return stream.info, reader.rows


async def preview(transport: Transport, job: Load) -> str:
    """Reads all of a Parquet file as a load would, and gives its first entries."""
    reader = _open(job, await _replaced_spec(transport, job) if job.replace else None)
    with closing(reader.batches()) as batches:
        keys, values = next(batches, ((), ()))
        for _ in batches:
            pass
    pairs = zip(keys[:_ROWS_SHOWN], values[:_ROWS_SHOWN], strict=True)
    rows = [("KEY", "VALUE"), *((show(key), show(value)) for key, value in pairs)]
    width = max(len(key) for key, _ in rows)
    return "\n".join(f"{key:{width}}  {value}" for key, value in rows)


async def _replaced_spec(transport: Transport, job: Load) -> MapSpec | None:
    """The types that the file has to take. It refuses an existing map before any upload."""
    try:
        old = await get_map(transport, job.name)
    except MapAbsentError:
        return None
    if not job.replace:
        message = (
            f'map "{job.name}" exists; give {job.choices.option("replace", True)} to replace it'
        )
        raise MapExistsError(message, StatusCode.ALREADY_EXISTS)
    return None if job.allow_spec_change else old.spec


def _open(job: Load, old: MapSpec | None) -> "Reader":
    from ._parquet import Reader

    key, value = (Type.parse(old.key), Type.parse(old.value)) if old else (None, None)
    choices = job.choices
    if _encodings.is_packed(job.encoding) and not choices.value_type:
        value = value or Type(FLOAT32)
    reader = Reader(job.path, choices, key, value)
    if job.log:
        parts = f" in {counted(reader.part_count, 'part', 'parts')}" if job.path.is_dir() else ""
        print(f"Reading {job.path} as Parquet{parts}", file=job.log)
        print(f"  key:   {reader.key}\n  value: {reader.value}", file=job.log, flush=True)
        if (
            reader.spec.value.dtype == "float64"
            and reader.spec.value.shape
            and not choices.value_type
        ):
            option = choices.option("value_type", "float32")
            print(f"  float64 rows cannot be pooled; {option} rounds them", file=job.log)
    return reader


def _least_row_bytes(spec: MapSpec) -> int:
    return sum(
        math.prod(side.shape) * (1 if side.dtype == STRING else side.dtype.itemsize)
        for side in (spec.key, spec.value)
    )


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _flags(job: Load) -> list[str]:
    def joined(columns: object) -> object:
        return ",".join(map(str, columns)) if isinstance(columns, list | tuple) else columns

    lifetime: Any = job.time_to_live
    if span := encode_options(None, lifetime).get("time_to_live"):
        lifetime = f"{span['seconds']}s{span['nanos']}ns"
    options = {
        "key-columns": joined(job.choices.key_columns),
        "value-columns": joined(job.choices.value_columns),
        "key-type": job.choices.key_type,
        "value-type": job.choices.value_type,
        "encoding": job.encoding,
        "time-to-live": lifetime,
        "position": encode_position("position", job.position),
        "expect-id": job.expected_map_id,
    }
    switches = {
        "--replace": job.replace,
        "--allow-empty": job.allow_empty,
        "--allow-spec-change": job.allow_spec_change,
    }
    return [
        *(f"--{name}={value}" for name, value in options.items() if value is not None),
        *(name for name, is_on in switches.items() if is_on),
    ]


async def export_parquet(
    transport: Transport, name: str, path: Path, log: TextIO | None
) -> MapInfo:
    """Writes a temporary file and renames it, so that `path` is never incomplete."""
    from ._parquet import NotText

    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so an export cannot take its place")
    temporary = path.with_name(f".{path.name[:64]}.{os.urandom(4).hex()}")
    binary: set[str] = set()
    try:
        while True:
            try:
                with temporary.open("wb") as file:
                    info = await _write(transport, name, file, binary, log)
                break
            # A column is text unless some string is not, which may show only in the last row.
            except NotText as error:
                binary.add(error.side)
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    except OSError as error:
        if error.filename == str(temporary):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)
    return info


async def _write(
    transport: Transport, name: str, file: BinaryIO, binary: set[str], log: TextIO | None
) -> MapInfo:
    from ._parquet import Writer

    with closing(await ExportStream.open(transport, name)) as stream:
        if stream.info.spec is None:
            raise ValueError(f'Parquet needs a typed map; export "{name}" as .pb with the command')
        with (
            closing(Writer(file, stream.info.spec, binary)) as writer,
            _Progress(log, stream.info.size) as progress,
        ):
            while entries := await stream.read():
                await transport.offload(functools.partial(writer.write, entries))
                progress.add(len(entries.keys))
            await transport.offload(writer.flush)
    file.flush()
    await transport.offload(lambda: os.fsync(file.fileno()))
    return stream.info


class _Progress:
    """One line that is rewritten on a terminal, and elsewhere a line every few seconds."""

    def __init__(self, log: TextIO | None, total: int) -> None:
        self._log = log
        self._total = total
        self._done = 0
        self._rewrites = log is not None and log.isatty()
        self._interval = _REWRITE_INTERVAL if self._rewrites else _LINE_INTERVAL
        self._start = self._last = time.monotonic()

    def add(self, entries: int) -> None:
        self._done += entries
        if self._log and (now := time.monotonic()) - self._last >= self._interval:
            self._last = now
            rate = self._done / (now - self._start)
            line = f"{self._done / self._total:4.0%}  {self._done} entries, {rate:.0f} a second"
            print(line, end="\x1b[K\r" if self._rewrites else "\n", file=self._log, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._rewrites and self._last > self._start:
            print(end="\x1b[K", file=self._log, flush=True)
