"""Retries, time limits, several servers and access."""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tensorops
from certificates import make_certificate
from grpc import StatusCode
from harness import command, new_store, real_server, scripted_server, wait_until
from tensorops import Tls


@contextmanager
def failing_server(code, reason, failures):
    """Fails its first calls. Gives its address and the time that each call had left."""
    calls = []

    def answer(request, context):
        calls.append(context.time_remaining())
        if len(calls) <= failures:
            context.set_trailing_metadata([("tensorops-reason", reason)] if reason else [])
            context.abort(code, "as scripted")
        return b""

    handler = grpc.unary_unary_rpc_method_handler(answer)
    with scripted_server(ListMaps=handler, DeleteMap=handler) as address:
        yield address, calls


def read(client):
    return client.list_maps()


def write(client):
    return client.delete_map("m")


@pytest.mark.parametrize(
    ("call", "code", "reason", "attempts"),
    [
        (read, StatusCode.UNAVAILABLE, None, 3),
        (read, StatusCode.UNAVAILABLE, "STORE_UNAVAILABLE", 3),
        (read, StatusCode.RESOURCE_EXHAUSTED, "TOO_LARGE", 1),
        (read, StatusCode.INTERNAL, "FROM_A_NEWER_SERVER", 1),
        (write, StatusCode.UNAVAILABLE, "OVERLOADED", 3),
        (write, StatusCode.UNAVAILABLE, "STORE_UNAVAILABLE", 1),
        (write, StatusCode.UNAVAILABLE, None, 1),
    ],
)
def test_calls_are_repeated_only_where_that_is_safe(connect, call, code, reason, attempts):
    with failing_server(code, reason, failures=99) as (address, calls):
        with pytest.raises(tensorops.Error, match="as scripted") as raised:
            call(connect(address, max_attempts=3))
        assert (raised.value.code, raised.value.reason, len(calls)) == (code, reason, attempts)


def test_a_retry_hides_a_passing_failure(connect):
    with failing_server(StatusCode.UNAVAILABLE, None, failures=2) as (address, calls):
        assert read(connect(address)) == []
        assert len(calls) == 3


def test_time_limits_reach_the_server(connect):
    with failing_server(None, None, failures=0) as (address, calls):
        client = connect(address, timeout=100)
        read(client.with_timeout(1000))
        read(client.with_deadline(time.monotonic() + 10))
        read(client.with_deadline(time.monotonic() + 1000))
        read(client.with_timeout(None))
        assert 100 < calls[0] < 1100 and calls[1] < 11 < calls[2] < 110 and calls[3] > 1e6
        with pytest.raises(tensorops.DeadlineExceededError):
            write(client.with_deadline(time.monotonic() - 1))
        assert len(calls) == 4


def test_a_server_that_is_down_is_explained_and_then_used_once_it_is_back(connect, tmp_path):
    address = f"unix:{tmp_path}/socket"
    client = connect(address, max_attempts=1)
    with pytest.raises(ConnectionError, match=f"^{address}: .*Check that a server listens"):
        client.is_serving()
    with pytest.raises(tensorops.UnavailableError):
        client.load_map("m", [1], [1])
    with real_server(listen=address):
        assert connect(address).is_serving()
        wait_until(lambda: succeeds(client.is_serving))


def succeeds(call):
    try:
        return call()
    except tensorops.UnavailableError:
        return False


def test_calls_take_turns_among_the_servers_that_are_up(connect, tmp_path):
    with new_store("redis", tmp_path) as store, real_server("--store", store) as first:
        with real_server("--store", store, "--max-maps", "7") as second:
            client = connect([f"unix:{tmp_path}/down", first, second], max_attempts=1)
            assert client.empty_tensor_map("never-sent-to-the-first").size == 0
            wait_until(lambda: client.get_server_info().max_maps == 7)
            wait_until(lambda: client.get_server_info().max_maps != 7)
            assert [client.get_server_info().max_maps for _ in range(10)].count(7) == 5
        wait_until(lambda: all(succeeds(client.is_serving) for _ in range(10)))


def test_a_write_that_would_reach_only_one_of_several_servers_is_refused(
    connect, address, tmp_path
):
    refusal = "write through a client with one address"
    (tmp_path / "m.csv").write_text("id,x\n1,3\n")
    with real_server("--store", f"dir:{tmp_path}/maps") as second:
        both = [address, second]
        for one in both:
            connect(one).load_map("m", [1], [2])
        client = connect(both)
        for write in (
            lambda: client.load_map("m", [1], [3], replace=True),
            lambda: client.open_map("m").batch_insert([1], [3]),
            lambda: client.delete_map("m"),
        ):
            for _ in both:
                with pytest.raises(tensorops.Error, match=refusal) as raised:
                    write()
                assert raised.value.code == StatusCode.FAILED_PRECONDITION
        for words in (["load", "m", tmp_path / "m.csv", "--replace"], ["erase", "m", 1]):
            assert refusal in command(",".join(both), "map", *words, status=1)

        for reader in (client, *map(connect, both)):
            assert reader.open_map("m").batch_lookup([1]).values.tolist() == [2]
        assert command(",".join(both), "map", "size", "m") == "1\n"
        # One address twice is one server.
        command(f"{second},{second}", "map", "delete", "m")


