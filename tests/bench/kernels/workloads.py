"""What is timed: each case gives the same seeded inputs to our op and to TensorFlow's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from measure import Array

from kernels.ours import Workload
from kernels.peer import Graph

KI = 1024
MI = KI * KI
EMBEDDING_WIDTH = 64

Draw = Callable[[np.random.Generator, int], Array]
# Gives the results that ours must produce, from those of TensorFlow's calls.
Expect = Callable[[list[Any]], list[Array]]
# Adds calls on a new input to both sides.
Prepare = Callable[[np.random.Generator, Workload, Graph], Expect]


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Prepare
    # How many inputs a round of small calls goes through. One, over and over, would teach the
    # branch predictor the answers, and starting the round would outweigh it.
    inputs: int = 1


def the_same(results: list[Array]) -> list[Array]:
    return results


def normal(rng: np.random.Generator, size: int) -> Array:
    return rng.standard_normal(size, np.float32)


def normal_doubles(rng: np.random.Generator, size: int) -> Array:
    return rng.standard_normal(size)


def normal_integers(dtype: type, scale: float) -> Draw:
    return lambda rng, size: (rng.standard_normal(size) * scale).astype(dtype)


def lognormal(rng: np.random.Generator, size: int) -> Array:
    return rng.lognormal(sigma=4, size=size).astype(np.float32)


def clustered(rng: np.random.Generator, size: int) -> Array:
    """Three tight clusters far apart, which leave a table over the whole range nearly useless."""
    centres: Array = rng.choice([-1e6, 1.0, 1e3], size)
    return np.asarray(centres * (1 + 1e-4 * rng.standard_normal(size)), np.float32)


def quantiles(rng: np.random.Generator, draw: Draw, count: int) -> Array:
    levels = np.arange(1, count + 1) / (count + 1)
    return np.asarray(np.quantile(draw(rng, max(10_000, 20 * count)), levels), np.float32)


def peer_bucketize(values: Any, boundaries: Array) -> Any:
    return tf.raw_ops.Bucketize(input=values, boundaries=boundaries.tolist())


def bucketize(size: int, count: int, draw: Draw = normal) -> Prepare:
    def prepare(rng: np.random.Generator, ours: Workload, peer: Graph) -> Expect:
        values, boundaries = draw(rng, size), quantiles(rng, draw, count)
        ours.add("Bucketize", values, boundaries)
        peer.calls.append(peer_bucketize(peer.resident(values), boundaries))
        return the_same

    return prepare


def bucketize_columns(rows: int, columns: int, count: int) -> Prepare:
    """TensorFlow needs an op for each column. It is spared splitting and stacking them."""

    def prepare(rng: np.random.Generator, ours: Workload, peer: Graph) -> Expect:
        scales = np.arange(1, columns + 1, dtype=np.float32)
        values = normal(rng, rows * columns).reshape(rows, columns) * scales
        boundaries = np.outer(scales, quantiles(rng, normal, count))
        ours.add("BucketizeColumns", values, boundaries)
        split = [peer.resident(column) for column in values.T]
        peer.calls.append(list(map(peer_bucketize, split, boundaries)))
        return lambda results: [np.stack(buckets, axis=1) for buckets in results]

    return prepare


def shuffle(dtype: type, *shape: int) -> Prepare:
    def prepare(rng: np.random.Generator, ours: Workload, peer: Graph) -> Expect:
        value: Array = rng.integers(2**24, size=shape, dtype=np.int32).astype(dtype)
        key, counter = (rng.integers(2**64, size=size, dtype=np.uint64) for size in (1, 2))
        ours.add("Shuffle", value, key, counter)
        inputs = {"value": value, "key": key, "counter": counter, "alg": np.array(1, np.int32)}
        resident = {name: peer.resident(array) for name, array in inputs.items()}
        peer.calls.append(tf.raw_ops.StatelessShuffle(**resident))
        return the_same

    return prepare


def integer_keys(numbers: Array) -> Array:
    """Distinct and random-looking, like hashed ids: each step is a bijection on 63 bits."""
    keys = numbers.astype(np.uint64)
    for _ in range(2):
        keys = keys * np.uint64(0x9E3779B97F4A7C15) & np.uint64(2**63 - 1)
        keys ^= keys >> np.uint64(31)
    return keys.astype(np.int64)


def string_keys(numbers: Array) -> Array:
    return np.array([b"user:%019d" % key for key in integer_keys(numbers)])


def embedding_rows(
    rng: np.random.Generator, rows: int, width: int
) -> Iterator[tuple[Array, Array]]:
    """The rows' numbers and values, a piece at a time."""
    for first in range(0, rows, 16 * KI):
        numbers = np.arange(first, min(rows, first + 16 * KI))
        yield numbers, rng.random((len(numbers), width), np.float32)


