"""Stand-ins for the tensors of a pipeline, which exist only while a server runs it."""

import operator
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn, SupportsIndex, TypeAlias

from numpy.typing import ArrayLike

from . import _ops
from ._wire import Fields


class Value:
    """An input of a Pipeline, or a result of one of its steps.

    `value[..., 3]` is one column of its last axis.
    """

    __slots__ = ("_owner", "_reference")

    def __init__(self, owner: object, reference: str) -> None:
        self._owner = owner
        self._reference = reference

    def __getitem__(self, index: tuple[EllipsisType, SupportsIndex]) -> "Value":
        if not (isinstance(index, tuple) and len(index) == 2 and index[0] is ...):
            raise TypeError(f"{self!r} can be indexed only as [..., COLUMN], not by {index!r}")
        if (column := operator.index(index[1])) < 0:
            raise ValueError(f"the column is {column}, but needs to count from 0")
        if self._reference.endswith("]"):
            raise ValueError(f"{self!r} is a column already")
        return Value(self._owner, f"{self._reference}[...,{column}]")

    def __repr__(self) -> str:
        return f"<tensorops.Value {self._reference}>"

    def _has_no_elements(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self!r} has no elements here; pass it whole to an op of its pipeline")

    __array__ = __bool__ = __iter__ = _has_no_elements


class ValueList:
    """A repeated result of a step. Only the server knows its length, so it can only be indexed."""

    def __init__(self, owner: object, reference: str) -> None:
        self._owner = owner
        self._reference = reference

    def __getitem__(self, index: SupportsIndex) -> Value:
        if (number := operator.index(index)) < 0:
            raise ValueError(f"the index is {number}, but needs to count from 0")
        return Value(self._owner, f"{self._reference}.{number}")

    # Python would otherwise iterate by indexing for ever.
    __iter__ = None


# What a step takes for a tensor or a list of numbers: a value, or else a constant.
Operand: TypeAlias = Value | ArrayLike


class LookupValues(NamedTuple):
    """LookupResult in a pipeline."""

    values: Value
    found: Value


def reference_in(owner: object, field: str, value: Value) -> str:
    """How the owner's message spells `value`."""
    if not isinstance(value, Value):
        raise TypeError(f"{field} is {type(value).__name__}, but needs to be a pipeline's Value")
    if value._owner is not owner:
        raise ValueError(f"{field} is {value!r}, which belongs to another pipeline")
    return value._reference


def sort_operands(owner: object, op: str, operands: Fields) -> tuple[dict[str, str], Fields]:
    """The references and the constants of a step. A repeated field is all of one kind."""
    known = _ops.fields(_ops.find(op).request_type)
    references: dict[str, str] = {}
    constants: dict[str, Any] = {}
    for name, operand in operands.items():
        if name not in known or not known[name].can_bind:
            constants[name] = operand
            continue
        is_list = known[name].is_list
        items = (
            {f"{name}.{i}": each for i, each in enumerate(operand)} if is_list else {name: operand}
        )
        if not any(isinstance(item, Value) for item in items.values()):
            constants[name] = list(items.values()) if is_list else operand
        elif all(isinstance(item, Value) for item in items.values()):
            references |= {path: reference_in(owner, path, item) for path, item in items.items()}
        else:
            raise TypeError(f"{name} mixes values and constants, but needs all of one kind")
    return references, constants
