import asyncio
from contextlib import ExitStack

import pytest
import tensorops
from harness import Awaited, real_server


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
