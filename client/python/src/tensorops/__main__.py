"""`python -m tensorops`: the part of the tensorops command that needs pyarrow."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path
from typing import get_args

from ._blocking import Client
from ._errors import Error
from ._loading import _files, _tables
from ._loading._columns import Choices, Type
from ._messages._encodings import Encoding
from ._messages._map_messages import TimeToLive
from ._transport._connection import run_now
from ._transport._options import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Tls
from ._types import MapInfo

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def _duration(text: str) -> float:
    term = r"(\d+(?:\.\d*)?(?:e[-+]?\d+)?)(ns|us|ms|s|m|h)"
    if not re.fullmatch(f"(?:{term})+", text):
        raise argparse.ArgumentTypeError("it needs a number and a unit, such as 500ms or 2m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(term, text))


def _time_to_live(text: str) -> TimeToLive:
    return "none" if text == "none" else _duration(text)


def _type(text: str) -> Type:
    try:
        return Type.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _column_type(text: str) -> tuple[str, Type]:
    name, _, dtype = text.rpartition("=")
    return name, _type(dtype)


def _padding(text: str) -> tuple[str, tuple[int, str]]:
    if not (parts := re.fullmatch(r"(.*?)=(\d{1,9}),(.*)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError("it needs COLUMN=WIDTH,FILL")
    return parts[1], (int(parts[2]), parts[3])


def _map_id(text: str) -> int:
    # Zero would turn the check off.
    if not text.isdecimal() or not 0 < int(text) < 2**64:
        raise argparse.ArgumentTypeError("it needs an id that `tensorops map get` showed")
    return int(text)


def _add_connection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "connecting",
        "Each is also a variable, such as TENSOROPS_ADDRESS. TENSOROPS_TOKEN is a token.",
    ).add_argument

    def variable(name: str) -> str | None:
        return os.environ.get(f"TENSOROPS_{name}") or None

    def is_on(name: str) -> bool:
        return (variable(name) or "0").lower() not in ("0", "false", "no", "off")

    add("-a", "--address", default=variable("ADDRESS") or DEFAULT_ADDRESS, help="HOST:PORT,...")
    add(
        "--timeout",
        type=_duration,
        default=variable("TIMEOUT") or DEFAULT_TIMEOUT,
        help="of a step",
    )
    add("--token-file", type=Path, metavar="FILE")
    add(
        "--allow-plaintext-tokens",
        action="store_true",
        default=is_on("ALLOW_PLAINTEXT_TOKENS"),
        help="send the token without TLS, because a service mesh encrypts",
    )
    add("--tls", action="store_true", default=is_on("TLS"), help="implied by the options below")
    for name in ("ca-cert", "client-cert", "client-key"):
        add(
            f"--{name}", type=Path, metavar="FILE", default=variable(name.upper().replace("-", "_"))
        )
    add("--server-name", metavar="NAME", default=variable("SERVER_NAME"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m tensorops",
        description="Loads and exports Parquet. The tensorops command does everything else.",
    )
    subjects = parser.add_subparsers(required=True, metavar="{map,table}")
    commands = subjects.add_parser("map", help="load or export").add_subparsers(required=True)

    load = commands.add_parser("load", help="build a map from Parquet, and publish it in one step")
    add = load.add_argument
    add("name", metavar="NAME")
    add("file", metavar="FILE", type=Path, help="one file, or a folder of parts")
    add("--key-columns", metavar="LIST", help="names, 3 or 2-5; or 0 for the row's number")
    add("--value-columns", metavar="LIST", help="by default, the others")
    add("--key-type", metavar="TYPE", type=_type, help="such as int64 or string")
    add("--value-type", metavar="TYPE", type=_type, help="such as float32 or 'float16[2,2]'")
    add("--encoding", choices=get_args(Encoding), help="how the map keeps float32 vectors")
    add("--time-to-live", metavar="TIME", type=_time_to_live, help="of a row: 90s, 24h, or none")
    add("--position", metavar="N", type=int, default=0, help="of the rows in a stream of changes")
    add("--replace", action="store_true", help="take the place of a map of this name")
    add("--expect-id", metavar="ID", type=_map_id, help="only if it has this id")
    add("--allow-empty", action="store_true", help="even with no entries")
    add("--allow-spec-change", action="store_true", help="even with other types")
    add(
        "--dry-run",
        action="store_true",
        help="read it all and show the first rows, but change nothing",
    )
    _add_connection(load)
    load.set_defaults(run=_load)

    export = commands.add_parser("export", help="write a map as Parquet, as it is at one moment")
    export.add_argument("name", metavar="NAME")
    export.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    _add_connection(export)
    export.set_defaults(run=_export)

    commands = subjects.add_parser("table", help="load").add_subparsers(required=True)
    table = commands.add_parser("load", help="build a table of features from Parquet")
    add = table.add_argument
    add("name", metavar="NAME")
    add("file", metavar="FILE", type=Path, help="one file, or a folder of parts")
    add("--key", metavar="COLUMN", required=True, help="the column of ids")
    add("--column", action="append", help="load only this one; repeat it for more")
    add("--pad", metavar="COLUMN=WIDTH,FILL", type=_padding, action="append", default=[])
    add("--type", metavar="COLUMN=DTYPE", type=_column_type, action="append", default=[])
    add("--position", metavar="N", type=int, default=0, help="of the rows in a stream of changes")
    add("--replace", action="store_true", help="take the place of a table of this name")
    add("--allow-empty", action="store_true", help="even with no rows")
    add("--allow-spec-change", action="store_true", help="even with other types or fewer columns")
    _add_connection(table)
    table.set_defaults(run=_load_table)
    return parser


def _connect(options: argparse.Namespace) -> Client:
    token = (
        options.token_file.read_text() if options.token_file else os.getenv("TENSOROPS_TOKEN", "")
    )
    files = (options.ca_cert, options.client_cert, options.client_key)
    roots, chain, key = (file and file.read_bytes() for file in files)
    tls = None
    if options.tls or options.server_name or any(files):
        tls = Tls(
            root_certificates=roots,
            certificate_chain=chain,
            private_key=key,
            server_name=options.server_name,
        )
    addresses = [address.strip() for address in options.address.split(",")]
    return Client(
        addresses,
        tls=tls,
        token=token.strip(),
        timeout=min(options.timeout, 1e9),
        allow_plaintext_tokens=options.allow_plaintext_tokens,
    )


def _synopsis(info: MapInfo) -> str:
    types = (
        " -> ".join(str(Type.parse(side)) for side in (info.spec.key, info.spec.value))
        if info.spec
        else "untyped"
    )
    encoding = f" as {info.options.encoding}" if info.options.encoding else ""
    return f"{info.name}: {_files.counted(info.size, 'entry', 'entries')}, {types}{encoding}"


def _load(options: argparse.Namespace) -> None:
    choices = Choices(
        key_columns=options.key_columns,
        value_columns=options.value_columns,
        key_type=options.key_type,
        value_type=options.value_type,
        as_flags=True,
    )
    job = _files.Load(
        name=options.name,
        path=options.file,
        choices=choices,
        encoding=options.encoding,
        time_to_live=options.time_to_live,
        position=options.position,
        replace=options.replace,
        expected_map_id=options.expect_id,
        allow_empty=options.allow_empty,
        allow_spec_change=options.allow_spec_change,
        log=sys.stderr,
    )
    with _connect(options) as client:
        if options.dry_run:
            print(run_now(_files.preview(client._inner._transport, job)))
            return
        info, rows = run_now(_files.load_parquet(client._inner._transport, job))
    print(f"Loaded {_synopsis(info)}")
    print(_files.describe_repeats(rows - info.size), end="")


def _load_table(options: argparse.Namespace) -> None:
    job = _tables.TableLoad(
        name=options.name,
        key=options.key,
        columns=options.column,
        pad=dict(options.pad),
        types=dict(options.type),
        replace=options.replace,
        allow_empty=options.allow_empty,
        allow_spec_change=options.allow_spec_change,
        position=options.position,
    )
    # For any other file, the load would hand back to the command.
    if not _files.is_parquet(options.file):
        raise ValueError(f"{options.file} is not Parquet, or is cut short")
    with _connect(options) as client:
        info = run_now(_tables.load(client._inner._transport, job, options.file, sys.stderr))
    columns = ", ".join(f"{name}: {Type.parse(spec)}" for name, spec in info.columns.items())
    rows = _files.counted(info.size, "row", "rows")
    print(
        _printable(
            f"Loaded {info.name}: {rows} by {info.key}: {Type(info.key_dtype)}, with {columns}"
        )
    )


def _printable(text: str) -> str:
    """The text may quote a file, so control characters are escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _export(options: argparse.Namespace) -> None:
    if str(options.output) == "-":
        raise ValueError("Parquet cannot go to standard output; give --output a file")
    with _connect(options) as client:
        run_now(
            _files.export_parquet(
                client._inner._transport, options.name, options.output, sys.stderr
            )
        )


def main(arguments: list[str]) -> int:
    """Gives the exit status, which is the tensorops command's."""
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (Error, TypeError, ValueError, OSError, ImportError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"tensorops: {_printable(message)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    # An export then removes its temporary file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
