"""A connection that ends loses no reply, and takes neither the server nor a script with it."""

import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import tensorops
from certificates import make_certificate
from harness import assert_same, server_process
from relays import slow_link

KEYS = np.arange(3_000)
ROWS = np.arange(3_000 * 1024, dtype=np.float32).reshape(3_000, 1024)
# The 12 MB of ROWS take 2 s.
RATE = 6e6


@pytest.fixture(params=["plain", "tls"])
def start(request, tmp_path):
    """Runs a server. Gives its address, its process and the `tls` for its clients."""
    tls_flags, tls = [], None
    if request.param == "tls":
        certificate, key = make_certificate(tmp_path, "server.test")
        tls_flags = ["--tls-cert", certificate, "--tls-key", key]
        tls = tensorops.Tls(root_certificates=certificate.read_bytes(), server_name="server.test")

    @contextmanager
    def run(*flags):
        with server_process(*tls_flags, *flags) as (address, process):
            yield address, process, tls

    return run


@contextmanager
def slow_map(address, tls):
    with tensorops.Client(address, tls=tls) as client:
        client.load_map("m", KEYS, ROWS)
    with (
        slow_link(address, RATE) as slow,
        tensorops.Client(slow, tls=tls, max_attempts=1) as client,
    ):
        yield client.open_map("m")


def assert_whole(batches):
    keys, rows = map(np.concatenate, zip(*batches, strict=True))
    assert_same(rows[np.argsort(keys)], ROWS)


def test_replies_arrive_whole_when_their_connection_ages_out(start):
    with start("--max-connection-age", "1") as (address, _, tls), slow_map(address, tls) as table:
        assert_whole(table.export_batches())
        assert_same(table.batch_lookup(KEYS).values, ROWS)


def test_a_reply_arrives_whole_when_the_server_stops(start):
    with start("--drain-timeout", "60") as (address, process, tls), slow_map(address, tls) as table:
        batches = table.export_batches()
        first = next(batches)
        process.terminate()
        assert_whole([first, *batches])
        assert process.wait(60) == 0


def connect_to(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)))


def test_a_peer_that_never_closes_holds_the_exit_only_for_the_drain_timeout():
    with server_process("--drain-timeout", "1") as (address, process), connect_to(address) as peer:
        assert peer.recv(1)
        process.terminate()
        # The server's last resort, 2 s after the timeout, would give the status 1.
        assert process.wait(60) == 0


def test_a_connection_that_is_reset_before_it_is_accepted_does_no_harm(start):
    with start() as (address, process, tls):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        for greeting in (b"", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n") * 3:
            with connect_to(address) as peer:
                peer.sendall(greeting)
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        process.send_signal(signal.SIGCONT)
        with tensorops.Client(address, tls=tls) as client:
            assert client.is_serving()
        process.terminate()
        assert process.wait(60) == 0


SCRIPTS = {
    "blocking": "client = Client(addresses); print(client.is_serving())",
    "used at exit": """
client = Client(addresses); client.is_serving()
late.append(lambda: print(client.is_serving()))""",
    "first used at exit": """
client = Client(addresses)
late.append(lambda: print(client.is_serving()))""",
    "forked": """
client = Client(addresses); client.is_serving()
if os.fork():
    print(os.wait()[1] == 0)""",
    "asyncio": "client = AsyncClient(addresses); print(asyncio.run(client.is_serving()))",
    "asyncio with an open loop": """
client = AsyncClient(addresses); loop = asyncio.new_event_loop()
print(loop.run_until_complete(client.is_serving()))""",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_that_never_closes_its_client_exits(address, script):
    opening = f"""
import asyncio, atexit, os, signal
late = []
atexit.register(lambda: [call() for call in late])
os.register_at_fork(after_in_child=lambda: signal.alarm(30))
from tensorops import AsyncClient, Client
addresses = {[address, address]}
"""
    command = [sys.executable, "-c", opening + SCRIPTS[script]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=40)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
