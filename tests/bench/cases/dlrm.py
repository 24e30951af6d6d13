"""The features of a DLRM-shaped model: its tables, batches, right answers and pipeline."""

import itertools
import sys
import time
from collections.abc import Iterator
from functools import cache
from typing import TypeAlias

import numpy as np
import tensorops
from measure import Array, Figures, is_identical, paced
from options import size
from servers import SHARED_MEMORY, Server

# "dense", then the keys of each table under its name.
Batch: TypeAlias = dict[str, Array]

NAME = "dlrm"
CANDIDATES = 256
DENSE_COLUMNS = 13
TABLE_NAMES = [f"table_{i}" for i in range(26)]
ROWS = size(100_000, 1_000)
WIDTH = 64
KEYS_A_BAG = 8
ZIPF_EXPONENT = 1.05
BOUNDARIES = np.sort(np.random.default_rng(0).lognormal(size=(DENSE_COLUMNS, 100))).astype("f4")
# The client's `shared_memory`, by the name of the route.
ROUTES = {"TCP": None, "shared memory": SHARED_MEMORY}


@cache
def tables() -> dict[str, Array]:
    """A key is its row's number, so that a framework can do without a hash table."""
    rng = np.random.default_rng(0)
    # Multiples of 2^-15 add up exactly in any order, so every contender must give the same bits.
    return {
        name: rng.integers(-(2**15), 2**15, (ROWS, WIDTH), np.int16) / np.float32(2**15)
        for name in TABLE_NAMES
    }


class ZipfKeys:
    """Draws the row numbers of one table, whose popular rows lie all over it."""

    SHARES = np.cumsum(np.arange(1, ROWS + 1) ** -ZIPF_EXPONENT)

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._by_rank = rng, rng.permutation(ROWS)

    def draw(self, *shape: int) -> Array:
        ranks = self.SHARES.searchsorted(self._rng.random(shape) * self.SHARES[-1])
        return np.asarray(self._by_rank[ranks])


def batches(candidates: int, seed: int = 1) -> Iterator[Batch]:
    """New ones, without end."""
    rng = np.random.default_rng(seed)
    keys = {name: ZipfKeys(rng) for name in TABLE_NAMES}
    while True:
        dense = rng.lognormal(size=(candidates, DENSE_COLUMNS)).astype(np.float32)
        yield {"dense": dense} | {name: keys[name].draw(candidates, KEYS_A_BAG) for name in keys}


def features(batch: Batch) -> list[Array]:
    """The buckets, then the sums of each table."""
    columns = zip(BOUNDARIES, batch["dense"].T, strict=True)
    buckets = [np.searchsorted(cuts, column, side="right") for cuts, column in columns]
    sums = [table.take(batch[name].T, 0).sum(0) for name, table in tables().items()]
    return [np.stack(buckets, axis=1).astype(np.int32), *sums]


def make_pipeline() -> tensorops.Pipeline:
    pipeline = tensorops.Pipeline()
    dense = pipeline.input("dense", np.float32, [-1, DENSE_COLUMNS])
    pipeline.output("buckets", pipeline.bucketize_columns(dense, BOUNDARIES))
    for name in TABLE_NAMES:
        keys = pipeline.input(name, np.int64, [-1, KEYS_A_BAG])
        pipeline.output(name, pipeline.open_map(name).batch_lookup(keys, combiner="sum").values)
    return pipeline


def publish(server: Server) -> None:
    with tensorops.Client(server.address) as client:
        for name, table in tables().items():
            client.load_map(name, np.arange(ROWS), table)
        client.publish_pipeline(NAME, make_pipeline())


def run(client: tensorops.Client, pipeline: str | tensorops.Pipeline, batch: Batch) -> list[Array]:
    outputs = client.run_pipeline(pipeline, batch).outputs
    return [outputs[name] for name in ("buckets", *TABLE_NAMES)]


@cache
def _drawn_batches() -> Iterator[Batch]:
    return itertools.cycle(list(itertools.islice(batches(CANDIDATES), size(100, 2))))


def call_back_to_back(client: tensorops.Client, seconds: float) -> Figures:
    """Calls the published pipeline with no pause, and checks the last answer."""
    source, elapsed = _drawn_batches(), []
    for _ in paced(float("inf"), seconds):
        batch, start = next(source), time.perf_counter()
        outputs = run(client, NAME, batch)
        elapsed.append(time.perf_counter() - start)
    if not all(map(is_identical, outputs, features(batch))):
        sys.exit("The pipeline gave another answer")
    median, p99 = np.percentile(elapsed, [50, 99]) * 1e3
    return {"p99, ms": p99, "Median": median, "Calls a second": len(elapsed) / sum(elapsed)}
