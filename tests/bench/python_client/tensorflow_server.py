"""The peer: Bucketize from a Python grpcio server around TensorFlow.

It speaks tensorops's own contract, so one client drives both servers. Prints its address.
"""

import argparse
import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorops._contract import OPS, message_class
from tensorops._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE

BUCKETIZE = OPS["bucketize"]
Request = message_class(BUCKETIZE.request_type)
Response = message_class(BUCKETIZE.response_type)
LOOPBACK = "127.0.0.1"


def bucketize(request: Any, context: object) -> Any:
    shape = request.input.tensor_shape
    values = np.frombuffer(request.input.tensor_content, DTYPE_OF_NUMBER[request.input.dtype])
    # Eager, which at this size costs far less than calling a tf.function.
    buckets = tf.raw_ops.Bucketize(input=values, boundaries=list(request.boundaries)).numpy()
    dtype = NUMBER_OF_DTYPE[buckets.dtype]
    return Response(
        output={"dtype": dtype, "tensor_shape": shape, "tensor_content": buckets.tobytes()}
    )


async def bucketize_on_the_loop(request: Any, context: object) -> Any:
    return bucketize(request, context)


def service(behaviour: Callable[..., Any]) -> list[grpc.GenericRpcHandler]:
    _, name, method = BUCKETIZE.path.split("/")
    handler = grpc.unary_unary_rpc_method_handler(
        behaviour, Request.FromString, Response.SerializeToString
    )
    return [grpc.method_handlers_generic_handler(name, {method: handler})]


def serve_with_threads() -> None:
    server = grpc.server(ThreadPoolExecutor(len(os.sched_getaffinity(0))), service(bucketize))
    port = server.add_insecure_port(f"{LOOPBACK}:0")
    server.start()
    print(f"{LOOPBACK}:{port}", flush=True)
    server.wait_for_termination()


async def serve_with_asyncio() -> None:
    server = grpc.aio.server(handlers=service(bucketize_on_the_loop))
    port = server.add_insecure_port(f"{LOOPBACK}:0")
    await server.start()
    print(f"{LOOPBACK}:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("style", choices=["threads", "asyncio"])
    if parser.parse_args().style == "threads":
        serve_with_threads()
    else:
        asyncio.run(serve_with_asyncio())
