"""This build beside another, by default the last release."""

import resource
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from measure import Figures, Ratio, case, compare
from options import BUILD, arguments, seconds, size
from redis_nodes import redis_cluster
from servers import Server, load_test, tensorops_server

BUILDS = {"baseline": Path(arguments.baseline, "build"), "current": BUILD}
RATIOS = [Ratio("current", "baseline")]


def call(build: str, server: Server, mode: str) -> Figures:
    """CPU microseconds a call, from small_calls/caller.cc on that build's client library."""
    before = server.cpu_seconds()
    command = [str(BUILD / "bench" / build / "caller"), server.address, str(seconds(1)), mode]
    calls, cpu = map(float, subprocess.check_output(command).split())
    return {"caller": cpu / calls * 1e6, "server": (server.cpu_seconds() - before) / calls * 1e6}


def load(build: str, server: Server, callers: int) -> Figures:
    """CPU microseconds a call, from that build's load tester, with its start-up."""

    def cpu() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime, server.cpu_seconds()

    before = cpu()
    step = load_test(server, "bucketize", callers, seconds(1), warm_up=False, build=BUILDS[build])
    own, served = ((b - a) / step["calls"] * 1e6 for a, b in zip(before, cpu(), strict=True))
    return {"caller": own, "server": served}


@case("client", "baseline", "callers")
def small_calls() -> None:
    """The CPU time of a Bucketize of 64 floats in each part, beside --baseline.

    Each table varies one end of the call. The other end is the baseline's.
    """
    with ExitStack() as stack:
        servers = {n: stack.enter_context(tensorops_server(build=b)) for n, b in BUILDS.items()}
        fixed = servers["baseline"]
        parts: dict[str, Callable[[str], float]] = {
            "Server, one caller": lambda b: call("baseline", servers[b], "tuned")["server"],
            "Server, 16 callers": lambda b: load("baseline", servers[b], 16)["server"],
            "C++ client, tuned": lambda b: call(b, fixed, "tuned")["caller"],
            "C++ client, untuned": lambda b: call(b, fixed, "untuned")["caller"],
            "Load tester, one caller": lambda b: load(b, fixed, 1)["caller"],
            "Load tester, 16 callers": lambda b: load(b, fixed, 16)["caller"],
        }

        def side(part: str, build: str) -> Figures:
            return {"CPU a call, µs": parts[part](build)}

        for part in parts:
            compare(part, {build: partial(side, part, build) for build in BUILDS}, RATIOS)


def insert(server: Server, keys: int, callers: int) -> Figures:
    """Overwrites uniformly drawn rows of a map that the load tester makes and then removes."""
    scenario = {
        "maps": {"m": {"rows": size(100_000, 10_000), "width": 64}},
        "calls": [{"op": "insert", "map": "m", "size": keys}],
    }
    step = load_test(server, scenario, callers, seconds(2))
    return {"Rows a second": keys * step["throughput"], "Median, ms": step["latency_ms"]["p50"]}


@case("client", "redis-tools", "baseline")
def redis_writes() -> None:
    """BatchInsert into a Redis cluster of three primaries and their replicas, beside --baseline."""
    with ExitStack() as stack:
        servers = {}
        for name, build in BUILDS.items():
            # Each has a cluster of its own, since their layouts may differ.
            store = f"redis://{stack.enter_context(redis_cluster()).nodes[0].address}"
            servers[name] = stack.enter_context(tensorops_server("--store", store, build=build))
        large = size(10_000, 1_000)
        for keys, callers in ((1, 1), (1, 16), (100, 4), (large, 1), (large, 4)):
            sides = {name: partial(insert, each, keys, callers) for name, each in servers.items()}
            compare(f"Keys in a call: {keys:,}; callers: {callers}", sides, RATIOS, rounds=3)