def test_tokens_decide_what_a_client_may_do(connect, tmp_path):
    (tmp_path / "tokens").write_text("read-only reader-secret\nread-write writer-secret\n")
    with real_server("--tokens", tmp_path / "tokens") as address:
        connect(address, token="writer-secret").load_map("m", [1], [2])
        reader = connect(address, token="reader-secret")
        assert reader.open_map("m").export().values.tolist() == [2]
        for call in (lambda: reader.load_map("n", [1], [2]), connect(address).list_maps):
            with pytest.raises(tensorops.AccessDeniedError):
                call()


def test_mutual_tls_checks_both_sides(connect, tmp_path):
    server, server_key = make_certificate(tmp_path, "server.test")
    caller, caller_key = make_certificate(tmp_path, "caller.test")
    trust = {"root_certificates": server.read_bytes(), "server_name": "server.test"}
    identity = {"certificate_chain": caller.read_bytes(), "private_key": caller_key.read_bytes()}
    flags = ["--tls-cert", server, "--tls-key", server_key, "--tls-client-ca", caller]
    with real_server(*flags) as address:
        assert connect(address, tls=Tls(**trust, **identity)).list_maps() == []
        for tls in (None, Tls(**trust), Tls(**trust | {"server_name": "other.test"}, **identity)):
            with pytest.raises(tensorops.UnavailableError):
                connect(address, tls=tls, max_attempts=1).list_maps()
    assert "BEGIN" not in repr(Tls(**identity))


@pytest.mark.parametrize(
    "options", [{"addresses": []}, {"timeout": 0}, {"max_attempts": 0}, {"token": "secret\n"}]
)
def test_options_that_cannot_work_are_refused(connect, address, options):
    with pytest.raises(ValueError, match=next(iter(options))) as raised:
        connect(**{"addresses": address} | options)
    assert "secret" not in str(raised.value)


def test_tls_refuses_a_file_name_and_half_an_identity():
    with pytest.raises(ValueError, match="read_bytes"):
        Tls(root_certificates="ca.pem")
    with pytest.raises(ValueError, match="both"):
        Tls(private_key=b"-----BEGIN PRIVATE KEY-----")


def test_a_closed_client_says_so(client):
    copy = client.with_timeout(5)
    client.close()
    with pytest.raises(ValueError, match="closed"):
        copy.is_serving()


def test_errors_survive_pickling(blocking):
    with pytest.raises(tensorops.MapAbsentError) as raised:
        blocking.get_map("m")
    for error in (raised.value, tensorops.UnavailableError("down", StatusCode.UNAVAILABLE)):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_threads_share_a_client(blocking):
    with ThreadPoolExecutor(8) as pool:
        buckets = pool.map(lambda i: int(blocking.bucketize(i, range(1, 200))), range(200))
        assert list(buckets) == list(range(200))


def test_tasks_share_a_client_and_a_blocking_one_works_inside_a_loop(address, blocking):
    async def run():
        async with tensorops.AsyncClient(address) as client:
            await client.empty_tensor_map("m")
            table = await client.open_map("m")
            await asyncio.gather(*(table.insert(i, -i) for i in range(50)))
            await table.erase(0)
            assert (await table.size(), await table.has_key(0)) == (49, False)
            assert {key async for key in table.keys()} == set(range(1, 50))  # noqa: SIM118
            return dict(blocking.open_map("m").items())

    assert asyncio.run(run()) == {i: -i for i in range(1, 50)}


def test_the_role_predict_runs_named_pipelines_and_sees_nothing_else(connect, tmp_path):
    (tmp_path / "tokens").write_text("predict ranker\nread-write admin\n")
    pipeline = tensorops.Pipeline()
    rows = pipeline.open_map("secrets").batch_lookup(pipeline.input("ids", "int32", [-1]))
    pipeline.output("y", pipeline.bucketize(rows.values, [0.125]))
    with real_server("--tokens", tmp_path / "tokens") as address:
        admin, ranker = (connect(address, token=token) for token in ("admin", "ranker"))
        admin.load_map("secrets", np.int32([1]), [2.0])
        admin.publish_pipeline("p", pipeline)
        assert ranker.run_pipeline("p", {"ids": [1]}).outputs["y"].tolist() == [1]
        info = ranker.get_pipeline("p")
        assert (info.pipeline.inputs, info.active_version) == (pipeline.inputs, 1)
        assert not info.maps and not info.pipeline._message.steps
        for call in (
            lambda: ranker.run_pipeline(pipeline, {"ids": [1]}),
            lambda: ranker.open_map("secrets"),
            lambda: ranker.bucketize([1], [0]),
        ):
            with pytest.raises(tensorops.AccessDeniedError, match="predict"):
                call()
