"""What callers pass, and what comes back, through a real untyped map."""

import platform
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from harness import assert_same, wheel_only
from ml_dtypes import bfloat16

NUMERIC = [*"?bhiqBHIQefdFD", bfloat16]


def strings(values):
    return np.array(values, dtype=object)


@pytest.fixture
def echo(blocking):
    blocking.empty_tensor_map("echo")
    cell = blocking.open_map("echo")

    def round_trip(value):
        cell[0] = value
        ((_, stored),) = cell.export_batches()
        return stored

    return round_trip


@pytest.mark.parametrize("dtype", NUMERIC)
def test_every_dtype_keeps_its_bits_in_every_shape(echo, dtype):
    random = np.random.default_rng(2)
    for shape in [(), (0,), (2, 0, 3), (1,), (127,), (128,), (3, 4, 5), (20000,)]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        bits = random.integers(0, 2 if dtype == "?" else 256, size, np.uint8)
        array = bits.view(dtype).reshape(shape)
        result = echo(array)
        assert_same(result, array)
        assert result.flags.aligned
        assert not result.flags.writeable


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">f4"),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(10)[::-3],
        np.arange(12).reshape(3, 4)[:, 1],
        np.broadcast_to(np.int16(7), (2, 3)),
    ],
    ids=["big-endian", "fortran", "reversed", "column", "broadcast"],
)
def test_memory_layout_does_not_matter(echo, array):
    assert_same(echo(array), np.array(array.tolist(), array.dtype.newbyteorder("<")))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, np.int64(7)),
        (0.1, np.float32(0.1)),
        ([True, False], np.array([True, False])),
        ([1, 2.5], np.float32([1, 2.5])),
        ([1j], np.complex64([1j])),
        ([], np.float32([])),
        ([2**63 - 1, -(2**63)], np.int64([2**63 - 1, -(2**63)])),
        ([2**64 - 1, 1], np.uint64([2**64 - 1, 1])),
        ([np.uint64(2**53 + 1), -1], np.int64([2**53 + 1, -1])),
        (np.array([2**53 + 1], dtype=object), np.int64([2**53 + 1])),
        ([np.float64(0.1)], np.float64([0.1])),
        ([bfloat16(1.5)], np.array([1.5], bfloat16)),
        ([np.float64([0.1]), np.float64([0.2])], np.float64([[0.1], [0.2]])),
        (b"a\0\0", strings(b"a\0\0")),
        (np.bytes_(b"a\0"), strings(b"a\0")),
        ([["é\0", b""], [b"\0", b"\xff"]], strings([[b"\xc3\xa9\0", b""], [b"\0", b"\xff"]])),
        (np.array(["a", "bcd"]), strings([b"a", b"bcd"])),
        (np.array([b"a", b"b\0c"]), strings([b"a", b"b\0c"])),
        (np.array(["a\0"], np.dtypes.StringDType()), strings([b"a\0"])),
        (np.empty((0, 2), str), np.empty((0, 2), object)),
    ],
    ids=repr,
)
def test_python_values_get_a_dtype_that_holds_them(echo, value, expected):
    assert_same(echo(value), expected)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ([2**63, -1], ValueError, "-1 is outside uint64"),
        (2**64, ValueError, "outside uint64"),
        ([1, "a"], TypeError, "1 is int, but a string is needed"),
        ([[1, 2], [3]], ValueError, "rows differ in length"),
        ([1, None], TypeError, "cannot hold NoneType"),
        ([np.int64([1]), np.uint64([1])], TypeError, "int64 and uint64"),
        (np.array(["2020-01-01"], "M8[D]"), TypeError, "cannot hold datetime64"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked"),
    ],
)
def test_what_no_tensor_holds_is_refused_by_name(echo, value, error, message):
    with pytest.raises(error, match=f"^value: .*{message}"):
        echo(value)


@wheel_only
def test_a_large_call_makes_no_copy_in_python(blocking):
    values = np.zeros(2**20, np.float32)
    # Connecting reserves a block that it never touches.
    blocking.is_serving()
    tracemalloc.start()
    try:
        output = blocking.bucketize(values, [0])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert output.nbytes == values.nbytes > 10 * peak


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
def test_large_calls_reuse_their_memory(address):
    # In a new process, where malloc has not yet seen a large block.
    program = f"""if True:
        import resource, numpy, tensorops
        client, values = tensorops.Client({address!r}), numpy.zeros(2**19, numpy.float32)
        faults = []
        for _ in range(30):
            client.bucketize(values, [0])
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(numpy.median(numpy.diff(faults)) * resource.getpagesize() / values.nbytes)
    """
    assert float(subprocess.check_output([sys.executable, "-c", program])) < 0.25
