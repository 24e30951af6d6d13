"""Records what TensorFlow computes, as the JSON files in this directory. Run ./generate."""

import base64
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from tensorflow.python.ops import map_ops, random_ops_util

Array: TypeAlias = npt.NDArray[Any]
Case = dict[str, Any]

SEED = 1
PHILOX, THREEFRY = 1, 2
BUCKETIZE_DTYPES = (np.float32, np.float64, np.int32, np.int64)
PACKED_DTYPES = (
    *(tf.float32, tf.float64, tf.float16, tf.bfloat16, tf.complex64, tf.complex128, tf.bool),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
)
FLOAT32 = np.finfo(np.float32)


def encode(array: Array) -> Case:
    """Elements are stored as base64, since JSON's numbers cannot hold every bit of a float."""
    dtype = tf.as_dtype(array.dtype)
    header = {"dtype": dtype.as_datatype_enum, "shape": array.shape}
    if dtype == tf.string:
        return header | {"strings": [base64.b64encode(text).decode() for text in array.flat]}
    return header | {"bytes": base64.b64encode(array.tobytes()).decode()}


def bucketize(name: str, values: npt.ArrayLike, dtype: type, boundaries: npt.ArrayLike) -> Case:
    values, boundaries = np.asarray(values, dtype), np.asarray(boundaries, np.float32)
    case = {"name": name, "input": encode(values), "boundaries": encode(boundaries)}
    try:
        output = tf.raw_ops.Bucketize(input=values, boundaries=boundaries.tolist())
    except tf.errors.InvalidArgumentError:
        return case | {"refused": True}
    return case | {"output": encode(output.numpy())}


def around(boundaries: Array, dtype: type) -> Array:
    """The boundaries, their nearest neighbours in `dtype`, and the extremes of `dtype`."""
    boundaries = np.unique(boundaries)
    if np.issubdtype(dtype, np.integer):
        limits: np.iinfo[Any] = np.iinfo(dtype)
        # Half of a float's spacing is where an integer starts to round to the next float.
        near = {
            int(boundary) + halves * int(np.spacing(boundary)) // 2 + step
            for boundary in boundaries[np.abs(boundaries) < 1e19]
            for halves in (-1, 0, 1)
            for step in (-1, 0, 1)
        }
        inside = [value for value in sorted(near) if limits.min <= value <= limits.max]
        return np.array([*inside, limits.min, limits.max], dtype)
    own: np.finfo[Any] = np.finfo(dtype)
    edges: Array = np.array(
        [0, own.smallest_subnormal, own.tiny, 1e-40, own.max, np.inf, np.nan], dtype
    )
    centres = np.concatenate([boundaries.astype(dtype), edges, -edges])
    with np.errstate(over="ignore"):
        return np.concatenate([centres, *(np.nextafter(centres, end) for end in (-np.inf, np.inf))])


def bucketize_cases(rng: np.random.Generator) -> Iterator[Case]:
    f32, f64, i32, i64 = BUCKETIZE_DTYPES
    yield bucketize("documented", [[-5, 10000], [150, 10], [5, 100]], i32, [0, 10, 100])
    yield bucketize("NaN goes last", [np.nan, np.inf, -np.inf, -0.0], f32, [0, 1])
    yield bucketize("integers round", [16777218, 16777219], i64, [16777216, 16777220])
    yield bucketize("integers round once", [2**60 + 2**36 + 1], i64, [2**60 + 2**37])
    yield bucketize("fractional boundaries", [0, 1, 2, 3], i32, [0.1, 1.1])
    yield bucketize("widened boundary", [0.1], f64, [0.1])
    yield bucketize("subnormal input", [-1e-45], f32, [0])
    yield bucketize("subnormal boundary", [0], f64, [1e-40])
    yield bucketize("subnormal only as a float", [-1e-45], f64, [0])
    yield bucketize("repeats", [1, 2, 0], f32, [1, 1, 2])
    yield bucketize("no boundaries", [1, 2], f32, [])
    yield bucketize("scalar", 1.5, f32, [1, 2])
    yield bucketize("no elements", np.zeros((3, 0)), f32, [1])
    yield bucketize("unsorted", [0], f32, [0, 2, 1])
    yield bucketize("unsorted only among subnormals", [-1, 0, 1], f32, [1e-40, 0, -1e-40])

    extremes = np.array([0, 1e-40, FLOAT32.tiny, 1, 2**24, 2**31, 2**63, FLOAT32.max, np.inf])
    lists = {
        "extreme": np.concatenate([extremes, -extremes]),
        "extreme, each thrice": np.concatenate([extremes, -extremes]).repeat(3),
        "normal": rng.standard_normal(100) * 1e3,
        "skewed": rng.lognormal(mean=20, sigma=8, size=50),
        "clustered": np.append(1e9 + 64 * rng.integers(50, size=60), [-1e30, 1e30]),
    }
    for name, unsorted in lists.items():
        boundaries = np.sort(unsorted).astype(np.float32)
        for dtype in BUCKETIZE_DTYPES:
            values = around(boundaries, dtype)
            yield bucketize(f"{name} boundaries, {values.dtype}", values, dtype, boundaries)


