"""A DLRM's features by TensorFlow, in this process."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from dlrm_contenders import TF_BY_KEY, TF_BY_ROW, Contender
from dlrm_model import DENSE_COLUMNS, KEYS_A_BAG, ROWS, WIDTH, Batch, Model

VERSION = f"TensorFlow {tf.__version__}"


def contenders(model: Model, candidates: int, threads: int) -> Iterator[Contender]:
    """TensorFlow is spared the conversion of its inputs and outputs, and knows the batch's size."""
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    # A variable that has been gathered from is copied whole by every other kind of read.
    tables = [tf.constant(table) for table in model.tables.values()]
    ids = tf.range(ROWS, dtype=tf.int64)
    bag_of_key = tf.repeat(tf.range(candidates), KEYS_A_BAG)
    signature = [tf.TensorSpec([candidates, DENSE_COLUMNS], tf.float32)]
    signature += [tf.TensorSpec([candidates * KEYS_A_BAG], tf.int64)] * len(tables)

    def sum_bags(rows: Any) -> Any:
        return tf.reduce_sum(tf.reshape(rows, [candidates, KEYS_A_BAG, WIDTH]), axis=1)

    def gather_and_sum(table: Any, rows: Any) -> Any:
        return sum_bags(tf.gather(table, rows))

    def segment_sum(table: Any, rows: Any) -> Any:
        return tf.sparse.segment_sum(table, rows, bag_of_key)

    def as_tensors(batch: Batch) -> list[Any]:
        return [tf.constant(batch["dense"]), *(tf.constant(batch[n].ravel()) for n in model.tables)]

    def contender(
        family: str, variant: str, pool: Callable[[int, Any], Any], xla: bool = False
    ) -> Contender:
        def features(dense: Any, *bags: Any) -> list[Any]:
            buckets = [
                tf.raw_ops.Bucketize(input=column, boundaries=cuts.tolist())
                for column, cuts in zip(tf.unstack(dense, axis=1), model.boundaries, strict=True)
            ]
            return [tf.stack(buckets, axis=1), *(pool(i, keys) for i, keys in enumerate(bags))]

        traced = tf.function(features, jit_compile=xla).get_concrete_function(*signature)
        return Contender(
            family,
            variant,
            lambda tensors: traced(*tensors),
            as_tensors,
            resources=pool,
        )

    def dense_hash_table(values: Any, default: Any) -> Any:
        table = tf.lookup.experimental.DenseHashTable(
            tf.int64, values.dtype, default, empty_key=-1, deleted_key=-2
        )
        table.insert(ids, values)
        return table

    maps = [dense_hash_table(table, tf.zeros(WIDTH)) for table in tables]
    yield contender(TF_BY_KEY, "DenseHashTable of rows", lambda i, keys: sum_bags(maps[i][keys]))
    dense = [dense_hash_table(ids, -1) for _ in tables]
    yield contender(
        TF_BY_KEY,
        "DenseHashTable, segment_sum",
        lambda i, keys: segment_sum(tables[i], dense[i][keys]),
    )
    static = [
        tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(ids, ids), -1) for _ in tables
    ]
    yield contender(
        TF_BY_KEY,
        "StaticHashTable, segment_sum",
        lambda i, keys: segment_sum(tables[i], static[i][keys]),
    )
    yield contender(TF_BY_ROW, "gather", lambda i, keys: gather_and_sum(tables[i], keys))
    yield contender(TF_BY_ROW, "segment_sum", lambda i, keys: segment_sum(tables[i], keys))
    yield contender(TF_BY_ROW, "XLA", lambda i, keys: gather_and_sum(tables[i], keys), xla=True)
