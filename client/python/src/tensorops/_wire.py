"""Encodes and decodes messages, with their tensors as arrays.

Protobuf would copy a tensor's content three times on the way out and twice on the way in. So this
module frames the tensors itself and leaves every other field to protobuf, which is sound because
the fields of a message may come in any order. A request's arrays are copied once, into the `bytes`
that grpcio insists on; a reply's arrays are views of the `bytes` that grpcio delivers.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from ._contract import message_class
from ._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, STRING, Array
from ._errors import Error

# By field name. A Tensor is an array, any other message a mapping, and None leaves a field unset.
Fields: TypeAlias = Mapping[str, Any]
_Pieces: TypeAlias = list[bytes | memoryview]

_TENSOR = "tensorops.v1.Tensor"
_Tensor = message_class(_TENSOR)
_CONTENT: int = _Tensor.TENSOR_CONTENT_FIELD_NUMBER

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class _TensorField(NamedTuple):
    """A field that is a Tensor, or a message with one inside."""

    name: str
    number: int
    type_name: str
    repeated: bool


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
        )
        for field in message.DESCRIPTOR.fields
        if field.message_type and _holds_tensors(field.message_type.full_name)
    }
    return _Layout(type(message), tensor_fields)


def _holds_tensors(type_name: str) -> bool:
    return type_name == _TENSOR or bool(_layout(type_name).tensor_fields)


def encode(type_name: str, fields: Fields) -> bytes:
    return b"".join(_encode_message(type_name, fields))


def _encode_message(type_name: str, fields: Fields) -> _Pieces:
    layout = _layout(type_name)
    plain = dict(fields)
    pieces: _Pieces = []
    for field in layout.tensor_fields.values():
        if (value := plain.pop(field.name, None)) is None:
            continue
        for item in value if field.repeated else [value]:
            is_tensor = field.type_name == _TENSOR
            body = _encode_tensor(item) if is_tensor else _encode_message(field.type_name, item)
            pieces += [_prefix(field.number, sum(map(len, body))), *body]
    return [layout.message_class(**plain).SerializeToString(), *pieces]


def _encode_tensor(array: Array) -> _Pieces:
    header = _Tensor(dtype=NUMBER_OF_DTYPE[array.dtype])
    for size in array.shape:
        header.tensor_shape.dim.add(size=size)
    if array.dtype == STRING:
        header.string_val.extend(array.ravel().tolist())
        return [header.SerializeToString()]
    # As bytes, since the buffer protocol has no code for bfloat16.
    content = array.ravel().view(np.uint8).data
    return [header.SerializeToString(), _prefix(_CONTENT, len(content)), content]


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

    def message(self, name: str) -> "Reply":
        nested: Reply = self._last(name)
        return nested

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
        elif field.type_name == _TENSOR:
            tensors.setdefault(field.name, []).append(_decode_tensor(data[body:end]))
        else:
            nested = _decode_message(field.type_name, data[body:end])
            tensors.setdefault(field.name, []).append(nested)
    return Reply(layout.message_class.FromString(bytes(plain)), tensors)


def _decode_tensor(data: memoryview) -> Array:
    rest, content = data, data[:0]
    for number, start, body, end in _scan(data):
        if number == _CONTENT:
            rest, content = memoryview(b"".join([data[:start], data[end:]])), data[body:end]
        # A typed list is for protobuf to parse, being far too slow to walk here.
        if number >= _CONTENT:
            break
    header = _Tensor.FromString(bytes(rest))
    shape = [dim.size for dim in header.tensor_shape.dim]
    if (dtype := DTYPE_OF_NUMBER.get(header.dtype)) is None or min(shape, default=0) < 0:
        raise ValueError(f"a tensor has dtype {header.dtype} and shape {shape}")

    if dtype == STRING:
        array = np.fromiter(header.string_val, STRING, len(header.string_val))
    else:
        array = np.frombuffer(content or header.tensor_content, dtype)
        # Content lies wherever the fields before it end. NumPy copes with that slowly, and
        # libraries that borrow its memory may not cope at all.
        if not array.flags.aligned:
            array = array.copy()
    array.flags.writeable = False
    return array.reshape(shape)


def _scan(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and the offsets of its tag, its value and its end."""
    end = 0
    while (start := end) < len(data):
        tag, body = _read_varint(data, start)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, body = _read_varint(data, body)
            end = body + length
        elif wire_type == _VARINT:
            _, end = _read_varint(data, body)
        elif wire_type in (_FIXED32, _FIXED64):
            end = body + (4 if wire_type == _FIXED32 else 8)
        else:
            raise ValueError(f"field {tag >> 3} has wire type {wire_type}")
        if end > len(data):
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
