"""The ways in which a map of float32 vectors can keep its rows."""

from typing import Literal, TypeAlias

import numpy as np

from .._contract import enum_number
from .._dtypes import BFLOAT16, Array

Encoding: TypeAlias = Literal["half", "bfloat16", "int8", "int4", "none"]

# The bits that an element takes, and the bytes of a row's scale and bias.
_LAYOUTS = {"half": (16, 0), "bfloat16": (16, 0), "int8": (8, 8), "int4": (4, 4)}
_NUMBERS = {name: enum_number("RowEncoding", f"ROW_ENCODING_{name.upper()}") for name in _LAYOUTS}
_NAMES = {number: name for name, number in _NUMBERS.items()}
_ELEMENT_DTYPES = {"half": np.dtype(np.float16), "bfloat16": BFLOAT16}


def is_packed(encoding: str | None) -> bool:
    """Whether `encoding` names an encoding, rather than being None or "none"."""
    if encoding not in (None, "none", *_LAYOUTS):
        raise ValueError(f"encoding is {encoding!r}, but needs to be one of {[*_LAYOUTS, 'none']}")
    return encoding in _LAYOUTS


def encode_name(encoding: str | None) -> int:
    return _NUMBERS[str(encoding)] if is_packed(encoding) else 0


def decode_name(number: int) -> str | None:
    return _NAMES.get(number, f"unknown ({number})") if number else None


def row_bytes(encoding: str, width: int) -> int:
    if encoding not in _LAYOUTS:
        raise ValueError(f"the map's encoding is {encoding}; upgrade this client")
    bits, trailer = _LAYOUTS[encoding]
    return width * bits // 8 + trailer


def width_of(encoding: str, rows: Array) -> int:
    """The number of floats that each of these encoded rows stands for."""
    bits, trailer = _LAYOUTS[encoding]
    if rows.ndim != 2 or (width := (rows.shape[1] - trailer) * 8 // bits) < 1:
        raise ValueError(f"values has the shape {rows.shape}, but needs {encoding} rows of bytes")
    return int(width)


def as_bytes(rows: Array, encoding: str | None) -> Array:
    """Encoded rows as the uint8 that they travel in."""
    if rows.dtype == np.uint8:
        return rows
    if rows.ndim and encoding in _ELEMENT_DTYPES and rows.dtype == _ELEMENT_DTYPES[encoding]:
        return np.ascontiguousarray(rows).view(np.uint8)
    raise TypeError(f"encoded rows need to be uint8, but values is {rows.dtype}")
