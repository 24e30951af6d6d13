"""The wheel's native module as `native`, which in the pure package is None."""

import importlib.util
from typing import TYPE_CHECKING

from ._dtypes import DTYPE_OF_NUMBER

if TYPE_CHECKING or importlib.util.find_spec("._native", __package__) is not None:
    from . import _native as native

    native.set_dtypes(DTYPE_OF_NUMBER)
else:
    native = None

__all__ = ["native"]
