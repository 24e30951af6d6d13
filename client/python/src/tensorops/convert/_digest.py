"""Hashes a head's layers and weights, so that equal heads have one digest in every process."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np


def head_digest(head: Any, contents_of: Callable[[Any], Any]) -> str:
    """`contents_of` gives what matters of a framework's object. None leaves only its type."""
    state = hashlib.sha256()
    ancestors: set[int] = set()

    def add(item: Any) -> None:
        if item is None or isinstance(item, str | bytes | int | float | Enum):
            state.update(f"{item!a};".encode())
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            add([item.dtype.name, item.shape])
            state.update(item.tobytes())
        elif id(item) not in ancestors:
            ancestors.add(id(item))
            parts = _parts(item, contents_of)
            add(len(parts))
            for part in parts:
                add(part)
            ancestors.remove(id(item))

    add(head)
    return f"sha256:{state.hexdigest()}"


def _parts(item: Any, contents_of: Callable[[Any], Any]) -> list[Any]:
    if isinstance(item, Mapping):
        return sorted(item.items(), key=lambda entry: str(entry[0]))
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, np.ndarray | np.generic):
        return [item.tolist()]
    if isinstance(item, slice):
        return [item.start, item.stop, item.step]
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, FunctionType) and item.__name__ == "<lambda>":
        return [item.__code__, item.__defaults__, _captured(item)]
    # A library's functions go by name, since their code changes from release to release.
    if isinstance(item, FunctionType):
        return [item.__name__, _captured(item)]
    if isinstance(item, BuiltinFunctionType | type):
        return [item.__name__]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_consts, item.co_names]
    return [type(item).__name__, contents_of(item)]


def _captured(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return values
