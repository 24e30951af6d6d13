"""What can stand between a client and a server: a slow link, and an HTTP proxy."""

import socket
import threading
import time
from contextlib import contextmanager, suppress


def _pump(source, sink, rate):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
            time.sleep(len(data) / rate if rate else 0)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _join(client, target, rate=None):
    host, _, port = target.rpartition(":")
    with socket.socket() as server, suppress(OSError):
        # What is not yet relayed then waits in the server's kernel, as it does on a slow link.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        server.connect((host, int(port)))
        requests = threading.Thread(target=_pump, args=[client, server, None], daemon=True)
        requests.start()
        _pump(server, client, rate)
        requests.join()


@contextmanager
def _serving(handle):
    def serve(client):
        with client:
            handle(client)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        acceptor = threading.Thread(target=accept)
        acceptor.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()


def slow_link(target, rate):
    """Gives an address for `target`, whose replies come at `rate` bytes a second at most."""
    return _serving(lambda client: _join(client, target, rate))


@contextmanager
def http_proxy(target=None):
    """Tunnels every CONNECT to `target`, or refuses it. Gives its URL and the hosts asked for."""
    asked = []

    def handle(client):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
            head += byte
        asked.extend(head.decode().split()[1:2])
        with suppress(OSError):
            client.sendall(b"HTTP/1.0 %d \r\n\r\n" % (200 if target else 403))
        if target:
            _join(client, target)

    with _serving(handle) as address:
        yield f"http://{address}", asked
