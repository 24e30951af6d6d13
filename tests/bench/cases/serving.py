"""A whole model under 8 callers, beside the same model in ONNX Runtime in Triton and MLServer.

By gRPC the load tester speaks only our protocol. So one driver also calls all three servers by the
Open Inference Protocol, with requests that it has encoded ahead.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from measure import Array, Figures, Ratio, case, compare, is_close, paced
from options import BUILD, CORES, ROOT, seconds, size
from servers import LOOPBACK, Server, free_port, load_test, running, tensorops_server
from tritonclient.grpc import service_pb2

from cases import dlrm, rankers
from cases.dlrm import CANDIDATES, Batch
from cases.rankers import NAME

CALLERS = 8
VENV, PEERS = BUILD / "venv/serving", ROOT / "tests/bench/peers"
SERVICE = "/inference.GRPCInferenceService"
DATATYPES = {"float32": "FP32", "int64": "INT64"}


def encode_request(batch: Batch) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=NAME)
    for name, array in batch.items():
        request.inputs.add(name=name, datatype=DATATYPES[array.dtype.name], shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return bytes(request.SerializeToString())


def decode_scores(reply: bytes) -> Array:
    (raw,) = service_pb2.ModelInferResponse.FromString(reply).raw_output_contents
    return np.frombuffer(raw, np.float32).reshape(-1, 1)


def is_ready(address: str) -> bool:
    time.sleep(0.2)
    with grpc.insecure_channel(address) as channel:
        ask: Any = channel.unary_unary(f"{SERVICE}/ModelReady")
        try:
            reply = ask(service_pb2.ModelReadyRequest(name=NAME).SerializeToString(), timeout=5)
            return bool(service_pb2.ModelReadyResponse.FromString(reply).ready)
        except grpc.RpcError:
            return False


@contextmanager
def peer(command: list[str | Path], port: int, folder: Path) -> Iterator[Server]:
    """Runs it in `folder`. Its log is shown if something fails."""
    address, log = f"{LOOPBACK}:{port}", folder / f"{port}.log"
    # Triton's embedded Python finds its packages through the PATH.
    paths = {"PATH": f"{VENV}/bin:{os.environ['PATH']}", "PYTHONPATH": str(PEERS)}
    settings = {"env": os.environ | paths, "cwd": folder}
    try:
        with (
            log.open("w") as file,
            running(
                command, partial(is_ready, address), stdout=file, stderr=file, **settings
            ) as it,
        ):
            yield Server(address, it.pid)
    except Exception:
        print(log.read_text(), file=sys.stderr)
        raise


@contextmanager
def triton(model: Path, example: Batch) -> Iterator[Server]:
    """With an instance of the model, which is a process, for each core."""
    (packages,) = VENV.glob("lib/python*/site-packages")
    home, folder = packages / "pytriton/tritonserver", model.parent / "triton" / NAME
    # The wheel keeps the backend's stub apart, since there is one for each version of Python.
    stubs = home / "python_backend_stubs" / packages.parent.name.removeprefix("python")
    backend = model.parent / "backends/python"
    backend.mkdir(parents=True)
    for file in (*(home / "backends/python").iterdir(), *stubs.iterdir()):
        (backend / file.name).symlink_to(file)
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.py").symlink_to(PEERS / "triton_model.py")
    (folder / "model.onnx").symlink_to(model)
    config = ['backend: "python"', f"instance_group {{ count: {CORES} kind: KIND_CPU }}"]
    config += ['output { name: "output" data_type: TYPE_FP32 dims: [-1, 1] }']
    for name, array in example.items():
        kind, width = DATATYPES[array.dtype.name], array.shape[1]
        config += [f'input {{ name: "{name}" data_type: TYPE_{kind} dims: [-1, {width}] }}']
    (folder / "config.pbtxt").write_text("\n".join(config))
    port = free_port()
    flags = [f"--model-repository={folder.parent}", f"--backend-directory={backend.parent}"]
    flags += [f"--grpc-address={LOOPBACK}", f"--grpc-port={port}"]
    flags += ["--allow-http=false", "--allow-metrics=false", "--exit-timeout-secs=5"]
    with peer([home / "bin/tritonserver", *flags], port, model.parent) as server:
        yield server


@contextmanager
def mlserver(model: Path) -> Iterator[Server]:
    """With threads in place of its worker processes, to which it would pickle every request."""
    folder, port = model.parent / "mlserver", free_port()
    folder.mkdir()
    http_port = free_port()
    settings = {"host": LOOPBACK, "grpc_port": port, "http_port": http_port}
    settings |= {"parallel_workers": 0, "debug": False, "metrics_endpoint": None}
    (folder / "settings.json").write_text(json.dumps(settings))
    runtime = {"name": NAME, "implementation": "mlserver_model.Model"}
    parameters = {"parameters": {"uri": str(model)}}
    (folder / "model-settings.json").write_text(json.dumps(runtime | parameters))
    with peer([VENV / "bin/mlserver", "start", folder], port, folder) as server:
        yield replace(server, http_address=f"{LOOPBACK}:{http_port}")


def by_open_protocol(server: Server, calls: Iterator[tuple[bytes, Array]]) -> Figures:
    """`calls` has requests and their right scores, with which every reply is compared."""

    def caller(duration: float) -> list[tuple[float, bytes, Array]]:
        results = []
        for _ in paced(float("inf"), duration):
            (request, answer), start = next(calls), time.perf_counter()
            reply = infer(request, timeout=60)
            results.append((time.perf_counter() - start, reply, answer))
        return results

    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(CALLERS) as pool:
        infer: Any = channel.unary_unary(f"{SERVICE}/ModelInfer")
        list(pool.map(caller, [seconds(2) / 4] * CALLERS))
        start = time.perf_counter()
        results = [each for part in pool.map(caller, [seconds(2)] * CALLERS) for each in part]
        rate = len(results) / (time.perf_counter() - start)
    if not all(is_close(decode_scores(reply), answer) for _, reply, answer in results):
        sys.exit(f"The server at {server.address} gave other scores")
    median, p99 = np.percentile([elapsed for elapsed, _, _ in results], [50, 99]) * 1e3
    return {"Calls a second": rate, "Median, ms": median, "p99": p99, "Checked": len(results)}


def by_load_tester(server: Server) -> Figures:
    call = {"op": "pipeline", "pipeline": NAME, "size": CANDIDATES, "zipf": dlrm.ZIPF_EXPONENT}
    step = load_test(server, {"calls": [call]}, CALLERS, seconds(2))
    latency = {"Median, ms": step["latency_ms"]["p50"], "p99": step["latency_ms"]["p99"]}
    return {"Calls a second": step["throughput"], **latency, "Checked": step["checked"]}


def compare_servers(head: type[Any]) -> None:
    model = rankers.Ranker(head)
    batches = list(itertools.islice(dlrm.batches(CANDIDATES), size(200, 4)))
    calls = itertools.cycle([(encode_request(b), rankers.predict(model, b)[0]) for b in batches])
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        file.write_bytes(rankers.with_tables(model, rankers.export_head(model)))
        ours = stack.enter_context(tensorops_server())
        rankers.publish(ours, model, next(dlrm.batches(32)))
        servers = {
            "tensorops, same driver": ours,
            "Triton": stack.enter_context(triton(file, batches[0])),
            "MLServer": stack.enter_context(mlserver(file)),
        }
        sides = {"tensorops, load tester": partial(by_load_tester, ours)}
        sides |= {name: partial(by_open_protocol, each, calls) for name, each in servers.items()}
        ratios = [Ratio(f"tensorops, {way}", "Triton|MLServer", "3") for way in ("load", "same")]
        compare(f"{CALLERS} callers, {CANDIDATES} candidates", sides, ratios, rounds=3, best=max)


@case("pytorch", "converters", "serving", "tritonclient", "libpython3.11")
def serving_dlrm() -> None:
    """A DLRM's scores for 8 callers, beside Triton and MLServer."""
    compare_servers(rankers.DlrmHead)


@case("pytorch", "converters", "serving", "tritonclient", "libpython3.11")
def serving_mlp() -> None:
    """An MLP ranker's scores for 8 callers, beside Triton and MLServer."""
    compare_servers(rankers.MlpHead)
