"""A client's servers and its time limits: what each call goes through."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any, Self, TextIO, TypeVar

from .._contract import Method
from .._messages._reply import Reply
from .._messages._wire import Fields
from . import _fork, _native_connection
from ._connection import Connection, Download, Limits, Upload
from ._grpcio_connection import LONGEST_TIMEOUT, GrpcioConnection
from ._options import ChannelSettings

T = TypeVar("T")


class Servers:
    """What a client and its copies share. It connects at the first call in each process."""

    def __init__(self, settings: ChannelSettings, *, blocks: bool) -> None:
        self.blocks = blocks
        # What _pipeline_calls has learnt of each pipeline, by its name and version.
        self.pipeline_inputs: dict[tuple[str, int], Any] = {}
        self._settings = settings
        # By generation: a forked child must neither use nor free its parent's.
        self._connections: dict[int, Connection] = {}
        self._closed = False

    def connection(self) -> Connection:
        if self._closed:
            raise ValueError("the client is closed")
        if connection := self._connections.get(_fork.generation):
            return connection
        if _native_connection.is_usable():
            connection = _native_connection.NativeConnection(self._settings, self.blocks)
        else:
            connection = GrpcioConnection(self._settings, self.blocks)
        return self._connections.setdefault(_fork.generation, connection)

    async def close(self) -> None:
        self._closed = True
        if connection := self._connections.get(_fork.generation):
            await connection.close()


class Transport:
    """Servers, and the limits on calls to them. Connection documents the calls."""

    def __init__(self, servers: Servers, timeout: float | None, deadline: float = math.inf) -> None:
        if timeout is not None and not 0 < timeout <= LONGEST_TIMEOUT:
            raise ValueError(
                f"timeout is {timeout}, but needs to be positive seconds, or None for no limit"
            )
        self.servers = servers
        self.limits = Limits(timeout, deadline)

    def with_timeout(self, timeout: float | None) -> Self:
        return type(self)(self.servers, timeout, self.limits.deadline)

    def with_deadline(self, deadline: float) -> Self:
        return type(self)(self.servers, self.limits.timeout, min(deadline, self.limits.deadline))

    def call(self, method: Method, request: Fields) -> Coroutine[Any, Any, Reply]:
        return self.servers.connection().call(method, request, self.limits)

    async def upload(self, method: Method, first: Fields) -> Upload:
        return await self.servers.connection().upload(method, first, self.limits)

    async def download(self, method: Method, request: Fields) -> tuple[Download, Reply | None]:
        return await self.servers.connection().download(method, request, self.limits)

    async def run_command(self, arguments: list[str], log: TextIO | None) -> None:
        await self.servers.connection().run_command(arguments, log, self.limits)

    async def offload(self, work: Callable[[], T]) -> T:
        """Runs something slow, such as reading a file, without holding up an event loop."""
        return work() if self.servers.blocks else await asyncio.to_thread(work)
