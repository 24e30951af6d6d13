"""The Python client's routes to a server, beside plain grpcio and the last release's client."""

import asyncio
import importlib.util
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import grpc
import numpy as np
import onnx_models
import tensorops
from certificates import make_certificate
from measure import Array, Figures, Ratio, case, compare, is_identical
from options import ROOT, arguments, size
from servers import Server, tensorops_server

from cases import dlrm

# A function that makes one call on a client of either kind, and one that takes an array from its
# result.
Call: TypeAlias = tuple[Callable[[Any], Any], Callable[[Any], Array]]

RELEASED, BY_ADDRESS, BY_NAME, ASYNCIO, TLS = (
    "released",
    "IP address",
    "host name",
    "asyncio",
    "TLS",
)
SMALL_INPUTS = {f"k{i}": np.arange(8) + i for i in range(26)}


@contextmanager
def package(checkout: Path, name: str) -> Iterator[Any]:
    """A checkout's pure package, under another name."""
    with tempfile.TemporaryDirectory() as site:
        options = ["--quiet", "--no-build-isolation", "--no-deps", "--target", site]
        pip = [sys.executable, "-m", "pip", "install", *options]
        subprocess.check_call([*pip, checkout / "client/python"])
        spec = importlib.util.spec_from_file_location(name, Path(site, "tensorops/__init__.py"))
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        yield module


def publish(client: tensorops.Client) -> None:
    for name, table in dlrm.tables().items():
        client.load_map(name, np.arange(dlrm.ROWS), table)
    client.publish_pipeline("features", dlrm.make_pipeline())
    small = tensorops.Pipeline()
    inputs = [small.input(name, np.int64, [-1]) for name in SMALL_INPUTS]
    small.output("y", inputs[0])
    client.publish_pipeline("small", small)
    scores = tensorops.Pipeline()
    bags = {name: scores.input(name, np.int64, [-1, dlrm.KEYS_A_BAG]) for name in dlrm.TABLE_NAMES}
    sums = [scores.open_map(name).batch_lookup(bags[name], combiner="sum").values for name in bags]
    head = onnx_models.dense(width=len(sums) * dlrm.WIDTH, hidden=256)[0].SerializeToString()
    scores.output("y", scores.onnx(head, {"x": scores.concat(sums)})["score"])
    client.publish_pipeline("scores", scores)


def calls() -> dict[str, Call]:
    def pipeline(name: str, inputs: dict[str, Array], output: str = "y") -> Call:
        return lambda client: client.run_pipeline(name, inputs), lambda it: it.outputs[output]

    def op(name: str, **fields: Any) -> Call:
        (output,) = {"batch_lookup": ["values"]}.get(name, ["output"])
        return lambda client: client.op(name, **fields), lambda reply: reply[output]

    one, many = (next(dlrm.batches(count)) for count in (1, dlrm.CANDIDATES))
    floats = np.random.default_rng(0).normal(size=size(2**20, 2**10)).astype(np.float32)
    words = np.array([f"word-{i}" for i in range(size(80_000, 100))], object)
    return {
        "26 small inputs": pipeline("small", SMALL_INPUTS),
        "Features of one candidate": pipeline("features", one, "table_0"),
        "Features of 256": pipeline("features", many, "table_0"),
        "Scores of 256": pipeline("scores", {name: many[name] for name in dlrm.TABLE_NAMES}),
        "Lookup of 256 keys": op("batch_lookup", map_name="table_0", keys=np.arange(256)),
        "Bucketize of 64": op("bucketize", input=floats[:64], boundaries=[0.0, 1.0]),
        "Bucketize of 1Mi": op("bucketize", input=floats, boundaries=[0.0, 1.0]),
        "Hash of 80,000 strings": op("hash", input=words, num_bins=1000),
    }


def one_round(runner: asyncio.Runner, client: Any, call: Call, expected: Array | None) -> Figures:
    """Calls back to back for a fifth of a second, on a loop whether or not the client needs one."""
    make, read = call
    awaits = isinstance(client, tensorops.AsyncClient)

    async def measure() -> Figures:
        # A client's threads linger after its calls, which would count against the next side.
        await asyncio.sleep(0.03)
        elapsed, cpu, end = [], time.process_time(), time.perf_counter() + size(200, 1) / 1000
        for count in itertools.count():
            start = time.perf_counter()
            result = await make(client) if awaits else make(client)
            elapsed.append(time.perf_counter() - start)
            if start > end and count > 4:
                break
        if expected is not None and not is_identical(read(result), expected):
            sys.exit("Two routes gave different answers")
        cpu = (time.process_time() - cpu) / len(elapsed)
        return {"Median, µs": float(np.median(elapsed)) * 1e6, "Caller's CPU": cpu * 1e6}

    return runner.run(measure())


def by_name(server: Server) -> str:
    return f"localhost:{server.port}"


@case("client", "baseline", "openssl")
def transports() -> None:
    """Calls by each route of the wheel, beside the pure package, grpcio and --baseline's client."""
    with ExitStack() as stack, asyncio.Runner() as runner:
        enter = stack.enter_context
        certificate, key = make_certificate(Path(enter(tempfile.TemporaryDirectory())), "localhost")
        plain = enter(tensorops_server())
        secure = enter(tensorops_server("--tls-cert", certificate, "--tls-key", key))
        tls = tensorops.Tls(root_certificates=certificate.read_bytes())
        clients = {
            RELEASED: enter(package(Path(arguments.baseline), "released")).Client(plain.address),
            BY_ADDRESS: tensorops.Client(plain.address),
            BY_NAME: tensorops.Client(by_name(plain)),
            ASYNCIO: tensorops.AsyncClient(by_name(plain)),
            TLS: tensorops.Client(by_name(secure), tls=tls),
            "pure package": enter(package(ROOT, "pure")).Client(by_name(plain)),
        }
        for route in (BY_ADDRESS, TLS):
            publish(clients[route])
        empty: Any = enter(grpc.insecure_channel(by_name(plain))).unary_unary(
            "/grpc.health.v1.Health/Check"
        )
        for title, call in calls().items():
            expected = call[1](call[0](clients[BY_ADDRESS]))
            sides = {n: partial(one_round, runner, c, call, expected) for n, c in clients.items()}
            ratios = [Ratio(BY_ADDRESS, RELEASED, "at most 1.15")]
            ratios += [Ratio(route, BY_ADDRESS, "at most 1.2") for route in (BY_NAME, ASYNCIO)]
            ratios += [Ratio(TLS, BY_ADDRESS, "at most 1.5" * title.startswith("Scores"))]
            ratios += [Ratio("pure", BY_NAME)]
            if title.startswith("26"):
                nothing: Call = (lambda _: empty(b""), np.asarray)
                sides["grpcio, empty"] = partial(one_round, runner, None, nothing, None)
                ratios += [
                    Ratio(BY_NAME, "grpcio", "at most 1"),
                    Ratio(ASYNCIO, "grpcio", "at most 1.3"),
                ]
            compare(title, sides, ratios, rounds=9)
