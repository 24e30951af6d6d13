"""Measures the write rate of a Redis cluster through one server program, or several in turn."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from redis_nodes import redis_cluster
from servers import Server, tensorops_server

ROWS, WIDTH = 100_000, 64
# The keys in a call, and the callers.
CASES = ((1, 1), (1, 16), (100, 4), (10_000, 1), (10_000, 4))


@dataclass(frozen=True)
class Sample:
    rows_per_second: float
    median_ms: float


def measure(command: Path, server: Server, keys: int, callers: int, seconds: float) -> Sample:
    """Overwrites uniformly drawn rows of a map that the load tester makes and then removes."""
    scenario = {
        "maps": {"m": {"rows": ROWS, "width": WIDTH}},
        "calls": [{"op": "insert", "map": "m", "size": keys}],
    }
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(scenario, file)
        file.flush()
        load = [str(command), "-a", server.address, "load", file.name, "--json", "-"]
        load += ["-c", str(callers), "-d", f"{seconds}s", "--warmup", f"{seconds / 4}s"]
        step = json.loads(subprocess.check_output(load))["steps"][0]
    return Sample(keys * step["throughput"], step["latency_ms"]["p50"])


def summary(samples: list[Sample]) -> str:
    rates = [sample.rows_per_second for sample in samples]
    latency = statistics.median(sample.median_ms for sample in samples)
    return (
        f"{statistics.median(rates):9,.0f} rows/s ({min(rates):,.0f} to {max(rates):,.0f}),"
        f" median call {latency:.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of the binaries")
    parser.add_argument(
        "--server", type=Path, action="append", help="a tensorops-server; repeat it to compare"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="of each round")
    arguments = parser.parse_args()
    command = arguments.programs / "tensorops"
    binaries = arguments.server or [arguments.programs / "tensorops-server"]

    print(
        f"{len(os.sched_getaffinity(0))} cores, shared with the callers and with three primaries"
        f" and their replicas; BatchInsert into {ROWS:,} rows of {WIDTH} floats"
    )
    with ExitStack() as stack:
        servers = []
        for binary in binaries:
            # Each has a cluster of its own, since their layouts may differ.
            store = f"redis://{stack.enter_context(redis_cluster()).nodes[0].address}"
            servers.append(stack.enter_context(tensorops_server(binary, "--store", store)))
        for keys, callers in CASES:
            samples: list[list[Sample]] = [[] for _ in servers]
            sides = list(zip(servers, samples, strict=True))
            for _ in range(arguments.rounds):
                for server, side in sides:
                    side.append(measure(command, server, keys, callers, arguments.seconds))
                sides.reverse()
            print(f"\nKeys in a call: {keys:,}; callers: {callers}")
            for binary, side in zip(binaries, samples, strict=True):
                print(f"  {summary(side)}  {binary}")


if __name__ == "__main__":
    main()
