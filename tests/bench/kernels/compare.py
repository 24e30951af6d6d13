"""Times our kernels beside TensorFlow's, checks that they agree, and prints Markdown tables."""

import argparse
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import peer
import tensorflow as tf
from cases import CASES, Case, embedding_rows, integer_keys
from ours import Bridge, Pool, joined_bytes
from report import duration, print_header, print_row

SEED = 2
THREAD_COUNTS = (1, 2)
TURNS = 5
SECONDS_PER_TURN = 0.12
MAP_SIZES = ((1_000_000, 64), (10_000_000, 1))


def median_seconds(timers: list[Callable[[], float]]) -> list[float]:
    """The timers take turns, so that a slow spell of the machine falls on all of them."""
    rounds: list[list[float]] = [[] for _ in timers]
    for _ in range(TURNS):
        for time_round, seconds in zip(timers, rounds, strict=True):
            end = time.monotonic() + SECONDS_PER_TURN
            while time.monotonic() < end:
                seconds.append(time_round())
    return [statistics.median(seconds) for seconds in rounds]


def compare(bridge: Bridge, pools: list[Pool], case: Case) -> None:
    with bridge.workload() as ours, bridge.workload() as copies, peer.graph() as graph:
        rng = np.random.default_rng(SEED)
        for _ in range(case.inputs):
            expect = case.prepare(rng, ours, graph)
        peer_timers = [graph.timer()] if graph.calls else []

        # Checking the results also warms both sides up.
        expected = joined_bytes(expect(graph.results()))
        if not all(ours.produces(pool, expected) for pool in pools):
            sys.exit(f"{case.name}: our results differ from the expected ones")
        for result in np.split(expected, max(1, len(graph.calls))):
            copies.add("Copy", result)

        floor = partial(copies.time_round, pools[0])
        our_timers = [partial(ours.time_round, pool) for pool in pools]
        copy_time, *times = median_seconds([floor, *our_timers, *peer_timers])
    theirs = times.pop() if peer_timers else None
    print_row(
        case.name,
        duration(theirs) if theirs else "",
        *map(duration, [*times, copy_time]),
        *(f"{theirs / seconds:.1f}" if theirs else "" for seconds in times),
    )


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def weigh_map(bridge: Bridge, name: str, rows: int, width: int) -> None:
    with bridge.workload() as ours:
        before = resident_bytes()
        raw = 0
        for numbers, values in embedding_rows(np.random.default_rng(SEED), rows, width):
            keys = integer_keys(numbers)
            ours.insert_rows(keys, values)
            raw += keys.nbytes + values.nbytes
        grown = resident_bytes() - before
        per_row = (f"{size / rows:.1f}" for size in (raw, ours.map_bytes(), grown))
        print_row(name, *per_row, f"{grown / raw:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--bridge", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the rows whose names match"
    )
    arguments = parser.parse_args()
    bridge = Bridge(arguments.bridge)
    print(
        f"TensorFlow {tf.__version__} with {peer.THREADS} threads; ours on {bridge.simd_target()}."
    )

    # Weighed first, while the allocator has no freed memory for a map to hide in.
    print_header("Map", "Raw bytes a row", "Reported", "Resident", "Resident / raw")
    for rows, width in MAP_SIZES:
        if arguments.only.search(name := f"{rows:,} int64 keys, float[{width}] values"):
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
        for case in CASES:
            if arguments.only.search(case.name):
                compare(bridge, pools, case)


if __name__ == "__main__":
    main()
