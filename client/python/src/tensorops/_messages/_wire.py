"""Encodes messages, with their tensors as arrays, and finds the fields of encoded ones.

Protobuf would copy a tensor's content three times on the way out and twice on the way in. So the
client frames the tensors itself and leaves every other field to protobuf, which is sound because
the fields of a message may come in any order. A request's arrays are copied once, into the `bytes`
that grpcio insists on.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._contract import message_class
from .._dtypes import NUMBER_OF_DTYPE, STRING, Array, DType

# By field name. A Tensor is an array, any other message a mapping, and None leaves a field unset.
# A map of Tensors is a mapping too.
Fields: TypeAlias = Mapping[str, Any]
# A list of `bytes` and C-contiguous arrays, both of which `bytes.join` takes.
_Pieces: TypeAlias = list[Any]

TENSOR = "tensorops.v1.Tensor"
TensorMessage = message_class(TENSOR)
CONTENT: int = TensorMessage.TENSOR_CONTENT_FIELD_NUMBER
# A Pipeline's tensors are small constants, so protobuf encodes all of it.
_PIPELINE = "tensorops.v1.Pipeline"
# The fields of a map's entry.
KEY, VALUE = 1, 2
# The size of the header caches. A model repeats the same few names, dtypes and shapes.
CACHED_HEADERS = 4096

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class TensorField(NamedTuple):
    """A field that is a Tensor, or a message with one inside."""

    name: str
    number: int
    type_name: str
    repeated: bool
    is_map: bool


class _Layout(NamedTuple):
    message_class: Any
    tensor_fields: dict[int, TensorField]


@cache
def layout_of(type_name: str) -> _Layout:
    message = message_class(type_name)()
    tensor_fields = {
        field.number: TensorField(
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
    return type_name == TENSOR or bool(layout_of(type_name).tensor_fields)


def encode(type_name: str, fields: Fields) -> bytes:
    return b"".join(_encode_message(type_name, fields))


def _encode_message(type_name: str, fields: Fields) -> _Pieces:
    layout = layout_of(type_name)
    plain = dict(fields)
    pieces: _Pieces = []
    for field in layout.tensor_fields.values():
        if (value := plain.pop(field.name, None)) is None:
            continue
        if field.is_map:
            for key, array in value.items():
                if (dtype := array.dtype).hasobject:
                    items = array.ravel().tolist()
                    pieces.append(strings_entry(field.number, key, array.shape, items))
                else:
                    header = entry_header(field.number, key, dtype, array.shape)
                    pieces += header, np.ascontiguousarray(array)
            continue
        for item in value if field.repeated else [value]:
            is_tensor = field.type_name == TENSOR
            body = _encode_tensor(item) if is_tensor else _encode_message(field.type_name, item)
            pieces += [_prefix(field.number, _size(body)), *body]
    return [layout.message_class(**plain).SerializeToString(), *pieces]


def _size(pieces: _Pieces) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


@lru_cache(CACHED_HEADERS)
def entry_header(field_number: int, key: str, dtype: DType, shape: tuple[int, ...]) -> bytes:
    """The bytes of a protobuf map's entry that come before its tensor's elements."""
    header = _encode_header(dtype, shape)
    value_length = len(header) + dtype.itemsize * math.prod(shape)
    return _entry_prefix(field_number, key, value_length) + header


def strings_entry(field_number: int, key: str, shape: tuple[int, ...], items: list[bytes]) -> bytes:
    """Encodes a protobuf map's entry for a tensor of strings."""
    header = _encode_header(STRING, shape)
    strings = TensorMessage(string_val=items).SerializeToString()
    return b"".join([_entry_prefix(field_number, key, len(header) + len(strings)), header, strings])


@lru_cache(CACHED_HEADERS)
def _entry_prefix(field_number: int, key: str, value_length: int) -> bytes:
    start = delimited(KEY, str.encode(key)) + _prefix(VALUE, value_length)
    return _prefix(field_number, len(start) + value_length) + start


def _encode_tensor(array: Array) -> _Pieces:
    header = _encode_header(array.dtype, array.shape)
    if array.dtype.hasobject:
        return [header, TensorMessage(string_val=array.ravel().tolist()).SerializeToString()]
    return [header, np.ascontiguousarray(array)]


@lru_cache(CACHED_HEADERS)
def _encode_header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    """The bytes of a Tensor message that come before its elements."""
    header = TensorMessage(dtype=NUMBER_OF_DTYPE[dtype])
    for size in shape:
        header.tensor_shape.dim.add(size=size)
    encoded: bytes = header.SerializeToString()
    if dtype == STRING:
        return encoded
    return encoded + _prefix(CONTENT, dtype.itemsize * math.prod(shape))


def delimited(field_number: int, data: bytes) -> bytes:
    return _prefix(field_number, len(data)) + data


def unsigned(field_number: int, value: int) -> bytes:
    return _varints(field_number << 3 | _VARINT, value)


def _prefix(field_number: int, length: int) -> bytes:
    return _varints(field_number << 3 | _DELIMITED, length)


def _varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def scan(data: bytes, first: int, last: int) -> Iterator[tuple[int, int, int, int]]:
    """For each field in data[first:last], its number and the offsets of its tag, value and end."""
    end = first
    while (start := end) < last:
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
        if end > last:
            raise ValueError(f"field {tag >> 3} is cut short")
        yield tag >> 3, start, body, end


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[offset]) > 0x7F:
        if shift > 56:
            raise ValueError("a varint is over 64 bits long")
        value |= (byte & 0x7F) << shift
        shift += 7
        offset += 1
    return value | byte << shift, offset + 1
