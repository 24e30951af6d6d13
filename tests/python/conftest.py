import asyncio
import os
from contextlib import ExitStack

import pytest
import tensorops
from harness import IS_WHEEL, ROOT, Awaited, real_server

# These test the server, the command or the scripts, so one kind of client is enough for them.
NOT_OF_THE_CLIENT = "backup changes_redis changes_server command_arguments device gpu_bundle"
NOT_OF_THE_CLIENT += " grpc_tuning http http_connections"
NOT_OF_THE_CLIENT += " inference_protocol manual mirror_faults mirrors onnx_faults"
NOT_OF_THE_CLIENT += " onnx_integers onnx_stores pipeline_command published_server table_stores"
collect_ignore = [] if IS_WHEEL else [f"test_{name}.py" for name in NOT_OF_THE_CLIENT.split()]


@pytest.fixture
def command_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(ROOT / "build/bin"), prepend=os.pathsep)


@pytest.fixture(scope="session")
def shared_server():
    with real_server() as address:
        yield address


@pytest.fixture
def address(shared_server):
    """Of a server with no maps."""
    yield shared_server
    with tensorops.Client(shared_server) as client:
        for info in client.list_maps():
            client.delete_map(info.name)


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """Makes clients of one kind, and closes them after the test."""
    with asyncio.Runner() as runner, ExitStack() as clients:

        def make(*args, **kwargs):
            if request.param == "blocking":
                return clients.enter_context(tensorops.Client(*args, **kwargs))
            return clients.enter_context(Awaited(tensorops.AsyncClient(*args, **kwargs), runner))

        yield make


@pytest.fixture
def client(connect, address):
    return connect(address)


@pytest.fixture
def blocking(address):
    with tensorops.Client(address) as client:
        yield client
