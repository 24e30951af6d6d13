"""Servers that freeze, and names that move."""

import asyncio
import os
import signal
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tensorops
from harness import Awaited, new_store, real_server, server_process, wait_until

# Far past the time that noticing takes. A case that reaches it raises DeadlineExceededError.
PATIENCE = 45
FROZEN_MAX_MAPS = 7


def reads_move_on(connect, frozen, healthy, freeze):
    client = connect(frozen, healthy)
    freeze()
    assert all(client.get_server_info().max_maps != FROZEN_MAX_MAPS for _ in range(10))


def one_write_is_lost_and_not_repeated(connect, frozen, healthy, freeze):
    client = connect(frozen, healthy)
    names = [f"m{threading.get_ident()}.{i}" for i in range(10)]
    freeze()
    lost = []
    for name in names:
        try:
            client.empty_tensor_map(name)
        except tensorops.UnavailableError:
            lost.append(name)
    assert len(lost) == 1
    assert {*names} - {info.name for info in client.list_maps()} == {*lost}


def a_lone_server_is_reported(connect, frozen, healthy, freeze):
    client = connect(frozen)
    freeze()
    with pytest.raises(tensorops.UnavailableError, match=frozen):
        client.is_serving()


def an_import_ends(connect, frozen, healthy, freeze):
    spec = tensorops.MapSpec(tensorops.TensorSpec(np.int64), tensorops.TensorSpec(np.int64))
    rows = np.zeros(2**22, np.int64)
    with (
        pytest.raises(tensorops.UnavailableError, match=frozen),
        connect(frozen).import_map("m", spec) as stream,
    ):
        freeze()
        stream.write(rows, rows)


@pytest.fixture
def healthy(tmp_path):
    """Only a server on Redis takes writes from a client with several addresses."""
    with new_store("redis", tmp_path) as store, real_server("--store", store) as address:
        yield address


def test_a_frozen_server_is_noticed_and_avoided(healthy):
    """Noticing takes 15 s, so every case waits at once, on both kinds of client."""
    cases = [
        reads_move_on,
        one_write_is_lost_and_not_repeated,
        a_lone_server_is_reported,
        an_import_ends,
    ]
    with server_process("--max-maps", str(FROZEN_MAX_MAPS)) as (frozen, process):

        def stop():
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)

        all_connected = threading.Barrier(2 * len(cases), stop, PATIENCE)

        def run(case, is_async):
            with asyncio.Runner() as runner, ExitStack() as clients:

                def connect(*addresses):
                    client = clients.enter_context(
                        Awaited(tensorops.AsyncClient(addresses, timeout=PATIENCE), runner)
                        if is_async
                        else tensorops.Client(addresses, timeout=PATIENCE)
                    )
                    answered = set()
                    wait_until(
                        lambda: (
                            answered.add(client.get_server_info().max_maps)
                            or len(answered) == len(addresses)
                        )
                    )
                    return client

                case(connect, frozen, healthy, all_connected.wait)

        with ThreadPoolExecutor(all_connected.parties) as pool:
            runs = [pool.submit(run, case, kind) for case in cases for kind in (False, True)]
            # This frees a client that would wait for ever.
            wait(runs, 2 * PATIENCE)
            process.kill()
        for each in runs:
            each.result()


@contextmanager
def name_server(hosts):
    """Answers every question for an IPv4 address with the last of `hosts`. Gives its address."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, channel = self.request
            question = query[12 : query.index(0, 12) + 5]
            answer = b""
            if question.endswith(b"\0\1\0\1"):
                answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(hosts[-1])
            header = query[:2] + struct.pack("!HHHHH", 0x8180, 1, bool(answer), 0, 0)
            channel.sendto(header + question + answer, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_a_name_is_followed_to_its_new_server(connect):
    hosts = ["127.0.0.1"]
    with name_server(hosts) as dns, server_process() as (old, process):
        port = old.rpartition(":")[2]
        client = connect(f"dns://{dns}/tensorops.test.:{port}", max_attempts=99, timeout=20)
        assert client.is_serving()
        with real_server("--max-maps", "7", listen=f"127.0.0.2:{port}"):
            hosts.append("127.0.0.2")
            process.kill()
            process.wait()
            assert client.get_server_info().max_maps == 7
