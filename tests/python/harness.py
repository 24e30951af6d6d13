"""Servers to test against, and a way to run one test on both clients."""

import inspect
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import grpc
import pytest
import tensorops

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/core/maps/fixtures"
IS_WHEEL = any(Path(tensorops.__file__).parent.glob("_native.*.so"))
wheel_only = pytest.mark.skipif(not IS_WHEEL, reason="the pure package has no native module")


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


@contextmanager
def real_server(*flags, listen="127.0.0.1:0"):
    """Runs the server binary, and gives its address."""
    with server_process(*flags, listen=listen) as (address, _):
        yield address


@contextmanager
def server_process(*flags, listen="127.0.0.1:0", log=None):
    """Runs the server binary, and gives its address and its process."""
    with tempfile.TemporaryDirectory() as directory:
        ready = Path(directory, "addresses")
        command = [ROOT / "build/bin/tensorops-server", "--listen", listen, "--address-file", ready]
        command += ["--metrics-listen", "127.0.0.1:0", "--store", "memory", "--drain-delay", "0"]
        with subprocess.Popen([*command, "--log-level", "error", *flags], stderr=log) as process:
            try:
                wait_until(lambda: ready.exists() or process.poll() is not None)
                yield addresses_of(process)["grpc"], process
            finally:
                process.kill()


def addresses_of(process):
    ready = process.args[process.args.index("--address-file") + 1]
    return dict(line.split() for line in ready.read_text().splitlines())


@contextmanager
def new_store(kind, directory):
    """Gives a value for --store, of a store that keeps its files in `directory`.

    Redis starts from an RDB file there only if that is named appendonly.aof.
    """
    if kind != "redis":
        yield {"memory": "memory", "dir": f"dir:{directory}/maps"}[kind]
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    command += ["--appendonly", "yes", "--appendfsync", "no"]
    with subprocess.Popen([*command, "--dir", directory, "--logfile", "redis.log"]) as process:
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


def command(address, *arguments, status=0):
    """Runs `tensorops`. Gives its output, or its messages if it is meant to fail."""
    program = [ROOT / "build/bin/tensorops", "-a", address, *map(str, arguments)]
    done = subprocess.run(program, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def python(program, **options):
    """Runs a program in a new interpreter, and gives its output."""
    arguments = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.check_output(arguments, text=True, timeout=120, **options)


@contextmanager
def scripted_server(options=(), **handlers):
    """Serves grpcio method handlers by RPC name, for faults that the real server does not have."""

    class Router(grpc.GenericRpcHandler):
        def service(self, details):
            return handlers.get(details.method.rpartition("/")[2])

    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [Router()], options=options)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


class Awaited:
    """Gives an asynchronous object the blocking one's manners, by running it on an event loop."""

    def __init__(self, target, runner):
        self._target = target
        self._runner = runner

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not callable(member):
            return member

        async def call(*args, **kwargs):
            result = member(*args, **kwargs)
            if inspect.isasyncgen(result):
                return [item async for item in result]
            return await result if inspect.isawaitable(result) else result

        return lambda *args, **kwargs: self._adapt(self._runner.run(call(*args, **kwargs)))

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *exception):
        return self.__aexit__(*exception)

    def _adapt(self, result):
        kinds = tensorops.AsyncClient | tensorops.AsyncMap | tensorops.AsyncImportStream
        return Awaited(result, self._runner) if isinstance(result, kinds) else result


def assert_same(actual, expected):
    """The same dtype, shape and bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def scrape(process):
    """The series of a `server_process`, by their names without the prefix, labels included."""
    with closing(HTTPConnection(addresses_of(process)["metrics"], timeout=60)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name.removeprefix("tensorops_"): float(value) for name, _, value in samples}


def scrape_when_idle(process):
    """For the series of calls, which are counted only after their replies have been sent."""

    def is_idle():
        return not any(n for name, n in scrape(process).items() if "calls_in_flight" in name)

    wait_until(is_idle)
    return scrape(process)
