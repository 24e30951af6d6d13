"""Each op and kind of lookup that TensorFlow runs on a CPU, on seeded inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
import tensorops
from measure import Array
from options import size

KEYS, WIDTH = size(100_000, 1_000), 64
WORDS = np.array([f"word-{i}" for i in range(KEYS)], object)
TABLE = np.random.default_rng(0).integers(-99, 99, (KEYS, WIDTH)).astype(np.float32)


@dataclass(frozen=True)
class Work:
    name: str
    op: str
    # The op's fields that change with each call. A list is a repeated field.
    operands: dict[str, Array | list[Array]]
    # Takes the operands' tensors in order.
    peer: Callable[..., Any]
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Array]:
        lists = (each if isinstance(each, list) else [each] for each in self.operands.values())
        return {f"x{i}": array for i, array in enumerate(x for each in lists for x in each)}


def load_maps(client: tensorops.Client) -> None:
    client.load_map("vocabulary", WORDS, np.arange(KEYS))
    client.load_map("rows", np.arange(KEYS), TABLE)


def works(rows: int, rng: np.random.Generator) -> Iterator[Work]:
    ids, bags = rng.integers(KEYS, size=rows), rng.integers(KEYS, size=(rows, 8))
    words, small = WORDS[rng.integers(KEYS, size=rows)], rng.integers(100, size=rows)
    dense, wide = (rng.standard_normal((rows, width), np.float32) for width in (13, WIDTH))
    cuts = np.linspace(-2, 2, 100, dtype=np.float32).tolist()
    mean, variance = np.arange(13, dtype=np.float32), np.full(13, 4, np.float32)
    bins, seed = {"num_bins": 1000}, {"seed": [1, 2]}
    table = tf.constant(TABLE)
    entries = tf.lookup.KeyValueTensorInitializer(tf.constant(WORDS), np.arange(KEYS))
    vocabulary = tf.lookup.StaticHashTable(entries, -1)

    def shuffle(x: Any) -> Any:
        return tf.random.experimental.stateless_shuffle(x, [1, 2], alg="philox")

    def hashed(x: Any) -> Any:
        return tf.strings.to_hash_bucket_fast(x if x.dtype == tf.string else tf.as_string(x), 1000)

    def crossed(*columns: Any) -> Any:
        return tf.sparse.cross_hashed([x[:, None] for x in columns], 1000).values

    yield Work(
        "Bucketize, 13 columns",
        "bucketize",
        {"input": dense},
        lambda x: tf.raw_ops.Bucketize(input=x, boundaries=cuts),
        {"boundaries": cuts},
    )
    yield Work("Shuffle, 64 floats", "stateless_shuffle", {"value": wide}, shuffle, seed)
    yield Work("Shuffle, ids", "stateless_shuffle", {"value": ids}, shuffle, seed)
    yield Work("Hash, strings", "hash", {"input": words}, hashed, bins)
    yield Work("Hash, ids", "hash", {"input": ids}, hashed, bins)
    yield Work("Cross, strings and ids", "cross", {"input": [words, ids]}, crossed, bins)
    yield Work(
        "Normalize, 13 columns",
        "normalize",
        {"input": dense},
        lambda x: (x - mean) / tf.sqrt(variance),
        {"mean": mean, "variance": variance},
    )
    yield Work(
        "Rescale, 13 columns",
        "rescale",
        {"input": dense},
        lambda x: x * 2 + 1,
        {"scale": 2.0, "offset": 1.0},
    )
    yield Work(
        "One-hot of 100",
        "encode",
        {"input": small},
        lambda x: tf.one_hot(x, 100),
        {"num_tokens": 100, "mode": "one_hot"},
    )
    yield Work(
        "Tokenize, 2 words",
        "tokenize",
        {"input": words + " AND"},
        lambda x: tf.strings.split(tf.strings.lower(x)).to_tensor(),
        {"lower": True, "split": "whitespace"},
    )
    yield Work("Concat, 2 of 13", "concat", {"input": [dense, dense]}, lambda *x: tf.concat(x, 1))
    yield Work(
        "Cast, 13 columns",
        "cast",
        {"input": dense},
        lambda x: tf.cast(x, tf.float64),
        {"dtype": np.float64},
    )
    yield Work(
        "Vocabulary",
        "batch_lookup",
        {"keys": words},
        vocabulary.lookup,
        {"map_name": "vocabulary"},
    )
    yield Work(
        "Lookup, 64 floats",
        "batch_lookup",
        {"keys": ids},
        lambda x: tf.gather(table, x),
        {"map_name": "rows"},
    )
    yield Work(
        "Sums of 8 rows",
        "batch_lookup",
        {"keys": bags},
        lambda x: tf.reduce_sum(tf.gather(table, x), 1),
        {"map_name": "rows", "combiner": "sum"},
    )
