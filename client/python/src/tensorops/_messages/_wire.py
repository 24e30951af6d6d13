"""Encodes messages whose tensors are arrays."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._contract import message_class
from .._dtypes import NUMBER_OF_DTYPE

# By field name. A Tensor is an array, any other message a mapping, and None leaves a field unset.
# A map of Tensors is a mapping too. An array of strings may hold `str` or `bytes`, or be
# the native Text.
Fields: TypeAlias = Mapping[str, Any]
# A request for the native module: the encoded fields that hold no tensor, and the others by number.
# Each of those is an array, a dict of arrays, or the Parts of a message.
Parts: TypeAlias = tuple[bytes, list[tuple[int, Any]]]
# A reply: the encoded fields that hold no tensor, and a value for each field of its layout. That is
# a dict of arrays, a list of arrays, or a list of ReplyParts.
ReplyParts: TypeAlias = tuple[bytes, list[Any]]

TENSOR = "tensorops.v1.Tensor"
# A Pipeline's tensors are small constants, so it counts as holding none.
_PIPELINE = "tensorops.v1.Pipeline"


class TensorField(NamedTuple):
    """A field that is a Tensor, a map of them, or a message with one inside."""

    name: str
    number: int
    type_name: str
    repeated: bool
    is_map: bool
    # Those of the message, if it is one.
    inner: "tuple[TensorField, ...] | None"


class Layout(NamedTuple):
    message_class: Any
    tensor_fields: tuple[TensorField, ...]


@cache
def layout_of(type_name: str) -> Layout:
    message = message_class(type_name)()
    tensor_fields = []
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None or (name := field.message_type.full_name) == _PIPELINE:
            continue
        inner = None if name == TENSOR else layout_of(name).tensor_fields
        if inner != ():
            is_map = field.message_type.GetOptions().map_entry
            repeated = not field.has_presence
            tensor_fields.append(
                TensorField(
                    field.name, field.number, name, repeated, is_map, None if is_map else inner
                )
            )
    return Layout(type(message), tuple(tensor_fields))


def split(type_name: str, fields: Fields) -> Parts:
    layout = layout_of(type_name)
    plain = dict(fields)
    others: list[tuple[int, Any]] = []
    for name, number, inner_type, repeated, is_map, inner in layout.tensor_fields:
        if (value := plain.pop(name, None)) is None:
            continue
        if is_map:
            others.append((number, dict(value)))
        else:
            for item in value if repeated else [value]:
                others.append((number, split(inner_type, item) if inner else item))
    return layout.message_class(**plain).SerializeToString(), others


def encode(type_name: str, fields: Fields) -> bytes:
    """Equal fields give equal bytes."""
    message = layout_of(type_name).message_class()
    _fill(message, split(type_name, fields))
    encoded: bytes = message.SerializeToString(deterministic=True)
    return encoded


def _fill(message: Any, parts: Parts) -> None:
    plain, others = parts
    message.MergeFromString(plain)
    for number, value in others:
        field = message.DESCRIPTOR.fields_by_number[number]
        target = getattr(message, field.name)
        if isinstance(value, dict):
            for name, array in value.items():
                _fill_tensor(target[name], array)
            continue
        if field.has_presence:
            target.SetInParent()
        else:
            target = target.add()
        (_fill if isinstance(value, tuple) else _fill_tensor)(target, value)


def _fill_tensor(tensor: Any, value: ArrayLike) -> None:
    array = np.asarray(value)
    tensor.dtype = NUMBER_OF_DTYPE[array.dtype]
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    if array.dtype.hasobject:
        items = array.ravel().tolist()
        tensor.string_val.extend([each.encode() if type(each) is str else each for each in items])
    else:
        tensor.tensor_content = array.tobytes()
