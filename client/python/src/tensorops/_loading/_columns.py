"""Which columns of a table are a map's key and its value, and in which types."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .._dtypes import STRING, Array, DType, wire_dtype
from .._errors import RowError
from .._types import TensorSpec
from .._values._tensors import cast_tensor, is_float

# Names, numbers from 1 and ranges such as "2-5", as a list or with commas between them.
ColumnList: TypeAlias = str | int | Sequence[str | int]
# A type may also be text, such as "float32[64]" or "string".
TypeLike: TypeAlias = TensorSpec | DTypeLike

_NAME_OF_AN_ID = re.compile(r"(.*[_ ])?id", re.IGNORECASE)
_COLUMNS_SHOWN = 6


class Column(NamedTuple):
    name: str
    # None if no tensor can hold the column.
    dtype: DType | None
    is_list: bool = False
    # Whether it is a DataFrame's index, and if so, whether the index has a name.
    is_index: bool = False
    is_named: bool = True
    # The dtype that the map had, if the file is an export.
    recorded: DType | None = None
    # The file's name for the column's type.
    type_name: str = ""
    # Whether its values are in the names of folders, such as "day=3".
    is_partition: bool = False


ROW_NUMBERS = Column("", np.dtype(np.int64))


class Type(NamedTuple):
    """A dtype, and perhaps a shape."""

    dtype: DType
    shape: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, type: TypeLike) -> "Type":
        if isinstance(type, TensorSpec):
            return cls(type.dtype, type.shape)
        if not isinstance(type, str):
            return cls(wire_dtype(type))
        parts = re.fullmatch(r"(\w+)(?:\[([\d, ]*)\])?", type.strip())
        name, shape = parts.groups() if parts else ("no type", None)
        try:
            dtype = STRING if name == "string" else wire_dtype(name)
        except TypeError:
            raise ValueError(
                f"{type!r} is no type; write one such as int64, string or float32[64]"
            ) from None
        return cls(dtype, None if shape is None else tuple(map(int, re.findall(r"\d+", shape))))

    def __str__(self) -> str:
        name = "string" if self.dtype == STRING else self.dtype.name
        return f"{name}[{','.join(map(str, self.shape))}]" if self.shape else name


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The options that a user has given for a file."""

    key_columns: ColumnList | None = None
    value_columns: ColumnList | None = None
    key_type: Type | None = None
    value_type: Type | None = None
    # True if the options came from a command line, so that messages spell them as flags.
    as_flags: bool = False

    def option(self, name: str, value: object = "") -> str:
        if not self.as_flags:
            return f"{name}={value!r}" if value != "" else f"{name}="
        return f"--{name.replace('_', '-')} {'' if value is True else value}".strip()


def listed(columns: Sequence[Column]) -> str:
    names = [quoted(column.name) for column in columns]
    if len(names) > _COLUMNS_SHOWN:
        names[_COLUMNS_SHOWN - 2 : -1] = ["..."]
    return ", ".join(names)


def quoted(text: str) -> str:
    return f'"{text}"' if text.isprintable() and len(text) <= 80 else repr(text[:80])


def choose(
    columns: Sequence[Column], choices: Choices, has_folders: bool = False
) -> tuple[list[Column], list[Column]]:
    """The key's columns and the value's. Raises ValueError where there are two ways to read.

    `has_folders` says that the rows are spread over folders, whose names could hold the key.
    """
    values = _named(columns, choices, "value_columns")
    if choices.key_columns in (0, "0"):
        keys = [ROW_NUMBERS]
    else:
        taken = set(values)
        rest = [column for column in columns if column not in taken]
        guess = _guess_keys_in_folders if has_folders else _guess_keys
        keys = _named(columns, choices, "key_columns") or guess(rest, values, choices)
    values = values or _other_columns(columns, keys, choices)
    uses = Counter(column.name for column in columns)
    for column in [*keys, *values]:
        if column.dtype is None:
            option = choices.option("key_columns" if column in keys else "value_columns")
            raise ValueError(
                f"the column {quoted(column.name)} is {column.type_name}, which a map cannot hold; "
                f"choose others with {option}"
            )
        if uses[column.name] > 1:
            raise ValueError(f"several columns are named {quoted(column.name)}")
    for column in keys:
        if column.dtype and is_float(column.dtype) and not (choices.key_type or column.recorded):
            raise ValueError(
                f"the key column {quoted(column.name)} holds floats, which may be ids that have "
                f"lost digits; if they are whole, give {choices.option('key_type', 'int64')}"
            )
    return keys, values


