"""The little that the client reads of an ONNX file, with no need of the onnx package."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

Model: TypeAlias = bytes | bytearray | memoryview | str | os.PathLike[str]

_MOST_BYTES = 1 << 30
# ONNX's field numbers: in a model, in a graph, in a value, and in a type.
_GRAPH, _OUTPUT, _NAME, _TYPE, _TENSOR_TYPE = 7, 12, 1, 2, 1
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def read(model: Model) -> bytes:
    if not isinstance(model, bytes | bytearray | memoryview | str | os.PathLike):
        raise TypeError(
            f"model is {type(model).__name__}, but needs to be a path or the bytes of an ONNX file"
        )
    data = Path(model).read_bytes() if isinstance(model, str | os.PathLike) else bytes(model)
    if len(data) > _MOST_BYTES:
        raise ValueError(
            f"the model has {len(data)} bytes, but may have {_MOST_BYTES}; put its large tables "
            "in maps"
        )
    return data


def tensor_outputs(data: bytes) -> list[str]:
    """The names of the model's outputs, but for those that are sequences or maps."""
    if data[4:8] == b"ORTM":
        raise ValueError("the model is in ORT format; give the ONNX file that it was made from")
    try:
        names = [
            str(name, "utf-8")
            for graph in _fields(memoryview(data), _GRAPH)
            for output in _fields(graph, _OUTPUT)
            for name in _fields(output, _NAME)
            if all(list(_fields(kind, _TENSOR_TYPE)) or not kind for kind in _fields(output, _TYPE))
        ]
    except (IndexError, KeyError, UnicodeDecodeError):
        raise ValueError("the model is not an ONNX file, or is cut short or damaged") from None
    if not names:
        raise ValueError("the model is not an ONNX file with an output that is a tensor")
    return names


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """The strings or messages in one field of a protobuf message."""
    offset = 0
    while offset < len(message):
        tag, offset = _varint(message, offset)
        if tag & 7 == _VARINT:
            offset = _varint(message, offset)[1]
        elif tag & 7 == _DELIMITED:
            length, offset = _varint(message, offset)
            if tag >> 3 == number:
                yield message[offset : offset + length]
            offset += length
        else:
            offset += _FIXED_BYTES[tag & 7]
    if offset > len(message):
        raise IndexError(offset)


def _varint(message: memoryview, offset: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= (message[offset + i] & 0x7F) << 7 * i
        if message[offset + i] < 0x80:
            return value, offset + i + 1
    raise IndexError(offset)
