"""Calls to a server's HTTP port, well made or not."""

import json
import socket
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse

import numpy as np
import tensorops
from harness import addresses_of, server_process
from tritonclient.utils import np_to_triton_dtype

DTYPES = [np.dtype(name) for name in ("bool", "float16", "float32", "float64", "object")]
DTYPES += [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


@contextmanager
def http_server(*flags, **client_options):
    """Gives its HTTP address, a client and its process. It has an echo named for each datatype."""
    with (
        server_process("--http-listen", "127.0.0.1:0", *flags) as (address, process),
        tensorops.Client(address, **client_options) as client,
    ):
        for dtype in DTYPES:
            echo = tensorops.Pipeline()
            echo.output("y", echo.input("x", dtype, [-1, -1]))
            client.publish_pipeline(np_to_triton_dtype(dtype), echo)
        yield addresses_of(process)["http"], client, process


def tensor(data, datatype="INT64", shape=None, name="x"):
    return {"name": name, "datatype": datatype, "shape": shape or [1, len(data)], "data": data}


def fetch(address, path, body=None, headers=(), method=None):
    """Gives the status and the JSON. A body that is a dict is sent as JSON."""
    text = json.dumps(body) if isinstance(body, dict) else body
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, text, dict(headers))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def infer(address, model, *inputs, headers=(), **fields):
    return fetch(address, f"/v2/models/{model}/infer", {"inputs": inputs, **fields}, headers)


def head_of(length, *headers, model="INT64"):
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: test", *headers]
    lines += [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


def sending(address, data=b"", source="127.0.0.1"):
    """A socket on which these bytes have been sent."""
    host, _, port = address.rpartition(":")
    connection = socket.create_connection((host, int(port)), 30, (source, 0))
    connection.sendall(data)
    return connection


def response_on(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read()), response.headers