def threefry_order(rows: int, key: Any, counter: Any) -> Array:
    """TensorFlow has no ThreeFry shuffle, so this is its Philox one over XLA's ThreeFry words."""

    def draw(key: Any, counter: Any) -> Any:
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[rows // 2 + 1], key=key, counter=counter, alg=THREEFRY, dtype=tf.uint64
        )

    words = tf.function(draw, jit_compile=True, autograph=False)(key, counter[:1])
    order = list(range(rows))
    for row, word in enumerate(words.numpy().view(np.uint32)[: rows - 1].tolist()):
        partner = row + word % (rows - row)
        order[row], order[partner] = order[partner], order[row]
    return np.array(order)


def shuffled(value: Array, options: Case) -> Array:
    if "seed" in options:
        seed = tf.constant(options["seed"], tf.int64)
        key, counter, _ = random_ops_util.get_key_counter_alg(seed, options["alg"])
    else:
        key, counter = (tf.constant(options[name], tf.uint64) for name in ("key", "counter"))
    if options["alg"] == THREEFRY:
        return np.asarray(value[threefry_order(len(value), key, counter)])
    output = tf.raw_ops.StatelessShuffle(value=value, key=key, counter=counter, alg=PHILOX)
    return np.asarray(output.numpy(), value.dtype)


def shuffle(name: str, value: Array, **options: Any) -> Case:
    output = shuffled(value, options)
    return {"name": name, "options": options, "value": encode(value), "output": encode(output)}


def shuffle_cases(rng: np.random.Generator) -> Iterator[Case]:
    ten, many = np.arange(10, dtype=np.int32), np.arange(150, dtype=np.uint8)
    for alg in (PHILOX, THREEFRY):
        yield shuffle("key and counter", ten, alg=alg, key=[1], counter=[2, 3])
        yield shuffle("seed", ten, alg=alg, seed=[1, 2])
        yield shuffle("negative seed", many, alg=alg, seed=[-1, -(2**31)])
        yield shuffle("wide seed", many, alg=alg, seed=[2**40 + 5, -(2**63)])
        for name, low, high in (
            ("32 bits", 2**32 - 3, 0),
            ("64 bits", 2**64 - 3, 7),
            ("96 bits", 2**64 - 3, 2**32 - 1),
            ("128 bits", 2**64 - 3, 2**64 - 1),
        ):
            yield shuffle(f"carry past {name}", many, alg=alg, key=[2**64 - 9], counter=[low, high])

    for dtype in PACKED_DTYPES:
        for shape in ((9,), (5, 3)):
            value = rng.integers(2 if dtype == tf.bool else 100, size=shape)
            typed = value.astype(dtype.as_numpy_dtype)
            yield shuffle(f"{dtype.name} {shape}", typed, alg=PHILOX, seed=[3, 4])
    strings = np.array([b"", b"a", b"a\0b", b"\xff" * 40, b"e", b"f"], object)
    yield shuffle("strings", strings, alg=PHILOX, seed=[3, 4])
    yield shuffle("rows of strings", strings.reshape(3, 2), alg=PHILOX, seed=[5, 6])
    for small in ((), (0,), (1,), (2,), (5, 0), (0, 5), (1, 4), (4, 3, 2)):
        yield shuffle(f"shape {small}", rng.random(small, np.float32), alg=PHILOX, seed=[7, 8])


def long_shuffle_cases() -> Iterator[Case]:
    """Too long to store, so these are the CRC-32 of the shuffled int64 row numbers."""
    rows = 300_007
    for alg in (PHILOX, THREEFRY):
        options = {"alg": alg, "key": [12345], "counter": [2**64 - 50_000, 1]}
        order = shuffled(np.arange(rows, dtype=np.int64), options)
        yield {"name": "long", "options": options, "rows": rows, "crc32": zlib.crc32(order.data)}


