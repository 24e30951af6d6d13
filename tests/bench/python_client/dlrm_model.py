"""The features of a DLRM-shaped model, batches of candidates for it, and the right answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# "dense", then the keys of each table under its name.
Batch: TypeAlias = dict[str, Array]

DENSE_COLUMNS = 13
BOUNDARIES = 100
TABLES = 26
ROWS = 100_000
WIDTH = 64
KEYS_A_BAG = 8
ZIPF_EXPONENT = 1.05


@dataclass(frozen=True)
class Model:
    boundaries: Array
    # A key is its row's number, so that a framework can do without a hash table.
    tables: dict[str, Array]

    def features(self, batch: Batch) -> list[Array]:
        """The buckets, then the sums of each table."""
        columns = zip(self.boundaries, batch["dense"].T, strict=True)
        buckets = [np.searchsorted(cuts, column, side="right") for cuts, column in columns]
        sums = [table.take(batch[name].T, 0).sum(0) for name, table in self.tables.items()]
        return [np.stack(buckets, axis=1).astype(np.int32), *sums]


def make_model(rng: np.random.Generator) -> Model:
    boundaries = np.sort(rng.lognormal(size=(DENSE_COLUMNS, BOUNDARIES))).astype(np.float32)
    # Multiples of 2^-15 add up exactly in any order, so every contender must give the same bits.
    tables = {
        f"table_{i}": rng.integers(-(2**15), 2**15, (ROWS, WIDTH), np.int16) / np.float32(2**15)
        for i in range(TABLES)
    }
    return Model(boundaries, tables)


def make_batches(model: Model, candidates: int, rng: np.random.Generator) -> Iterator[Batch]:
    """New ones, without end."""
    shares = np.cumsum(np.arange(1, ROWS + 1) ** -ZIPF_EXPONENT)
    shares /= shares[-1]
    # The popular rows lie all over the table.
    by_rank = {name: rng.permutation(ROWS) for name in model.tables}
    while True:
        batch: Batch = {"dense": rng.lognormal(size=(candidates, DENSE_COLUMNS)).astype(np.float32)}
        for name, rows in by_rank.items():
            batch[name] = rows[shares.searchsorted(rng.random((candidates, KEYS_A_BAG)))]
        yield batch
