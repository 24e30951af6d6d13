"""Server CPU for Bucketize on 64 floats, against Python grpcio servers around TensorFlow."""

import asyncio
import statistics
import time

import numpy as np
import tensorops
from servers import Server

ROUNDS = 5
CALLS_A_ROUND = 800
VALUES = np.random.default_rng(0).normal(size=64).astype(np.float32)
BOUNDARIES = np.linspace(-2, 2, 10, dtype=np.float32)
EXPECTED = np.searchsorted(BOUNDARIES, VALUES, side="right")


async def _round(server: Server, in_flight: int) -> tuple[float, float]:
    """Seconds of server CPU a call, and calls a second."""
    async with tensorops.AsyncClient(server.address) as client:

        async def caller(calls: int) -> list[np.ndarray]:
            return [await client.bucketize(VALUES, BOUNDARIES) for _ in range(calls)]

        await caller(50)
        cpu, start = server.cpu_seconds(), time.perf_counter()
        callers = (caller(CALLS_A_ROUND // in_flight) for _ in range(in_flight))
        outputs = np.concatenate(await asyncio.gather(*callers))
        cpu, elapsed = server.cpu_seconds() - cpu, time.perf_counter() - start
    if not (outputs == EXPECTED).all():
        raise SystemExit(f"{server.name} gave a wrong answer")
    return cpu / len(outputs), len(outputs) / elapsed


def compare(ours: Server, peers: list[Server], in_flight: int) -> None:
    rounds: dict[Server, list[tuple[float, float]]] = {server: [] for server in [ours, *peers]}
    for _ in range(ROUNDS):
        for server, results in rounds.items():
            results.append(asyncio.run(_round(server, in_flight)))

    print(f"\nBucketize 64 floats, 10 boundaries, {in_flight} in flight")
    cpu = {}
    for server, results in rounds.items():
        cpu[server], rate = map(statistics.median, zip(*results, strict=True))
        print(f"  {server.name:34} {cpu[server] * 1e6:6.1f} µs server CPU {rate:7.0f} calls/s")
    share = cpu[ours] / min(cpu[peer] for peer in peers)
    print(f"  tensorops takes {share:.2f} of the better peer's CPU a call (target: at most 0.25)")
