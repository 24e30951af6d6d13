"""Times a mirror of Redis beside the memory store, and measures its lag and its load on Redis."""

import argparse
import itertools
import json
import multiprocessing
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dlrm_contenders as ways
import dlrm_model as shape
import numpy as np
import tensorops
from changes import CANDIDATES, SHARED_MEMORY, STEADY_RATE, the_model, time_calls
from dlrm_model import make_batches
from servers import Server, paced, tensorops_server

LARGE_MAP, LARGE_ROWS = "items", 1_000_000
CALL_ROWS = 500
LOOKUP_KEYS = 1_024


@contextmanager
def redis_server(directory: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with subprocess.Popen([*command, "--dir", directory, "--logfile", "redis.log"]) as process:
        try:
            yield Server("Redis", f"127.0.0.1:{port}", process.pid)
        finally:
            process.kill()


def redis_counters(redis: Server) -> shape.Array:
    """Commands, bytes sent and CPU seconds so far."""
    command = ["redis-cli", "-u", f"redis://{redis.address}", "INFO", "stats"]
    lines = subprocess.check_output(command, text=True).split()
    stats = dict(line.split(":") for line in lines if ":" in line)
    counts = (int(stats[f"total_{name}"]) for name in ("commands_processed", "net_output_bytes"))
    return np.array([*counts, redis.cpu_seconds()])


@contextmanager
def reporting_load(redis: Server, mirror: Server) -> Iterator[None]:
    start, before, cpu = time.monotonic(), redis_counters(redis), mirror.cpu_seconds()
    yield
    seconds = time.monotonic() - start
    commands, sent, busy = (redis_counters(redis) - before) / seconds
    print(
        f"    Redis: {commands:,.0f} commands and {sent / 1e3:,.1f} kB sent a second, {busy:.2%} of"
        f" a core; the mirroring server: {(mirror.cpu_seconds() - cpu) / seconds:.1%} of a core"
    )


def alternate(title: str, rate_of: Callable[[Server], float], *sides: Server, rounds: int) -> None:
    """The memory store comes first. Each goes first in every other round."""
    rates = np.empty((rounds, 2))
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            rates[turn, side] = rate_of(sides[side])
    memory, mirror = np.median(rates, axis=0)
    low, ratio, high = np.percentile(rates[:, 1] / rates[:, 0], [0, 50, 100])
    print(f"  {title:50}{memory:8,.0f}{mirror:8,.0f}   {ratio:.2f} ({low:.2f} to {high:.2f})")


def compare_lookups(command: Path, files: Path, *sides: Server, rounds: int) -> None:
    scenario = files / "scenario"
    for keys in (LOOKUP_KEYS, 1):
        call = {"op": "lookup", "map": "table_0", "size": keys}
        scenario.write_text(json.dumps({"maps": {"table_0": {"existing": True}}, "calls": [call]}))

        def rate_of(server: Server) -> float:
            load = [str(command), "-a", server.address, "load", str(scenario), "--json", "-"]
            load += ["-c", "4", "-d", "1s", "--warmup", "200ms"]
            report = subprocess.run(load, capture_output=True, check=True).stdout
            return float(json.loads(report)["steps"][0]["throughput"])

        alternate(f"Lookups of {keys:,} keys, 4 callers", rate_of, *sides, rounds=rounds)


def compare_dlrm(*sides: Server, rounds: int) -> None:
    batches = make_batches(the_model(), CANDIDATES, np.random.default_rng(1))
    cases = itertools.cycle([(b, the_model().features(b)) for b in itertools.islice(batches, 100)])
    for way, region in (("TCP", None), ("shared memory", SHARED_MEMORY)):

        def rate_of(server: Server, region: str | None = region) -> float:
            with tensorops.Client(server.address, shared_memory=region) as client:
                time_calls(client, cases, 0.2)
                return 1 / float(np.mean(time_calls(client, cases, 1)))

        alternate(f"The DLRM call from Python, by {way}", rate_of, *sides, rounds=rounds)


def write_changes(address: str, seconds: float) -> list[float]:
    """In a process of its own. Gives when each position was sent."""
    rng, sent = np.random.default_rng(3), list[float]()
    values = rng.random((CALL_ROWS, shape.WIDTH), np.float32)
    with tensorops.Client(address) as client:
        for count in paced(STEADY_RATE / CALL_ROWS, seconds):
            keys = rng.integers(LARGE_ROWS, size=CALL_ROWS)
            sent.append(time.monotonic())
            client.apply_changes({LARGE_MAP: (keys, values)}, position=count + 1)
    return sent


def measure_lag(writer: Server, mirror: Server, redis: Server, seconds: float) -> None:
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        tensorops.Client(mirror.address) as client,
    ):
        pool.submit(write_changes, writer.address, 0).result()
        table, seen = client.open_map(LARGE_MAP), list[float]()
        print(f"\nApplyChanges of {CALL_ROWS} rows through another server, for {seconds:g} s")
        with reporting_load(redis, mirror):
            writing = pool.submit(write_changes, writer.address, seconds)
            while not writing.done() or len(seen) < len(writing.result()):
                position = table.batch_lookup([0]).position
                seen += [time.monotonic()] * (position - len(seen))
                time.sleep(0.001)
            median, p99, most = np.percentile(np.subtract(seen, writing.result()), [50, 99, 100])
            print(
                f"  {len(seen) * CALL_ROWS / seconds:,.0f} rows a second; from sending to the"
                f" mirror's answer: median {median * 1e3:.1f} ms, p99 {p99 * 1e3:.1f} ms, most"
                f" {most * 1e3:.1f} ms"
            )


