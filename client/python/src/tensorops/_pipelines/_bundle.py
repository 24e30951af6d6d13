"""A model's features in the form that a server takes: in memory, and in a folder."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from google.protobuf.message import DecodeError

from .._contract import enum_number, message_class
from .._dtypes import STRING, Array
from .._errors import Error
from .._messages import _reply, _wire
from .._messages._map_messages import encode_spec
from .._types import MapSpec, TensorSpec
from . import _publishing
from ._pipeline import Pipeline

_FORMAT = 1
_MANIFEST, _SUMMARY, _MAPS = "bundle.pb", "account.txt", "maps"
_BUNDLE = "tensorops.v1.Bundle"
_CHECK = "tensorops.v1.PublishPipelineRequest.Check"
# A map's file is a sequence of these, each after its length as a varint.
PART = "tensorops.v1.ExportMapResponse"
# Where the parts are cut decides the digest, so another size would have every table sent again.
_PART_BYTES = 256 * 1024
_MODEL_PIECE_BYTES = 1 << 20
_MAP_NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")


class Check(NamedTuple):
    """What the model gave for some inputs, and so what the server has to give."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Table:
    """A map's contents. Without `keys`, they are the numbers of the rows.

    With an `encoding`, `values` has the bytes of rows that decode to `width` floats.
    """

    values: Array
    keys: Array | None = None
    encoding: Literal["int8", "int4"] | None = None
    width: int = 0
    read_only: bool = False

    @property
    def spec(self) -> MapSpec:
        key = TensorSpec(np.int64 if self.keys is None else self.keys.dtype)
        if self.encoding:
            return MapSpec(key, TensorSpec(np.float32, [self.width]))
        return MapSpec(key, TensorSpec(self.values.dtype, self.values.shape[1:]))

    @property
    def nbytes(self) -> int:
        text = sum(map(len, self.values.flat)) if self.values.dtype == STRING else 0
        keys = 8 * len(self.values) if self.keys is None else self.keys.nbytes
        return keys + self.values.nbytes + text

    @cached_property
    def digest(self) -> str:
        state = hashlib.sha256()
        for part in self.parts():
            state.update(_varint(len(part)))
            state.update(part)
        return _spell(state)

    def parts(self) -> Iterator[bytes]:
        """The messages of its file, which has no name or time, so equal tables have one digest."""
        info: dict[str, Any] = {"spec": encode_spec(self.spec), "size": len(self.values)}
        if self.encoding:
            number = enum_number("RowEncoding", f"ROW_ENCODING_{self.encoding.upper()}")
            info["options"] = {"encoding": number}
        if self.read_only:
            info.setdefault("options", {})["read_only"] = True
        yield _wire.encode(PART, {"info": info})
        for first, last in self._cuts():
            keys = (
                np.arange(first, last, dtype="<i8") if self.keys is None else self.keys[first:last]
            )
            field = "encoded_values" if self.encoding else "values"
            yield _wire.encode(PART, {"entries": {"keys": keys, field: self.values[first:last]}})

    def info(self) -> Any:
        """The MapInfo message of its file."""
        return _reply.decode(PART, next(self.parts())).plain.info

    def rows_of(self, keys: Array, _field: str) -> list[tuple[Array, Array]]:
        """Batches of those of the keys that it has, and of their values."""
        if self.keys is not None:
            return [_select(self.keys, self.values, keys)]
        present = keys[(keys >= 0) & (keys < len(self.values))]
        return [(present, self.values[present])]

    def _cuts(self) -> Iterator[tuple[int, int]]:
        # Eight bytes stand for a key, or for what a string costs besides its text.
        rows = max(1, _PART_BYTES // (8 + self.values[:1].nbytes))
        texts = [
            each for each in (self.keys, self.values) if each is not None and each.dtype == STRING
        ]
        first = 0
        while first < len(self.values):
            count = min(rows, len(self.values) - first)
            if texts:
                ends = np.cumsum(
                    sum(np.vectorize(len)(each[first : first + count]) for each in texts)
                )
                count = max(1, int(np.searchsorted(ends, _PART_BYTES)))
            yield first, first + count
            first += count


def _select(keys: Array, values: Array, wanted: Array) -> tuple[Array, Array]:
    if keys.dtype == STRING:
        found = np.fromiter(map(set(wanted.tolist()).__contains__, keys), bool, len(keys))
    else:
        found = np.isin(keys, wanted)
    return keys[found], values[found]


def model_tables(pipeline: Pipeline) -> dict[str, Table]:
    """The maps that hold the pipeline's ONNX files, as OnnxStep in pipeline.proto describes."""

    def pieces(file: bytes) -> Array:
        starts = range(0, len(file), _MODEL_PIECE_BYTES)
        return np.array([file[start : start + _MODEL_PIECE_BYTES] for start in starts], object)

    return {name: Table(pieces(file), read_only=True) for name, file in pipeline._models.items()}


@dataclass(frozen=True)
class SavedTable:
    path: Path
    digest: str

    @property
    def nbytes(self) -> int:
        return self.path.stat().st_size

    def verify(self) -> None:
        if not self.path.exists():
            raise ValueError(f"{self.path} is missing, so the bundle is not whole")
        with self.path.open("rb") as file:
            self._require(hashlib.file_digest(file, "sha256"))

    def parts(self) -> Iterator[bytes]:
        """Ends with an error if the file has changed since it was verified."""
        state = hashlib.sha256()
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while prefix := file.read(1):
                while prefix[-1] > 0x7F and len(prefix) < 5 and (more := file.read(1)):
                    prefix += more
                length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(prefix))
                state.update(prefix)
                if length > size - file.tell():
                    break
                state.update(part := file.read(length))
                yield part
        self._require(state)

    def info(self) -> Any:
        return _reply.decode(PART, next(self.parts())).plain.info

    def rows_of(self, keys: Array, field: str) -> list[tuple[Array, Array]]:
        """As Table's. `field` is the one of MapEntries that has its values."""
        parts = itertools.islice(self.parts(), 1, None)
        batches = (_reply.decode(PART, part).message("entries") for part in parts)
        return [_select(each.tensor("keys"), each.tensor(field), keys) for each in batches]

    def _require(self, state: Any) -> None:
        if _spell(state) != self.digest:
            raise ValueError(
                f"{self.path} is not the file that {_MANIFEST} describes: it is cut short, "
                "changed, or from another save"
            )


