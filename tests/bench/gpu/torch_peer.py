"""Times PyTorch's kernels on the cases in gpu_bench's CSV file, and compares them with ours.

Both sides work on resident data of the same size and distribution, into an output that already
exists. The exit status is 2 if PyTorch is faster at any case's largest size.
"""

import argparse
import csv
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

ROUNDS = 7
LAUNCHES_PER_ROUND = 20

Call = Callable[[], object]


def search_calls(dtype_name: str, boundaries: int, input_bytes: int, device: str) -> list[Call]:
    dtype = getattr(torch, dtype_name)
    values = torch.rand(input_bytes * 8 // torch.finfo(dtype).bits, dtype=dtype, device=device)
    edges = torch.arange(1, boundaries + 1, dtype=dtype, device=device) / (boundaries + 1)
    buckets = torch.empty_like(values, dtype=torch.int32)
    return [partial(torch.bucketize, values, edges, right=True, out_int32=True, out=buckets)]


def gather_calls(row_bytes: int, input_bytes: int, device: str) -> list[Call]:
    """With each type of index, so that PyTorch is judged by its faster."""
    table = torch.rand(input_bytes // row_bytes, row_bytes // 4, device=device)
    order = torch.randperm(len(table), device=device)
    output = torch.empty_like(table)
    return [
        partial(torch.index_select, table, 0, index, out=output) for index in (order, order.int())
    ]


def median_seconds(call: Call, device: str) -> float:
    def time_round() -> float:
        start = time.perf_counter()
        for _ in range(LAUNCHES_PER_ROUND):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / LAUNCHES_PER_ROUND

    time_round()
    return statistics.median(time_round() for _ in range(ROUNDS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv_file", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    with arguments.csv_file.open(newline="") as file:
        # PyTorch has no search by the columns of a row-major matrix.
        cases = [case for case in csv.DictReader(file) if case["op"] != "columns"]
    largest = max(int(case["input_bytes"]) for case in cases)

    print(f"PyTorch {torch.__version__} on {device}")
    print(f"{'':<44}{'KiB':>9}{'ours us':>10}{'torch us':>10}{'speed-up':>10}")
    all_met = True
    for case in cases:
        op, weight, size = case["op"], int(case["weight"]), int(case["input_bytes"])
        if op == "gather":
            name, calls = f"index_select of {weight}-byte rows", gather_calls(weight, size, device)
        else:
            name = f"bucketize of {op} by {weight} boundaries"
            calls = search_calls(op, weight, size, device)
        ours = float(case["kernel_seconds"])
        theirs = min(median_seconds(call, device) for call in calls)
        missed = size == largest and theirs < ours
        all_met &= not missed
        print(
            f"{name:<44}{size // 1024:>9}{ours * 1e6:>10.1f}{theirs * 1e6:>10.1f}"
            f"{theirs / ours:>10.2f}{'  MISSED' if missed else ''}",
            flush=True,
        )
    return 0 if all_met else 2


if __name__ == "__main__":
    sys.exit(main())
