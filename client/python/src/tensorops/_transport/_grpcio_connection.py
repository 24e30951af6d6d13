"""A Connection on plain grpcio and protobuf, for the pure package and for forked children."""

import asyncio
import itertools
import math
import time
import warnings
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TextIO, TypeVar

import grpc
import numpy as np

from .._contract import Method
from .._errors import Error
from .._messages import _reply, _wire
from . import _command, _retry
from ._async_channel import AsyncChannel
from ._blocking_channel import BlockingChannel
from ._channel import ByteDownload, ByteUpload, Channel
from ._connection import Limits, time_left
from ._options import ChannelSettings

T = TypeVar("T")

# How often a call polls while all its servers are still connecting.
_CONNECT_POLL_INTERVAL = 0.002
_CONNECTING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)
_READY = grpc.ChannelConnectivity.READY

# grpcio overflows on timeouts of centuries.
LONGEST_TIMEOUT = 1e9


def _keep_freed_memory() -> None:
    """Lets large replies reuse their memory, in the way that the C++ client explains."""
    np.empty(31 << 20, np.uint8)


class GrpcioConnection:
    def __init__(self, settings: ChannelSettings, blocks: bool) -> None:
        _keep_freed_memory()
        if settings.shared_memory:
            _say_that_memory_is_not_shared()
        self._settings = settings
        self._blocks = blocks
        open_channel = BlockingChannel if blocks else AsyncChannel
        self._channels: list[Channel] = [
            open_channel(each, settings) for each in settings.addresses
        ]
        self._call_counter = itertools.count()

    async def call(self, method: Method, request: _wire.Fields, limits: Limits) -> _reply.Reply:
        data = _wire.encode(method.request_type, request)

        async def send_on(channel: Channel, deadline: float) -> bytes:
            return await channel.call(method.path, data, _timeout_until(deadline))

        reply = await self._attempt(send_on, limits, writes=method.writes)
        return _reply.decode(method.response_type, reply)

    async def upload(self, method: Method, first: _wire.Fields, limits: Limits) -> "_Upload":
        async def open_on(channel: Channel, _: float) -> _Upload:
            stream = channel.upload(method.path, _timeout_until(limits.deadline), limits.timeout)
            upload = _Upload(method, stream)
            await _or_cancel(stream, upload.write(first))
            return upload

        return await self._attempt(open_on, limits, writes=False)

    async def download(
        self, method: Method, request: _wire.Fields, limits: Limits
    ) -> tuple["_Download", _reply.Reply | None]:
        data = _wire.encode(method.request_type, request)

        async def open_on(channel: Channel, _: float) -> tuple[_Download, _reply.Reply | None]:
            stream = channel.download(
                method.path, data, _timeout_until(limits.deadline), limits.timeout
            )
            download = _Download(method, stream)
            return download, await _or_cancel(stream, download.read())

        return await self._attempt(open_on, limits, writes=method.writes)

    async def run_command(self, arguments: list[str], log: TextIO | None, limits: Limits) -> None:
        with _command.started(arguments, self._settings, limits) as finish:
            finish(log) if self._blocks else await asyncio.to_thread(finish, log)

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def _pick(self, deadline: float) -> Channel:
        """The next connected server. Waits for one while any is still trying.

        A write gets one attempt, which must not be spent on a server that turns out to be down.
        """
        if len(self._channels) == 1:
            return self._channels[0]
        while True:
            states = {channel: channel.state() for channel in self._channels}
            ready = [channel for channel in states if states[channel] == _READY]
            connecting = any(state in _CONNECTING for state in states.values())
            if ready or not connecting or time.monotonic() >= deadline:
                candidates = ready or self._channels
                return candidates[next(self._call_counter) % len(candidates)]
            await self._channels[0].sleep(_CONNECT_POLL_INTERVAL)

    async def _attempt(
        self, send: Callable[[Channel, float], Awaitable[T]], limits: Limits, *, writes: bool
    ) -> T:
        """Calls `send` with a server and the call's deadline, and retries while that is safe."""
        deadline = min(limits.deadline, time.monotonic() + (limits.timeout or math.inf))
        pauses = _retry.pauses(self._settings.max_attempts)
        while True:
            channel = await self._pick(deadline)
            try:
                return await send(channel, deadline)
            except Error as error:
                if not _retry.is_safe_to_repeat(error, writes=writes):
                    raise
                pause = next(pauses, math.inf)
                # The last failure is more useful than the timeout that waiting would end in.
                if time.monotonic() + pause >= deadline:
                    raise
            await channel.sleep(pause)


class _Upload:
    def __init__(self, method: Method, stream: ByteUpload) -> None:
        self._method = method
        self._stream = stream

    async def write(self, request: _wire.Fields) -> None:
        await self._stream.write(_wire.encode(self._method.request_type, request))

    async def finish(self, last: _wire.Fields) -> _reply.Reply:
        await self.write(last)
        return _reply.decode(self._method.response_type, await self._stream.finish())

    def cancel(self) -> None:
        self._stream.cancel()


class _Download:
    def __init__(self, method: Method, stream: ByteDownload) -> None:
        self._method = method
        self._stream = stream

    async def read(self) -> _reply.Reply | None:
        data = await self._stream.read()
        return None if data is None else _reply.decode(self._method.response_type, data)

    def cancel(self) -> None:
        self._stream.cancel()


@cache
def _say_that_memory_is_not_shared() -> None:
    message = (
        "tensorops is using the socket in place of shared memory, which needs the Linux wheel, "
        "and a process that was not forked after its parent had made a call"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _timeout_until(deadline: float) -> float | None:
    return None if (left := time_left(deadline)) > LONGEST_TIMEOUT else left


async def _or_cancel(stream: ByteUpload | ByteDownload, step: Awaitable[T]) -> T:
    try:
        return await step
    except BaseException:
        stream.cancel()
        raise
