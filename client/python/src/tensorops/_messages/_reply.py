"""Decodes replies, with their tensors as read-only views of the bytes that arrived.

Walking a message's fields in Python costs more than the server spends on a small tensor. So a walk
gives a _Framing, which then reads every reply that differs only in its contents.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from .._contract import is_repeated
from .._dtypes import DTYPE_OF_NUMBER, STRING, Array, DType
from .._errors import Error
from ._wire import CACHED_HEADERS, CONTENT, KEY, TENSOR, VALUE, TensorMessage, layout_of, scan

# Reads one tensor or nested message at a fixed offset in a reply.
_Reader: TypeAlias = Callable[[bytes], Any]
# A message's type, and its first and last offsets in a reply.
_Location: TypeAlias = tuple[str, int, int]

# The dtype and shape of packed elements, and their offset.
_Content: TypeAlias = tuple[DType, tuple[int, ...], int]

_CACHED_FRAMING_BYTES = 8 << 20
# The approximate memory that a cached framing takes for each hole, and for everything else.
_HOLE_BYTES, _FRAMING_BYTES = 600, 1000

# By dtype, the typed field of a Tensor and what its elements are. Other integers have `int_val`.
_TYPED_FIELDS: dict[str, tuple[str, Any]] = {
    "float32": ("float_val", np.float32),
    "float64": ("double_val", np.float64),
    "complex64": ("scomplex_val", np.float32),
    "complex128": ("dcomplex_val", np.float64),
    "float16": ("half_val", np.uint16),
    "bfloat16": ("half_val", np.uint16),
    "bool": ("bool_val", np.bool_),
    "int64": ("int64_val", np.int64),
    "uint32": ("uint32_val", np.uint32),
    "uint64": ("uint64_val", np.uint64),
}


class Reply:
    """A decoded message. `plain` is a protobuf message of the fields that hold no tensor."""

    __slots__ = ("_message_class", "_plain", "_tensors", "plain_bytes")

    def __init__(
        self, message_class: Any, plain_bytes: bytes, plain: Any, tensors: dict[str, Any]
    ) -> None:
        self._message_class = message_class
        self.plain_bytes = plain_bytes
        # None if the same bytes have been parsed before: they are valid, and are parsed on demand.
        self._plain = plain
        self._tensors = tensors

    @property
    def plain(self) -> Any:
        if self._plain is None:
            self._plain = self._message_class.FromString(self.plain_bytes)
        return self._plain

    def tensor(self, name: str) -> Array:
        array: Array = self._last(name)
        return array

    def tensors(self, name: str) -> list[Array]:
        return list(self._tensors.get(name, ()))

    def named_tensors(self, name: str) -> dict[str, Array]:
        return dict(self._tensors.get(name, ()))

    def message(self, name: str) -> "Reply":
        nested: Reply = self._last(name)
        return nested

    def as_dict(self) -> dict[str, Any]:
        """Each field by name, except for absent tensors and messages."""
        fields: dict[str, Any] = {}
        for field in self.plain.DESCRIPTOR.fields:
            if field.message_type is None or field.message_type.full_name != TENSOR:
                if not field.has_presence or self.plain.HasField(field.name):
                    fields[field.name] = getattr(self.plain, field.name)
            elif is_repeated(field):
                fields[field.name] = self.tensors(field.name)
            elif field.name in self._tensors:
                fields[field.name] = self.tensor(field.name)
        return fields

    def _last(self, name: str) -> Any:
        if name not in self._tensors:
            raise malformed_reply(f"{name} is missing")
        return self._tensors[name][-1]


class Views:
    """Arrays at fixed offsets in a buffer. They are fields of one record, which is fast to view."""

    def __init__(self, contents: Mapping[str, _Content]) -> None:
        self._names = list(contents)
        self._fields = list(map(str, range(len(contents))))
        formats = [(dtype, shape) for dtype, shape, _ in contents.values()]
        offsets = [offset for _, _, offset in contents.values()]
        self._record = np.dtype({"names": self._fields, "formats": formats, "offsets": offsets})
        if self._record.hasobject:
            raise ValueError("strings have no packed form")

    def of(self, buffer: Any) -> Iterable[tuple[str, Array]]:
        """The arrays by name. Each keeps `buffer` alive, and is writable only if that is."""
        record = np.ndarray((), self._record, buffer)
        return zip(self._names, map(record.__getitem__, self._fields), strict=False)


def malformed_reply(cause: str) -> Error:
    return Error(f"the server's reply is malformed: {cause}", grpc.StatusCode.INTERNAL)


def decode(type_name: str, data: bytes) -> Reply:
    try:
        return _decode_message(type_name, data, 0, len(data))
    except (DecodeError, IndexError, OverflowError, ValueError) as error:
        raise malformed_reply(str(error)) from error


def _decode_message(type_name: str, data: bytes, first: int, last: int) -> Reply:
    location = type_name, first, last
    framing = _FRAMINGS.get(location)
    if framing is not None and (reply := framing.match(data)):
        return reply
    framing = _Framing(type_name, data, first, last)
    reply = framing.read_first(data)
    _FRAMINGS.keep(location, framing)
    return reply


class _Framing:
    """A message as fixed bytes around holes, and how to read each hole. It never changes.

    A hole is a tensor's content, or something that has to be parsed each time: a tensor of strings,
    a nested message, or a run of plain fields, since a map's entries come in any order.
    """

    def __init__(self, type_name: str, data: bytes, first: int, last: int) -> None:
        self._message_class, tensor_fields = layout_of(type_name)
        self._tensor_fields = tensor_fields.values()
        self._holes: list[slice] = []
        self._plain_runs: list[slice] = []
        self._lists: dict[str, list[_Reader]] = {}
        entries: dict[str, dict[str, _Reader | _Content]] = {}

        run_start = first
        for number, start, body, end in scan(data, first, last):
            if (field := tensor_fields.get(number)) is None:
                continue
            self._add_plain_run(run_start, start)
            run_start = end
            if field.is_map:
                parts = {part: (a, b) for part, _, a, b in scan(data, body, end)}
                key = str(data[slice(*parts.get(KEY, (0, 0)))], "utf-8")
                value = self._add_tensor(data, *parts.get(VALUE, (end, end)))
                entries.setdefault(field.name, {})[key] = value
            elif field.type_name == TENSOR:
                reader = _as_reader(self._add_tensor(data, body, end))
                self._lists.setdefault(field.name, []).append(reader)
            else:
                reader = self._add_message(field.type_name, body, end)
                self._lists.setdefault(field.name, []).append(reader)
        self._add_plain_run(run_start, last)
        self._maps = {name: _map_reader(values) for name, values in entries.items()}
        self._plain_bytes = self._pick_plain(data)

        codes, position = [f"{first}x"], first
        for hole in self._holes:
            codes.append(f"{hole.start - position}s{hole.stop - hole.start}x")
            position = hole.stop
        self._pick_fixed = struct.Struct("".join(codes) + f"{last - position}s").unpack_from
        self._fixed = self._pick_fixed(data)
        kept_bytes = sum(map(len, self._fixed)) + len(self._plain_bytes)
        self.footprint = _FRAMING_BYTES + _HOLE_BYTES * len(self._holes) + kept_bytes

    def read_first(self, data: bytes) -> Reply:
        """Reads the message that this framing was made from."""
        plain = self._message_class.FromString(self._plain_bytes)
        return self._read(data, self._plain_bytes, plain)

    def match(self, data: bytes) -> Reply | None:
        """Reads a message at the same offsets. None if its fixed bytes differ."""
        if self._pick_fixed(data) != self._fixed:
            return None
        if (plain_bytes := self._pick_plain(data)) == self._plain_bytes:
            return self._read(data, self._plain_bytes, None)
        plain = self._message_class()
        try:
            for run in self._plain_runs:
                plain.MergeFromString(bytes(data[run]))
        except DecodeError:
            return None
        for field in self._tensor_fields:
            if getattr(plain, field.name) if field.repeated else plain.HasField(field.name):
                return None
        return self._read(data, plain_bytes, plain)

    def _pick_plain(self, data: bytes) -> bytes:
        return b"".join(map(data.__getitem__, self._plain_runs))

    def _read(self, data: bytes, plain_bytes: bytes, plain: Any) -> Reply:
        tensors: dict[str, Any] = {}
        for name, readers in self._lists.items():
            tensors[name] = [read(data) for read in readers]
        for name, read_map in self._maps.items():
            tensors[name] = read_map(data)
        return Reply(self._message_class, plain_bytes, plain, tensors)

    def _add_plain_run(self, first: int, last: int) -> None:
        if first < last:
            self._holes.append(slice(first, last))
            self._plain_runs.append(slice(first, last))

    def _add_message(self, type_name: str, first: int, last: int) -> _Reader:
        self._holes.append(slice(first, last))
        return lambda data: _decode_message(type_name, data, first, last)

    def _add_tensor(self, data: bytes, first: int, last: int) -> _Reader | _Content:
        for number, start, body, end in scan(data, first, last):
            if number == CONTENT and end == last:
                self._holes.append(slice(body, end))
                return _find_content(*_decode_header(bytes(data[first:start])), body, end)
            # A typed list is for protobuf to parse, being far too slow to walk here.
            if number >= CONTENT:
                break
        self._holes.append(slice(first, last))
        return lambda data: _parse_tensor(bytes(data[first:last]))


class _Framings(dict[_Location, _Framing]):
    """A cache of the last framing seen at each location. It is cleared when full.

    Threads share it without a lock: a race can only lose a framing, or put off the fresh start.
    """

    _bytes = 0

    def keep(self, location: _Location, framing: _Framing) -> None:
        self._bytes += framing.footprint
        if self._bytes > _CACHED_FRAMING_BYTES:
            self._bytes = 0
            self.clear()
        else:
            self[location] = framing


_FRAMINGS = _Framings()


def _find_content(
    dtype: DType, shape: tuple[int, ...], first: int, last: int
) -> _Reader | _Content:
    if dtype.hasobject or last - first != dtype.itemsize * math.prod(shape):
        raise ValueError(f"a tensor of {dtype} and shape {list(shape)} has {last - first} bytes")
    # Content may lie wherever the fields before it end. NumPy copes with that slowly, and
    # libraries that borrow its memory may not cope at all. The start of a `bytes` is aligned.
    if first % dtype.alignment or first == last:
        return lambda data: np.ndarray(shape, dtype, bytes(data[first:last]))
    return dtype, shape, first


def _as_reader(value: _Reader | _Content) -> _Reader:
    if callable(value):
        return value
    dtype, shape, offset = value
    return lambda data: np.ndarray(shape, dtype, data, offset)


def _map_reader(values: dict[str, _Reader | _Content]) -> _Reader:
    views = Views({key: value for key, value in values.items() if not callable(value)})
    readers = {key: value for key, value in values.items() if callable(value)}
    if not readers:
        return lambda data: dict(views.of(data))

    def read(data: bytes) -> dict[str, Any]:
        tensors: dict[str, Any] = dict.fromkeys(values)
        tensors.update(views.of(data))
        for key, reader in readers.items():
            tensors[key] = reader(data)
        return tensors

    return read


def _parse_tensor(data: bytes) -> Array:
    tensor = TensorMessage.FromString(data)
    dtype, shape = _dtype_and_shape(tensor)
    if dtype != STRING:
        content = tensor.tensor_content or _pack_typed_field(tensor, dtype)
        return np.frombuffer(content, dtype).reshape(shape)
    array = np.fromiter(tensor.string_val, STRING, len(tensor.string_val))
    array.flags.writeable = False
    return array.reshape(shape)


def _pack_typed_field(tensor: Any, dtype: DType) -> bytes:
    """Packs a tensor's typed list. Replies never have one, but a bundle's files may."""
    field, element = _TYPED_FIELDS.get(dtype.name, ("int_val", dtype))
    return np.fromiter(getattr(tensor, field), element).tobytes()


@lru_cache(CACHED_HEADERS)
def _decode_header(header: bytes) -> tuple[DType, tuple[int, ...]]:
    return _dtype_and_shape(TensorMessage.FromString(header))


def _dtype_and_shape(tensor: Any) -> tuple[DType, tuple[int, ...]]:
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    if (dtype := DTYPE_OF_NUMBER.get(tensor.dtype)) is None or min(shape, default=0) < 0:
        raise ValueError(f"a tensor has dtype {tensor.dtype} and shape {list(shape)}")
    return dtype, shape
