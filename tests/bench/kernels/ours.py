"""Runs and times tensorops's ops in this process, through bridge.cc."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NewType

import numpy as np
from measure import Array
from options import BUILD

Pool = NewType("Pool", ctypes.c_void_p)

# The numbers of tensorops::DType.
_DTYPES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int64": 9,
    "bool": 10,
    "uint32": 22,
    "uint64": 23,
}
_STRING = 7
# In the order of tensorops::RowEncoding.
ENCODINGS = ("float32", "half", "bfloat16", "int8", "int4")


class _CArray(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.c_void_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
    )


def _by_reference(array: Array) -> Any:
    if not array.flags.c_contiguous:
        raise ValueError("the bridge reads arrays in place, so they must be contiguous")
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    return ctypes.byref(
        _CArray(
            _STRING if array.dtype.kind == "S" else _DTYPES[array.dtype.name],
            array.ndim,
            ctypes.cast(shape, ctypes.c_void_p),
            array.ctypes.data,
            array.nbytes,
        )
    )


class Workload:
    """The calls that make up one timed round."""

    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library = library
        self._handle = handle
        self._borrowed: list[Array] = []

    def add(self, op: str, *arguments: Array) -> None:
        """Adds a call of the bridge's function Add<op>."""
        self._borrowed += arguments
        getattr(self._library, f"Add{op}")(self._handle, *map(_by_reference, arguments))

    def forget_calls(self) -> None:
        self._library.ForgetCalls(self._handle)
        self._borrowed.clear()

    def insert_rows(
        self, keys: Array, values: Array, table: int = 0, encoding: str = "float32"
    ) -> None:
        self._library.InsertRows(
            self._handle,
            ctypes.c_size_t(table),
            _by_reference(keys),
            _by_reference(values),
            ENCODINGS.index(encoding),
        )

    def map_bytes(self) -> int:
        return int(self._library.MapBytes(self._handle))

    def time_round(self, pool: Pool) -> float:
        return float(self._library.TimeRound(self._handle, pool))

    def produces(self, pool: Pool, expected: Array) -> bool:
        return bool(self._library.Produces(self._handle, pool, _by_reference(expected)))


class Bridge:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(BUILD / "tests/bench/libtensorops_bench_bridge.so"))
        self._library.SimdTarget.restype = ctypes.c_char_p
        self._library.NewPool.restype = ctypes.c_void_p
        self._library.NewWorkload.restype = ctypes.c_void_p
        self._library.MapBytes.restype = ctypes.c_int64
        self._library.TimeRound.restype = ctypes.c_double
        self._library.Produces.restype = ctypes.c_bool

    def simd_target(self) -> str:
        return str(self._library.SimdTarget().decode())

    @contextmanager
    def pool(self, threads: int) -> Iterator[Pool]:
        handle = ctypes.c_void_p(self._library.NewPool(ctypes.c_size_t(threads)))
        try:
            yield Pool(handle)
        finally:
            self._library.DeletePool(handle)

    @contextmanager
    def workload(self) -> Iterator[Workload]:
        handle = ctypes.c_void_p(self._library.NewWorkload())
        try:
            yield Workload(self._library, handle)
        finally:
            self._library.DeleteWorkload(handle)


def joined_bytes(arrays: list[Array]) -> Array:
    return np.concatenate([np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in arrays])
