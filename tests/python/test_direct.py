"""The blocking client's own HTTP/2, which must end every call as grpcio would."""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import numpy as np
import pytest
import tensorops
from grpc import StatusCode
from harness import assert_same, real_server, scripted_server, server_process, wait_until
from tensorops import _contract
from tensorops._messages import _wire
from tensorops._transport import _direct, _http2
from tensorops._transport._http2 import encode_header
from tensorops._transport._options import ChannelSettings

RUN = _contract.RUN_PIPELINE
ECHO = tensorops.Pipeline()
ECHO.output("y", ECHO.input("x", np.int64, [-1]))
DATA, HEADERS, RESET, SETTINGS, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 7, 8


def echo(client, size=3):
    numbers = np.arange(size)
    output = client.run_pipeline(ECHO, {"x": numbers}).outputs["y"]
    assert_same(output, numbers)
    return output


def direct(address):
    return _direct.DirectCalls.create(address, ChannelSettings(None, None))


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def trailers(stream):
    return frame(HEADERS, 5, stream, encode_header("grpc-status", "0"))


@contextmanager
def raw_server(*scripts, settings=b""):
    """Gives one connection to each script, with a function that reads a frame."""

    def serve(listener):
        for script in scripts:
            with listener.accept()[0] as connection, connection.makefile("rb") as file:

                def read(file=file):
                    header = file.read(9)
                    payload = file.read(int.from_bytes(header[:3]))
                    return header[3], header[4], int.from_bytes(header[5:]), payload

                file.read(24)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(frame(SETTINGS, 0, 0, settings))
                script(connection, read)
                with suppress(ConnectionResetError):
                    file.read()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(20)
        serving = pool.submit(serve, listener)
        calls = direct(f"127.0.0.1:{listener.getsockname()[1]}")
        try:
            yield calls
        finally:
            calls.close()
        serving.result()


def answering(answer):
    def script(connection, read):
        while read()[:2] != (DATA, 1):
            pass
        connection.sendall(answer)

    return script


def test_pipelines_run_without_grpcio_and_results_are_their_callers(address, monkeypatch):
    monkeypatch.delattr(grpc, "insecure_channel")
    with tensorops.Client(address) as client:
        outputs = [echo(client, size) for size in (0, 1, 4090, 4096, 3_000_000, 5000, 2)]
    for output in outputs:
        assert_same(output, np.arange(len(output)))
        assert output.flags.aligned and not output.flags.writeable


