"""The HTTP port's connections: framing, access, limits, slow clients and shutdown."""

import json
import os
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPSConnection

import pytest
import tensorops
from certificates import make_certificate
from harness import addresses_of, command, scrape, wait_until
from http_calls import fetch, head_of, http_server, infer, response_on, sending, tensor

BODY = json.dumps({"inputs": [tensor([1, 2])]}).encode()
CALL = head_of(len(BODY)) + BODY
IN_FLIGHT = 'calls_in_flight{method="ModelInfer"}'


@pytest.fixture(scope="module")
def served():
    with http_server("--max-message-bytes", "1MiB") as parts:
        yield parts


@pytest.fixture
def http(served):
    return served[0]


def data_on(connection):
    status, reply, _ = response_on(connection)
    assert status == 200, reply
    return reply["outputs"][0]["data"]


def test_a_request_may_be_cut_anywhere_or_chunked(http):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in (BODY[:7], BODY[7:], b""))
    with sending(http) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request in (CALL, head_of(None, "Transfer-Encoding: chunked") + chunks):
            for i in range(len(request)):
                connection.sendall(request[i : i + 1])
                time.sleep(0.0002)
            assert data_on(connection) == [1, 2]


def test_requests_that_are_sent_ahead_are_answered_in_order(http):
    refused = head_of(len(BODY), model="a/b") + BODY
    probe = b"HEAD /v2/health/live HTTP/1.1\r\n\r\n"
    last = head_of(len(BODY), "Connection: close") + BODY
    with sending(http, CALL + refused + probe + last) as connection:
        responses = b"".join(iter(lambda: connection.recv(4096), b"")).split(b"HTTP/1.1 ")[1:]
    assert [each[:3] for each in responses] == [b"200", b"404", b"200", b"200"]
    assert responses[2].endswith(b"\r\n\r\n")


def test_a_client_that_asks_first_is_told_to_go_on_or_refused(http):
    with sending(http, head_of(len(BODY), "Expect: 100-continue")) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert data_on(connection) == [1, 2]
    with sending(http, head_of(2**40, "Expect: 100-continue")) as connection:
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
        head_of(-1),
        head_of(2, "Content-Length: 3") + b"{} ",
        head_of(2, "Transfer-Encoding: chunked") + b"{}",
        head_of(None, "Transfer-Encoding: gzip") + b"{}",
        head_of(None, "Transfer-Encoding: chunked") + b"zz\r\n",
    ],
)
def test_what_is_not_http_is_refused_and_ends_the_connection(http, request_bytes):
    with sending(http, request_bytes) as connection:
        status, reply, _ = response_on(connection)
        assert (status, connection.recv(1)) == (400, b"") and "not HTTP/1.1" in reply["error"]


def test_an_oversized_body_is_refused_even_while_it_is_being_sent(http):
    chunk = b"%x\r\n%b\r\n" % (2**16, bytes(2**16))
    for request in (
        head_of(2**25) + bytes(2**25),
        head_of(None, "Transfer-Encoding: chunked") + chunk * 500,
    ):
        with sending(http, request) as connection:
            status, reply, headers = response_on(connection)
        assert (status, headers["Tensorops-Reason"]) == (413, "TOO_LARGE")
        assert "--max-message-bytes" in reply["error"]


def test_a_reply_is_limited_as_json_too(http):
    status, reply = infer(http, "FP32", tensor([0.1] * 100_000, "FP32"))
    assert status == 413 and "as JSON" in reply["error"]


def test_slow_senders_are_told_so_and_starve_no_one():
    def status_from(host):
        with sending(http, CALL, source=host) as connection:
            return response_on(connection)[0]

    with http_server("--max-inflight-calls", "8") as (http, _, process), ExitStack() as stack:
        starts = [CALL[:20], CALL[:-1], *[head_of(10**6) + b"{"] * 7]
        slow = [stack.enter_context(sending(http, start)) for start in starts]
        wait_until(lambda: scrape(process)[IN_FLIGHT] == 8)
        assert fetch(http, "/v2/health/ready")[0] == 200
        # Once they count as slow, one of them gives way to a host that holds less.
        wait_until(lambda: status_from("127.0.0.2") == 200)
        assert scrape(process)["displaced_calls_total"] >= 1

        def drip(connection):
            with suppress(OSError):
                for _ in range(12):
                    connection.sendall(b" ")
                    time.sleep(0.5)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(drip, slow[-1])
            for connection in slow:
                status, reply, _ = response_on(connection)
                assert status == 408 and "too slowly" in reply["error"]
        assert infer(http, "INT64", tensor([1]))[0] == 200
        wait_until(lambda: scrape(process)["inflight_bytes"] == 0)


def test_bodies_that_are_arriving_hold_bounded_memory_and_small_ones_pass():
    flags = "--max-message-bytes", "4MiB", "--max-inflight-bytes", "8MiB"
    with http_server(*flags) as (http, _, process), ExitStack() as stack:
        start = head_of(4 << 20) + bytes(3 << 20)
        for _ in range(12):
            stack.enter_context(sending(http, start))
        refusals = 'failures_total{method="ModelInfer",reason="OVERLOADED"}'
        wait_until(lambda: scrape(process).get(refusals, 0) >= 10)
        assert infer(http, "INT64", tensor([1]))[0] == 200


