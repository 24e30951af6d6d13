"""Ranking stored items by HTTP and JSON, beside gRPC and MLServer, all from the load tester."""

import json
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import tensorops
from measure import Array, Figures, Ratio, case, compare, is_close
from options import seconds
from servers import LOOPBACK, Server, load_test, tensorops_server

from cases import rankers
from cases.dlrm import CANDIDATES, KEYS_A_BAG, Batch
from cases.rankers import NAME
from cases.ranking import USER_TABLES, dlrm_catalogue
from cases.serving import DATATYPES, mlserver


def scores_by_json(address: str, request: Batch) -> Array:
    inputs = [
        {"name": name, "datatype": DATATYPES[x.dtype.name], "shape": x.shape, "data": x.tolist()}
        for name, x in request.items()
    ]
    with closing(HTTPConnection(address)) as connection:
        body, headers = json.dumps({"inputs": inputs}), {"Content-Type": "application/json"}
        connection.request("POST", f"/v2/models/{NAME}/infer", body, headers)
        (output,) = json.load(connection.getresponse())["outputs"]
    return np.array(output["data"], np.float32).reshape(output["shape"])


def measure(server: Server, callers: int, http: str = "") -> Figures:
    """`server` describes the pipeline, whoever answers at `http`."""
    bags = {name: {"size": KEYS_A_BAG} for name in USER_TABLES}
    call = {"op": "pipeline", "pipeline": NAME, "size": CANDIDATES, "inputs": bags}
    step = load_test(server, {"calls": [call]}, callers, seconds(1), http=http)
    latency = {"Median, ms": step["latency_ms"]["p50"], "p99": step["latency_ms"]["p99"]}
    return {**latency, "Calls a second": step["throughput"]}


@case("pytorch", "converters", "serving", "tritonclient")
def http() -> None:
    """The MLP ranker on stored items by HTTP, by gRPC, with the slow-call log, and in MLServer."""
    model, catalogue = rankers.Ranker(rankers.MlpHead), dlrm_catalogue()
    bundle, batch = catalogue.convert(model), next(catalogue.batches())
    with ExitStack() as stack:
        ours = stack.enter_context(tensorops_server("--http-listen", f"{LOOPBACK}:0"))
        logging = stack.enter_context(tensorops_server("--slow-call-threshold", "10"))
        for server in (ours, logging):
            with tensorops.Client(server.address) as client:
                columns = {"id": np.arange(catalogue.count), **catalogue.items}
                client.load_table("items", columns, key="id")
                client.publish(NAME, bundle)
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        file.write_bytes(rankers.with_tables(model, rankers.export_head(model)))
        np.savez(file.with_name("items.npz"), allow_pickle=False, **catalogue.items)
        peer = stack.enter_context(mlserver(file))
        for address in (ours.http_address, peer.http_address):
            scores = scores_by_json(address, catalogue.request(batch))
            if not is_close(scores, rankers.predict(model, batch)[0]):
                sys.exit(f"The server at {address} gave other scores")
        for callers in (1, 8):
            sides = {
                "gRPC": partial(measure, ours, callers),
                "HTTP": partial(measure, ours, callers, ours.http_address),
                "Slow-call log on, gRPC": partial(measure, logging, callers),
                "MLServer, HTTP": partial(measure, ours, callers, peer.http_address),
            }
            ratios = [Ratio("HTTP", "gRPC", "at most 1.25"), Ratio("Slow", "gRPC")]
            compare(f"Callers: {callers}", sides, [*ratios, Ratio("MLServer", "HTTP")])
