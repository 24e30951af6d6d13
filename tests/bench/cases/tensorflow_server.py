"""The peer: Bucketize from a Python grpcio server around TensorFlow.

It speaks tensorops's own contract, so one client drives both servers.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from options import CORES
from servers import LOOPBACK
from tensorops._contract import OPS, message_class
from tensorops._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE

BUCKETIZE = OPS["bucketize"]
Request = message_class(BUCKETIZE.request_type)
Response = message_class(BUCKETIZE.response_type)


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


def serve_with_threads(report_port: Callable[[int], None]) -> None:
    server = grpc.server(ThreadPoolExecutor(CORES), service(bucketize))
    port = server.add_insecure_port(f"{LOOPBACK}:0")
    server.start()
    report_port(port)
    server.wait_for_termination()


def serve_with_asyncio(report_port: Callable[[int], None]) -> None:
    async def serve() -> None:
        server = grpc.aio.server(handlers=service(bucketize_on_the_loop))
        port = server.add_insecure_port(f"{LOOPBACK}:0")
        await server.start()
        report_port(port)
        await server.wait_for_termination()

    asyncio.run(serve())
