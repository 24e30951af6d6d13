"""Stand-ins for the tensors of a pipeline, which exist only while a server runs it."""

import operator
from collections.abc import Iterable
from types import EllipsisType
from typing import NamedTuple, NoReturn, SupportsIndex, TypeAlias

from numpy.typing import ArrayLike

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


class Bindings:
    """Sorts the operands of one step into references and constants."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self.references: dict[str, str] = {}

    def __call__(self, field: str, operand: Operand) -> ArrayLike:
        """A constant as it is. A value is noted, and leaves an empty list in the request."""
        if not isinstance(operand, Value):
            return operand
        self.references[field] = reference_in(self._owner, field, operand)
        return []

    def optional(self, field: str, operand: Operand | None) -> ArrayLike | None:
        return None if operand is None else self(field, operand)

    def each(self, field: str, operands: Iterable[Operand]) -> list[ArrayLike]:
        """The elements of a repeated field, which is bound or constant as a whole."""
        listed = list(operands)
        if len({isinstance(operand, Value) for operand in listed}) > 1:
            raise TypeError(f"{field} mixes values and constants, but needs all of one kind")
        return [self(f"{field}.{i}", operand) for i, operand in enumerate(listed)]

    def remove_from(self, request: Fields) -> Fields:
        """The request's constants."""
        return {**request, **{field.partition(".")[0]: None for field in self.references}}
