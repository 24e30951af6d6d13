"""Connections in a living process: signals, timeouts, cancellation, forks and exits."""

import asyncio
import gc
import os
import signal
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorops
from grpc import StatusCode
from harness import (
    assert_same,
    python,
    real_server,
    scripted_server,
    server_process,
    wait_until,
    wheel_only,
)
from tensorops import MapSpec, TensorSpec

ECHO = tensorops.Pipeline()
ECHO.output("y", ECHO.input("x", np.int64, [-1]))
SPEC = MapSpec(TensorSpec(np.int64), TensorSpec(np.int64))


def echo(client, size=3):
    numbers = np.arange(size)
    output = client.run_pipeline(ECHO, {"x": numbers}).outputs["y"]
    assert_same(output, numbers)
    return output


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def interrupt(wait, seconds):
    """As by Ctrl-C, but with a signal that cannot end the test run."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            wait()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def connections_to(address):
    port = f":{int(address.rpartition(':')[2]):04X}"
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [
        line.split() for each in tables if each.exists() for line in each.read_text().splitlines()
    ]
    return sum(row[2].endswith(port) and row[3] == "01" for row in rows)


def test_results_are_aligned_read_only_and_their_callers_own(client):
    outputs = [echo(client, size) for size in (0, 1, 511, 512, 3_000_000, 5000, 2)]
    client.close()
    for output in outputs:
        assert_same(output, np.arange(len(output)))
        assert output.flags.aligned and not output.flags.writeable


@wheel_only
def test_the_wheel_needs_no_grpcio_channel_and_no_command(connect, address, monkeypatch, tmp_path):
    for owner in (grpc, grpc.aio):
        monkeypatch.delattr(owner, "insecure_channel")
    monkeypatch.delattr("subprocess.Popen")
    client = connect(f"dns:///localhost:{address.rpartition(':')[2]}")
    echo(client)
    (tmp_path / "m.csv").write_text("1,2\n")
    client.load_file("m", tmp_path / "m.csv", quiet=True)
    client.load_map("n", *client.open_map("m").export())
    assert client.open_map("n").batch_lookup([1]).values.tolist() == [2]


@wheel_only
def test_a_load_refuses_options_that_do_not_fit(blocking, tmp_path):
    (path := tmp_path / "m.csv").write_text("1,2\n")
    with pytest.raises(ValueError, match="not Parquet"):
        blocking.load_file("m", path, command_options=["--input-format=parquet"])
    with pytest.raises(ValueError, match="--no-such"):
        blocking.load_file("m", path, command_options=["--no-such"])


def test_a_call_lets_go_of_its_arrays(client):
    numbers = np.arange(100_000)
    kept = weakref.ref(numbers)
    client.run_pipeline(ECHO, {"x": numbers})
    del numbers
    wait_until(lambda: client.is_serving() and gc.collect() >= 0 and kept() is None)


def test_an_import_may_fill_the_same_arrays_again(client):
    keys, values = np.empty((2, 20_000), np.int64)
    with client.import_map("m", SPEC) as stream:
        for first in range(0, 400_000, len(keys)):
            keys[:] = values[:] = np.arange(first, first + len(keys))
            stream.write(keys, values)
            keys[:], values[:] = -1, -2
    entries = client.open_map("m").export()
    assert_same(np.sort(entries.keys), np.arange(400_000))
    assert_same(entries.values, entries.keys)


@pytest.mark.parametrize("code", [code for code in StatusCode if code != StatusCode.OK])
def test_a_failure_keeps_its_code_message_and_reason(connect, code):
    message = "100% é\n" + "x" * 300

    def fail(request, context):
        context.set_trailing_metadata([("tensorops-reason", "MAP_ABSENT"), ("a-bin", bytes(50))])
        context.abort(code, message)

    with (
        scripted_server(RunPipeline=grpc.unary_unary_rpc_method_handler(fail)) as address,
        pytest.raises(tensorops.MapAbsentError) as raised,
    ):
        echo(connect(address, max_attempts=1))
    prefix = f"{address}: " if code == StatusCode.UNAVAILABLE else ""
    assert (raised.value.code, str(raised.value)) == (code, prefix + message)


def test_a_refusal_may_come_before_the_request_has_gone(connect, tmp_path):
    (tmp_path / "tokens").write_text("read-only secret\n")
    with real_server("--tokens", tmp_path / "tokens") as address:
        client = connect(address)
        for size in (3_000_000, 3, 3):
            with pytest.raises(tensorops.AccessDeniedError):
                echo(client, size)


def test_a_peer_may_lower_its_header_table(connect):
    seen = []

    def answer(request, context):
        seen.append(dict(context.invocation_metadata())["authorization"])
        return b""

    handler, options = grpc.unary_unary_rpc_method_handler(answer), "grpc.http2.hpack_table_size"
    with scripted_server([(f"{options}.decoder", 0)], ListMaps=handler) as address:
        client = connect(address, token="t" * 300)
        assert [client.list_maps() for _ in range(5)] == [[]] * 5
    assert seen == ["Bearer " + "t" * 300] * 5


def test_connections_are_renewed_unseen_and_hold_up_no_shutdown():
    flags = "--max-connection-age", "1", "--drain-timeout", "60"
    with server_process(*flags) as (address, process), tensorops.Client(address) as client:
        end = time.monotonic() + 1.5
        wait_until(lambda: echo(client).size and time.monotonic() > end)
        process.terminate()
        # A connection that did not answer would be given 20 s.
        assert process.wait(15) == 0


def test_a_client_that_is_dropped_closes_its_connections():
    async def drop_one():
        await tensorops.AsyncClient(address).is_serving()
        gc.collect()
        await asyncio.to_thread(wait_until, lambda: connections_to(address) == 0)

    with real_server() as address:
        client = tensorops.Client(address)
        echo(client)
        assert connections_to(address) == 1
        del client
        wait_until(lambda: gc.collect() >= 0 and connections_to(address) == 0)
        asyncio.run(drop_one())


def test_closing_ends_the_calls_in_flight():
    async def close_under_a_task():
        client = tensorops.AsyncClient(address, timeout=None)
        call = asyncio.create_task(client.is_serving())
        await asyncio.sleep(0.1)
        await client.close()
        with pytest.raises((tensorops.Error, asyncio.CancelledError)):
            await call

    with server_process() as (address, process):
        client = tensorops.Client(address, timeout=None)
        echo(client)
        with frozen(process):
            threading.Timer(0.2, client.close).start()
            with pytest.raises(tensorops.Error) as raised:
                echo(client)
            assert raised.value.code == StatusCode.CANCELLED
            asyncio.run(close_under_a_task())


def test_ctrl_c_ends_whatever_waits_and_the_client_goes_on(tmp_path, command_on_path):
    rows = np.arange(2**22)
    (tmp_path / "m.csv").write_text("1,2\n")
    with server_process() as (address, process), tensorops.Client(address, timeout=None) as client:
        client.load_map("m", [1], [2])
        table = client.open_map("m")
        waits = [
            lambda: echo(client),
            lambda: client.load_map("n", rows, rows),
            table.export,
            lambda: client.load_file("n", tmp_path / "m.csv"),
        ]
        for wait in waits:
            with frozen(process):
                interrupt(wait, 0.2)
            assert [info.name for info in client.list_maps()] == ["m"]


def test_ctrl_c_ends_a_load_that_is_under_way(blocking, tmp_path, command_on_path):
    os.mkfifo(path := tmp_path / "m.csv")

    def feed():
        with suppress(BrokenPipeError), path.open("wb", buffering=0) as pipe:
            for _ in range(100_000):
                pipe.write(b"1,2\n" * 20_000)

    with ThreadPoolExecutor(1) as pool:
        feeding = pool.submit(feed)
        interrupt(lambda: blocking.load_file("m", path, command_options=["--no-header"]), 0.5)
        feeding.result()
    assert blocking.list_maps() == []


# An interrupt may fall between the making of a coroutine and its start.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@wheel_only
def test_a_thousand_interrupts_leak_no_connection():
    with real_server() as address, tensorops.Client(address) as client:
        echo(client)
        descriptors = len(os.listdir("/proc/self/fd"))
        for delay in np.random.default_rng(0).uniform(1e-5, 5e-4, 1000):
            interrupt(lambda: list(iter(client.is_serving, None)), delay)
        echo(client)
        assert connections_to(address) == 1
        assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_cancelled_task_ends_its_call_and_its_import():
    async def run():
        async with tensorops.AsyncClient(address, timeout=None) as client:
            await client.is_serving()
            rows = np.arange(2**22)
            with frozen(process):
                for call in (client.is_serving(), client.load_map("m", rows, rows)):
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(call, 0.2)
            assert await client.list_maps() == []

    with server_process() as (address, process):
        asyncio.run(run())


def test_other_threads_run_while_a_call_waits():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        tensorops.Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=None) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        call = pool.submit(client.is_serving)
        with silent.accept()[0] as peer:
            assert peer.recv(3) == b"PRI" and not call.done()
            client.close()
        assert isinstance(call.exception(), tensorops.Error)


def test_a_child_can_call_even_after_timeouts_on_many_threads(tmp_path, command_on_path):
    (tmp_path / "m.csv").write_text("1,2\n")
    with server_process() as (address, process):
        program = f"""
            import os, signal, sys, tensorops
            from concurrent.futures import ThreadPoolExecutor
            client = tensorops.Client({address!r})
            held = client.bucketize([5], [0])
            os.kill({process.pid}, signal.SIGSTOP)
            with ThreadPoolExecutor(4) as pool:
                [pool.submit(client.with_timeout(0.05).is_serving) for _ in range(8)]
            os.kill({process.pid}, signal.SIGCONT)
            for name in "ab":
                if os.fork() == 0:
                    client.load_map(name, [1], [2])
                    client.load_file(name + "2", {str(tmp_path / "m.csv")!r}, quiet=True)
                    print(held, tensorops.Client({address!r}).open_map(name)[1], flush=True)
                    del client, held
                    sys.exit()
                print(os.wait()[1], len(client.list_maps()), flush=True)"""
        assert python(program).splitlines() == ["[1] 2", "0 2", "[1] 2", "0 4"]


def test_a_forked_child_is_told_if_grpcio_hangs(address):
    program = f"""
        import os, threading, tensorops
        from tensorops._transport import _fork
        client = tensorops.Client({address!r})
        client.list_maps()
        _fork._try_a_call, _fork._TRIAL_JOIN_TIMEOUT = lambda _: threading.Event().wait(), 0.01
        if os.fork() == 0:
            try:
                client.list_maps()
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()"""
    assert "'spawn'" in python(program)


@wheel_only
def test_a_program_exits_cleanly_while_daemon_threads_are_in_calls(address):
    program = f"""
        import itertools, threading, time, tensorops
        client = tensorops.Client({address!r})
        def call():
            while True:
                client.bucketize([5], [0])
        for _ in range(4):
            threading.Thread(target=call, daemon=True).start()
        time.sleep(0.2)
        print("done")"""
    assert [python(program) for _ in range(3)] == ["done\n"] * 3