def lookup(batch: int, rows: int, keys_of: Callable[[Array], Array] = integer_keys) -> Prepare:
    """A round looks up many different batches, so that the rows come from memory, not a cache."""

    def prepare(rng: np.random.Generator, ours: Workload, peer: Graph) -> Expect:
        default = np.zeros(EMBEDDING_WIDTH, np.float32)
        key_dtype = tf.as_dtype(keys_of(np.arange(1)).dtype)
        empty, deleted = (b"", b"-") if key_dtype == tf.string else (-1, -2)
        # With room for every row from the start; growing would end at the same size.
        table = tf.lookup.experimental.DenseHashTable(
            key_dtype, tf.float32, default, empty, deleted, 1 << int(rows / 0.8).bit_length()
        )
        key_feed = tf.compat.v1.placeholder(key_dtype, [None])
        value_feed = tf.compat.v1.placeholder(tf.float32, [None, EMBEDDING_WIDTH])
        insert = table.insert(key_feed, value_feed)
        for numbers, values in embedding_rows(rng, rows, EMBEDDING_WIDTH):
            keys = keys_of(numbers)
            ours.insert_rows(keys, values)
            peer.session.run(insert, {key_feed: keys, value_feed: values})
        for _ in range(512 * KI // batch):
            keys = keys_of(rng.integers(rows, size=batch))
            ours.add("Lookup", keys, default)
            peer.calls.append(table.lookup(peer.resident(keys)))
        return the_same

    return prepare


def dedup(op: str, elements: int, span: int) -> Prepare:
    """TensorFlow has no CPU kernel for these, so the expected results come from NumPy."""

    def prepare(rng: np.random.Generator, ours: Workload, _: Graph) -> Expect:
        integers = rng.integers(2**32, size=(elements // 2, span), dtype=np.uint32)
        floats = rng.random((elements // 2, span), np.float32)
        mask = np.array([[position % 2, span] for position in range(elements)], np.int32)
        ours.add(op, integers.ravel(), floats.ravel(), mask)
        if op == "Split":
            return lambda _: [integers, floats]
        return lambda _: [
            element for pair in zip(integers, floats, strict=True) for element in pair
        ]

    return prepare


def headline(scale: int) -> list[Case]:
    values, rows, batch = 4 * scale, 256 * scale, 4096 * scale
    return [
        *(
            Case(
                f"Bucketize {values}Mi floats, {count:,} boundaries", bucketize(values * MI, count)
            )
            for count in (10, 100, 1000)
        ),
        Case(f"Shuffle {values}Mi int32", shuffle(np.int32, values * MI)),
        Case(f"Shuffle {rows:,}Ki rows of 64 floats", shuffle(np.float32, rows * KI, 64)),
        Case(f"Look up {batch:,} of {scale}Mi int64 keys", lookup(batch, scale * MI)),
    ]


OTHER_DRAWS: dict[str, Draw] = {
    "doubles": normal_doubles,
    "int32": normal_integers(np.int32, 1e6),
    "int64": normal_integers(np.int64, 1e12),
    "skewed floats": lognormal,
    "clustered floats": clustered,
}

CASES = [
    *headline(scale=1),
    *(
        Case(f"Bucketize 4Mi {name}, {count:,} boundaries", bucketize(4 * MI, count, draw))
        for name, draw in OTHER_DRAWS.items()
        for count in (10, 1000)
    ),
    Case("Bucketize 4Mi floats, 100,000 boundaries", bucketize(4 * MI, 100_000)),
    Case("Bucketize 13 columns of 512 rows, 10 boundaries", bucketize_columns(512, 13, 10), 16),
    Case("Bucketize 13 columns of 512 rows, 100 boundaries", bucketize_columns(512, 13, 100), 16),
    *(
        Case(f"Bucketize 64 floats, {count:,} boundaries", bucketize(64, count), 256)
        for count in (10, 100, 1000)
    ),
    Case("Shuffle 64 int32", shuffle(np.int32, 64), 256),
    Case("Look up 4,096 of 1Mi string keys", lookup(4096, MI, string_keys)),
    *(
        Case(f"{op} {elements:,} elements of {span:,} values", dedup(op, elements, span))
        for op in ("Merge", "Split")
        for elements, span in ((64, 64 * KI), (4096, KI))
    ),
    *headline(scale=10),
]