def test_a_client_that_leaves_or_reads_nothing_gives_up_its_slot():
    numbers = bytes(32 << 20)
    given = {"name": "x", "datatype": "UINT8", "shape": [1, len(numbers)]}
    given["parameters"] = {"binary_data_size": len(numbers)}
    start = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    length = f"Inference-Header-Content-Length: {len(start)}"
    request = head_of(len(start) + len(numbers), length, model="UINT8") + start + numbers
    with http_server("--stall-timeout", "1") as (http, _, process):
        sending(http, CALL[:-1]).close()
        with sending(http, request):
            cancelled = 'calls_total{method="ModelInfer",status="CANCELLED"}'
            wait_until(lambda: scrape(process).get(cancelled) == 2)
        wait_until(lambda: scrape(process)[IN_FLIGHT] == scrape(process)["inflight_bytes"] == 0)


def test_tokens_are_grpcs(tmp_path):
    (tmp_path / "tokens").write_text("read-write admin\npredict ranker\n")
    with http_server("--tokens", tmp_path / "tokens", token="admin") as (http, _, _):
        assert fetch(http, "/v2/health/live") == (200, {"live": True})
        for headers in ({}, {"Authorization": "Bearer other"}):
            assert infer(http, "INT64", tensor([1]), headers=headers)[0] == 401
            assert fetch(http, "/v2/models/INT64/ready", headers=headers)[0] == 401
        ranker = {"Authorization": "Bearer ranker", "Origin": "https://page.test"}
        assert infer(http, "INT64", tensor([1]), headers=ranker)[0] == 200
        assert fetch(http, "/v2/models/INT64", headers=ranker)[0] == 200
        assert fetch(http, "/v2", headers=ranker)[0] == 403


def test_mutual_tls_is_grpcs_and_reloads(tmp_path):
    server, key = make_certificate(tmp_path, "localhost")
    caller, stranger = (make_certificate(tmp_path, name) for name in ("caller", "stranger"))
    tls = tensorops.Tls(
        root_certificates=server.read_bytes(),
        certificate_chain=caller[0].read_bytes(),
        private_key=caller[1].read_bytes(),
        server_name="localhost",
    )
    flags = ["--tls-cert", server, "--tls-key", key, "--tls-client-ca", caller[0]]

    def status(identity):
        context = ssl.create_default_context(cafile=server)
        if identity:
            context.load_cert_chain(*identity)
        address = http.replace("127.0.0.1", "localhost")
        with closing(HTTPSConnection(address, context=context)) as connection, suppress(OSError):
            connection.request("POST", "/v2/models/INT64/infer", BODY)
            return connection.getresponse().status

    with http_server(*flags, "--client-cert-role", "read-write", tls=tls) as (http, _, process):
        assert [status(each) for each in (caller, stranger, None)] == [200, None, None]
        with pytest.raises(OSError):
            fetch(http, "/v2/health/live")
        options = ["--ca-cert", server, "--client-cert", caller[0], "--client-key", caller[1]]
        options += ["--server-name", "localhost", "--http", http, "--pipeline", "FP32"]
        command(addresses_of(process)["grpc"], "load", *options, "-c2", "-d200ms", "--warmup=0s")

        (tmp_path / "next").write_bytes(stranger[0].read_bytes())
        os.replace(tmp_path / "next", caller[0])
        wait_until(lambda: status(stranger) == 200)


def test_a_unix_socket_serves_curl(tmp_path):
    with http_server("--http-listen", f"unix:{tmp_path}/http"):
        curl = ["curl", "-q", "-sS", "--noproxy", "*", "--unix-socket", tmp_path / "http"]
        reply = subprocess.check_output([*curl, "http://test/v2/models/INT64/infer", "-d", BODY])
    assert json.loads(reply)["outputs"][0]["data"] == [1, 2]


def test_an_old_connection_is_asked_to_close():
    with http_server("--max-connection-age", "1") as (http, _, _), sending(http) as connection:

        def is_last():
            connection.sendall(CALL)
            return response_on(connection)[2]["Connection"] == "close"

        wait_until(is_last)
        assert connection.recv(1) == b""


def test_a_stopping_server_turns_unready_and_finishes_its_calls():
    with (
        http_server("--drain-delay", "600") as (http, _, process),
        sending(http) as idle,
        sending(http, CALL[:-1]) as unfinished,
    ):
        process.terminate()
        wait_until(lambda: fetch(http, "/v2/health/ready") == (400, {"ready": False}))
        assert infer(http, "INT64", tensor([1]))[0] == 200
        process.terminate()
        assert idle.recv(1) == b""
        idle.close()
        with pytest.raises(ConnectionRefusedError):
            sending(http)
        unfinished.sendall(CALL[-1:])
        assert data_on(unfinished) == [1, 2]
        unfinished.close()
        assert process.wait(15) == 0


def test_a_call_that_outlasts_the_drain_timeout_is_ended():
    with (
        http_server("--drain-timeout", "0.2") as (http, _, process),
        sending(http, CALL[:-1]) as it,
    ):
        wait_until(lambda: scrape(process)[IN_FLIGHT] == 1)
        process.send_signal(signal.SIGINT)
        assert response_on(it)[0] == 503
        assert process.wait(15) == 0
