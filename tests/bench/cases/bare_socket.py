"""What no server could beat: a call's bytes through a bare socket, with no protocol and no work."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from measure import Contender
from servers import LOOPBACK, python_server


def _answer(report_port: Callable[[int], None], request_bytes: int, reply_bytes: int) -> None:
    request, reply = bytearray(request_bytes), b"x" * reply_bytes
    with socket.create_server((LOOPBACK, 0)) as listener:
        # As our server does on loopback.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        report_port(listener.getsockname()[1])
        connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while connection.recv_into(request, 0, socket.MSG_WAITALL):
        connection.sendall(reply)


@contextmanager
def bare_socket(request_bytes: int, reply_bytes: int) -> Iterator[Contender]:
    request, reply = b"x" * request_bytes, bytearray(reply_bytes)
    with (
        python_server(_answer, request_bytes, reply_bytes) as server,
        socket.create_connection((LOOPBACK, server.port)) as connection,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def exchange(_: object) -> None:
            connection.sendall(request)
            connection.recv_into(reply, 0, socket.MSG_WAITALL)

        yield Contender(exchange)
