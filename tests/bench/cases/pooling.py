"""Pooled lookups beside PyTorch's embedding_bag, in one process."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from kernels.ours import ENCODINGS, Bridge, Workload, joined_bytes
from measure import Array, alternate, case, duration, print_header, print_row, wait_for_idle_threads
from options import is_wanted, size

from cases.dlrm import CANDIDATES, ROWS, TABLE_NAMES, ZipfKeys
from cases.torch_memory import in_huge_pages

SEED = 2
TABLES = len(TABLE_NAMES)
THREAD_COUNTS = (1, 2)
KEYS_A_ROUND = size(1_000_000, 1)


@dataclass(frozen=True)
class Case:
    # "in order" and "shuffled" are 0 to ROWS - 1, as they were inserted.
    ids: str = "in order"
    width: int = 64
    bag: int = 8
    bags: int = size(CANDIDATES, 4)
    zipf: bool = True
    encoding: str = "float32"

    @property
    def layout(self) -> tuple[str, int, str]:
        return self.ids, self.width, self.encoding

    def __str__(self) -> str:
        keys = "Zipf" if self.zipf else "uniform"
        rows = f"{self.encoding}[{self.width}]"
        return f"ids {self.ids}, {rows}, {self.bags} bags of {self.bag}, {keys}"


SHAPES = [
    Case(),
    Case(zipf=False),
    Case(bags=1),
    *(Case(bag=bag) for bag in (1, 3, 30, 100)),
    *(Case(width=width) for width in (16, 32, 100, 128, 256)),
    *(Case(encoding=encoding) for encoding in ENCODINGS[1:]),
    *(Case(encoding="int8", width=width) for width in (16, 256)),
]
CASES = [*SHAPES, Case("shuffled"), *(replace(case, ids="of 64 bits") for case in SHAPES)]


QUANTISED = torch.ops.quantized
PACK: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "float32": torch.Tensor.float,
    "half": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "int8": QUANTISED.embedding_bag_byte_prepack,
    "int4": QUANTISED.embedding_bag_4bit_prepack,
}
QUANTISED_SUMS = {
    "int8": QUANTISED.embedding_bag_byte_rowwise_offsets.default,
    "int4": QUANTISED.embedding_bag_4bit_rowwise_offsets.default,
}


class Tables:
    """The same rows on both sides. PyTorch is always given row numbers."""

    def __init__(
        self, rng: np.random.Generator, ours: Workload, ids: str, width: int, encoding: str
    ) -> None:
        self.encoding = encoding
        self.ids = np.arange(ROWS)
        if ids == "of 64 bits":
            self.ids = rng.integers(-(2**63), 2**63, ROWS)
        order = np.arange(ROWS) if ids == "in order" else rng.permutation(ROWS)
        self.weights = []
        for table in range(TABLES):
            rows = rng.random((ROWS, width), dtype=np.float32) - 0.5
            ours.insert_rows(self.ids[order], rows[order], table, encoding)
            self.weights.append(in_huge_pages(PACK[encoding](torch.from_numpy(rows))))
        self._keys = [ZipfKeys(rng) for _ in range(TABLES)]

    def draw(self, rng: np.random.Generator, case: Case) -> Array:
        """The row numbers of one call."""
        if not case.zipf:
            return rng.integers(ROWS, size=(TABLES, case.bags, case.bag))
        return np.stack([keys.draw(case.bags, case.bag) for keys in self._keys])

    def pool(self, indices: list[torch.Tensor], offsets: torch.Tensor) -> list[torch.Tensor]:
        tables = zip(indices, self.weights, strict=True)
        if quantised := QUANTISED_SUMS.get(self.encoding):
            return [quantised(weight, numbers, offsets) for numbers, weight in tables]
        return [
            torch.nn.functional.embedding_bag(numbers, weight, offsets, mode="sum")
            for numbers, weight in tables
        ]

    def pool_exactly(
        self, indices: list[torch.Tensor], offsets: torch.Tensor
    ) -> list[torch.Tensor]:
        """As pool, but without PyTorch's last step for 16-bit tables, which rounds the sums."""
        if self.weights[0].itemsize != 2:
            return self.pool(indices, offsets)
        return [
            torch.nn.functional.embedding_bag(
                torch.arange(len(numbers)), weight[numbers].float(), offsets, mode="sum"
            )
            for numbers, weight in zip(indices, self.weights, strict=True)
        ]


def compare(bridge: Bridge, ours: Workload, tables: Tables, case: Case, threads: int) -> list[str]:
    """Each side's round has fresh calls, after as many others to warm up."""
    rng = np.random.default_rng([SEED, threads])
    torch.set_num_threads(threads)
    offsets = torch.arange(case.bags) * case.bag
    count = min(200, KEYS_A_ROUND // (TABLES * case.bags * case.bag) + 1)

    def as_indices(call: Array) -> list[torch.Tensor]:
        return list(torch.from_numpy(call.reshape(TABLES, -1)))

    def time_ours(calls: list[Array]) -> float:
        ours.forget_calls()
        for keys in calls:
            ours.add("PooledLookups", keys)
        return ours.time_round(pool)

    def time_theirs(calls: list[list[torch.Tensor]]) -> float:
        start = time.perf_counter()
        for indices in calls:
            tables.pool(indices, offsets)
        return (time.perf_counter() - start) / len(calls)

    def one_round(timer: Callable[[Any], float], prepare: Callable[[Array], Any]) -> float:
        warm_up, timed = ([prepare(tables.draw(rng, case)) for _ in range(count)] for _ in range(2))
        wait_for_idle_threads()
        timer(warm_up)
        return timer(timed)

    with bridge.pool(threads) as pool, torch.inference_mode():
        sides = (time_ours, tables.ids.take), (time_theirs, as_indices)
        times = alternate([partial(one_round, *side) for side in sides], 7)
        call = tables.draw(rng, case)
        time_ours([tables.ids[call]])
        sums = tables.pool_exactly(as_indices(call), offsets)
        if not ours.produces(pool, joined_bytes([part.numpy() for part in sums])):
            sys.exit(f"{case}: our results differ from PyTorch's")
    mine, theirs = map(statistics.median, times)
    return [duration(theirs), duration(mine), f"{theirs / mine:.2f}"]


@case("pytorch", "tensorops_bench_bridge")
def pooling() -> None:
    """The DLRM's pooled lookups in many shapes, beside PyTorch's embedding_bag. Needs 8 GB."""
    bridge = Bridge()
    print(f"Ours run on {bridge.simd_target()}. A call reads {TABLES} tables of {ROWS:,} rows.")
    columns = (f"{title} ({n})" for n in THREAD_COUNTS for title in ("PyTorch", "Ours", "Ratio"))
    print_header("Call", "Bytes a row", *columns)
    wanted = [each for each in CASES if is_wanted(str(each))]
    for layout in dict.fromkeys(each.layout for each in wanted):
        with bridge.workload() as ours:
            tables = Tables(np.random.default_rng(SEED), ours, *layout)
            for each in (each for each in wanted if each.layout == layout):
                timings = (compare(bridge, ours, tables, each, n) for n in THREAD_COUNTS)
                memory = f"{ours.map_bytes() / ROWS:.1f}"
                print_row(str(each), memory, *(cell for cells in timings for cell in cells))