@pytest.mark.parametrize(
    ("address", "is_direct"),
    [(each, True) for each in ("127.0.0.1:1", "[::1]:1", "localhost:1", "unix:/a", "unix:///a")]
    + [(each, False) for each in ("name:1", "127.0.0.1", "::1", "dns:///localhost:1", "unix:%61")]
    + [("192.0.2.1:1", False)],
)
def test_names_proxies_and_tls_are_left_to_grpcio(address, is_direct, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    assert (direct(address) is not None) == is_direct
    assert not _direct.DirectCalls.create(address, ChannelSettings(tensorops.Tls(), None))


@pytest.mark.parametrize("code", [code for code in StatusCode if code != StatusCode.OK])
def test_failures_read_as_they_do_through_grpcio(code):
    message = "100% é\n" + "x" * 300

    def fail(request, context):
        context.set_trailing_metadata([("tensorops-reason", "MAP_ABSENT")])
        context.abort(code, message)

    handler = grpc.unary_unary_rpc_method_handler(fail)
    failures = []
    with (
        scripted_server(RunPipeline=handler, ListMaps=handler) as address,
        tensorops.Client(address, max_attempts=1) as client,
    ):
        for call in (client.list_maps, lambda: echo(client)):
            with pytest.raises(tensorops.Error) as raised:
                call()
            failures.append((raised.type, str(raised.value), vars(raised.value)))
    assert failures[0] == failures[1] and message in failures[0][1]


def test_the_token_and_the_time_limit_reach_the_server():
    seen = []

    def answer(request, context):
        seen.append(
            (dict(context.invocation_metadata())["authorization"], context.time_remaining())
        )
        return b""

    with scripted_server(ListPipelines=grpc.unary_unary_rpc_method_handler(answer)) as address:
        for timeout in (50, 5000, 5e7, None):
            with tensorops.Client(address, token="t" * 300, timeout=timeout) as client:
                client.list_pipelines()
            token, left = seen.pop()
            assert token == "Bearer " + "t" * 300
            assert timeout / 2 < left < timeout * 1.1 if timeout else left > 1e8


def test_windows_are_obeyed_and_frames_may_be_cut_anywhere():
    choices = random.Random(1)
    messages = [choices.randbytes(size) for size in (0, 1, 700, 40_000, 70_000)]

    def script(connection, read):
        for message in messages:
            request, allowed, flags = b"", 3, 0
            while not flags & 1:
                kind, flags, stream, payload = read()
                if kind != DATA:
                    flags = 0
                    continue
                request += payload
                assert len(request) <= allowed and len(payload) <= 16_384
                if len(request) == allowed:
                    allowed += (more := choices.randint(1, 20_000))
                    for target in (0, stream):
                        connection.sendall(frame(WINDOW_UPDATE, 0, target, more.to_bytes(4)))
            assert request[5:] == message
            answer = frame(HEADERS, 4, stream, b"\x88")
            while request:
                size = choices.choice([0, 1, 3, 9000])
                answer, request = answer + frame(DATA, 0, stream, request[:size]), request[size:]
            answer += trailers(stream)
            while answer:
                size = choices.choice([1, 7, 5000])
                connection.sendall(answer[:size])
                answer = answer[size:]

    with raw_server(script, settings=b"\0\4\0\0\0\3") as calls:
        for message in messages:
            assert calls.call("/s/m", message, 20) == message


@pytest.mark.parametrize(
    "refusal", [frame(GOAWAY, 0, 0, bytes(8)), frame(RESET, 0, 1, b"\0\0\0\7")]
)
def test_a_call_that_was_not_run_goes_to_a_new_connection(refusal):
    reply = frame(DATA, 0, 1, b"\0\0\0\0\2ok") + trailers(1)
    with raw_server(answering(refusal), answering(reply)) as calls:
        assert calls.call("/s/m", b"", 20) == b"ok"


@pytest.mark.parametrize(
    "answer",
    [
        frame(HEADERS, 5, 1, b"\0\x81a\1b"),
        frame(HEADERS, 5, 1, b"\xbe"),
        frame(HEADERS, 5, 1, b"\0\5a"),
        frame(HEADERS, 5, 1, b"\x8d"),
        frame(DATA, 0, 1, b"\1\0\0\0\0"),
        frame(DATA, 0, 1, b"\0\0\0\0\1ab"),
        frame(DATA, 0, 1, b"\0\0\0\0\3ab") + trailers(1),
    ],
    ids=["huffman", "table", "cut", "404", "compressed", "long", "short"],
)
def test_an_answer_that_is_not_understood_is_never_a_reply(answer):
    with raw_server(answering(answer)) as calls, pytest.raises(_http2.ForeignPeerError):
        calls.call("/s/m", b"", 20)


def test_a_peer_that_is_not_understood_is_left_to_grpcio():
    def answer(request, context):
        # A binary value comes in Huffman's coding.
        context.set_trailing_metadata([("long-bin", bytes(50))])
        return _wire.encode(RUN.response_type, {"outputs": {"y": np.arange(3)}})

    with (
        scripted_server(RunPipeline=grpc.unary_unary_rpc_method_handler(answer)) as address,
        tensorops.Client(address, max_attempts=1) as client,
    ):
        echo(client)
        assert not client._inner._transport.servers._channels[0]._use_direct


def test_a_refusal_may_come_before_the_request_has_gone(tmp_path):
    (tmp_path / "tokens").write_text("read-only secret\n")
    with (
        real_server("--tokens", tmp_path / "tokens") as address,
        tensorops.Client(address) as client,
    ):
        for size in (3_000_000, 3, 3):
            with pytest.raises(tensorops.AccessDeniedError):
                echo(client, size)


def test_connections_are_renewed_unseen_and_hold_up_no_shutdown():
    flags = "--max-connection-age", "1", "--drain-timeout", "60"
    with (
        server_process(*flags) as (address, process),
        tensorops.Client(address, max_attempts=1) as client,
    ):
        connections = client._inner._transport.servers._channels[0]._direct._connections
        echo(client)
        (first,) = connections
        wait_until(lambda: echo(client).size and first not in connections)
        process.terminate()
        # A connection that did not answer would be given 20 s.
        assert process.wait(15) == 0
        with pytest.raises(tensorops.UnavailableError, match="Check that a server listens"):
            echo(client)


def test_a_client_that_is_dropped_closes_its_connections(address):
    client = tensorops.Client(address)
    echo(client)
    (connection,) = client._inner._transport.servers._channels[0]._direct._connections
    del client
    wait_until(lambda: connection.socket.fileno() < 0)


def test_a_frozen_server_is_found_out_and_closing_cancels(monkeypatch):
    with (
        server_process() as (address, process),
        tensorops.Client(address, max_attempts=1) as client,
    ):
        other = tensorops.Client(address)
        echo(client), echo(other)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        threading.Timer(0.2, other.close).start()
        with pytest.raises((tensorops.Error, ValueError), match="closed"):
            echo(other)
        monkeypatch.setattr(_http2, "PING_INTERVAL", 0.05)
        monkeypatch.setattr(_http2, "ANSWER_TIMEOUT", 0.05)
        with pytest.raises(tensorops.UnavailableError, match="stopped answering"):
            echo(client)


def test_a_slow_server_that_answers_pings_is_waited_for(monkeypatch):
    def answer(request, context):
        time.sleep(0.15)
        return b"late"

    monkeypatch.setattr(_http2, "PING_INTERVAL", 0.1)
    with scripted_server(m=grpc.unary_unary_rpc_method_handler(answer)) as address:
        calls = direct(address)
        assert calls.call("/s/m", b"", 20) == b"late"
        with pytest.raises(tensorops.DeadlineExceededError):
            calls.call("/s/m", b"", 0.02)
        calls.close()


def test_only_a_lone_caller_of_a_quick_server_waits_awake(monkeypatch):
    def answer(request, context):
        time.sleep(float(request))
        return b"done"

    def spins(seconds, timeout=20):
        """Before the reply begins, that is."""
        start = time.monotonic()
        assert calls.call("/s/m", b"%f" % seconds, timeout) == b"done"
        return any(start < moment < start + seconds for moment in yields)

    yields = []
    monkeypatch.setattr(os, "sched_yield", lambda: yields.append(time.monotonic()))
    with scripted_server(m=grpc.unary_unary_rpc_method_handler(answer)) as address:
        calls = direct(address)
        monkeypatch.setattr(_http2, "_SHORT_WAIT", 60)
        assert not spins(0.05)
        assert spins(0.1)
        with pytest.raises(tensorops.DeadlineExceededError):
            spins(0.3, timeout=0.05)

        monkeypatch.setattr(_http2, "_SHORT_WAIT", 1e-9)
        spins(0.05)
        monkeypatch.setattr(_http2, "_SHORT_WAIT", 60)
        assert not spins(0.05)
        assert spins(0.1)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(spins, [0.2, 0.2]))
        assert not spins(0.05)
        calls.close()


def test_a_forked_child_is_told_if_grpcio_hangs(address):
    program = f"""if True:
        import os, threading, tensorops
        from tensorops._transport import _fork
        client = tensorops.Client({address!r})
        client.list_maps()
        _fork._try_a_call, _fork._TRIAL_JOIN_TIMEOUT = lambda _: threading.Event().wait(), 0.01
        if os.fork() == 0:
            client.empty_tensor_map("made-by-the-child")
            try:
                client.load_map("m", [1], [1])
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print([info.name for info in client.list_maps()])"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert "'spawn'" in printed and "['made-by-the-child']" in printed