def map_key_cases() -> Iterator[Case]:
    """Whether a TensorMap that holds only `stored` has `probe`."""
    pairs: dict[str, tuple[Any, Any]] = {
        "the same integer": (np.int64(7), np.int64(7)),
        "another integer": (np.int64(7), np.int64(8)),
        "another width": (np.int32(7), np.int64(7)),
        "another dtype, the same bytes": (np.int32(7), np.uint32(7)),
        "a scalar and a vector": (np.int64(7), np.array([7])),
        "the same matrix": (np.arange(6).reshape(2, 3), np.arange(6).reshape(2, 3)),
        "another shape, the same bytes": (np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2)),
        "the two zeros": (np.float32(0.0), np.float32(-0.0)),
        "NaN": (np.float32("nan"), np.float32("nan")),
        "NaN of the other sign": (np.float32("nan"), -np.float32("nan")),
        "the same string": (np.array(b"a\0b", object), np.array(b"a\0b", object)),
        "a difference after NUL": (np.array(b"a\0b", object), np.array(b"a\0c", object)),
        "a final NUL": (np.array(b"a", object), np.array(b"a\0", object)),
    }
    for name, pair in pairs.items():
        stored, probe = map(np.asarray, pair)
        handle = map_ops.tensor_map_insert(map_ops.empty_tensor_map(), tf.constant(stored), 1.0)
        found = bool(map_ops.tensor_map_has_key(handle, tf.constant(probe)))
        yield {"name": name, "stored": encode(stored), "probe": encode(probe), "found": found}


def pooling(name: str, table: Array, bags: list[Any]) -> Case:
    """Bags of row numbers, reduced over a ragged axis. 16-bit rows are widened first."""
    keys = tf.ragged.constant(bags, tf.int32, ragged_rank=1)
    rows = tf.gather(tf.cast(table, tf.float32), keys)
    arrays = {
        "table": table,
        "keys": keys.values.numpy(),
        "row_splits": keys.row_splits.numpy(),
        "sum": tf.reduce_sum(rows, axis=1).numpy(),
        "mean": tf.reduce_mean(rows, axis=1).numpy(),
    }
    return {"name": name} | {field: encode(array) for field, array in arrays.items()}


def pooling_cases(rng: np.random.Generator) -> Iterator[Case]:
    def column(*values: float) -> Array:
        return np.array(values, np.float32)[:, None]

    def every_order(rows: int) -> list[Any]:
        return list(itertools.permutations(range(rows)))

    tiny, largest = float(FLOAT32.tiny), float(FLOAT32.max)
    yield pooling("cancellation", column(1e8, 1, -1e8, 0.25), every_order(4))
    yield pooling("rounding to even", column(2**24, 1, 1, 3), every_order(4))
    yield pooling("overflow", column(largest, largest, -largest), every_order(3))
    yield pooling("negative zeros", column(-0.0, 0.0), [[0], [0, 0], [0, 1]])
    yield pooling("subnormal rows", column(tiny * 0.75, -tiny / 2, tiny), [[0], [0, 0], [2, 1]])
    yield pooling("subnormal sums", column(tiny * 1.5, -tiny, tiny * 2), every_order(3))
    yield pooling("subnormal means", column(tiny, -tiny, 0), [[0, 2], [1, 2], [0, 0, 2]])
    yield pooling("one division", column(5, 0), [[0] + [1] * zeros for zeros in range(50)])
    yield pooling("empty bags", column(1, 2), [[], [0, 1], [], [], [1], []])

    def bags(*lengths: int) -> list[Any]:
        return [rng.integers(6, size=length).tolist() for length in lengths]

    # Widths on both sides of a vector, and of several.
    for shape in ((), (3,), (2, 4), (19,), (67,), (131,)):
        table = rng.standard_normal((6, *shape)) * 10 ** rng.uniform(-3, 3, (6, *shape))
        yield pooling(f"rows of {shape}", table.astype(np.float32), bags(1, 8, 300))
    near_zero = rng.uniform(-3, 3, (6, 35)) * tiny
    yield pooling("wide rows near zero", near_zero.astype(np.float32), bags(1, 2, 9))
    for dtype, scale in (
        (tf.float16, 1e-4),
        (tf.float16, 1e4),
        (tf.bfloat16, tiny),
        (tf.bfloat16, 1),
    ):
        table = (rng.uniform(-3, 3, (6, 19)) * scale).astype(dtype.as_numpy_dtype)
        yield pooling(f"{dtype.name} near {scale:.0e}", table, bags(1, 3, 40))


def write(name: str, cases: Iterator[Case]) -> None:
    lines = ",\n".join(json.dumps(case) for case in cases)
    text = f'{{"tensorflow": "{tf.__version__}", "cases": [\n{lines}\n]}}\n'
    Path(__file__).with_name(f"{name}.json").write_text(text)


def main() -> None:
    write("bucketize", bucketize_cases(np.random.default_rng(SEED)))
    write("shuffle", shuffle_cases(np.random.default_rng(SEED)))
    write("long_shuffle", long_shuffle_cases())
    write("map_keys", map_key_cases())
    write("pooling", pooling_cases(np.random.default_rng(SEED)))


if __name__ == "__main__":
    main()
