"""Decoded messages, whose tensors are read-only arrays."""

from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from .._contract import is_repeated
from .._dtypes import DTYPE_OF_NUMBER, STRING, Array, DType
from .._errors import Error
from ._wire import TENSOR, ReplyParts, TensorField, layout_of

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

    __slots__ = ("_layout", "_plain", "_values", "plain_bytes")

    def __init__(self, type_name: str, parts: ReplyParts) -> None:
        self._layout = layout_of(type_name)
        self.plain_bytes, self._values = parts
        self._plain: Any = None

    @property
    def plain(self) -> Any:
        if self._plain is None:
            self._plain = parse(self._layout.message_class, self.plain_bytes)
        return self._plain

    def tensor(self, name: str) -> Array:
        array: Array = self._last(name)[1]
        return array

    def tensors(self, name: str) -> list[Array]:
        arrays: list[Array] = self._find(name)[1]
        return arrays

    def named_tensors(self, name: str) -> dict[str, Array]:
        """In order of name."""
        arrays: dict[str, Array] = self._find(name)[1]
        return arrays

    def message(self, name: str) -> "Reply":
        field, parts = self._last(name)
        return Reply(field.type_name, parts)

    def as_dict(self) -> dict[str, Any]:
        """Each field by name, except for absent tensors and messages."""
        fields: dict[str, Any] = {}
        for field in self.plain.DESCRIPTOR.fields:
            if field.message_type is None or field.message_type.full_name != TENSOR:
                if not field.has_presence or self.plain.HasField(field.name):
                    fields[field.name] = getattr(self.plain, field.name)
            elif is_repeated(field):
                fields[field.name] = self.tensors(field.name)
            elif self.tensors(field.name):
                fields[field.name] = self.tensor(field.name)
        return fields

    def _find(self, name: str) -> tuple[TensorField, Any]:
        for index, field in enumerate(self._layout.tensor_fields):
            if field.name == name:
                return field, self._values[index]
        raise AttributeError(name)

    def _last(self, name: str) -> tuple[TensorField, Any]:
        field, values = self._find(name)
        if not values:
            raise malformed_reply(f"{name} is missing")
        return field, values[-1]


def malformed_reply(cause: str) -> Error:
    return Error(f"the server's reply is malformed: {cause}", grpc.StatusCode.INTERNAL)


def parse(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except DecodeError as error:
        raise malformed_reply(str(error)) from error


def decode(type_name: str, data: bytes) -> Reply:
    layout = layout_of(type_name)
    try:
        return Reply(type_name, _split(parse(layout.message_class, data), layout.tensor_fields))
    except (OverflowError, ValueError) as error:
        raise malformed_reply(str(error)) from error


def _split(message: Any, fields: tuple[TensorField, ...]) -> ReplyParts:
    values: list[Any] = []
    for field in fields:
        value = getattr(message, field.name)
        if field.is_map:
            values.append({name: _to_array(value[name]) for name in sorted(value)})
        else:
            items = value if field.repeated else [value] * message.HasField(field.name)
            inner = field.inner
            values.append([_split(each, inner) if inner else _to_array(each) for each in items])
        # Clearing an absent member of a oneof, once it has been read, would clear the present one.
        if values[-1]:
            message.ClearField(field.name)
    return message.SerializeToString(), values


def _to_array(tensor: Any) -> Array:
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if (dtype := DTYPE_OF_NUMBER.get(tensor.dtype)) is None or min(shape, default=0) < 0:
        raise ValueError(f"a tensor has dtype {tensor.dtype} and shape {shape}")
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