def measure_load(mirror: Server, redis: Server, seconds: float) -> None:
    print(f"\nLookups of 128 keys on the mirror, for {seconds:g} s at each rate")
    rng = np.random.default_rng(4)
    with tensorops.Client(mirror.address) as client:
        table = client.open_map(LARGE_MAP)
        for rate in (20, 2_000):
            with reporting_load(redis, mirror):
                calls = 0
                for _ in paced(rate, seconds):
                    table.batch_lookup(rng.integers(LARGE_ROWS, size=128))
                    calls += 1
                print(f"  {calls / seconds:,.0f} calls a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of the binaries")
    parser.add_argument("--rounds", type=int, default=7, help="of a second, for each ratio")
    parser.add_argument("--seconds", type=float, default=10, help="for each other figure")
    arguments = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, shared with one Redis and the callers; rows of {shape.WIDTH} floats")
    with ExitStack() as stack:
        files = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(redis_server(files))
        store = "--store", f"redis://{redis.address}", "--redis-allow-volatile"

        def start(*options: str) -> Server:
            binary = arguments.programs / "tensorops-server"
            options += "--shared-memory-prefix", SHARED_MEMORY
            return stack.enter_context(tensorops_server(binary, *options))

        writer = start(*store)
        with tensorops.Client(writer.address) as client:
            rows = np.random.default_rng(5).random((LARGE_ROWS, shape.WIDTH), np.float32)
            client.load_map(LARGE_MAP, np.arange(LARGE_ROWS), rows)
        began, cpu = time.monotonic(), redis.cpu_seconds()
        mirror = start(*store, "--redis-mirror", LARGE_MAP)
        print(
            f"\nA new server mirrors {LARGE_ROWS:,} rows and is ready in"
            f" {time.monotonic() - began:.2f} s,"
            f" for {redis.cpu_seconds() - cpu:.2f} s of Redis's CPU"
        )
        measure_load(mirror, redis, arguments.seconds)
        measure_lag(writer, mirror, redis, arguments.seconds)

        memory = start()
        for server in (memory, writer):
            with tensorops.Client(server.address) as client:
                for name, table in the_model().tables.items():
                    client.load_map(name, np.arange(len(table)), table)
                client.publish_pipeline(ways.PIPELINE_NAME, ways.make_pipeline(the_model()))
        # It is ready only once it has every table.
        mirror = start(*store, "--redis-mirror", "table_*")
        print(f"\n{'Calls a second':52}{'memory':>8}{'mirror':>8}   ratio (target: 0.9)")
        command = arguments.programs / "tensorops"
        compare_lookups(command, files, memory, mirror, rounds=arguments.rounds)
        compare_dlrm(memory, mirror, rounds=arguments.rounds)


if __name__ == "__main__":
    main()
