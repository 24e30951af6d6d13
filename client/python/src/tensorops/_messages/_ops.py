"""Makes the request of any op from Python values, by its descriptor."""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from numpy.typing import ArrayLike

from .._contract import OPS, Method, fields_of, is_repeated
from .._dtypes import NUMBER_OF_DTYPE, DType, wire_dtype
from .._types import TensorSpec
from .._values._tensors import FLOAT32, INT64, as_rows, as_setting, as_tensor
from .._values._text import as_text
from ._wire import TENSOR, Fields

# By field name, the spec to which Python values for a tensor are converted.
Specs: TypeAlias = Mapping[str, TensorSpec]
NO_SPECS: Specs = MappingProxyType({})

_NUMBERS: dict[int, DType] = {
    FieldDescriptor.CPPTYPE_INT32: np.dtype(np.int32),
    FieldDescriptor.CPPTYPE_INT64: np.dtype(np.int64),
    FieldDescriptor.CPPTYPE_UINT32: np.dtype(np.uint32),
    FieldDescriptor.CPPTYPE_UINT64: np.dtype(np.uint64),
    FieldDescriptor.CPPTYPE_FLOAT: np.dtype(np.float32),
    FieldDescriptor.CPPTYPE_DOUBLE: np.dtype(np.float64),
    FieldDescriptor.CPPTYPE_BOOL: np.dtype(bool),
}

# Tensors that are always float32, whatever numbers a caller writes them as.
_FLOAT_TENSORS = {
    f"tensorops.v1.{field}"
    for field in (
        *("NormalizeRequest.mean", "NormalizeRequest.variance"),
        *("RescaleRequest.scale", "RescaleRequest.offset"),
        "BatchLookupRequest.weights",
    )
}
_SEED = "tensorops.v1.StatelessShuffleRequest.seed"


class Field(NamedTuple):
    # Takes what to call the value in an error, and the value.
    encode: Callable[[str, Any], Any]
    # Whether it takes a list of such values.
    is_list: bool
    # Whether a pipeline can bind a tensor to the field instead of a constant.
    can_bind: bool


def find(op: str) -> Method:
    if (method := OPS.get(op)) is None:
        raise ValueError(f"there is no op {op!r}; there are {', '.join(OPS)}")
    return method


def given(**fields: Any) -> dict[str, Any]:
    """Drops the fields that are None, which means absent."""
    return {name: value for name, value in fields.items() if value is not None}


def request(op: str, arguments: Fields, specs: Specs = NO_SPECS) -> tuple[Method, Fields]:
    method = find(op)
    return method, _encode(method.request_type, "", arguments, specs)


@cache
def fields(type_name: str) -> Mapping[str, Field]:
    return {field.name: _describe(field) for field in fields_of(type_name)}


def _encode(type_name: str, prefix: str, arguments: Fields, specs: Specs) -> Fields:
    known = fields(type_name)
    encoded: dict[str, Any] = {}
    for name, value in arguments.items():
        path = prefix + name
        if (field := known.get(name)) is None:
            raise TypeError(f"there is no field {path!r}; there are {', '.join(known)}")
        if name in specs:
            encoded[name] = _operand(path, value, specs[name])
        elif field.is_list:
            encoded[name] = [field.encode(f"{path}[{i}]", item) for i, item in enumerate(value)]
        else:
            encoded[name] = field.encode(path, value)
    return encoded


def _describe(field: Any) -> Field:
    repeated = is_repeated(field)
    if field.full_name == _SEED:
        return Field(_seed, is_list=False, can_bind=True)
    if (dtype := _NUMBERS.get(field.cpp_type)) is not None:
        encode = _number if not repeated else _floats if dtype.kind == "f" else _integers
        return Field(partial(encode, dtype), is_list=False, can_bind=repeated)
    if message := field.message_type:
        if message.full_name == TENSOR:
            as_floats = partial(as_setting, dtype=FLOAT32)
            convert = as_floats if field.full_name in _FLOAT_TENSORS else _operand
            return Field(convert, repeated, can_bind=True)
        if repeated and len(message.fields) == 1:
            # This message exists only because protobuf has no lists of lists.
            name, only = message.fields[0].name, _describe(message.fields[0])
            return Field(lambda path, item: {name: only.encode(path, item)}, True, only.can_bind)
        return Field(partial(_message, message.full_name), repeated, can_bind=False)
    if not (enum := field.enum_type):
        return Field(lambda _, text: text, repeated, can_bind=False)
    if enum.full_name == "tensorops.v1.DataType":
        return Field(lambda _, dtype: NUMBER_OF_DTYPE[wire_dtype(dtype)], repeated, can_bind=False)
    # RNG_ALGORITHM_PHILOX of RngAlgorithm is "philox".
    prefix = re.sub(r"(?<=.)(?=[A-Z])", "_", enum.name).lower() + "_"
    choices = {value.name.lower().removeprefix(prefix): value.number for value in enum.values}
    choices.pop("unspecified", None)
    return Field(partial(_choice, choices), repeated, can_bind=False)


def _operand(path: str, value: Any, spec: TensorSpec | None = None) -> ArrayLike:
    text = as_text(value) if spec is None or spec.dtype.hasobject else None
    return as_rows(path, value, spec) if text is None else text


def _message(type_name: str, path: str, value: Any) -> Fields:
    if not isinstance(value, Mapping):
        raise TypeError(f"{path} is {type(value).__name__}, but needs to be a dict of its fields")
    return _encode(type_name, f"{path}.", value, NO_SPECS)


def _choice(choices: Mapping[str, int], path: str, name: Any) -> int:
    if name not in choices:
        raise ValueError(f"{path} is {name!r}, but needs to be one of {list(choices)}")
    return choices[name]


def _number(dtype: DType, path: str, value: Any) -> Any:
    # The usual cases are what protobuf wants already.
    if type(value) is bool if dtype.kind == "b" else type(value) is int and 0 <= value < 2**31:
        return value
    if (array := as_setting(path, value, dtype)).ndim != 0:
        raise ValueError(f"{path} has the shape {array.shape}, but needs to be one number")
    return array.item()


def _floats(dtype: DType, path: str, values: Any) -> Any:
    if isinstance(values, list) and {float, int}.issuperset(map(type, values)):
        return values
    array = as_tensor(path, values, dtype)
    if array.ndim != 1 or array.dtype.kind in "Oc":
        raise ValueError(
            f"{path} is {array.dtype} of shape {array.shape}, but needs to be a vector of numbers"
        )
    return array.astype(dtype, copy=False).tolist()


def _seed(path: str, values: Any) -> Any:
    """Each number is 64 bits, sent as a signed integer even if the caller wrote it unsigned."""
    if not isinstance(values, list | tuple):
        values = as_tensor(path, values).ravel().tolist()
    signed = [
        int(n) - 2**64 if isinstance(n, int | np.uint64) and 2**63 <= int(n) < 2**64 else n
        for n in values
    ]
    return _integers(INT64, path, signed)


def _integers(dtype: DType, path: str, values: Any) -> Any:
    return as_setting(path, values, dtype).ravel().tolist()
