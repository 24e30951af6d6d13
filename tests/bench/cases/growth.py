"""Each feature at a usual size and at ten times that. Neither time nor memory may grow faster."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_models
import tensorops
from measure import Array, Figures, alternate, case, medians, print_figures
from options import BUILD, is_wanted, size
from servers import LOOPBACK, Server, tensorops_server

WIDTH = 64


@dataclass(frozen=True)
class Site:
    server: Server
    client: tensorops.Client
    folder: Path

    def command(self, *words: str | Path) -> None:
        program = BUILD / "bin/tensorops"
        subprocess.run(
            [program, "-a", self.server.address, *words], check=True, capture_output=True
        )


# Prepares work of some size off the clock, and gives what is to be timed.
Job: TypeAlias = Callable[[Site, int], Callable[[], object]]


def items(rows: int) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {"id": rng.permutation(rows) * 7919, "x": rng.random((rows, WIDTH), np.float32)}


def load_rows(site: Site, rows: int) -> Callable[[], object]:
    return partial(site.client.load_table, "items", items(rows), key="id", quiet=True)


def load_columns(site: Site, columns: int) -> Callable[[], object]:
    ids = np.arange(size(10_000, 10))
    frame = {"id": ids} | {f"x{i}": ids + i for i in range(columns)}
    return partial(site.client.load_table, "items", frame, key="id", quiet=True)


def load_csv(site: Site, rows: int) -> Callable[[], object]:
    lines = (f"{i},shop{i % 100},{i / 8}\n" for i in range(rows))
    (file := site.folder / "items.csv").write_text("id,shop,price\n" + "".join(lines))
    return partial(site.command, "table", "load", "items", file, "--key", "id")


def change_rows(site: Site, rows: int) -> Callable[[], object]:
    load_rows(site, rows)()
    return partial(site.client.apply_changes, {"items": items(rows)})


def back_up(site: Site, rows: int) -> Callable[[], object]:
    load_rows(site, rows)()
    return partial(site.command, "backup", site.folder / "backup")


def restore(site: Site, rows: int) -> Callable[[], object]:
    back_up(site, rows)()
    site.client.delete_table("items")
    return partial(site.command, "restore", site.folder / "backup")


def ranker(hidden: int) -> tensorops.Pipeline:
    pipeline, head = tensorops.Pipeline(), onnx_models.dense(width=WIDTH, hidden=hidden)[0]
    ids = pipeline.input("id", np.int64, [-1])
    rows = pipeline.stored_input("x", np.float32, [-1, WIDTH], table="items", key=ids)
    pipeline.output("y", pipeline.onnx(head.SerializeToString(), {"x": rows})["score"])
    return pipeline


def publish_model(site: Site, hidden: int) -> Callable[[], object]:
    load_rows(site, 10)()
    return partial(site.client.publish_pipeline, "rank", ranker(hidden))


def published_ids(site: Site, candidates: int) -> Array:
    load_rows(site, candidates)()
    site.client.publish_pipeline("rank", ranker(256))
    return items(candidates)["id"]


def rank(site: Site, candidates: int) -> Callable[[], object]:
    return partial(site.client.run_pipeline, "rank", {"id": published_ids(site, candidates)})


def rank_by_http(site: Site, candidates: int) -> Callable[[], object]:
    ids = published_ids(site, candidates).tolist()
    given = {"name": "id", "shape": [candidates], "datatype": "INT64", "data": ids}
    body = json.dumps({"inputs": [given]})

    def call() -> None:
        with closing(HTTPConnection(site.server.http_address)) as connection:
            connection.request("POST", "/v2/models/rank/infer", body)
            if b'"outputs"' not in (reply := connection.getresponse().read()):
                sys.exit(f"The call by HTTP failed: {reply!r}")

    return call


def convert_and_publish(site: Site, tables: int) -> Callable[[], object]:
    rng, rows = np.random.default_rng(0), size(20_000, 2_000)
    weights = {f"t{i}": rng.random((rows, 16), np.float32) for i in range(tables)}
    inputs = ", ".join(f"int64[N] k{name}" for name in weights)
    gathers = "\n".join(f"r{name} = Gather({name}, k{name})" for name in weights)
    joined = ", ".join(f"r{name}" for name in weights)
    graph = f"g ({inputs}) => (float[N, {16 * tables}] y) {{ {gathers}\n"
    graph += f"all = Concat<axis = 1>({joined})\n y = Tanh(all) }}"
    model = onnx_models.parse(graph, **weights).SerializeToString()
    examples: dict[str, Any] = {f"k{name}": rng.integers(rows, size=32) for name in weights}
    return lambda: site.client.publish("model", tensorops.convert.from_onnx(model, examples))


JOBS: dict[str, tuple[Job, int]] = {
    "Load a table, rows": (load_rows, size(100_000, 100)),
    "Load a table, columns": (load_columns, size(50, 2)),
    "Load a table from CSV, rows": (load_csv, size(200_000, 100)),
    "Change a table, rows": (change_rows, size(20_000, 100)),
    "Back up a table, rows": (back_up, size(100_000, 100)),
    "Restore a table, rows": (restore, size(100_000, 100)),
    "Publish a head, hidden units": (publish_model, size(20_000, 10)),
    "Convert and publish ONNX, tables": (convert_and_publish, size(10, 2)),
    "Rank, candidates": (rank, size(10_000, 10)),
    "Rank by HTTP, candidates": (rank_by_http, size(10_000, 10)),
}


def watch_peak(pid: int) -> Callable[[], float]:
    """Gives a function for how far, in MB, the resident memory has since risen at most."""

    def peak() -> float:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1e3

    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


def measure(job: Job, count: int) -> Figures:
    with (
        tensorops_server("--http-listen", f"{LOOPBACK}:0", "--metrics-listen", "off") as server,
        tensorops.Client(server.address) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        work = job(Site(server, client, Path(folder)), count)
        # Work would hide its needs in the buffers that its preparation left, until they are freed.
        time.sleep(size(3, 0))
        rise, start = watch_peak(server.pid), time.perf_counter()
        work()
        return {"ms": (time.perf_counter() - start) * 1e3, "Server's MB": rise()}


@case("client")
def growth() -> None:
    """Time and the server's peak memory for tables, models and HTTP, at two sizes."""
    rows = {}
    for name in filter(is_wanted, JOBS):
        job, count = JOBS[name]
        usual, large = map(
            medians, alternate([partial(measure, job, n) for n in (count, 10 * count)], 3)
        )
        rows[f"{name}: {count:,}"] = {
            title: figure
            for column in usual
            for title, figure in ((column, usual[column]), (f"{column} at 10 times", large[column]))
        }
    print_figures("Work", rows)
