"""How the work of a server on Redis grows with the number of pipelines and maps."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import tensorops
from measure import Figures, Ratio, case, compare
from options import size
from redis_nodes import redis_node
from servers import tensorops_server
from tensorops._pipelines._bundle import Table

MAP_ROWS = 100


@contextmanager
def store() -> Iterator[tuple[tensorops.Client, tuple[str, ...]]]:
    """A client of a server on a new Redis, and the flags for another such server."""
    with redis_node() as redis:
        flags = (
            "--store",
            f"redis://{redis.address}",
            "--redis-allow-volatile",
            "--log-level=error",
        )
        with tensorops_server(*flags) as server, tensorops.Client(server.address) as client:
            yield client, flags


def publisher(client: tensorops.Client, pipelines: int, tables: int) -> Callable[[], Figures]:
    """Each version gets copies of the tables."""
    pipeline = tensorops.Pipeline()
    ids = pipeline.input("ids", np.int64, [-1])
    pipeline.output("y", pipeline.bucketize(ids, [0.0]))
    maps = {f"table{i}": Table(np.full((MAP_ROWS, 16), i, "f4")) for i in range(tables)}
    for name in maps:
        pipeline.output(name, pipeline.open_map(name).batch_lookup(ids).values)
    bundle = tensorops.Bundle._of(pipeline, maps, [])
    names = itertools.cycle(f"pipeline{i}" for i in range(pipelines))

    def publish() -> float:
        start = time.perf_counter()
        client.publish(next(names), bundle)
        return time.perf_counter() - start

    for _ in range(pipelines):
        publish()
    return lambda: {"Median, ms": float(np.median([publish() for _ in range(10)])) * 1e3}


def start_mirror(flags: tuple[str, ...], maps: int) -> Figures:
    start = time.perf_counter()
    with tensorops_server(*flags, "--redis-mirror", "*"):
        elapsed = (time.perf_counter() - start) * 1e3
    return {"Ready in, ms": elapsed, "For each map": elapsed / maps}


@case("client", "redis-tools")
def redis_catalogue() -> None:
    """A publish among few and many pipelines, and a mirror's start with few and many maps."""
    for tables, kind in enumerate(("no table", "a table")):
        with ExitStack() as stack:
            counts = {"few": size(100, 2), "many": size(660, 4)}
            stores = {name: stack.enter_context(store()) for name in counts}
            sides = {f"{x}: {n}": publisher(stores[x][0], n, tables) for x, n in counts.items()}
            compare(f"A publish with {kind}, by the pipelines", sides, [Ratio("many", "few", "1")])

    with ExitStack() as stack:
        sides = {}
        for name, maps in {"few": size(20, 1), "many": size(200, 2)}.items():
            client, flags = stack.enter_context(store())
            for i in range(maps):
                client.load_map(f"map{i}", np.arange(MAP_ROWS), np.ones((MAP_ROWS, 16), "f4"))
            sides[f"{name}: {maps}"] = partial(start_mirror, flags, maps)
        compare(f"A start, by the maps of {MAP_ROWS} rows", sides, [Ratio("many", "few")], rounds=3)