def _named(columns: Sequence[Column], choices: Choices, option: str) -> list[Column]:
    if (wanted := getattr(choices, option)) is None:
        return []
    by_name = {column.name: column for column in columns}
    if isinstance(wanted, str) and wanted not in by_name:
        wanted = [item if item in by_name else item.strip() for item in wanted.split(",")]
    chosen = []
    for item in [wanted] if isinstance(wanted, str | int) else wanted:
        if isinstance(item, str) and item in by_name:
            chosen.append(by_name[item])
            continue
        if span := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", str(item)):
            first, last = int(span[1]), int(span[2] or span[1])
            # pandas names columns by number, from 0. A range of such names means them.
            if isinstance(item, str) and span[1] in by_name and span[2] in by_name:
                first, last = (columns.index(by_name[end]) + 1 for end in span.groups())
            if 1 <= first <= last <= len(columns):
                chosen += columns[first - 1 : last]
                continue
        raise ValueError(
            f"{choices.option(option)} has {quoted(str(item))}, but the {len(columns)} columns "
            f"are {listed(columns)}"
        )
    if not chosen:
        raise ValueError(f"{choices.option(option)} is empty")
    return chosen


def _guess_keys(rest: Sequence[Column], values: Sequence[Column], choices: Choices) -> list[Column]:
    if named := [column for column in rest if column.name == "key"]:
        return named
    index = [column for column in rest if column.is_index]
    if index and all(column.is_named for column in index):
        return index
    fit = [column for column in rest if _can_be_an_id(column)]
    if not fit and [column.is_list for column in [*rest, *values]] == [True]:
        return [ROW_NUMBERS]
    ids = [column for column in fit if _NAME_OF_AN_ID.fullmatch(column.name)]
    # Filtering a DataFrame leaves an unnamed index of row numbers, so an id column is preferred.
    if ids and all(column.dtype != STRING for column in index):
        rest, fit = ([c for c in columns if not c.is_index] for columns in (rest, fit))
        index = []
    if fit and fit[0] is rest[0] and not index:
        # The other candidates then join the value, which is refused unless they are all alike.
        leads = not values and (not ids or fit[0] in ids or fit[0].dtype == STRING)
        if leads or len(fit) == 1:
            return fit[:1]
    if len(fit) == 1:
        only = fit[0]
        # A count or a label beside floats could be the value, and one of the floats the id.
        stands_out = only.is_index or only.dtype == STRING or _NAME_OF_AN_ID.fullmatch(only.name)
        if stands_out or all(column.is_list for column in rest if column is not only):
            return fit
    cause = f"the key could be any of {listed(fit)}" if fit[1:] else "no column is plainly the key"
    if index and fit[1:]:
        cause += f", where {listed(index)} is pandas's unnamed index"
    raise ValueError(
        f"{cause}; name it with {choices.option('key_columns')}, or number the rows from 0 with "
        f"{choices.option('key_columns', 0)}" + ("" if fit[1:] else f". It has {listed(rest)}")
    )


def _guess_keys_in_folders(
    rest: Sequence[Column], values: Sequence[Column], choices: Choices
) -> list[Column]:
    """Goes only by names: partitioning by the key leaves some other column first in the files."""
    if named := [column for column in rest if column.name == "key"]:
        return named
    partitions = [column for column in rest if column.is_partition]
    stored = [column for column in rest if not column.is_partition]
    if any(map(_is_named_as_key, stored)) and not any(map(_is_named_as_key, partitions)):
        keys = _guess_keys(stored, values, choices)
        if all(map(_is_named_as_key, keys)):
            return keys
    in_names = f", which hold {listed(partitions)}," if partitions else ""
    raise ValueError(
        f"the key may be in the folders' names{in_names} or among the columns {listed(stored)}; "
        f"name it with {choices.option('key_columns')}, or number the rows from 0 with "
        f"{choices.option('key_columns', 0)}"
    )


def _is_named_as_key(column: Column) -> bool:
    return (column.is_index and column.is_named) or bool(_NAME_OF_AN_ID.fullmatch(column.name))


def _can_be_an_id(column: Column) -> bool:
    if column.dtype is None or column.is_list:
        return False
    # pandas turns a column of ids into floats if one is missing.
    return column.dtype.kind in "iuO" or bool(_NAME_OF_AN_ID.fullmatch(column.name))


