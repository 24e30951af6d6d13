"""The ways to call other than by the Python package. A pipeline's output "y" is the one checked."""

import json
import subprocess
import time
from collections.abc import Callable, Mapping
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tritonclient.grpc as triton
from measure import Array
from options import BUILD, size
from servers import Server
from tensorops._messages import _wire
from tritonclient import utils

# Gives the median seconds of some calls, and the last one's output.
Timer: TypeAlias = Callable[[], tuple[float, Any]]
# Runs before each call, off the clock.
Prepare: TypeAlias = Callable[[], object]
Inputs: TypeAlias = Mapping[str, Array]

SECONDS, LEAST_CALLS = size(0.06, 0.001), 4


def packed(array: Array) -> bytes:
    """Each string takes four bytes for its length."""
    return utils.serialize_byte_tensor(array).item() if array.dtype.hasobject else array.tobytes()


def timing(call: Callable[[], Any], prepare: Prepare = lambda: None) -> Timer:
    def measure() -> tuple[float, Any]:
        elapsed, end = list[float](), time.perf_counter() + SECONDS
        while time.perf_counter() < end or len(elapsed) < LEAST_CALLS:
            prepare()
            start, output = time.perf_counter(), call()
            elapsed.append(time.perf_counter() - start)
        return float(np.median(elapsed)), output

    return measure


def by_tritonclient(client: Any, name: str, inputs: Inputs) -> Timer:
    def call() -> Any:
        given = [
            triton.InferInput(key, x.shape, utils.np_to_triton_dtype(x.dtype))
            for key, x in inputs.items()
        ]
        for each, array in zip(given, inputs.values(), strict=True):
            each.set_data_from_numpy(array)
        return client.infer(name, given).as_numpy("y")

    return timing(call)


def by_http(connection: HTTPConnection, name: str, inputs: Inputs) -> Timer:
    """With binary tensors. The body is encoded ahead, and the reply's strings are left packed."""
    contents = list(map(packed, inputs.values()))
    described = [
        {
            "name": key,
            "shape": x.shape,
            "datatype": utils.np_to_triton_dtype(x.dtype),
            "parameters": {"binary_data_size": len(content)},
        }
        for (key, x), content in zip(inputs.items(), contents, strict=True)
    ]
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    body, length = b"".join([head, *contents]), "Inference-Header-Content-Length"

    def call() -> bytes:
        connection.request("POST", f"/v2/models/{name}/infer", body, {length: str(len(head))})
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read())
        outputs = json.loads(reply.read(int(reply.headers[length])))["outputs"]
        return {x["name"]: reply.read(x["parameters"]["binary_data_size"]) for x in outputs}["y"]

    return timing(call)


def by_cpp(server: Server, kind: str, name: str, inputs: Inputs, folder: Path) -> Timer:
    """`kind` is "run" for a pipeline. "write", "import" and "erase" take "keys" and "values"."""
    request, output = folder / "request.pb", folder / "output"
    fields = {"pipeline_name": name, "inputs": inputs}
    request.write_bytes(_wire.encode("tensorops.v1.RunPipelineRequest", fields))
    command: list[object] = [BUILD / "bin/cpp_caller", server.address, kind, request, output]
    command += [SECONDS, LEAST_CALLS]
    return lambda: (float(subprocess.check_output(list(map(str, command)))), output.read_bytes())


def saved(array: Array, stem: Path) -> Path:
    """A file for the command."""
    if array.dtype.hasobject:
        (file := stem.with_suffix(".json")).write_text(json.dumps(array.tolist()))
    else:
        np.save(file := stem.with_suffix(".npy"), array)
    return file


def by_command(server: Server, *arguments: str | Path, prepare: Prepare = lambda: None) -> Timer:
    """With the program's start."""
    command = [BUILD / "bin/tensorops", "-a", server.address, *arguments]
    return timing(lambda: subprocess.run(command, check=True, capture_output=True), prepare)


def run_by_command(
    server: Server, name: str, inputs: Inputs, folder: Path, gives_text: bool
) -> Timer:
    """From files to a file."""
    output = folder / ("y.json" if gives_text else "y.npy")
    files = [f"{key}={saved(array, folder / key)}" for key, array in inputs.items()]
    run = by_command(server, "pipeline", "run", name, *files, "--select", "y", "-o", output)
    return lambda: (run()[0], json.loads(output.read_bytes()) if gives_text else np.load(output))
