"""Our kernels beside TensorFlow's, in one process."""

import os
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
from kernels import peer
from kernels.ours import Bridge, Pool, joined_bytes
from kernels.workloads import CASES, Case, embedding_rows, integer_keys
from measure import alternate, case, duration, paced, print_header, print_row
from options import is_wanted, seconds, size
from servers import Server

SEED = 2
THREAD_COUNTS = (1, 2)
MAP_SIZES = size([(1_000_000, 64), (10_000_000, 1)], [(100_000, 1)])


def median_seconds(timers: list[Callable[[], float]]) -> list[float]:
    def one_round(timer: Callable[[], float]) -> float:
        return statistics.median(timer() for _ in paced(float("inf"), seconds(0.12)))

    return list(map(statistics.median, alternate([partial(one_round, t) for t in timers], 5)))


def compare(bridge: Bridge, pools: list[Pool], work: Case) -> None:
    with bridge.workload() as ours, bridge.workload() as copies, peer.graph() as graph:
        rng = np.random.default_rng(SEED)
        for _ in range(work.inputs):
            expect = work.prepare(rng, ours, graph)
        peer_timers = [graph.timer()] if graph.calls else []

        # Checking the results also warms both sides up.
        expected = joined_bytes(expect(graph.results()))
        if not all(ours.produces(pool, expected) for pool in pools):
            sys.exit(f"{work.name}: our results differ from the expected ones")
        for result in np.split(expected, max(1, len(graph.calls))):
            copies.add("Copy", result)

        floor = partial(copies.time_round, pools[0])
        our_timers = [partial(ours.time_round, pool) for pool in pools]
        copy_time, *times = median_seconds([floor, *our_timers, *peer_timers])
    theirs = times.pop() if peer_timers else None
    print_row(
        work.name,
        duration(theirs) if theirs else "",
        *map(duration, [*times, copy_time]),
        *(f"{theirs / mine:.1f}" if theirs else "" for mine in times),
    )


def weigh_map(bridge: Bridge, name: str, rows: int, width: int) -> None:
    resident_bytes = Server("", os.getpid()).resident_bytes
    with bridge.workload() as ours:
        before = resident_bytes()
        raw = 0
        for numbers, values in embedding_rows(np.random.default_rng(SEED), rows, width):
            keys = integer_keys(numbers)
            ours.insert_rows(keys, values)
            raw += keys.nbytes + values.nbytes
        grown = resident_bytes() - before
        per_row = (f"{total / rows:.1f}" for total in (raw, ours.map_bytes(), grown))
        print_row(name, *per_row, f"{grown / raw:.2f}")


@case("tensorflow", "tensorops_bench_bridge", "libstdc++")
def kernels() -> None:
    """Our kernels beside TensorFlow's, and the memory of maps. Needs several GiB."""
    bridge = Bridge()
    print(f"TensorFlow has {peer.THREADS} threads, and ours run on {bridge.simd_target()}.")

    # Weighed first, while the allocator has no freed memory for a map to hide in.
    print_header("Map", "Raw bytes a row", "Reported", "Resident", "Resident / raw")
    for rows, width in MAP_SIZES:
        if is_wanted(name := f"{rows:,} int64 keys, float[{width}] values"):
            weigh_map(bridge, name, rows, width)

    print_header(
        "Work",
        "TensorFlow",
        *(f"Ours ({threads})" for threads in THREAD_COUNTS),
        "memcpy",
        *(f"Ratio ({threads})" for threads in THREAD_COUNTS),
    )
    with ExitStack() as stack:
        pools = [stack.enter_context(bridge.pool(threads)) for threads in THREAD_COUNTS]
        for work in size(
            CASES, [each for each in CASES if each.inputs > 1 and "Mi" not in each.name]
        ):
            if is_wanted(work.name):
                compare(bridge, pools, work)
