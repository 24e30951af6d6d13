"""Durable ApplyChanges on a DLRM's tables.

The writer is a process of its own, which sends requests that it has encoded ahead. They rewrite
random rows with the values that those have, so that answers can still be checked.
"""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import grpc
import numpy as np
import tensorops
from measure import Figures, Ratio, case, compare, paced
from options import seconds, size
from servers import SPAWN, Server, tensorops_server
from tensorops._messages import _wire

from cases import dlrm

REQUEST = "tensorops.v1.ApplyChangesRequest"
CALL_ROWS = 4_096
STEADY_RATE = 20_000
POSITIONS = itertools.count(1)


@cache
def requests(rows: int) -> list[bytes]:
    """Each spreads its rows evenly over all tables. Together they are more than any cache holds."""
    rng = np.random.default_rng(2)

    def request() -> bytes:
        parts = np.array_split(rng.integers(dlrm.ROWS, size=rows), len(dlrm.TABLE_NAMES))
        changes = [
            {"map_name": name, "keys": keys, "values": table[keys]}
            for (name, table), keys in zip(dlrm.tables().items(), parts, strict=True)
        ]
        return _wire.encode(REQUEST, {"changes": changes})

    return [request() for _ in range(size(500_000, 10_000) // rows)]


@cache
def connect(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address)


def write(address: str, rows: int, duration: float, rate: float = float("inf")) -> list[float]:
    """In the writer's process. One call follows another, and it gives how long each took."""
    apply: grpc.UnaryUnaryMultiCallable[bytes, bytes] = connect(address).unary_unary(
        "/tensorops.v1.MapService/ApplyChanges"
    )
    encoded, elapsed = requests(rows), []
    for _ in paced(rate / rows, duration):
        position = next(POSITIONS)
        suffix = _wire.encode(REQUEST, {"position": position, "expected_position": position - 1})
        sent = time.perf_counter()
        apply(encoded[position % len(encoded)] + suffix)
        elapsed.append(time.perf_counter() - sent)
    return elapsed


@contextmanager
def server_and_writer(*call_rows: int) -> Iterator[tuple[Server, ProcessPoolExecutor]]:
    with (
        tempfile.TemporaryDirectory() as data,
        tensorops_server("--store", f"dir:{data}") as server,
        ProcessPoolExecutor(1, SPAWN) as writer,
    ):
        dlrm.publish(server)
        for rows in call_rows:
            writer.submit(write, server.address, rows, 0).result()
        yield server, writer


def plain_appends() -> Figures:
    batch, calls = os.urandom(CALL_ROWS * (8 + 4 * dlrm.WIDTH)), size(200, 5)
    with tempfile.TemporaryFile(buffering=0) as file:
        start = time.perf_counter()
        for _ in range(calls):
            file.write(batch)
            os.fdatasync(file.fileno())
        return {"Rows a second": calls * CALL_ROWS / (time.perf_counter() - start)}


@case("client")
def changes_rate() -> None:
    """Durable ApplyChanges, one after another. The target is 200,000 rows a second."""
    with server_and_writer(CALL_ROWS) as (server, writer):

        def ours() -> Figures:
            cpu = server.cpu_seconds()
            elapsed = writer.submit(write, server.address, CALL_ROWS, seconds(20)).result()
            median, p99 = np.percentile(elapsed, [50, 99]) * 1e3
            return {
                "Rows a second": len(elapsed) * CALL_ROWS / sum(elapsed),
                "Median, ms": median,
                "p99": p99,
                "Server's CPU": (server.cpu_seconds() - cpu) / len(elapsed) * 1e3,
            }

        sides = {"plain synced appends": plain_appends, "ApplyChanges": ours}
        compare(f"Calls of {CALL_ROWS:,} rows", sides, [Ratio("Apply", "plain")], rounds=1)


@case("client")
def changes_latency() -> None:
    """The p99 of the DLRM's features beside 20,000 changed rows a second."""
    names = {rows: f"changes in calls of {rows:,}" for rows in (CALL_ROWS, 256)}
    ratios = [Ratio(name, "quiet", "at most 1.5") for name in names.values()]
    with server_and_writer(*names) as (server, writer):

        def busy(client: tensorops.Client, rows: int) -> Figures:
            writing = writer.submit(write, server.address, rows, seconds(2), STEADY_RATE)
            figures = dlrm.call_back_to_back(client, seconds(2))
            return figures | {"Changed rows a second": rows * len(writing.result()) / seconds(2)}

        for route, region in dlrm.ROUTES.items():
            with tensorops.Client(server.address, shared_memory=region) as client:
                dlrm.call_back_to_back(client, seconds(1))
                sides = {"quiet": partial(dlrm.call_back_to_back, client, seconds(2))}
                sides |= {name: partial(busy, client, rows) for rows, name in names.items()}
                compare(f"By {route}", sides, ratios, rounds=10)
