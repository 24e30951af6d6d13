"""A DLRM's features by TensorFlow, in this process."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from measure import Contender, Ratio, case
from options import CORES

from cases import dlrm
from cases.dlrm import DENSE_COLUMNS, KEYS_A_BAG, ROWS, TABLE_NAMES, WIDTH, Batch
from cases.pipeline import SHARED, TCP, compare_with

BY_KEY, BY_ROW = "tf.function by key", "tf.function by row number"


def contenders(candidates: int) -> dict[str, Contender]:
    """TensorFlow is spared the conversion of its inputs and outputs, and knows the batch's size."""
    # A variable that has been gathered from is copied whole by every other kind of read.
    tables = [tf.constant(table) for table in dlrm.tables().values()]
    ids = tf.range(ROWS, dtype=tf.int64)
    bag_of_key = tf.repeat(tf.range(candidates), KEYS_A_BAG)
    signature = [tf.TensorSpec([candidates, DENSE_COLUMNS], tf.float32)]
    signature += [tf.TensorSpec([candidates * KEYS_A_BAG], tf.int64)] * len(tables)

    def sum_bags(rows: Any) -> Any:
        return tf.reduce_sum(tf.reshape(rows, [candidates, KEYS_A_BAG, WIDTH]), axis=1)

    def gather(i: int, rows: Any) -> Any:
        return sum_bags(tf.gather(tables[i], rows))

    def segment_sum(i: int, rows: Any) -> Any:
        return tf.sparse.segment_sum(tables[i], rows, bag_of_key)

    def as_tensors(batch: Batch) -> list[Any]:
        return [tf.constant(batch["dense"]), *(tf.constant(batch[n].ravel()) for n in TABLE_NAMES)]

    def contender(pool: Callable[[int, Any], Any], xla: bool) -> Contender:
        def features(dense: Any, *bags: Any) -> list[Any]:
            buckets = [
                tf.raw_ops.Bucketize(input=column, boundaries=cuts.tolist())
                for column, cuts in zip(tf.unstack(dense, axis=1), dlrm.BOUNDARIES, strict=True)
            ]
            return [tf.stack(buckets, axis=1), *(pool(i, keys) for i, keys in enumerate(bags))]

        traced = tf.function(features, jit_compile=xla).get_concrete_function(*signature)
        # A traced function does not keep its hash tables alive, and `pool` does.
        traced.pool = pool
        return Contender(lambda tensors: traced(*tensors), as_tensors)

    def dense_hash_table(values: Any, default: Any) -> Any:
        table = tf.lookup.experimental.DenseHashTable(
            tf.int64, values.dtype, default, empty_key=-1, deleted_key=-2
        )
        table.insert(ids, values)
        return table

    maps = [dense_hash_table(table, tf.zeros(WIDTH)) for table in tables]
    dense = [dense_hash_table(ids, -1) for _ in tables]
    static = [
        tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(ids, ids), -1) for _ in tables
    ]
    pools: dict[str, Callable[[int, Any], Any]] = {
        f"{BY_KEY}, DenseHashTable of rows": lambda i, keys: sum_bags(maps[i][keys]),
        f"{BY_KEY}, DenseHashTable, segment_sum": lambda i, keys: segment_sum(i, dense[i][keys]),
        f"{BY_KEY}, StaticHashTable, segment_sum": lambda i, keys: segment_sum(i, static[i][keys]),
        f"{BY_ROW}, gather": gather,
        f"{BY_ROW}, segment_sum": segment_sum,
        f"{BY_ROW}, XLA": gather,
    }
    return {name: contender(pool, "XLA" in name) for name, pool in pools.items()}


@case("tensorflow")
def pipeline_tensorflow() -> None:
    """A DLRM's features as a pipeline, beside single RPCs and TensorFlow."""
    tf.config.threading.set_intra_op_parallelism_threads(CORES)

    def ratios(target: str) -> list[Ratio]:
        peers = BY_KEY, BY_ROW
        return [*(Ratio(p, TCP, target) for p in peers), *(Ratio(p, SHARED) for p in peers)]

    compare_with(contenders, {256: ratios("1.0"), 1: ratios("")})