def _other_columns(
    columns: Sequence[Column], keys: Sequence[Column], choices: Choices
) -> list[Column]:
    others = [c for c in columns if c not in keys and not c.is_index and not c.is_partition]
    if not others:
        raise ValueError(f"no column is left for the value, after the key {listed(keys)}")
    kinds = {_kind(column) for column in others}
    if len(kinds) > 1 or (kinds == {"list"} and len(others) > 1):
        examples = others if len(kinds) == 1 else {_kind(c): c for c in others[::-1]}.values()
        shown = ", ".join(f"{quoted(c.name)} ({c.type_name})" for c in others if c in examples)
        raise ValueError(
            f"beside the key, {listed(keys) if keys[0].name else 'the row number'}, there are "
            f"columns that do not make one value: {shown:.400}; choose with "
            f"{choices.option('value_columns')} or {choices.option('key_columns')}"
        )
    return others


def _kind(column: Column) -> str:
    if column.is_list or column.dtype is None:
        return "list" if column.is_list else "other"
    return {"i": "integer", "u": "integer", "f": "float"}.get(column.dtype.kind, column.dtype.kind)


def spec_of(
    side: str,
    columns: Sequence[Column],
    shapes: Sequence[tuple[int, ...] | None],
    expected: Type | None,
    choices: Choices,
) -> TensorSpec:
    """The type of the "key" or "value": as chosen, else as recorded, as expected, or the file's.

    `shapes` are those of the columns' rows. A column of lists without rows has none.
    """
    chosen: Type | None = getattr(choices, f"{side}_type")
    option = choices.option(f"{side}_type")
    if asked := chosen or (None if columns[0].recorded else expected):
        dtype = asked.dtype
    else:
        dtypes = {np.dtype(column.recorded or column.dtype) for column in columns}
        kinds = {_kind(column._replace(is_list=False)) for column in columns}
        dtype = np.result_type(*dtypes) if len(kinds) == 1 else STRING
        if len(kinds) > 1 or (kinds == {"integer"} and dtype.kind == "f"):
            raise ValueError(f"the columns {listed(columns)} differ in type; choose with {option}")

    wanted = next((t.shape for t in (chosen, expected) if t and t.shape is not None), None)
    if None in shapes:
        if wanted is None:
            raise ValueError(f"there are no rows to take the {side}'s shape from; give {option}")
        return TensorSpec(dtype, wanted)
    size = sum(math.prod(shape or ()) for shape in shapes)
    if wanted is not None and math.prod(wanted) == size:
        return TensorSpec(dtype, wanted)
    if chosen and chosen.shape is not None:
        raise ValueError(f"{option} asks for {chosen}, but a {side} has {size} elements")
    return TensorSpec(dtype, shapes[0] or () if len(shapes) == 1 else [size])


def convert(array: Array, dtype: DType) -> Array:
    """Rounds floats to floats. Raises RowError for any other value that would change."""
    if array.dtype == dtype:
        return array
    try:
        return _convert(array, dtype)
    except (TypeError, ValueError, OverflowError):
        pass
    first, rows = 0, array.reshape(len(array), -1)
    cells = rows.ravel()
    while len(cells) > 1:
        middle = len(cells) // 2
        try:
            _convert(cells[:middle], dtype)
            first, cells = first + middle, cells[middle:]
        except (TypeError, ValueError, OverflowError):
            cells = cells[:middle]
    fault = f"has {show(cells[0])}, which {Type(dtype)} cannot hold exactly"
    raise RowError(first // rows.shape[1], fault)


def _convert(array: Array, dtype: DType) -> Array:
    if dtype == STRING and array.dtype.kind in "iu":
        return array.astype(bytes).astype(object)
    if array.dtype == STRING and dtype.kind in "iu":
        numbers = np.array([int(text) for text in array.flat], dtype).reshape(array.shape)
        # "007" and "7" are different ids.
        if (_convert(numbers, STRING) != array).any():
            raise ValueError
        return numbers
    if array.dtype.kind == "f" and dtype.kind in "iu":
        # From this limit up, several integers round to the same float.
        limit = 2.0 ** (np.finfo(array.dtype).nmant + 1)
        if not ((np.abs(array) < limit) & (array == np.rint(array))).all():
            raise ValueError
        array = array.astype(np.int64)
    converted = cast_tensor("", array, dtype)
    if is_float(array.dtype) and np.isfinite(array[np.isinf(converted)]).any():
        raise ValueError
    return converted


def show(value: Array | bytes | np.generic) -> str:
    """Formats a key or a value for display, abbreviated."""
    if isinstance(value, bytes):
        return quoted(value[:400].decode(errors="backslashreplace"))
    if not isinstance(value, np.ndarray):
        return str(value)
    cells = [show(cell) for cell in value.flat[:4]] + ["..."] * (value.size > 4)
    return f"[{', '.join(cells)}]"
