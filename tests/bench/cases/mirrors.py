"""A mirror of Redis: its speed, its lag, and its load on Redis."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import tensorops
from measure import Array, Figures, Ratio, case, compare, paced, print_figures
from options import seconds, size
from redis_nodes import redis_node
from servers import SPAWN, Server, load_test, tensorops_server

from cases import dlrm
from cases.changes import STEADY_RATE

LARGE_MAP, LARGE_ROWS = "items", size(1_000_000, 10_000)
CALL_ROWS = 500
LOAD = ("Redis's commands a second", "Its kB sent a second", "Its CPU, %", "The mirror's CPU, %")


def with_load(redis: Any, mirror: Server, work: Callable[[], Figures]) -> Figures:
    """The figures of `work`, and the load meanwhile."""

    def counters() -> Array:
        stats = redis.info("stats")
        sent = int(stats["total_net_output_bytes"]) / 1e3
        cpu = Server(redis.address, redis.process.pid).cpu_seconds(), mirror.cpu_seconds()
        return np.array([int(stats["total_commands_processed"]), sent, *np.multiply(cpu, 100)])

    start, before = time.monotonic(), counters()
    figures = work()
    rates = (counters() - before) / (time.monotonic() - start)
    return figures | dict(zip(LOAD, rates, strict=True))


def look_up(table: tensorops.Map, rate: int) -> Figures:
    rng, calls = np.random.default_rng(4), 0
    for _ in paced(rate, seconds(10)):
        table.batch_lookup(rng.integers(LARGE_ROWS, size=128))
        calls += 1
    return {"Calls a second": calls / seconds(10)}


def write_changes(address: str, duration: float) -> list[float]:
    """In a process of its own. Gives when each position was sent."""
    rng, sent = np.random.default_rng(3), []
    values = rng.random((CALL_ROWS, dlrm.WIDTH), np.float32)
    with tensorops.Client(address) as client:
        for count in paced(STEADY_RATE / CALL_ROWS, duration):
            keys = rng.integers(LARGE_ROWS, size=CALL_ROWS)
            sent.append(time.monotonic())
            client.apply_changes({LARGE_MAP: (keys, values)}, position=count + 1)
    return sent


def lag(table: tensorops.Map, pool: ProcessPoolExecutor, writer: Server) -> Figures:
    """From sending a change to the mirror's first answer with it."""
    writing, seen = pool.submit(write_changes, writer.address, seconds(10)), list[float]()
    while not writing.done() or len(seen) < len(writing.result()):
        position = table.batch_lookup([0]).position
        seen += [time.monotonic()] * (position - len(seen))
        time.sleep(0.001)
    median, p99, most = np.percentile(np.subtract(seen, writing.result()), [50, 99, 100]) * 1e3
    rate = len(seen) * CALL_ROWS / seconds(10)
    return {"Rows a second": rate, "Median lag, ms": median, "p99": p99, "Most": most}


def lookup_rate(keys: int, server: Server) -> Figures:
    call = {"op": "lookup", "map": "table_0", "size": keys}
    scenario = {"maps": {"table_0": {"existing": True}}, "calls": [call]}
    return {"Calls a second": load_test(server, scenario, 4, seconds(1))["throughput"]}


def dlrm_rate(region: str | None, server: Server) -> Figures:
    with tensorops.Client(server.address, shared_memory=region) as client:
        dlrm.call_back_to_back(client, seconds(1) / 5)
        return {"Calls a second": dlrm.call_back_to_back(client, seconds(1))["Calls a second"]}


@case("client", "redis-tools")
def mirrors() -> None:
    """A mirror of Redis beside the memory store, with its lag and its load. Needs 6 GB."""
    with redis_node() as redis, ExitStack() as stack:
        store = "--store", f"redis://{redis.address}", "--redis-allow-volatile"
        writer = stack.enter_context(tensorops_server(*store))
        with tensorops.Client(writer.address) as client:
            rows = np.random.default_rng(5).random((LARGE_ROWS, dlrm.WIDTH), np.float32)
            client.load_map(LARGE_MAP, np.arange(LARGE_ROWS), rows)
        redis_cpu = Server(redis.address, redis.process.pid).cpu_seconds
        began, cpu = time.monotonic(), redis_cpu()
        mirror = stack.enter_context(tensorops_server(*store, "--redis-mirror", LARGE_MAP))
        loading = {"Ready in, s": time.monotonic() - began, "Redis's CPU, s": redis_cpu() - cpu}
        print_figures("A new server", {f"mirrors {LARGE_ROWS:,} rows": loading})

        with tensorops.Client(mirror.address) as client, ProcessPoolExecutor(1, SPAWN) as pool:
            table, loaded = client.open_map(LARGE_MAP), partial(with_load, redis, mirror)
            reads = {f"{n:,} a second": loaded(partial(look_up, table, n)) for n in (20, 2_000)}
            print_figures("Lookups of 128 keys", reads)
            pool.submit(write_changes, writer.address, 0).result()
            writes = {f"{CALL_ROWS} rows a call": loaded(partial(lag, table, pool, writer))}
            print_figures("Changes through another server", writes)

        memory = stack.enter_context(tensorops_server())
        dlrm.publish(memory)
        dlrm.publish(writer)
        # It is ready only once it has every table.
        mirror = stack.enter_context(tensorops_server(*store, "--redis-mirror", "table_*"))
        rates = {f"Lookups of {n:,}, 4 callers": partial(lookup_rate, n) for n in (1_024, 1)}
        rates |= {f"The DLRM by {way}": partial(dlrm_rate, r) for way, r in dlrm.ROUTES.items()}
        for title, rate in rates.items():
            sides = {"memory": partial(rate, memory), "mirror": partial(rate, mirror)}
            compare(title, sides, [Ratio("mirror", "memory", "0.9")], rounds=7)
