"""Single ops from the Python client, beside TensorFlow."""

import asyncio
import itertools
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
import tensorops
from measure import Array, Contender, Figures, Ratio, case, compare, compare_calls
from options import size
from servers import Server, python_server, tensorops_server

from cases.tensorflow_server import serve_with_asyncio, serve_with_threads


@case("tensorflow")
def python_large() -> None:
    """Bucketize of 1Mi floats, wire included, beside TensorFlow in the caller's process."""
    values = np.random.default_rng(0).normal(size=size(2**20, 2**12)).astype(np.float32)
    boundaries = np.quantile(values, np.arange(1, 1001) / 1001).astype(np.float32).tolist()

    def eager(tensor: Any) -> list[Any]:
        return [tf.raw_ops.Bucketize(input=tensor, boundaries=boundaries)]

    expected = eager(values)
    with tensorops_server() as server, tensorops.Client(server.address) as client:
        contenders = {
            "tensorops": Contender(lambda x: [client.bucketize(x, boundaries)], server=server),
            "TensorFlow, eager": Contender(eager, tf.constant),
            "TensorFlow, tf.function": Contender(tf.function(eager), tf.constant),
        }
        batches, ratios = itertools.repeat(values), [Ratio("TensorFlow", "tensorops", "3")]
        compare_calls("1,000 boundaries", contenders, batches, lambda _: expected, ratios, calls=10)


def small_round(server: Server, in_flight: int) -> Figures:
    values = np.random.default_rng(0).normal(size=64).astype(np.float32)
    boundaries = np.linspace(-2, 2, 10, dtype=np.float32)

    async def measure() -> Figures:
        async with tensorops.AsyncClient(server.address) as client:

            async def caller(calls: int) -> list[Array]:
                return [await client.bucketize(values, boundaries) for _ in range(calls)]

            await caller(50)
            cpu, start = server.cpu_seconds(), time.perf_counter()
            callers = (caller(size(800, 16) // in_flight) for _ in range(in_flight))
            outputs = np.concatenate(await asyncio.gather(*callers))
            cpu, elapsed = server.cpu_seconds() - cpu, time.perf_counter() - start
        if not (outputs == np.searchsorted(boundaries, values, side="right")).all():
            sys.exit(f"The server at {server.address} gave a wrong answer")
        calls = len(outputs)
        return {"Server's CPU a call, µs": cpu / calls * 1e6, "Calls a second": calls / elapsed}

    return asyncio.run(measure())


@case("tensorflow")
def python_small() -> None:
    """The server's CPU for Bucketize of 64 floats, beside grpcio servers around TensorFlow."""
    with (
        tensorops_server() as ours,
        python_server(serve_with_threads) as threaded,
        python_server(serve_with_asyncio) as looped,
    ):
        servers = {"tensorops": ours, "grpcio, threads": threaded, "grpcio, asyncio": looped}
        for in_flight in (1, 16):
            sides = {name: partial(small_round, each, in_flight) for name, each in servers.items()}
            compare(f"{in_flight} in flight", sides, [Ratio("tensorops", "grpcio", "at most 0.25")])