class Bundle:
    """What Client.publish takes: a pipeline, its maps, and the model's results on some examples.

    Get one from tensorops.convert, or from `load`. Print it to see what moved to the server.

    Attributes:
        pipeline: The steps that the server runs.
        head: The rest of the model, with its own copy of the weights. It takes the pipeline's
            outputs. It is None for a whole model, and after `load`, as a folder does not hold it.
    """

    pipeline: Pipeline
    head: Any
    _tables: Mapping[str, Table | SavedTable]
    _checks: list[Check]
    _tolerance: tuple[float, float]
    _summary: str

    def __init__(self) -> None:
        raise TypeError("a Bundle comes from tensorops.convert or from Bundle.load")

    @classmethod
    def _of(
        cls,
        pipeline: Pipeline,
        tables: Mapping[str, Table | SavedTable],
        checks: Iterable[Check],
        head: Any = None,
        summary: str = "",
        tolerance: tuple[float, float] = _publishing.DEFAULT_TOLERANCE,
    ) -> Self:
        bundle = object.__new__(cls)
        bundle.pipeline, bundle.head = pipeline, head
        bundle._tables = {**tables, **model_tables(pipeline)}
        bundle._checks, bundle._tolerance, bundle._summary = list(checks), tolerance, summary
        return bundle

    @property
    def maps(self) -> list[str]:
        """The names of its tables, sorted. The maps that hold ONNX files are not among them."""
        return sorted(self._tables.keys() - self.pipeline._model_names())

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Opens what `save` wrote, with no need of a framework. The maps stay in their files.

        Raises ValueError unless every file is whole.
        """
        folder = Path(folder).absolute()
        manifest = _read_manifest(folder)
        tables = {
            name: SavedTable(_map_path(folder, name), digest)
            for name, digest in sorted(manifest.digests.items())
        }
        for table in tables.values():
            table.verify()
        replies = (_reply.decode(_CHECK, check.SerializeToString()) for check in manifest.checks)
        try:
            checks = [Check(*map(reply.named_tensors, Check._fields)) for reply in replies]
        except Error as error:
            cause = error.__cause__
            raise ValueError(f"{folder / _MANIFEST} has a malformed check: {cause}") from None
        summary = ""
        with contextlib.suppress(FileNotFoundError):
            summary = (folder / _SUMMARY).read_text("utf-8", "replace").strip()
        tolerances = ((check.rtol, check.atol) for check in manifest.checks)
        tolerance = next(tolerances, _publishing.DEFAULT_TOLERANCE)
        pipeline = Pipeline._from_message(manifest.pipeline)
        return cls._of(pipeline, tables, checks, None, summary, tolerance)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes all but the head to a folder, in place of any bundle there. Other files stay.

        The older bundle is whole until every new file is on the disk. A folder that is caught
        between the two is refused by whoever reads it.
        """
        folder = Path(folder)
        (folder / _MAPS).mkdir(parents=True, exist_ok=True)
        replaced: set[str] = set()
        with contextlib.suppress(FileNotFoundError, ValueError):
            replaced = set(_read_manifest(folder).digests)

        files: dict[Path, Iterable[bytes]] = {
            _map_path(folder, name): (_varint(len(part)) + part for part in table.parts())
            for name, table in self._tables.items()
        }
        files[folder / _SUMMARY] = [f"{self}\n".encode()]
        files[folder / _MANIFEST] = self._manifest()
        temporaries = {path: path.with_name(f".{os.urandom(8).hex()}.draft") for path in files}
        try:
            for path, pieces in files.items():
                with temporaries[path].open("xb") as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
            for name in replaced - self._tables.keys():
                _map_path(folder, name).unlink(missing_ok=True)
            for path, temporary in temporaries.items():
                temporary.replace(path)
        finally:
            for temporary in temporaries.values():
                temporary.unlink(missing_ok=True)

    def __str__(self) -> str:
        return self._summary or repr(self)

    def __repr__(self) -> str:
        inputs, outputs = list(self.pipeline.inputs), list(self.pipeline.outputs)
        return f"<tensorops.Bundle {inputs} -> {outputs}, with {len(self.maps)} maps>"

    def _manifest(self) -> Iterator[bytes]:
        message = message_class(_BUNDLE)
        digests = {name: table.digest for name, table in self._tables.items()}
        plain = message(pipeline=self.pipeline._message, digests=digests)
        yield plain.SerializeToString(deterministic=True)
        tolerance = _publishing.encode_tolerance(self.pipeline, self._tolerance)
        for check in self._checks:
            fields = {side: dict(sorted(each.items())) for side, each in check._asdict().items()}
            yield _wire.encode(_BUNDLE, {"checks": [{**fields, **tolerance}]})
        # It comes last, because a message that is cut between two fields still parses.
        yield message(format=_FORMAT).SerializeToString()


def _read_manifest(folder: Path) -> Any:
    path = folder / _MANIFEST
    if folder.exists() and not path.exists():
        raise ValueError(f"{folder} has no {_MANIFEST}: it is no bundle, or its save was cut off")
    try:
        manifest = message_class(_BUNDLE).FromString(path.read_bytes())
    except DecodeError:
        manifest = None
    if manifest is None or manifest.format < 1:
        raise ValueError(f"{path} is cut short or damaged")
    if manifest.format > _FORMAT:
        raise ValueError(
            f"{path} has format {manifest.format}, but this release reads {_FORMAT}; upgrade it"
        )
    for name in manifest.digests:
        if not _MAP_NAME.fullmatch(name):
            raise ValueError(f"{path} lists {name!r}, which is no map's name")
    return manifest


def _map_path(folder: Path, name: str) -> Path:
    return folder / _MAPS / f"{name}.pb"


def _spell(state: Any) -> str:
    return f"sha256:{state.hexdigest()}"


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
