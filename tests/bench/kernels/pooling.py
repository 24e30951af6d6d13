"""Times pooled lookups beside PyTorch's embedding_bag, and checks that the bytes are the same."""

import argparse
import re
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from ours import Array, Bridge, Workload, joined_bytes
from report import duration, print_header, print_row

SEED = 2
TABLES = 26
ROWS = 100_000
BAGS = 256
ZIPF_EXPONENT = 1.05
TURNS = 7
KEYS_PER_TURN = 1_000_000
# OpenMP's idle threads spin for up to 200 ms, which would take cores from our turn.
PAUSE_SECONDS = 0.22


@dataclass(frozen=True)
class Case:
    # "in order" and "shuffled" are 0 to ROWS - 1, as they were inserted.
    ids: str = "in order"
    width: int = 64
    bag: int = 8
    bags: int = BAGS
    zipf: bool = True

    def __str__(self) -> str:
        keys = "Zipf" if self.zipf else "uniform"
        return f"ids {self.ids}, width {self.width}, {self.bags} bags of {self.bag}, {keys}"


SHAPES = [
    Case(),
    Case(zipf=False),
    Case(bags=1),
    *(Case(bag=bag) for bag in (1, 3, 30, 100)),
    *(Case(width=width) for width in (16, 32, 100, 128, 256)),
]
CASES = [*SHAPES, Case("shuffled"), *(replace(case, ids="of 64 bits") for case in SHAPES)]


class Tables:
    """The same rows on both sides. PyTorch is always given row numbers."""

    def __init__(self, rng: np.random.Generator, ours: Workload, ids: str, width: int) -> None:
        self.ids = np.arange(ROWS)
        if ids == "of 64 bits":
            self.ids = rng.integers(-(2**63), 2**63, ROWS)
        order = np.arange(ROWS) if ids == "in order" else rng.permutation(ROWS)
        self.weights = []
        for table in range(TABLES):
            # NumPy asks for huge pages, so PyTorch's rows have them too. It starts them on a cache
            # line only by chance.
            memory = np.empty(ROWS * width + 16, np.float32)
            skipped = -memory.ctypes.data % 64 // 4
            rows = memory[skipped : skipped + ROWS * width].reshape(ROWS, width)
            rng.random(out=rows, dtype=np.float32)
            rows -= 0.5
            ours.insert_rows(self.ids[order], rows[order], table)
            self.weights.append(torch.from_numpy(rows))
        # Popular rows lie anywhere in a table.
        self._by_rank = np.stack([rng.permutation(ROWS) for _ in range(TABLES)])
        self._zipf = np.cumsum(np.arange(1.0, ROWS + 1) ** -ZIPF_EXPONENT)

    def draw(self, rng: np.random.Generator, case: Case) -> Array:
        """The row numbers of one call."""
        shape = (TABLES, case.bags, case.bag)
        if not case.zipf:
            return rng.integers(ROWS, size=shape)
        ranks = np.searchsorted(self._zipf, rng.random(shape) * self._zipf[-1])
        return np.asarray(self._by_rank[np.arange(TABLES)[:, None, None], ranks])

    def pool(self, indices: list[torch.Tensor], offsets: torch.Tensor) -> list[torch.Tensor]:
        return [
            torch.nn.functional.embedding_bag(numbers, weight, offsets, mode="sum")
            for numbers, weight in zip(indices, self.weights, strict=True)
        ]


def compare(bridge: Bridge, ours: Workload, tables: Tables, case: Case, threads: int) -> list[str]:
    """The sides take turns on the same fresh calls, each after warming up on the last turn's."""
    rng = np.random.default_rng([SEED, threads])
    torch.set_num_threads(threads)
    offsets = torch.arange(case.bags) * case.bag
    count = min(200, KEYS_PER_TURN // (TABLES * case.bags * case.bag) + 1)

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

    def draw_turn() -> tuple[list[Array], list[list[torch.Tensor]]]:
        calls = [tables.draw(rng, case) for _ in range(count)]
        return (
            [tables.ids[call] for call in calls],
            [list(torch.from_numpy(call.reshape(TABLES, -1))) for call in calls],
        )

    our_times, their_times = [], []
    with bridge.pool(threads) as pool, torch.inference_mode():
        our_calls, their_calls = draw_turn()
        for _ in range(TURNS):
            our_last, their_last = our_calls, their_calls
            our_calls, their_calls = draw_turn()
            if threads > 1:
                time.sleep(PAUSE_SECONDS)
            time_ours(our_last)
            our_times.append(time_ours(our_calls))
            time_theirs(their_last)
            their_times.append(time_theirs(their_calls))

        sums = [part.numpy() for indices in their_calls for part in tables.pool(indices, offsets)]
        if not ours.produces(pool, joined_bytes(sums)):
            sys.exit(f"{case}: our results differ from PyTorch's")
    theirs, mine = statistics.median(their_times), statistics.median(our_times)
    return [duration(theirs), duration(mine), f"{theirs / mine:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench pooling", description=__doc__)
    parser.add_argument("--bridge", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the rows whose names match"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], metavar="N")
    arguments = parser.parse_args()
    bridge = Bridge(arguments.bridge)
    print(f"PyTorch {torch.__version__}; ours on {bridge.simd_target()}.")
    print(f"A call sums bags from each of {TABLES} tables of {ROWS:,} rows.")
    titles = ("PyTorch", "Ours", "Ratio")
    print_header("Call", *(f"{title} ({n})" for n in arguments.threads for title in titles))
    cases = [case for case in CASES if arguments.only.search(str(case))]
    for layout in dict.fromkeys((case.ids, case.width) for case in cases):
        with bridge.workload() as ours:
            tables = Tables(np.random.default_rng(SEED), ours, *layout)
            for case in (case for case in cases if (case.ids, case.width) == layout):
                columns = (compare(bridge, ours, tables, case, n) for n in arguments.threads)
                print_row(str(case), *(cell for cells in columns for cell in cells))


if __name__ == "__main__":
    main()
