"""Encodes and decodes messages, with their tensors as arrays.

Protobuf would copy a tensor's content three times on the way out and twice on the way in. So this
module frames the tensors itself and leaves every other field to protobuf, which is sound because
the fields of a message may come in any order. A request's arrays are copied once, into the `bytes`
that grpcio insists on; a reply's arrays are views of the `bytes` that grpcio delivers.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from ._contract import fields_of, is_repeated, message_class
from ._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, STRING, Array, DType
from ._errors import Error

# By field name. A Tensor is an array, any other message a mapping, and None leaves a field unset.
# A map of Tensors is a mapping too.
Fields: TypeAlias = Mapping[str, Any]
_Pieces: TypeAlias = list[bytes | memoryview]

TENSOR = "tensorops.v1.Tensor"
_Tensor = message_class(TENSOR)
_CONTENT: int = _Tensor.TENSOR_CONTENT_FIELD_NUMBER
# Its tensors are small constants, so it is left to protobuf whole.
_PIPELINE = "tensorops.v1.Pipeline"
# The fields of a map's entry.
_KEY, _VALUE = 1, 2
# A model's tensors have the same few dtypes and shapes in call after call.
_CACHED_HEADERS = 1024

# A request field from this number up is newer than the first release, which would ignore it, and
# changes the answer. So the server has to confirm it.
_FIRST_CHECKED_FIELD = 100

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class _TensorField(NamedTuple):
    """A field that is a Tensor, or a message with one inside."""

    name: str
    number: int
    type_name: str
    repeated: bool
    is_map: bool


class _Layout(NamedTuple):
    message_class: Any
    tensor_fields: dict[int, _TensorField]


@cache
def _layout(type_name: str) -> _Layout:
    message = message_class(type_name)()
    tensor_fields = {
        field.number: _TensorField(
            field.name,
            field.number,
            field.message_type.full_name,
            repeated=not field.has_presence,
            is_map=field.message_type.GetOptions().map_entry,
        )
        for field in message.DESCRIPTOR.fields
        if field.message_type and _holds_tensors(field.message_type.full_name)
    }
    return _Layout(type(message), tensor_fields)


def _holds_tensors(type_name: str) -> bool:
    if type_name == _PIPELINE:
        return False
    return type_name == TENSOR or bool(_layout(type_name).tensor_fields)


def encode(type_name: str, fields: Fields) -> bytes:
    return b"".join(_encode_message(type_name, fields))


@cache
def checked_fields(type_name: str) -> Mapping[int, Any]:
    """By number, the fields that a server has to confirm, and those that hold some."""
    return {
        field.number: field
        for field in fields_of(type_name)
        if field.number >= _FIRST_CHECKED_FIELD
        or (field.message_type and checked_fields(field.message_type.full_name))
    }


def find_checked_field(type_name: str, data: bytes | memoryview) -> str | None:
    """The name of one that the encoded request sets. It costs nothing if the type has none."""
    if not (checked := checked_fields(type_name)):
        return None
    view = memoryview(data)
    for number, _, body, end in _scan(view):
        if (field := checked.get(number)) is None:
            continue
        if number >= _FIRST_CHECKED_FIELD:
            return str(field.name)
        if found := find_checked_field(field.message_type.full_name, view[body:end]):
            return found
    return None


def _encode_message(type_name: str, fields: Fields) -> _Pieces:
    layout = _layout(type_name)
    plain = dict(fields)
    pieces: _Pieces = []
    for field in layout.tensor_fields.values():
        if (value := plain.pop(field.name, None)) is None:
            continue
        if field.is_map:
            for key, array in value.items():
                pieces += _encode_entry(field.number, key, array)
            continue
        for item in value if field.repeated else [value]:
            is_tensor = field.type_name == TENSOR
            body = _encode_tensor(item) if is_tensor else _encode_message(field.type_name, item)
            pieces += [_prefix(field.number, sum(map(len, body))), *body]
    return [layout.message_class(**plain).SerializeToString(), *pieces]


def _encode_entry(field_number: int, key: str, array: Array) -> _Pieces:
    header, content = _encode_tensor(array)
    return [_entry_prefix(field_number, key, len(header) + len(content)), header, content]


@lru_cache(_CACHED_HEADERS)
def _entry_prefix(field_number: int, key: str, value_length: int) -> bytes:
    text = str.encode(key)
    start = _prefix(_KEY, len(text)) + text + _prefix(_VALUE, value_length)
    return _prefix(field_number, len(start) + value_length) + start


def _encode_tensor(array: Array) -> _Pieces:
    header = _encode_header(array.dtype, array.shape)
    if array.dtype == STRING:
        return [header, _Tensor(string_val=array.ravel().tolist()).SerializeToString()]
    # As bytes, since the buffer protocol has no code for bfloat16.
    return [header, array.ravel().view(np.uint8).data]


@lru_cache(_CACHED_HEADERS)
def _encode_header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    """All of a tensor that comes before its elements."""
    header = _Tensor(dtype=NUMBER_OF_DTYPE[dtype])
    for size in shape:
        header.tensor_shape.dim.add(size=size)
    encoded: bytes = header.SerializeToString()
    if dtype == STRING:
        return encoded
    return encoded + _prefix(_CONTENT, dtype.itemsize * math.prod(shape))


def _prefix(field_number: int, length: int) -> bytes:
    encoded = bytearray()
    for value in (field_number << 3 | _DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


class Reply:
    """A decoded message. `plain` is a protobuf message of the fields that hold no tensor."""

    __slots__ = ("_tensors", "plain")

    def __init__(self, plain: Any, tensors: dict[str, Any]) -> None:
        self.plain = plain
        self._tensors = tensors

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
        """Each field by name, but for a tensor or a message that is absent."""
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


def malformed_reply(cause: str) -> Error:
    return Error(f"the server's reply is malformed: {cause}", grpc.StatusCode.INTERNAL)


def decode(type_name: str, data: bytes) -> Reply:
    try:
        return _decode_message(type_name, memoryview(data))
    except (DecodeError, IndexError, ValueError) as error:
        raise malformed_reply(str(error)) from error


def _decode_message(type_name: str, data: memoryview) -> Reply:
    layout = _layout(type_name)
    plain = bytearray()
    tensors: dict[str, list[Any]] = {}
    for number, start, body, end in _scan(data):
        if (field := layout.tensor_fields.get(number)) is None:
            plain += data[start:end]
        elif field.type_name == TENSOR:
            tensors.setdefault(field.name, []).append(_decode_tensor(data[body:end]))
        elif field.is_map:
            tensors.setdefault(field.name, []).append(_decode_entry(data[body:end]))
        else:
            nested = _decode_message(field.type_name, data[body:end])
            tensors.setdefault(field.name, []).append(nested)
    return Reply(layout.message_class.FromString(bytes(plain)), tensors)


def _decode_entry(data: memoryview) -> tuple[str, Array]:
    fields = {number: data[body:end] for number, _, body, end in _scan(data)}
    return str(fields.get(_KEY, b""), "utf-8"), _decode_tensor(fields.get(_VALUE, data[:0]))


def _decode_tensor(data: memoryview) -> Array:
    for number, start, body, end in _scan(data):
        if number == _CONTENT and end == len(data):
            return _view(data[body:], *_decode_header(bytes(data[:start])))
        # A typed list is for protobuf to parse, being far too slow to walk here.
        if number >= _CONTENT:
            break
    tensor = _Tensor.FromString(bytes(data))
    dtype, shape = _dtype_and_shape(tensor)
    if dtype != STRING:
        return _view(tensor.tensor_content, dtype, shape)
    array = np.fromiter(tensor.string_val, STRING, len(tensor.string_val))
    array.flags.writeable = False
    return array.reshape(shape)


@lru_cache(_CACHED_HEADERS)
def _decode_header(header: bytes) -> tuple[DType, tuple[int, ...]]:
    return _dtype_and_shape(_Tensor.FromString(header))


def _dtype_and_shape(tensor: Any) -> tuple[DType, tuple[int, ...]]:
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    if (dtype := DTYPE_OF_NUMBER.get(tensor.dtype)) is None or min(shape, default=0) < 0:
        raise ValueError(f"a tensor has dtype {tensor.dtype} and shape {list(shape)}")
    return dtype, shape


def _view(content: bytes | memoryview, dtype: DType, shape: tuple[int, ...]) -> Array:
    array = np.frombuffer(content, dtype)
    # Content lies wherever the fields before it end. NumPy copes with that slowly, and
    # libraries that borrow its memory may not cope at all.
    if not array.flags.aligned:
        array = np.frombuffer(bytes(content), dtype)
    return array.reshape(shape)


def _scan(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and the offsets of its tag, its value and its end."""
    end, size = 0, len(data)
    while (start := end) < size:
        # Most tags and lengths take one byte, and a call for each would be most of the cost.
        tag, body = data[start], start + 1
        if tag > 0x7F:
            tag, body = _read_varint(data, start)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, body = data[body], body + 1
            if length > 0x7F:
                length, body = _read_varint(data, body - 1)
            end = body + length
        elif wire_type == _VARINT:
            _, end = _read_varint(data, body)
        elif wire_type in (_FIXED32, _FIXED64):
            end = body + (4 if wire_type == _FIXED32 else 8)
        else:
            raise ValueError(f"field {tag >> 3} has wire type {wire_type}")
        if end > size:
            raise ValueError(f"field {tag >> 3} is cut short")
        yield tag >> 3, start, body, end


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[offset]) > 0x7F:
        if shift > 56:
            raise ValueError("a varint is over 64 bits long")
        value |= (byte & 0x7F) << shift
        shift += 7
        offset += 1
    return value | byte << shift, offset + 1
